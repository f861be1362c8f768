package batchgrowth_test

import (
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/batchgrowth"
	"github.com/estune/estune/plugins/internal/plugintest"
)

type run struct {
	maxFactor, population int
	// budget is in batches of the first size.
	budget                 int64
	noiseScale, smoothness float64
	isFixed                bool
	// room is the largest batch that fits.
	room int
}

// sizes returns the batch that each of 1,000 updates asks for.
func (c run) sizes(t *testing.T) (sizes []int) {
	r := plugintest.New(t, plugintest.Must(batchgrowth.New(batchgrowth.Settings{MaxFactor: c.maxFactor})))
	r.Given = plugintest.Signals{signals.NoiseScale: c.noiseScale, signals.AutoStep: 0.1, signals.L: c.smoothness}
	for range 1000 {
		if c.room > 0 && r.AskedBatch() > c.room {
			if err := r.RefuseBatch(); err != nil {
				t.Fatal(err)
			}
		}
		o := chain.Observation{BatchSize: r.AskedBatch(), Budget: 8 * c.budget, Population: c.population, FixedBatch: c.isFixed}
		sizes = append(sizes, r.Step(o).BatchSize)
	}
	return sizes
}

func TestEachConditionOfGrowth(t *testing.T) {
	// Batches of 8 fill 100 of 16 after 200 updates, and each later doubling takes 101 more.
	for name, c := range map[string]struct {
		run
		want []int
	}{
		"up to 16 times the first":        {run{noiseScale: 1e6}, []int{200, 301, 402, 503}},
		"or another factor":               {run{noiseScale: 1e6, maxFactor: 5}, []int{200, 301}},
		"which may turn it off":           {run{noiseScale: 1e6, maxFactor: 1}, nil},
		"up to the size of the data":      {run{noiseScale: 1e6, population: 32}, []int{200, 301}},
		"a batch that is fixed":           {run{noiseScale: 1e6, isFixed: true}, nil},
		"noise over the doubled batch":    {run{noiseScale: 17}, []int{200}},
		"noise under it":                  {run{noiseScale: 15}, nil},
		"room for twice the step":         {run{noiseScale: 17, smoothness: 9.9}, []int{200}},
		"no room for that":                {run{noiseScale: 1e6, smoothness: 10.1}, nil},
		"a tenth of the run, 40 per size": {run{noiseScale: 1e6, budget: 8000}, []int{800, 840, 880, 951}},
		"room for 20 updates":             {run{noiseScale: 1e6, budget: 240}, []int{200}},
		"no room for them":                {run{noiseScale: 1e6, budget: 239}, nil},
	} {
		var got []int
		size := plugintest.Batch
		for k, next := range c.sizes(t) {
			if next == 2*size {
				got, size = append(got, k), next
			} else if next != size {
				t.Fatalf("%s: update %d takes the batch from %d to %d", name, k, size, next)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: it doubled at %v, want %v", name, got, c.want)
		}
	}
}

func TestARefusedSizeEndsGrowth(t *testing.T) {
	if got := slices.Compact(run{noiseScale: 1e6, room: 40}.sizes(t)); !slices.Equal(got, []int{8, 16, 32, 64, 32}) {
		t.Errorf("it asked for %v", got)
	}
}

func TestItFollowsALoopThatSetsItsOwnBatch(t *testing.T) {
	r := plugintest.New(t, plugintest.Must(batchgrowth.New(batchgrowth.Settings{})))
	r.Given[signals.NoiseScale] = 1e6
	if d := r.Repeat(1000, chain.Observation{}); d.BatchSize != 16 {
		t.Errorf("a loop that stays at 8 is asked for %d", d.BatchSize)
	}
	if d := r.Step(chain.Observation{BatchSize: 50}); d.BatchSize != 50 {
		t.Errorf("a loop that has gone to 50 is asked for %d", d.BatchSize)
	}
	if d := r.Step(chain.Observation{BatchSize: 3}); d.BatchSize != 50 {
		t.Errorf("after one short batch it is asked for %d", d.BatchSize)
	}
}

func TestANegativeFactorIsRefused(t *testing.T) {
	if _, err := batchgrowth.New(batchgrowth.Settings{MaxFactor: -1}); err == nil {
		t.Error("it was accepted")
	}
}
