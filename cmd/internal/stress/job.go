package stress

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/reduce"
)

// job is one run of a task: its weights, and the batch in hand.
type job struct {
	task             *Task
	problem, earlier *problem
	net              *network
	weights, grad    []float32
	random           *rand.Rand
	// start is the figure to minimise, before any training.
	start float64

	queue                       []int
	inputs, targets, outputGrad matrix
	// The batch's loss is multiplied by scale, after shift has been added.
	scale, shift float64
}

// newJobs prepares a task's data once, for any number of runs one after another.
func newJobs(t *Task) func() *job {
	first := job{task: t, problem: newProblem(t, 0)}
	if first.earlier = first.problem; t.Change == newTargets {
		first.earlier = newProblem(t, 1)
	}
	first.net = newNetwork(t, first.problem.inputs.Cols, first.problem.outputs)
	first.weights = first.net.start(rand.New(rand.NewPCG(t.Seed, 10)))
	for i := range first.weights {
		if first.weights[i] *= float32(cmp.Or(t.InitScale, 1)); t.ZeroStart {
			first.weights[i] = 0
		}
	}
	first.start = first.figure()
	return func() *job {
		j := first
		j.weights, j.grad, j.random = slices.Clone(j.weights), make([]float32, j.net.size), rand.New(rand.NewPCG(t.Seed, 11))
		return &j
	}
}

// maxJudged bounds the samples behind a figure.
const maxJudged = 4000

// figure is what the task asks to minimise. It is infinite if the weights have diverged.
func (j *job) figure() (mean float64) {
	p := j.problem
	count, scratch := min(p.inputs.Rows, maxJudged), make([]float32, p.outputs)
	for i := range count {
		// One sample at a time keeps the matrix products off other threads.
		outputs := j.net.forward(j.weights, matrix{Rows: 1, Cols: p.inputs.Cols, Stride: p.inputs.Cols, Data: row(p.inputs, i)})
		mean += p.judge(outputs.Data, row(p.truth, i), scratch) / float64(count)
	}
	if !chain.IsFinite(mean) {
		return math.Inf(1)
	}
	return mean
}

// draw takes the batch of a step, and returns its loss with the gradient in grad.
func (j *job) draw(step, size int) float64 {
	t, p, done := j.task, j.problem, float64(step)/float64(j.task.Steps)
	if done < changeAt {
		p = j.earlier
	}
	j.inputs, j.targets = reshaped(j.inputs, size, p.inputs.Cols), reshaped(j.targets, size, p.targets.Cols)
	for i := range size {
		sample := j.nextSample(p)
		copy(row(j.inputs, i), row(p.inputs, sample))
		copy(row(j.targets, i), row(p.targets, sample))
	}
	if t.Data == bandit {
		j.act()
	}
	j.scale, j.shift = t.lossScale(), t.Offset+t.BatchTerm*j.random.NormFloat64()/math.Sqrt(float64(size))
	switch {
	case t.Change == rising:
		j.shift += 3 * j.start * done
	case done >= changeAt:
		j.scale *= cmp.Or(map[change]float64{scaleUp: 10, scaleDown: 0.1}[t.Change], 1)
		j.shift += j.start * map[change]float64{offsetUp: 10, offsetDown: -10}[t.Change]
	}
	return j.evaluate(j.grad, j.weights)
}

func (j *job) nextSample(p *problem) int {
	if len(j.queue) == 0 {
		j.queue = j.random.Perm(p.inputs.Rows)
		if j.task.Order == sorted {
			slices.SortStableFunc(j.queue, func(a, b int) int { return cmp.Compare(row(p.targets, a)[0], row(p.targets, b)[0]) })
		}
	}
	sample := j.queue[0]
	j.queue = j.queue[1:]
	return sample
}

// act turns each sample's payoffs into an action that the policy draws, and its advantage over the batch.
func (j *job) act() {
	logits := j.net.forward(j.weights, j.inputs)
	policy, rewards := make([]float32, logits.Cols), make([]float32, logits.Rows)
	for i := range rewards {
		softmax(row(logits, i), policy)
		action := 0
		for left := j.random.Float32() - policy[0]; left > 0 && action < len(policy)-1; left -= policy[action] {
			action++
		}
		rewards[i] = row(j.targets, i)[action] + float32(j.task.Noise*j.random.NormFloat64())
		row(j.targets, i)[0] = float32(action)
	}
	standardize(rewards)
	for i, advantage := range rewards {
		row(j.targets, i)[1] = advantage
	}
}

// evaluate returns the batch's loss at any weights, and writes its gradient unless grad is nil.
func (j *job) evaluate(grad, weights []float32) float64 {
	outputs := j.net.forward(weights, j.inputs)
	j.outputGrad = reshaped(j.outputGrad, outputs.Rows, outputs.Cols)
	loss, samples := j.shift, float64(outputs.Rows)
	for i := range outputs.Rows {
		loss += j.problem.loss(row(outputs, i), row(j.targets, i), row(j.outputGrad, i)) / samples
	}
	if grad != nil {
		j.net.backward(weights, grad, j.outputGrad)
		factor := j.scale / samples
		if clip := j.task.Clip; clip > 0 {
			factor *= min(1, clip*samples/math.Sqrt(reduce.GradNormSq(grad, nil)))
		}
		for i := range grad {
			grad[i] *= float32(factor)
		}
	}
	return j.scale * loss
}
