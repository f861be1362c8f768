package gomlx_test

import (
	"math"
	"testing"

	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/pkg/chain"
)

func TestAnAveragedUpdateFollowsItsFormulas(t *testing.T) {
	const rate, push, fade = 0.05, 0.3, 0.2
	scheduler := plugin{chain.Spec{Name: "averaging", Role: chain.StepScheduler}, func(_ *chain.Input, out *chain.Output) {
		out.StepSize, out.Average = chain.Known(rate), chain.Average{Push: push, Fade: fade}
	}}
	for name, opt := range map[string]optimizer.Interface{
		"sgd": sgd(), "momentum": estune.Momentum{Beta: 0.9}, "adam": optimizer.Adam().Epsilon(1e-8).Done(),
	} {
		options, _ := recorded(t, scheduler)
		trainer := newTrainer(linear, opt, options)
		want, lead, second := start(), make([]float64, 3), make([]float64, 3)
		for k := range 6 {
			batch := draw(uint64(k), 8)
			step(t, trainer, batch)
			for j, g := range batch.gradient(want) {
				if second[j] = 0.999*second[j] + 0.001*g*g; name == "adam" {
					g /= math.Sqrt(second[j]/(1-math.Pow(0.999, float64(k+1)))) + 1e-8
				}
				want[j], lead[j] = want[j]+push*lead[j]-rate*g, (1-fade)*(lead[j]-rate*g)
			}
		}
		for j, got := range weightsOf(trainer.Store()) {
			near(t, name, got, want[j], 1e-6)
		}
	}
}
