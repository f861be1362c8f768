// Command plainloop fits a logistic regression by hand-written SGD, with no framework and no learning rate.
// It writes its log to standard error: `go run ./cmd/examples/plainloop 2> run.jsonl`, then `estune report run.jsonl`.
package main

import (
	"fmt"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"os"

	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/adapters/recipe"
)

const features = 20

// sample has the label +1 or −1.
type sample struct {
	x     [features]float64
	label float64
}

// loss returns the sample's loss at the weights, and adds share times its gradient to grad.
func (s *sample) loss(weights, grad []float64, share float64) float64 {
	var margin float64
	for j, x := range s.x {
		margin += s.label * weights[j] * x
	}
	slope := -s.label / (1 + math.Exp(margin))
	for j, x := range s.x {
		grad[j] += share * slope * x
	}
	return max(0, -margin) + math.Log1p(math.Exp(-math.Abs(margin)))
}

// meanLoss also adds the mean gradient to grad.
func meanLoss(batch []sample, weights, grad []float64) (loss float64) {
	share := 1 / float64(len(batch))
	for i := range batch {
		loss += share * batch[i].loss(weights, grad, share)
	}
	return loss
}

// draw returns fresh samples whose labels follow the logistic model with the true weights.
func draw(rng *rand.Rand, truth []float64, n int) []sample {
	batch := make([]sample, n)
	for i := range batch {
		var logit float64
		for j := range features {
			batch[i].x[j] = rng.NormFloat64()
			logit += truth[j] * batch[i].x[j]
		}
		batch[i].label = math.Copysign(1, 1/(1+math.Exp(-logit))-rng.Float64())
	}
	return batch
}

func train(next func(n int) []sample, logTo io.Writer) ([]float64, error) {
	logger := zerolog.New(logTo)
	tuner, err := loop.New(loop.Options[float64]{BatchSize: 16, Budget: 50_000, Averages: true, Chain: recipe.Options{Logger: &logger}})
	if err != nil {
		return nil, err
	}
	defer tuner.Close()

	weights, grad := make([]float64, features), make([]float64, features)
	for !tuner.Done() {
		batch := next(tuner.BatchSize())
		var loss float64
		for i := range batch {
			clear(grad)
			loss += batch[i].loss(weights, grad, 1) / float64(len(batch))
			tuner.AddSample(grad)
		}
		mean, decision, err := tuner.Step(loop.Report[float64]{
			Loss: loss, Weights: weights,
			GradientAt: func(grad, weights []float64) error {
				meanLoss(batch, weights, grad)
				return nil
			},
			LossAt: func(weights []float64) (float64, error) {
				return meanLoss(batch, weights, make([]float64, features)), nil
			},
		})
		if err != nil {
			return nil, err
		}
		if decision.Skip {
			continue
		}
		for j, g := range mean {
			weights[j] -= decision.StepSize * g
		}
		if err := tuner.Average(weights); err != nil {
			return nil, err
		}
	}
	return weights, tuner.Chain().Err()
}

// run returns the test loss of the trained weights and that of the true ones.
func run(logTo io.Writer) (trained, best float64, err error) {
	rng := rand.New(rand.NewPCG(1, 2))
	truth := make([]float64, features)
	for j := range truth {
		truth[j] = rng.NormFloat64()
	}
	weights, err := train(func(n int) []sample { return draw(rng, truth, n) }, logTo)
	if err != nil {
		return 0, 0, err
	}
	test, unused := draw(rng, truth, 10_000), make([]float64, features)
	return meanLoss(test, weights, unused), meanLoss(test, truth, unused), nil
}

func main() {
	trained, best, err := run(os.Stderr)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("test loss %.4f; with the true weights %.4f\n", trained, best)
}
