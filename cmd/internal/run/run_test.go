package run

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/tensors"

	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/sampler"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/signals"
)

func TestTheDefaultRun(t *testing.T) {
	if testing.Short() {
		t.Skip("trains for some seconds")
	}
	t.Chdir(t.TempDir())
	summary := mustTrain(t, Options{})
	if accuracy := summary.TestAccuracy.Or(0); accuracy < 0.8 {
		t.Errorf("the test accuracy is %g", accuracy)
	}
	if settings := summary.task.Settings; summary.LargestBatch <= settings.Batch || summary.Samples != summary.task.budget() {
		t.Errorf("the batch went from %d to %d, over %d samples", settings.Batch, summary.LargestBatch, summary.Samples)
	}
	var complete int64
	eachStep(t, summary, func(step *runlog.Step) {
		if limit := step.Signals.Number(signals.StepCap).Or(math.Inf(1)); step.Decision.StepSize > limit {
			t.Errorf("step %d is %g, above its cap %g", step.Step+1, step.Decision.StepSize, limit)
		}
		for _, signal := range []chain.Number{signals.L, signals.A, signals.B, signals.C, signals.NoiseScale, signals.StepCap} {
			if !step.Signals.Number(signal).IsKnown() {
				return
			}
		}
		if step.Signals.Label(signals.Regime) != "" {
			complete++
		}
	})
	if complete < summary.Updates/2 {
		t.Errorf("only %d of %d steps have every signal", complete, summary.Updates)
	}
}

func TestEveryModelOptimizerAndSamplerLearns(t *testing.T) {
	pictures := tinyData(t, 1)
	for _, s := range []Settings{
		{Model: linear, Data: pictures, Optimizer: sgd, Sampler: sampler.Independent},
		{Model: mlp, Width: 16, Data: pictures, Optimizer: adamw, Sampler: sampler.Replacement},
		{Model: cnn, Width: 4, Data: pictures, Optimizer: momentum, Sampler: sampler.TauNice},
		{Model: resnet18, Width: 2, Data: pictures},
		{Model: transformer, Width: 8, Batch: 2, Sampler: sampler.Independent},
	} {
		s.Steps = 100
		summary := mustTrain(t, Options{Settings: s, Out: t.TempDir()})
		if uniform := math.Log(float64(summary.task.Data.Classes)); !(summary.TrainLoss.Or(uniform) < 0.85*uniform) {
			t.Errorf("%s ends at the loss %v, and a uniform guess has %g", s.Model, summary.TrainLoss, uniform)
		}
	}
}

func TestOwnRateFollowsItsSchedule(t *testing.T) {
	s := tinySettings(t)
	s.Rate, s.Schedule, s.FixedBatch = "1e-3", schedule.Harmonic, true
	summary := mustTrain(t, Options{Settings: s, Out: t.TempDir()})
	eachStep(t, summary, func(step *runlog.Step) {
		want := 1e-3 / float64(step.Step+1)
		if got := step.Decision.StepSize; got > want*1.0001 || step.Step > 30 && got < want*0.9999 {
			t.Errorf("step %d is %g, want %g", step.Step+1, got, want)
		}
	})
	if summary.Updates != 60 {
		t.Errorf("a fixed batch made %d updates", summary.Updates)
	}
}

func TestDefaultsSuitTheData(t *testing.T) {
	pictures, _ := data.FashionSample()
	text, _ := data.TextSample()
	settle := func(s Settings, set *data.Set, accelerated bool) Settings {
		check(t, s.fillDefaults(set, accelerated))
		return s
	}
	if s := settle(Settings{}, text, false); s.Model != transformer || s.Optimizer != adamw {
		t.Errorf("a text gets %+v", s)
	}
	if s := settle(Settings{Epochs: 2.5, Batch: 300}, pictures, false); s.Steps != 34 {
		t.Errorf("2.5 epochs of 4,000 take %d batches of 300", s.Steps)
	}
	if s := settle(Settings{Model: resnet18}, pictures, true); s.Batch != 128 || s.Steps*s.Batch != 40*4000 {
		t.Errorf("an accelerator gets %+v", s)
	}
}

func TestGradientsThatOverflowNeverReachTheWeights(t *testing.T) {
	unguarded := filepath.Join(t.TempDir(), "estune.yaml")
	check(t, os.WriteFile(unguarded, []byte("mode: monitor\n"), 0o644))
	s := tinySettings(t)
	s.Rate, s.Config, s.Steps = "1e30", unguarded, 500
	short := s
	short.Steps = 20
	_, err := Train(t.Context(), Options{Settings: short, Out: t.TempDir()})
	wantError(t, err, "the final loss is not finite")

	var progress bytes.Buffer
	out := t.TempDir()
	_, err = Train(t.Context(), Options{Settings: s, Out: out, Progress: &progress, CheckpointEvery: 1})
	wantError(t, err, "not finite", "--lr auto")
	if strings.Count(progress.String(), "was skipped") != 1 || strings.Count(progress.String(), "many steps are being skipped") != 1 {
		t.Errorf("the progress is %q", progress.String())
	}
	variables := finalVariables(t, out)
	for path, v := range variables {
		if strings.HasPrefix(path, "/model/") && v.value.DType() == dtypes.Float32 {
			for _, x := range tensors.MustCopyFlatData[float32](v.value) {
				if math.IsNaN(float64(x)) || math.IsInf(float64(x), 0) {
					t.Fatalf("%s holds %g", path, x)
				}
			}
		}
	}
	if len(variables) == 0 {
		t.Error("no weights were saved")
	}
}
