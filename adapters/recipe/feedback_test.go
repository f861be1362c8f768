package recipe_test

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// script feeds the default chain 1,000 made-up steps of a run of 4,000: a loss of 1 + 10/√k under a little noise, a
// steady gradient, and weights of norm 10 that travel as √k. edit changes a step.
type script struct {
	mode recipe.Mode
	edit func(k int, o *chain.Observation, noise float64)
}

type played struct {
	auto      []float64
	decisions []chain.Decision
	warnings  string
}

func (s script) play(t *testing.T) (p played) {
	t.Helper()
	c, err := recipe.New(recipe.Options{Mode: s.mode})
	if err != nil {
		t.Fatal(err)
	}
	var warnings strings.Builder
	c.Warnings = &warnings
	random := rand.New(rand.NewPCG(1, 1))
	for k := range 1000 {
		o := chain.Observation{
			Loss: 1 + 10/math.Sqrt(float64(k+10)) + random.NormFloat64()/100, BatchSize: 8, GradNormSq: 10, Budget: 8 * 4000, FixedBatch: true,
			WeightNormSq: chain.Known(100), DistanceSq: chain.Known(float64(k) / 10), OwnStepSize: chain.Known(0.1),
		}
		if noise := random.NormFloat64(); s.edit != nil {
			s.edit(k, &o, noise)
		}
		d, err := c.Step(&o)
		if err != nil || c.Err() != nil {
			t.Fatal(err, c.Err())
		}
		p.auto, p.decisions = append(p.auto, c.Last().Signals.Number(signals.AutoStep).Or(0)), append(p.decisions, d)
	}
	p.warnings = warnings.String()
	return p
}

// TestWhatMovesTheAutomaticStep changes one thing from step 500 on, and compares the step at 700 with the undisturbed one.
func TestWhatMovesTheAutomaticStep(t *testing.T) {
	want := script{}.play(t).auto[700]
	for name, c := range map[string]struct {
		edit        func(since float64, o *chain.Observation, noise float64)
		least, most float64
	}{
		"gradients shrink 1,000-fold": {func(_ float64, o *chain.Observation, _ float64) { o.GradNormSq /= 1e6 }, 0.5, 5},
		"the loss scatters":           {func(_ float64, o *chain.Observation, noise float64) { o.Loss += 100 * noise }, 0.3, 1.1},
		"the weights wander":          {func(s float64, o *chain.Observation, _ float64) { o.DistanceSq = chain.Known(50 + 2*s) }, 0.5, 1.2},
		"the loss drops by a term":    {func(_ float64, o *chain.Observation, _ float64) { o.Loss -= 50 }, 0.8, 1.25},
		"the loss gains a term":       {func(_ float64, o *chain.Observation, _ float64) { o.Loss += 50 }, 0.8, 1.25},
		"the run gets worse":          {func(s float64, o *chain.Observation, _ float64) { o.Loss += s / 200 }, 0, 0.5},
		"the batches come in order":   {func(s float64, o *chain.Observation, _ float64) { o.Loss += math.Sin(s/4) / 2 }, 0, 0.5},
	} {
		got := script{edit: func(k int, o *chain.Observation, noise float64) {
			if k >= 500 {
				c.edit(float64(k-500), o, noise)
			}
		}}.play(t).auto[700]
		if ratio := got / want; !(ratio > c.least && ratio < c.most) {
			t.Errorf("%s: the step is %.3g times what it would have been, want %g to %g", name, ratio, c.least, c.most)
		}
	}
}

// A large batch has a loss that hardly scatters, and a run that started low has come only a little way.
func TestAQuietLossAndAShortDistanceDoNotStarveTheStep(t *testing.T) {
	got := script{edit: func(k int, o *chain.Observation, _ float64) {
		o.Loss, o.DistanceSq, o.WeightNormSq = 1+10/math.Sqrt(float64(k+10)), chain.Known(float64(k)/1e6), chain.Known(1e4)
	}}.play(t).auto[700]
	// Polyak's step, for a gap of −df/d ln k = 5/√k and a second moment of 10.
	if polyak := 5 / math.Sqrt(700) / 10; got < 4*polyak || got > 10*polyak {
		t.Errorf("the step is %g times Polyak's", got/polyak)
	}
}

func TestTheGuardLeavesAGoodRateAlone(t *testing.T) {
	auto := script{}.play(t).auto[400]
	for name, edit := range map[string]func(k int, o *chain.Observation){
		"several times the automatic step": func(_ int, o *chain.Observation) { o.OwnStepSize = chain.Known(5 * auto) },
		"a short last batch": func(k int, o *chain.Observation) {
			if k%10 == 9 {
				o.BatchSize, o.GradNormSq = 1, 80
			}
		},
		"a very long run":      func(_ int, o *chain.Observation) { o.Budget = 8e7 },
		"progress that stalls": func(k int, o *chain.Observation) { o.Loss = 1 + math.Exp(-float64(k)/20) },
	} {
		got := script{mode: recipe.Guard, edit: func(k int, o *chain.Observation, _ float64) { edit(k, o) }}.play(t)
		for k, d := range got.decisions {
			if d.Limited() || got.warnings != "" {
				t.Fatalf("%s: step %d is %+v, and the warnings %q", name, k, d, got.warnings)
			}
		}
	}
}

func TestTheGuardStepsInOnHarmAtARateThatItWouldElseLeave(t *testing.T) {
	for rise, want := range map[float64]int{0: 0, 1.5: 1} {
		got := script{mode: recipe.Guard, edit: func(k int, o *chain.Observation, _ float64) {
			o.OwnStepSize = chain.Known(4 * min(1, float64(k+1)/100))
			o.Loss += rise * min(1, max(0, float64(k-100)/100))
		}}.play(t)
		if strings.Count(got.warnings, "takes its place") != want || got.decisions[999].Limited() != (want == 1) {
			t.Errorf("a rise of %g: the last step is %+v, and the warnings %q", rise, got.decisions[999], got.warnings)
		}
	}
}

func TestTroubleIsSaidOnceWithNoLogger(t *testing.T) {
	for want, edit := range map[string]func(k int, o *chain.Observation){
		"until its length is known":    func(_ int, o *chain.Observation) { o.Budget = 0 },
		"many steps are being skipped": func(k int, o *chain.Observation) { o.NonFinite = k > 100 && k%3 == 0 },
		"steps in a row were skipped":  func(k int, o *chain.Observation) { o.NonFinite = k > 100 },
		"stays far above its best":     func(k int, o *chain.Observation) { o.Loss += 20 * float64(k/300) },
		"ends far above its best":      func(k int, o *chain.Observation) { o.Budget, o.Loss = 8*1000, o.Loss+float64(k)/100 },
	} {
		got := script{edit: func(k int, o *chain.Observation, _ float64) { edit(k, o) }}.play(t).warnings
		if strings.Count(got, want) != 1 {
			t.Errorf("want %q once in %q", want, got)
		}
	}
	if got := (script{}).play(t).warnings; got != "" {
		t.Errorf("a sound run warns %q", got)
	}
}
