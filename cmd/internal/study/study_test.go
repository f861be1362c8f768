package study

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gomlx/gomlx/core/tensors"
	"gonum.org/v1/gonum/floats"

	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/cmd/internal/run"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/sampler"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

const tinyCount = 24

// tinyData writes random 4×4 pictures of three classes in MNIST's layout.
func tinyData(t *testing.T) string {
	folder, pixels := t.TempDir(), make([]byte, tinyCount*16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pixels)
	images := append([]byte{0, 0, 8, 3, 0, 0, 0, tinyCount, 0, 0, 0, 4, 0, 0, 0, 4}, pixels...)
	labels := append([]byte{0, 0, 8, 1, 0, 0, 0, tinyCount}, strings.Repeat("\x00\x01\x02", tinyCount/3)...)
	for _, split := range []string{"train", "t10k"} {
		check(t, os.WriteFile(filepath.Join(folder, split+"-images-idx3-ubyte"), images, 0o644))
		check(t, os.WriteFile(filepath.Join(folder, split+"-labels-idx1-ubyte"), labels, 0o644))
	}
	return folder
}

// softmaxRegression returns the linear model's loss, ‖∇f‖² and mean ‖∇fᵢ‖², in plain float64.
func softmaxRegression(task *run.Task) (loss, fullNormSq, sampleNormSq float64) {
	values := func(name string) []float32 {
		return tensors.MustCopyFlatData[float32](task.Store.GetVariable("/model/output/" + name).MustValue())
	}
	images, weights := task.Data.Train.(*data.Images), append(values("weights"), values("biases")...)
	full := make([]float64, len(weights))
	for i, label := range images.Labels {
		x := slices.Concat(images.Inputs()[i*16:][:16], []float32{1})
		logits, gradient := make([]float64, 3), make([]float64, len(weights))
		for k, w := range weights {
			logits[k%3] += float64(w) * float64(x[k/3])
		}
		floats.AddConst(-floats.LogSumExp(logits), logits)
		for k := range gradient {
			if gradient[k] = math.Exp(logits[k%3]) * float64(x[k/3]); k%3 == int(label) {
				gradient[k] -= float64(x[k/3])
			}
		}
		floats.AddScaled(full, 1.0/tinyCount, gradient)
		loss, sampleNormSq = loss-logits[label]/tinyCount, sampleNormSq+floats.Dot(gradient, gradient)/tinyCount
	}
	return loss, floats.Dot(full, full), sampleNormSq
}

func TestMeasurementsMatchTheFormulas(t *testing.T) {
	const n, tau = tinyCount, 8.0
	for _, kind := range sampler.Kinds() {
		settings := run.Settings{Model: "linear", Data: tinyData(t), Sampler: kind, Batch: tau, Steps: 2}
		var got, want es.Row
		_, err := run.Train(t.Context(), run.Options{Settings: settings, Out: t.TempDir(), Observe: func(ctx context.Context, m run.Moment) error {
			if m.Step != 2 {
				return nil
			}
			meter, err := newMeter(m.Task)
			check(t, err)
			loss, full, each := softmaxRegression(m.Task)
			variance := map[sampler.Kind]float64{
				sampler.Normal: (each - full) / tau * (n - tau) / (n - 1), sampler.TauNice: (each - full) / tau * (n - tau) / (n - 1),
				sampler.Replacement: (each - full) / tau, sampler.Independent: each / tau * (1 - tau/n),
			}[kind]
			want = es.Row{Loss: loss, FullGradNormSq: full, Moment: full + variance}
			got, err = meter.measure(ctx, 2000, 1)
			return err
		}})
		check(t, err)
		if math.Abs(got.Loss/want.Loss-1) > 1e-5 || math.Abs(got.FullGradNormSq/want.FullGradNormSq-1) > 1e-5 || math.Abs(got.Moment/want.Moment-1) > 0.04 {
			t.Errorf("%s: got %+v, want %+v", kind, got, want)
		}
	}
}

func events(t *testing.T, folder, names string) []string {
	log, err := os.ReadFile(filepath.Join(folder, run.LogFile))
	check(t, err)
	return regexp.MustCompile(`"event":"(`+names+`)".*`).FindAllString(regexp.MustCompile(`,"time":"[^"]*"`).ReplaceAllString(string(log), ""), -1)
}

func TestMeasuringDoesNotDisturbTraining(t *testing.T) {
	settings := run.Settings{Model: "resnet18", Width: 1, Data: tinyData(t), Batch: 12, Steps: 6}
	plain, measured := t.TempDir(), t.TempDir()
	for out, observe := range map[string]func(context.Context, run.Moment) error{
		plain: nil, measured: (&recorder{design: Design{Measurements: 3, Draws: 1}}).observe,
	} {
		_, err := run.Train(t.Context(), run.Options{Settings: settings, Out: out, Observe: observe})
		check(t, err)
	}
	// An evaluation reads the batch-norm averages.
	if got, want := events(t, measured, "step|eval"), events(t, plain, "step|eval"); len(want) < 7 || !reflect.DeepEqual(got, want) {
		t.Errorf("got\n%v\nwant\n%v", got, want)
	}
	if got := len(events(t, measured, "measurement")); got != 4 {
		t.Errorf("%d measurements", got)
	}
}

// impatient is a context that ends once it has been asked a number of times.
type impatient struct {
	context.Context
	left int
}

func (c *impatient) Err() error {
	if c.left--; c.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestAnInterruptedStudyEndsAsAnUnbrokenOne(t *testing.T) {
	o := Options{Settings: run.Settings{Model: "linear", Data: tinyData(t), Batch: 4, Epochs: 4}, Design: Design{12, 3, 2}, Out: t.TempDir()}
	want, err := Run(t.Context(), o)
	check(t, err)
	if _, err := Run(t.Context(), o); err == nil || !strings.Contains(err.Error(), "already holds") {
		t.Errorf("a second start gave %v", err)
	}

	o.Out = t.TempDir()
	for _, patience := range []int{2, 50, 123} {
		_, err = Run(&impatient{t.Context(), patience}, o)
		if !errors.Is(err, run.ErrInterrupted) || !strings.HasSuffix(err.Error(), "--out "+o.Out) {
			t.Fatalf("got %v", err)
		}
		o = Options{Out: o.Out, Resume: true}
	}
	got, err := Run(t.Context(), o)
	check(t, err)
	for _, kind := range got.Samplers {
		if a, b := filepath.Join(got.Folder, string(kind)), filepath.Join(want.Folder, string(kind)); !reflect.DeepEqual(events(t, a, "measurement"), events(t, b, "measurement")) {
			t.Errorf("the measurements under %s differ", kind)
		}
	}
	if got.Folder = want.Folder; !reflect.DeepEqual(got, want) {
		t.Errorf("got\n%v\nwant\n%v", got, want)
	}
}
