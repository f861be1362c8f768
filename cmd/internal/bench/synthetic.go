package bench

import (
	"math"
	"math/rand/v2"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"
)

// syntheticSamples is enough that no task's network can fit much of the noise.
const syntheticSamples = 49152

func gaussianVector(random *rand.Rand, size int, spread float64) []float64 {
	v := make([]float64, size)
	for i := range v {
		v[i] = spread * random.NormFloat64()
	}
	return v
}

// leastSquares has a power-law spectrum. Its floor is the exact minimum.
func leastSquares(*sources) (*problem, error) {
	const size, noise = 128, 0.3
	random := rand.New(rand.NewPCG(1, 1))
	truth := gaussianVector(random, size, 1)
	p := &problem{Train: newExamples([]int{size}, []int{1})}
	design, targets := mat.NewDense(syntheticSamples, size+1, nil), mat.NewVecDense(syntheticSamples, nil)
	for i := range syntheticSamples {
		x := gaussianVector(random, size, 1)
		for j := range x {
			x[j] /= float64(j + 1)
		}
		y := floats.Dot(x, truth) + noise*random.NormFloat64()
		p.Train.add(x, []float64{y})
		design.SetRow(i, append(x, 1))
		targets.SetVec(i, y)
	}
	var gram mat.SymDense
	var moment, best, residual mat.VecDense
	gram.SymOuterK(1, design.T())
	moment.MulVec(design.T(), targets)
	if err := best.SolveVec(&gram, &moment); err != nil {
		return nil, err
	}
	residual.MulVec(design, &best)
	residual.SubVec(&residual, targets)
	p.Floor = mat.Dot(&residual, &residual) / (2 * syntheticSamples)
	return p, nil
}

// teacher is regression on a random tanh network's output plus noise. Its floor is the teacher's own loss.
func teacher(seed uint64, noise float64, loss lossKind) func(*sources) (*problem, error) {
	const inputs, hidden = 16, 64
	return func(*sources) (*problem, error) {
		random := rand.New(rand.NewPCG(seed, 2))
		first, biases := gaussianVector(random, hidden*inputs, 2*fanInSpread(inputs)), gaussianVector(random, hidden, 1)
		second := gaussianVector(random, hidden, 1.5*fanInSpread(hidden))
		p := &problem{Train: newExamples([]int{inputs}, []int{1})}
		for range syntheticSamples {
			x, draw := gaussianVector(random, inputs, 1), random.NormFloat64()
			y := noise * draw
			for j, w := range second {
				y += w * math.Tanh(floats.Dot(x, first[j*inputs:][:inputs])+biases[j])
			}
			p.Train.add(x, []float64{y})
			if loss == gaussian {
				p.Floor += (draw*draw/2 + math.Log(noise)) / syntheticSamples
			} else {
				p.Floor += noise * noise * draw * draw / 2 / syntheticSamples
			}
		}
		return p, nil
	}
}

// ratingIDs is half users and half items.
const ratingIDs = 2000

// ratings is a noisy low-rank matrix whose rows and columns are drawn by a power law, so most are rarely seen.
func ratings(*sources) (*problem, error) {
	const rank, noise = 16, 0.3
	random := rand.New(rand.NewPCG(3, 3))
	factors := gaussianVector(random, ratingIDs*rank, math.Pow(rank, -0.25))
	popularity := rand.NewZipf(random, 1.1, 20, ratingIDs/2-1)
	p := &problem{Train: newExamples([]int{2}, []int{1})}
	for range 2 * syntheticSamples {
		user, item := int(popularity.Uint64()), ratingIDs/2+int(popularity.Uint64())
		rating := floats.Dot(factors[user*rank:][:rank], factors[item*rank:][:rank]) + noise*random.NormFloat64()
		p.Train.add([]float64{float64(user), float64(item)}, []float64{rating})
	}
	return p, nil
}
