package loop_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
)

type (
	tuner   = loop.Tuner[float64]
	options = loop.Options[float64]
	report  = loop.Report[float64]
)

// recorder is a sink that keeps what the chain saw.
type recorder struct {
	steps  []chain.Input
	events []chain.Event
}

func (*recorder) Spec() chain.Spec { return chain.Spec{Name: "recorder", Role: chain.Sink} }

func (r *recorder) Step(in *chain.Input, _ *chain.Output) error {
	step := chain.Input{Step: in.Step, Observation: in.Observation, Noise: in.Noise, Decision: in.Decision}
	for reading := range in.Signals.All() {
		step.Signals.Put(reading)
	}
	r.steps, r.events = append(r.steps, step), append(r.events, in.Events...)
	return nil
}

func (r *recorder) last() *chain.Input { return &r.steps[len(r.steps)-1] }

func (r *recorder) messages(event string) (messages []string) {
	for _, e := range r.events {
		if e.Name == event {
			messages = append(messages, e.Message)
		}
	}
	return messages
}

// asker is a monitor that asks for the same measurements on every step.
type asker chain.Measure

func (a asker) Spec() chain.Spec {
	return chain.Spec{Name: "asker", Role: chain.Monitor, FirstMeasure: chain.Measure(a)}
}

func (a asker) Step(_ *chain.Input, out *chain.Output) error {
	out.Measure = chain.Measure(a)
	return nil
}

func newTuner(t testing.TB, o options, extra ...chain.Plugin) (*tuner, *recorder) {
	t.Helper()
	seen := &recorder{}
	o.Chain.Extra = append([]chain.Plugin{seen}, extra...)
	tu, err := loop.New(o)
	must(t, err)
	return tu, seen
}

// measuring returns a tuner whose chain only asks for measurements.
func measuring(t testing.TB, o options, m chain.Measure) (*tuner, *recorder) {
	o.Chain.Builtins = []string{}
	return newTuner(t, o, asker(m))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func near(t testing.TB, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got-want) <= tolerance*math.Abs(want)) {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

func nearAll(t testing.TB, what string, got, want []float64, tolerance float64) {
	t.Helper()
	for j := range want {
		near(t, what, got[j], want[j], tolerance)
	}
}

func times(factor float64, v []float64) []float64 {
	scaled := slices.Clone(v)
	for j := range scaled {
		scaled[j] *= factor
	}
	return scaled
}

func noise(rng *rand.Rand, rows, width int, mean float64) [][]float64 {
	flat := make([]float64, rows*width)
	for i := range flat {
		flat[i] = mean + rng.NormFloat64()
	}
	return slices.Collect(slices.Chunk(flat, width))
}

func sumOf(rows [][]float64) []float64 {
	sum := make([]float64, len(rows[0]))
	for _, row := range rows {
		for j, x := range row {
			sum[j] += x
		}
	}
	return sum
}

// trainer is SGD on the known-answer problem, with places for a test to step in.
type trainer struct {
	*estest.Problem
	*recorder
	tuner *tuner
	// factor multiplies the loss, and offset is then added to it.
	factor, offset float64
	// hand gives the gradients to the tuner in another way than all at once.
	hand func(tr *trainer, r *report)
	// round is applied to each updated weight.
	round func(float64) float64
}

func newTrainer(t testing.TB, o options) *trainer {
	tr := &trainer{Problem: estest.New(1), factor: 1, hand: func(*trainer, *report) {}, round: func(x float64) float64 { return x }}
	tr.tuner, tr.recorder = newTuner(t, o)
	return tr
}

func standard() options { return options{BatchSize: 16, Budget: 16 * 600} }

func (tr *trainer) step(t testing.TB) chain.Decision {
	t.Helper()
	batch := tr.Draw(tr.tuner.BatchSize())
	loss, _, each := batch.Gradients(tr.X)
	r := report{Loss: tr.factor*loss + tr.offset, Weights: tr.X, GradientAt: func(grad, weights []float64) error {
		_, mean, _ := batch.Gradients(weights)
		copy(grad, times(tr.factor, mean))
		return nil
	}}
	for _, grad := range each {
		r.Samples = append(r.Samples, times(tr.factor, grad))
	}
	tr.hand(tr, &r)
	grad, d, err := tr.tuner.Step(r)
	must(t, err)
	for j := range tr.X {
		if !d.Skip {
			tr.X[j] = tr.round(tr.X[j] - d.StepSize*grad[j])
		}
	}
	return d
}

func (tr *trainer) run(t testing.TB) *trainer {
	t.Helper()
	for !tr.tuner.Done() {
		tr.step(t)
	}
	must(t, tr.tuner.Chain().Err())
	return tr
}

func (tr *trainer) wantConverged(t testing.TB) {
	t.Helper()
	if loss, _ := tr.Exact(); !(loss < 1.2*tr.FStar()) {
		t.Errorf("the loss ended at %v, and its floor is %v", loss, tr.FStar())
	}
}
