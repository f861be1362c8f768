// Package stress counts the runs that a method ruins, on small tasks of awkward kinds and on tasks drawn at random.
// Its networks are written by hand, as thousands of runs must take seconds.
package stress

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
)

// Task describes a training job in full. The same Task always gives the same run.
type Task struct {
	Name string
	Seed uint64

	Data            source
	Inputs, Samples int
	// Noise is the labels' noise: its spread over the signal's, or the share of wrong classes.
	Noise float64
	// InputScale multiplies the inputs. 0 means 1.
	InputScale float64
	Order      order

	Hidden           []int
	Tanh, Norm, Skip bool
	// InitScale multiplies the first weights. 0 means 1, and ZeroStart is for a linear model.
	InitScale    float64
	ZeroStart    bool
	Optimizer    optimizerKind
	Batch, Steps int
	// Clip, if it is not 0, is the largest norm of the gradient, before LossScale.
	Clip float64

	// LossScale multiplies the loss, and 0 means 1. Offset is added to it.
	LossScale, Offset float64
	// BatchTerm is the spread of a term that each sample adds to the loss, whatever the weights.
	BatchTerm float64
	Change    change
}

type order string

const (
	shuffled order = ""
	// sorted goes through the samples by their targets, again and again.
	sorted order = "sorted"
	// whole makes every batch of all samples.
	whole order = "full-batch"
)

// change is what happens to the loss in the course of a run.
type change string

const (
	// newTargets starts with other targets, and takes up the real ones at changeAt of the run.
	newTargets change = "new-targets"
	// The loss jumps there to ten times its scale or a tenth, or by ten times its first value.
	scaleUp, scaleDown   change = "scale-up", "scale-down"
	offsetUp, offsetDown change = "offset-up", "offset-down"
	// rising adds a term that grows to three times the first loss, as an annealed penalty does.
	rising change = "rising"

	changeAt = 0.4
)

func (t *Task) String() string {
	words := []string{fmt.Sprintf("%s %d×%d, hidden %v, %s, %d steps of %d", t.Data, t.Samples, t.Inputs, t.Hidden, t.Optimizer, t.Steps, t.Batch)}
	say := func(is bool, format string, values ...any) {
		if is {
			words = append(words, fmt.Sprintf(format, values...))
		}
	}
	say(t.Tanh, "tanh")
	say(t.Norm, "layer norm")
	say(t.Skip, "residual")
	say(t.Noise > 0, "noise %.2g", t.Noise)
	say(t.Order != shuffled, "%s", t.Order)
	say(t.InputScale != 0, "inputs × %.2g", t.InputScale)
	say(t.InitScale != 0, "weights × %.2g", t.InitScale)
	say(t.ZeroStart, "from zero")
	say(t.LossScale != 0, "loss × %.2g", t.LossScale)
	say(t.Offset != 0, "offset %.2g", t.Offset)
	say(t.BatchTerm != 0, "batch term %.2g", t.BatchTerm)
	say(t.Clip != 0, "clipped at %.2g", t.Clip)
	say(t.Change != "", "%s", t.Change)
	return strings.Join(words, ", ")
}

func (t *Task) lossScale() float64 { return cmp.Or(t.LossScale, 1) }

// maxWork bounds a generated run's steps × batch × weights, and so its time.
const maxWork = 6e7

// Generate draws a task. Each choice is independent of the others, so the awkward traits also come together.
func Generate(seed uint64) Task {
	random := rand.New(rand.NewPCG(seed, 0))
	between := func(low, high float64) float64 { return low * math.Pow(high/low, random.Float64()) }
	chance := func(p float64) bool { return random.Float64() < p }
	sometimes := func(p, value float64) float64 {
		if chance(p) {
			return value
		}
		return 0
	}
	t := Task{
		Name: fmt.Sprint("generated-", seed), Seed: seed,
		Data:   pick(random, regression, regression, classes, classes, moons, rarePositives, heavyTails, counts, tokens, bandit),
		Inputs: int(between(4, 32)), Samples: int(between(300, 8000)), Noise: sometimes(0.7, between(0.03, 3)),
		InputScale: sometimes(0.2, between(0.2, 5)),
		Tanh:       chance(0.3), Norm: chance(0.2), Skip: chance(0.2),
		Optimizer: pick(random, adam, adam, momentum, sgd), Batch: int(between(8, 128)), Steps: int(between(20, 4000)),
		Clip:      sometimes(0.15, between(0.3, 3)),
		LossScale: sometimes(0.3, between(1e-3, 1e3)), Offset: sometimes(0.2, 100*random.NormFloat64()),
		BatchTerm: sometimes(0.1, between(1, 300)),
	}
	width := int(between(8, 64))
	for range pick(random, 0, 1, 1, 2, 2, 3) {
		t.Hidden = append(t.Hidden, width)
	}
	if t.Data == classes || t.Data == moons || t.Data == tokens {
		t.Noise /= 10
	}
	switch draw := random.Float64(); {
	case draw < 0.06:
		t.Order = sorted
	case draw < 0.14 && t.Data != rarePositives && t.Data != heavyTails && t.Data != counts:
		t.Order, t.Samples, t.Batch = whole, 128, 128
	}
	if chance(0.15) {
		t.Change = pick(random, newTargets, newTargets, scaleUp, scaleDown, offsetUp, offsetDown, rising)
	}
	if chance(0.12) {
		if t.ZeroStart = len(t.Hidden) == 0; !t.ZeroStart {
			t.InitScale = between(0.1, 4)
		}
	}
	weights := (t.Inputs + max(1, len(t.Hidden)-1)*width) * width
	t.Steps = max(20, min(t.Steps, maxWork/(t.Batch*weights)))
	if t.Order != whole && t.isJudgedWithoutNoise() {
		// Else the best rate would be one too low to fit the noise, which says nothing of a step rule.
		t.Samples = max(t.Samples, t.Steps*t.Batch/3)
	}
	return t
}

// isJudgedWithoutNoise is true where the labels' noise would hide the progress in the training loss.
func (t *Task) isJudgedWithoutNoise() bool {
	return t.Data == heavyTails || t.Data == counts || t.Data == regression && t.Noise > 1 && t.Order != whole
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
