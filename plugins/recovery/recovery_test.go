package recovery_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/plugins/recovery"
)

const (
	ownStep = 0.3
	faultAt = 400
)

// world is a run whose loss falls from 2 to 0.5. From faultAt, damage is added to it until the loop goes back, and shift is
// added at any weights.
type world struct {
	damage, shift func(since int) float64
	// blind loops do not answer for the kept weights, and fixed ones keep no copy.
	blind, fixed, monitor bool
	// A loop that is ahead follows every plan.
	ahead bool
	// resumeEvery moves the run to a new chain so often.
	resumeEvery int
}

type history struct {
	decisions []chain.Decision
	events    []string
	backAt    []int
}

func by(x float64) func(int) float64 { return func(int) float64 { return x } }

func (w world) run(t *testing.T) (h history) {
	t.Helper()
	newChain := func() *chain.Chain {
		c, err := chain.New(recovery.New(!w.monitor))
		if err != nil {
			t.Fatal(err)
		}
		c.Warnings = nil
		return c
	}
	c, random := newChain(), rand.New(rand.NewPCG(1, 1))
	var keptLevel float64
	for k := range 1000 {
		level, batch, damage := 0.5+1.5/(1+float64(k)/20), random.NormFloat64()/20, 0.0
		if k >= faultAt && w.shift != nil {
			batch += w.shift(k - faultAt)
		}
		if k >= faultAt && w.damage != nil && h.backAt == nil {
			damage = w.damage(k - faultAt)
		}
		o := chain.Observation{Loss: level + damage + batch, BatchSize: 1, Budget: 1000, OwnStepSize: chain.Known(ownStep), CanGoBack: !w.fixed, Late: w.ahead}
		if c.Measure().Has(chain.MeasureKeptLoss) && !w.blind {
			o.KeptLoss = chain.Known(keptLevel + batch)
		}
		d, err := c.Step(&o)
		if err != nil || c.Err() != nil {
			t.Fatal(err, c.Err())
		}
		if d.Keep {
			keptLevel = level + damage
		}
		if d.GoBack {
			h.backAt = append(h.backAt, k)
		}
		if d.GoBack && (keptLevel > 0.7 || !d.Skip) {
			t.Errorf("step %d goes back to weights with a loss of %g: %+v", k, keptLevel, d)
		}
		h.decisions = append(h.decisions, d)
		for _, e := range c.Last().Events {
			if e.Plugin == recovery.Name {
				h.events = append(h.events, e.Name)
			}
		}
		if w.resumeEvery > 0 && k%w.resumeEvery == 0 {
			saved, err := c.Save()
			if c = newChain(); err != nil || c.Restore(saved) != nil {
				t.Fatal("the state does not restore", err)
			}
		}
	}
	return h
}

func TestACollapseGoesBackOnceAndLowersTheStep(t *testing.T) {
	for name, c := range map[string]struct {
		world
		within int
	}{
		"an explosion":              {world{damage: func(since int) float64 { return math.Pow(10, float64(since)) }}, 10},
		"NaN":                       {world{damage: by(math.NaN())}, 10},
		"a dead network":            {world{damage: by(1.5)}, 60},
		"NaN, blind":                {world{damage: by(math.NaN()), blind: true}, 30},
		"a finite explosion, ahead": {world{damage: by(1000), ahead: true}, 20},
		"a dead network, ahead":     {world{damage: by(1.5), ahead: true}, 70},
		"under a shift":             {world{damage: by(1000), shift: by(10)}, 10},
	} {
		h := c.run(t)
		if len(h.backAt) != 1 || h.backAt[0] > faultAt+c.within || h.events[0] != chain.EventRecovery {
			t.Errorf("%s: it went back at %v, with the events %v", name, h.backAt, h.events)
			continue
		}
		if next, later := h.decisions[h.backAt[0]+1].StepSize, h.decisions[h.backAt[0]+50].StepSize; next > ownStep/10 || later > ownStep/2 || later < ownStep/4 {
			t.Errorf("%s: the step is %g at once, and %g later", name, next, later)
		}
	}
}

func TestHarmDoneByABurstOfBadBatchesIsUndoneWhenItPasses(t *testing.T) {
	h := world{damage: by(1.5), shift: func(since int) float64 { return map[bool]float64{true: 500}[since < 30] }}.run(t)
	if len(h.backAt) != 1 || h.backAt[0] < faultAt+30 {
		t.Errorf("it went back at %v, with the events %v", h.backAt, h.events)
	}
}

func TestOnlyACollapseGoesBack(t *testing.T) {
	burst := func(height float64, steps int) func(int) float64 {
		return func(since int) float64 { return map[bool]float64{true: height}[since < steps] }
	}
	for name, c := range map[string]struct {
		world
		events []string
	}{
		"nothing":                     {world{}, nil},
		"a shift":                     {world{shift: by(1.5)}, []string{"shift"}},
		"a huge shift":                {world{shift: by(1e6)}, []string{"shift"}},
		"a burst of NaN data":         {world{shift: burst(math.NaN(), 60)}, nil},
		"a burst that ends mid-check": {world{shift: burst(math.NaN(), 5)}, nil},
		"a spike that heals":          {world{damage: burst(2, 10)}, nil},
		"a slow rise":                 {world{damage: func(since int) float64 { return float64(since) / 200 }}, []string{chain.EventSetback}},
		"a slow return to the start":  {world{damage: func(since int) float64 { return float64(since) / 450 }}, nil},
		"no copy":                     {world{damage: by(50), fixed: true}, []string{chain.EventSetback}},
		"no comparison":               {world{damage: by(50), blind: true}, []string{chain.EventSetback}},
		"monitoring":                  {world{damage: by(50), monitor: true}, []string{chain.EventSetback}},
	} {
		h := c.run(t)
		if h.backAt != nil || !slices.Equal(h.events, c.events) || slices.ContainsFunc(h.decisions, chain.Decision.Limited) {
			t.Errorf("%s: it went back at %v, with the events %v", name, h.backAt, h.events)
		}
	}
}

func TestCopiesAreFew(t *testing.T) {
	count := func(w world) int {
		return len(slices.DeleteFunc(w.run(t).decisions, func(d chain.Decision) bool { return !d.Keep }))
	}
	if acting, monitoring := count(world{}), count(world{monitor: true}); acting < 5 || acting > 20 || monitoring != 0 {
		t.Errorf("1,000 steps made %d copies, and %d under monitoring", acting, monitoring)
	}
}

func TestResumingChangesNothing(t *testing.T) {
	if !slices.Equal(world{damage: by(50), resumeEvery: 1}.run(t).decisions, world{damage: by(50)}.run(t).decisions) {
		t.Error("the decisions differ")
	}
}
