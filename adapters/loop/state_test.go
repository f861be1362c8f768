package loop_test

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/pkg/chain"
)

func TestResumingInMidBatchChangesNothing(t *testing.T) {
	withMetric := standard()
	withMetric.Metric = func(p, grad []float64) {
		for j, g := range grad {
			p[j] = 1 + g*g/100
		}
	}
	for _, o := range []options{standard(), withMetric} {
		var ends [][]float64
		for _, interrupt := range []bool{false, true} {
			tr := newTrainer(t, o)
			step := 0
			tr.hand = func(tr *trainer, r *report) {
				cut := step % 5
				tr.tuner.AddSamples(r.Samples[:cut], nil)
				r.Samples = r.Samples[cut:]
				if step++; interrupt && (step < 20 || step%13 == 0) {
					saved, err := tr.tuner.Save()
					must(t, err)
					tr.tuner, _ = newTuner(t, o)
					must(t, tr.tuner.Restore(saved))
				}
			}
			ends = append(ends, tr.run(t).X)
		}
		if !slices.Equal(ends[0], ends[1]) {
			t.Errorf("unbroken the run ends at %v, and resumed at %v", ends[0], ends[1])
		}
	}
}

func TestDamagedStateIsRefused(t *testing.T) {
	tr := newTrainer(t, standard())
	tr.step(t)
	saved, err := tr.tuner.Save()
	must(t, err)
	tr.step(t)
	flipped := bytes.Clone(saved)
	flipped[len(saved)-20] ^= 1
	cases := map[string]string{
		string(flipped): "damaged", `{"format":1}`: "not the saved state",
		strings.Replace(string(saved), "\n\x01", "\n\x02", 1): "has format 2",
	}
	for cut := 0; cut < len(saved); cut += 1 + cut/10 {
		cases[string(saved[:cut])] = "cut off"
	}
	for data, want := range cases {
		if err := tr.tuner.Restore([]byte(data)); err == nil || !strings.Contains(err.Error(), want) || tr.tuner.Chain().Steps() != 2 {
			t.Errorf("%d bytes: error %v, want %q", len(data), err, want)
		}
	}
	single, _ := loop.New(loop.Options[float32]{})
	if err := single.Restore(saved); err == nil || !strings.Contains(err.Error(), "saved for float64") {
		t.Errorf("another type: %v", err)
	}
	if must(t, tr.tuner.Restore(saved)); tr.tuner.Chain().Steps() != 1 {
		t.Error("the whole state did not load")
	}
}

// The file was saved after a step from the weights (1, 2), with the sample (4, 0) of the next batch added.
func TestStateOfFormat1StillLoads(t *testing.T) {
	tu, seen := measuring(t, options{}, chain.MeasureDistance)
	saved, err := os.ReadFile("testdata/format1.state")
	must(t, err)
	must(t, tu.Restore(saved))
	grad, _, err := tu.Step(report{Weights: []float64{4, 6}, Samples: [][]float64{{0, 2}}})
	if err != nil || !slices.Equal(grad, []float64{2, 1}) || seen.last().Observation.DistanceSq != chain.Known(25) {
		t.Error(grad, seen.last().Observation, err)
	}
}
