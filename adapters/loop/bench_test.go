package loop_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/estune/estune/adapters/loop"
)

// logistic is a regression written as plainly as Go allows, so its gradient is about as cheap as one can be.
type logistic struct {
	weights, buffer []float32
}

func (l *logistic) addGradient(grad, weights, row []float32, share float32) (loss float64) {
	var margin float32
	for j, x := range row {
		margin += weights[j] * x
	}
	slope := -share / float32(1+math.Exp(float64(margin)))
	for j, x := range row {
		grad[j] += slope * x
	}
	return float64(share) * math.Log1p(math.Exp(-float64(margin)))
}

func (l *logistic) meanGradient(grad, weights []float32, batch [][]float32) (loss float64) {
	clear(grad)
	for _, row := range batch {
		loss += l.addGradient(grad, weights, row, 1/float32(len(batch)))
	}
	return loss
}

func (l *logistic) descend(grad []float32, step float64) {
	for j, g := range grad {
		l.weights[j] -= float32(step) * g
	}
}

// BenchmarkOverhead times whole runs beside the same loop without a Tuner, in turns. In "batch" the loop reports its
// mean gradient, and in "samples" each sample's.
func BenchmarkOverhead(b *testing.B) {
	const size, steps, turn = 32, 2000, 50
	for _, width := range []int{20, 1000, 100_000} {
		b.Run(fmt.Sprint(width, "-weights"), func(b *testing.B) {
			random, flat := rand.New(rand.NewPCG(1, 1)), make([]float32, 4*size*width)
			for i := range flat {
				flat[i] = float32(random.NormFloat64() + 1/math.Sqrt(float64(width)))
			}
			batches := slices.Collect(slices.Chunk(slices.Collect(slices.Chunk(flat, width)), size))
			seconds, contestants := map[string]float64{}, map[string]func([][]float32){}
			for _, form := range []string{"plain", "batch", "samples"} {
				contestants[form] = contestant(b, form, width, size*steps)
			}
			for first := 0; first < steps; first += turn {
				for form, step := range contestants {
					began := time.Now()
					for k := first; k < first+turn; k++ {
						step(batches[k%len(batches)])
					}
					seconds[form] += time.Since(began).Seconds()
				}
			}
			b.ReportMetric(seconds["plain"]/steps*1e6, "plain-µs")
			b.ReportMetric(seconds["batch"]/seconds["plain"], "batch")
			b.ReportMetric(seconds["samples"]/seconds["plain"], "samples")
			b.ReportMetric(0, "ns/op")
		})
	}
}

func contestant(b *testing.B, form string, width int, budget int64) func([][]float32) {
	l := &logistic{weights: make([]float32, width), buffer: make([]float32, width)}
	if form == "plain" {
		return func(batch [][]float32) {
			l.meanGradient(l.buffer, l.weights, batch)
			l.descend(l.buffer, 1/float64(width))
		}
	}
	tuner, err := loop.New(loop.Options[float32]{Budget: budget})
	if err != nil {
		b.Fatal(err)
	}
	return func(batch [][]float32) {
		report := loop.Report[float32]{Weights: l.weights, GradientAt: func(grad, weights []float32) error {
			l.meanGradient(grad, weights, batch)
			return nil
		}}
		if form == "batch" {
			report.Loss, report.Grad, report.BatchSize = l.meanGradient(l.buffer, l.weights, batch), l.buffer, len(batch)
		} else {
			for i := range batch {
				report.Loss += l.meanGradient(l.buffer, l.weights, batch[i:i+1]) / float64(len(batch))
				tuner.AddSample(l.buffer)
			}
		}
		grad, decision, err := tuner.Step(report)
		if err != nil {
			b.Fatal(err)
		}
		l.descend(grad, decision.StepSize)
	}
}
