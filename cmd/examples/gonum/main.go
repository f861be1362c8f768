// Command gonum trains a small network with gonum's matrices and a hand-written Adam, and no learning rate. The batch
// grows by whole micro-batches, whose gradients also give the noise.
package main

import (
	"fmt"
	"log"
	"math"
	"math/rand/v2"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/pkg/chain"
)

const (
	microBatch = 16
	labelNoise = 0.1
	// floor is the loss that the labels' noise leaves to a perfect model.
	floor = labelNoise * labelNoise / 2
)

// draw returns n noisy samples of sin(a)·cos(b).
func draw(rng *rand.Rand, n int) (x, y *mat.Dense) {
	x, y = mat.NewDense(n, inputs, nil), mat.NewDense(n, 1, nil)
	for i := range n {
		a, b := 4*rng.Float64()-2, 4*rng.Float64()-2
		x.SetRow(i, []float64{a, b, 1})
		y.Set(i, 0, math.Sin(a)*math.Cos(b)+labelNoise*rng.NormFloat64())
	}
	return x, y
}

// train returns the test loss.
func train() (float64, error) {
	rng := rand.New(rand.NewPCG(1, 2))
	weights, grad := make([]float64, parameters), make([]float64, parameters)
	for j := range weights {
		weights[j] = 0.3 * rng.NormFloat64()
	}
	var optimizer adam
	tuner, err := loop.New(loop.Options[float64]{
		BatchSize: 2 * microBatch, Budget: 100_000,
		Optimizer: chain.Optimizer{Momentum: beta1, Dampening: beta1}, Metric: optimizer.metric,
	})
	if err != nil {
		return 0, err
	}
	defer tuner.Close()

	for !tuner.Done() {
		losses := make([]float64, tuner.BatchSize()/microBatch)
		x, y := draw(rng, len(losses)*microBatch)
		rows := func(m *mat.Dense, i int) *mat.Dense {
			return m.Slice(i*microBatch, (i+1)*microBatch, 0, m.RawMatrix().Cols).(*mat.Dense)
		}
		for i := range losses {
			losses[i] = lossAndGradient(grad, weights, rows(x, i), rows(y, i))
			tuner.AddMean(grad, microBatch)
		}
		mean, decision, err := tuner.Step(loop.Report[float64]{
			Loss: floats.Sum(losses) / float64(len(losses)), Weights: weights,
			GradientAt: func(grad, weights []float64) error {
				lossAndGradient(grad, weights, x, y)
				return nil
			},
		})
		if err != nil {
			return 0, err
		}
		if !decision.Skip {
			optimizer.update(weights, mean, decision.StepSize)
		}
	}
	x, y := draw(rng, 10_000)
	return lossAndGradient(grad, weights, x, y), tuner.Chain().Err()
}

func main() {
	loss, err := train()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("test loss %.5f; the labels' noise alone gives %.5f\n", loss, floor)
}
