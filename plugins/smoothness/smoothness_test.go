package smoothness_test

import (
	"math"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/internal/plugintest"
	"github.com/estune/estune/plugins/smoothness"
)

func newRig(t *testing.T, interval int) *plugintest.Rig {
	return plugintest.New(t, plugintest.Must(smoothness.New(smoothness.Settings{Interval: interval})))
}

func probing(curvature float64) chain.Observation {
	return chain.Observation{Probe: chain.Probe{Curvature: curvature, StepNormSq: 1}}
}

func TestLIsTheCurvatureAlongTheUpdate(t *testing.T) {
	// The Hessian [[1, 3], [3, 1]] has the eigenvalues 4 along (1, 1) and −2 along (1, −1).
	gradient := func(x, y float64) (float64, float64) { return x + 3*y, 3*x + y }
	for d, want := range map[[2]float64]float64{{1, 1}: 4, {1e-3, 1e-3}: 4, {5, -5}: 2, {2, 0}: 1} {
		beforeX, beforeY := gradient(7, -2)
		afterX, afterY := gradient(7+d[0], -2+d[1])
		r := newRig(t, 0)
		r.Step(chain.Observation{Probe: chain.Probe{Curvature: (afterX-beforeX)*d[0] + (afterY-beforeY)*d[1], StepNormSq: d[0]*d[0] + d[1]*d[1]}})
		plugintest.Near(t, "L", r.Number(signals.L), want, 1e-9)
	}
}

func TestLIsAMeanOverAboutFiveProbes(t *testing.T) {
	r := newRig(t, 0)
	for _, curvature := range []float64{1, 2, 3, 4, 5} {
		r.Step(probing(curvature))
	}
	for _, useless := range []chain.Probe{{}, {StepNormSq: 1}, {Curvature: 1}, {Curvature: 1e90, StepNormSq: 1e-300}} {
		r.Step(chain.Observation{Probe: useless})
	}
	plugintest.Near(t, "L after five probes", r.Number(signals.L), 3, 1e-12)
	r.Step(probing(13))
	plugintest.Near(t, "L after a sixth", r.Number(signals.L), 5, 1e-12)
}

func TestTheGapBetweenProbesGrowsToTheInterval(t *testing.T) {
	for interval, want := range map[int]int{0: 100, 7: 7} {
		r, last := newRig(t, interval), -1
		var gaps []int
		for k := range 1000 {
			if r.Step(probing(1)).Measure.Has(chain.MeasureProbe) {
				gaps, last = append(gaps, k-last), k
			}
		}
		if !slices.Equal(gaps[:3], []int{3, 3, 6}) || !slices.IsSorted(gaps) || slices.Max(gaps) != want || len(r.Events) > 0 {
			t.Errorf("interval %d: the gaps are %v, and the events %v", interval, gaps, r.Events)
		}
	}
}

func TestOnlyALoopThatNeverProbesIsToldAndOnlyOnce(t *testing.T) {
	for first, want := range map[float64]int{0: 1, 3: 0} {
		r := newRig(t, 0)
		r.Step(probing(first))
		if r.Repeat(200, chain.Observation{}); r.Events[chain.EventUnavailable] != want || math.IsNaN(r.Number(signals.L)) != (want == 1) {
			t.Errorf("after a probe of %g, L is %g and the events %v", first, r.Number(signals.L), r.Events)
		}
	}
}

func TestLGoesBackWithTheWeights(t *testing.T) {
	for _, kept := range []chain.Value{chain.Known(3), {}} {
		r := newRig(t, 0)
		r.Keep(probing(kept.Or(0)))
		r.GoBack(probing(1000))
		if r.Step(chain.Observation{}); r.Last().Signals.Number(signals.L) != kept {
			t.Errorf("L is %g, want %v", r.Number(signals.L), kept)
		}
	}
}

func TestANegativeIntervalIsRefused(t *testing.T) {
	if _, err := smoothness.New(smoothness.Settings{Interval: -1}); err == nil {
		t.Error("it was accepted")
	}
}

func TestAShortRunHasFewProbesAndNoneNearItsEnd(t *testing.T) {
	for length, want := range map[int][]int{40: {1, 4, 7, 14}, 100: {1, 4, 7, 14, 32}} {
		r, o := newRig(t, 0), chain.Observation{}
		var probed []int
		for k := range length {
			o.BatchSize, o.Budget = 1, int64(length)
			isAsked := r.Step(o).Measure.Has(chain.MeasureProbe)
			if o.Probe = (chain.Probe{}); isAsked {
				o, probed = probing(1), append(probed, k+1)
			}
		}
		if !slices.Equal(probed, want) {
			t.Errorf("a run of %d steps probes %v; want %v", length, probed, want)
		}
	}
}
