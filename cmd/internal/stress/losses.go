package stress

import (
	"math"
	"slices"
)

// lossFn returns one sample's loss, and writes its gradient with respect to the outputs.
type lossFn func(outputs, target, grad []float32) float64

func squared(outputs, target, grad []float32) float64 {
	miss := outputs[0] - target[0]
	grad[0] = 2 * miss
	return float64(miss * miss)
}

func logistic(outputs, target, grad []float32) float64 {
	z, y := float64(outputs[0]), float64(target[0])
	grad[0] = float32(1/(1+math.Exp(-z)) - y)
	return max(z, 0) - z*y + math.Log1p(math.Exp(-math.Abs(z)))
}

// poisson's target is a count and the logarithm of its exposure. As in PyTorch, the loss leaves out ln(count!).
func poisson(outputs, target, grad []float32) float64 {
	logRate, count := float64(outputs[0]+target[1]), float64(target[0])
	grad[0] = float32(math.Exp(logRate) - count)
	return math.Exp(logRate) - count*logRate
}

// crossEntropy's target is a class and a weight. With an action and its advantage, this is the policy gradient.
func crossEntropy(outputs, target, grad []float32) float64 {
	class, weight := int(target[0]), target[1]
	logSum := softmax(outputs, grad)
	grad[class]--
	for i := range grad {
		grad[i] *= weight
	}
	return float64(weight) * (logSum - float64(outputs[class]))
}

// regret is what a policy's mean payoff lacks of the best action's. It is only for judging, and has no gradient.
func regret(outputs, payoffs, policy []float32) float64 {
	softmax(outputs, policy)
	lack := float64(slices.Max(payoffs))
	for i, p := range policy {
		lack -= float64(p * payoffs[i])
	}
	return lack
}

// softmax writes the probabilities, and returns ln Σ exp(logit).
func softmax(logits, probabilities []float32) float64 {
	top, sum := slices.Max(logits), 0.0
	for i, z := range logits {
		e := math.Exp(float64(z - top))
		probabilities[i], sum = float32(e), sum+e
	}
	for i := range probabilities {
		probabilities[i] /= float32(sum)
	}
	return float64(top) + math.Log(sum)
}
