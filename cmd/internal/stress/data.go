package stress

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/stat/distuv"
)

// source names a family of data sets.
type source string

const (
	regression    source = "regression"
	farLine       source = "far-line"
	heavyTails    source = "heavy-tails"
	counts        source = "counts"
	classes       source = "classes"
	moons         source = "moons"
	rarePositives source = "rare-positives"
	// tokens predicts a class from two symbols, most of which are rare.
	tokens source = "tokens"
	// bandit rewards one of several actions, which the network itself draws.
	bandit source = "bandit"
)

// problem is a task's data. Training sees targets, and the result is judged against truth.
type problem struct {
	inputs, targets, truth matrix
	outputs                int
	loss, judge            lossFn
}

// newProblem labels the same inputs in another way for each variant.
func newProblem(t *Task, variant uint64) *problem {
	p := &problem{inputs: newMatrix(t.Samples, t.Inputs), targets: newMatrix(t.Samples, 2), outputs: 1}
	shapes, random := rand.New(rand.NewPCG(t.Seed, 1)), rand.New(rand.NewPCG(t.Seed, 2+variant))
	for i := range p.inputs.Data {
		p.inputs.Data[i] = float32(shapes.NormFloat64())
	}
	switch t.Data {
	case regression, farLine, heavyTails, counts:
		p.drawValues(t, random)
	case rarePositives:
		p.drawRare(random, 0.003*math.Pow(10, shapes.Float64()))
	case moons:
		p.drawMoons(t, shapes, random, variant)
	case tokens:
		p.drawTokens(shapes)
		fallthrough
	case classes:
		p.drawClasses(t, random, 3+shapes.IntN(8))
	case bandit:
		p.outputs, p.loss, p.judge = 5, crossEntropy, regret
		p.truth = teach(p.inputs, p.outputs, random)
		p.targets = p.truth
	}
	if t.Data != bandit && !t.isJudgedWithoutNoise() {
		p.truth, p.judge = p.targets, p.loss
	}
	for i := range p.inputs.Data {
		p.inputs.Data[i] *= float32(cmp.Or(t.InputScale, 1))
	}
	return p
}

// teach returns the outputs of a random network, each with a mean of 0 and a spread of 1.
func teach(inputs matrix, outputs int, random *rand.Rand) matrix {
	teacher := newNetwork(&Task{Hidden: []int{12}, Tanh: true}, inputs.Cols, outputs)
	weights := teacher.start(random)
	for i := range weights {
		weights[i] *= 3
	}
	taught, column := teacher.forward(weights, inputs), make([]float32, inputs.Rows)
	for j := range outputs {
		for i := range column {
			column[i] = row(taught, i)[j]
		}
		standardize(column)
		for i, y := range column {
			row(taught, i)[j] = y
		}
	}
	return taught
}

func (p *problem) drawValues(t *Task, random *rand.Rand) {
	p.truth, p.loss, p.judge = teach(p.inputs, 1, random), squared, squared
	for i := range p.truth.Data {
		y, target := &p.truth.Data[i], row(p.targets, i)
		switch t.Data {
		case farLine:
			*y = 10 + 5*(row(p.inputs, i)[0]-row(p.inputs, i)[1])
			target[0] = *y + float32(10*t.Noise*random.NormFloat64())
		case heavyTails:
			target[0] = *y + float32(max(t.Noise, 0.1)*distuv.StudentsT{Sigma: 1, Nu: 1.5, Src: random}.Rand())
		case counts:
			*y, p.loss = 0.4**y, poisson
			exposure := 4 + random.NormFloat64()
			target[0], target[1] = float32(distuv.Poisson{Lambda: math.Exp(exposure + float64(*y)), Src: random}.Rand()), float32(exposure)
		default:
			// The targets have a spread of 1, however little of it is signal.
			*y /= float32(math.Hypot(1, t.Noise))
			target[0] = *y + float32(t.Noise/math.Hypot(1, t.Noise)*random.NormFloat64())
		}
	}
}

func (p *problem) drawRare(random *rand.Rand, share float64) {
	p.loss = logistic
	scores := teach(p.inputs, 1, random).Data
	for i := range scores {
		scores[i] += float32(0.3 * random.NormFloat64())
	}
	threshold := slices.Sorted(slices.Values(scores))[int(float64(len(scores)-2)*(1-share))]
	for i, score := range scores {
		if score > threshold {
			row(p.targets, i)[0] = 1
		}
	}
}

// drawMoons leaves the inputs after the second as faint noise.
func (p *problem) drawMoons(t *Task, shapes, random *rand.Rand, variant uint64) {
	p.outputs, p.loss = 2, crossEntropy
	for i := range t.Samples {
		x, side := row(p.inputs, i), float64(i%2)
		for j := range x {
			x[j] /= 10
		}
		sin, cos := math.Sincos(math.Pi * shapes.Float64())
		x[0], x[1] = x[0]+float32(side+(1-2*side)*cos), x[1]+float32(side/2+(1-2*side)*sin)
		p.label(i, (i+int(variant))%2, t.Noise, random)
	}
}

func (p *problem) drawTokens(shapes *rand.Rand) {
	vocabulary := 2 * p.inputs.Cols
	symbols := rand.NewZipf(shapes, 1.2, 2, uint64(vocabulary-1))
	p.inputs = newMatrix(p.inputs.Rows, 2*vocabulary)
	for i := range p.inputs.Rows {
		x := row(p.inputs, i)
		x[symbols.Uint64()], x[vocabulary+int(symbols.Uint64())] = 1, 1
	}
}

func (p *problem) drawClasses(t *Task, random *rand.Rand, count int) {
	p.outputs, p.loss = count, crossEntropy
	scores := teach(p.inputs, count, random)
	for i := range t.Samples {
		p.label(i, slices.Index(row(scores, i), slices.Max(row(scores, i))), t.Noise, random)
	}
}

func (p *problem) label(i, class int, wrongShare float64, random *rand.Rand) {
	if random.Float64() < wrongShare {
		class = random.IntN(p.outputs)
	}
	copy(row(p.targets, i), []float32{float32(class), 1})
}
