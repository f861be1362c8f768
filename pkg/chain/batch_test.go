package chain_test

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

// asking is a scheduler that asks for these sizes in turn, and then keeps asking for the last. It gives no reason.
func asking(sizes ...int) *fake {
	return plugin("asking", chain.BatchScheduler, func(in *chain.Input, out *chain.Output) {
		out.BatchSize = sizes[min(int(in.Step), len(sizes)-1)]
	})
}

func resume(t *testing.T, from, to *chain.Chain) *chain.Chain {
	t.Helper()
	if err := to.Restore(save(t, from)); err != nil {
		t.Fatal(err)
	}
	return to
}

func TestARefusedBatchGoesBackToOneThatFitted(t *testing.T) {
	for name, test := range map[string]struct {
		asks []int
		// room is the largest batch that fits on each step, and want the batch that is run.
		room, want []int
		refused    []int
	}{
		"a scheduler that keeps asking": {[]int{16, 32}, []int{20, 20, 20, 99, 99}, []int{8, 16, 16, 16, 16}, []int{32}},
		"one that asks for more still":  {[]int{16, 32, 64}, []int{20, 20, 20, 99}, []int{8, 16, 16, 16}, []int{32}},
		"one that does not double":      {[]int{11, 50}, []int{20, 20, 20, 20}, []int{8, 11, 11, 11}, []int{50}},
		"one that then asks for less":   {[]int{50, 20}, []int{20, 20, 20, 20}, []int{8, 8, 20, 20}, []int{50}},
		"a size that fitted earlier":    {[]int{16, 32}, []int{99, 99, 99, 20, 99}, []int{8, 16, 32, 16, 16}, []int{32}},
		"and then the one before it":    {[]int{16, 32}, []int{99, 99, 99, 20, 9, 99}, []int{8, 16, 32, 16, 8, 8}, []int{32, 16}},
		"never under the first size":    {[]int{12}, []int{99, 99, 9, 99}, []int{8, 12, 8, 8}, []int{12}},
	} {
		for _, way := range []string{"call", "call and resume", "observation"} {
			c := build(t, asking(test.asks...))
			var ran, told []int
			var log []chain.Input
			for k, room := range test.room {
				o := ordinary
				if asked := c.AskedBatch(); asked > room && way == "observation" {
					o.RefusedBatch, o.BatchSize = asked, test.want[k]
				} else if asked > room {
					if err := c.RefuseBatch(); err != nil {
						t.Fatal(name, err)
					}
				}
				if way == "call and resume" {
					c = resume(t, c, build(t, asking(test.asks...)))
				}
				if k > 0 && o.RefusedBatch == 0 {
					o.BatchSize = c.AskedBatch()
				}
				step(t, c, o)
				ran, log = append(ran, o.BatchSize), append(log, *c.Last())
				if size := c.Last().Observation.RefusedBatch; size > 0 {
					told = append(told, size)
				}
			}
			if !slices.Equal(ran, test.want) || !slices.Equal(told, test.refused) {
				t.Errorf("%s, by %s: ran %v and told the plugins of %v; want %v and %v", name, way, ran, told, test.want, test.refused)
			}
			checkReplay(t, name+", by "+way, build(t, asking(test.asks...)), log)
		}
	}
}

// checkReplay feeds a fresh chain the observations as the sinks saw them, by way of JSON.
func checkReplay(t *testing.T, name string, c *chain.Chain, log []chain.Input) {
	t.Helper()
	for k, in := range log {
		var o chain.Observation
		line, err := json.Marshal(in.Observation)
		if err != nil || json.Unmarshal(line, &o) != nil {
			t.Fatalf("%s: %s does not read back: %v", name, line, err)
		}
		if d := step(t, c, o); d != in.Decision {
			t.Errorf("%s: step %d was %+v, and is replayed as %+v", name, k, in.Decision, d)
		}
	}
}

func TestARefusalOutlastsASkippedStep(t *testing.T) {
	c := build(t, asking(16))
	step(t, c, ordinary)
	if err := c.RefuseBatch(); err != nil {
		t.Fatal(err)
	}
	if d := step(t, c, chain.Observation{BatchSize: 8, NonFinite: true}); d.BatchSize != 8 {
		t.Errorf("the skipped step asks for %d", d.BatchSize)
	}
	if d := step(t, c, ordinary); d.BatchSize != 8 || c.Last().Observation.RefusedBatch != 16 {
		t.Errorf("the next asks for %d, and tells of %d", d.BatchSize, c.Last().Observation.RefusedBatch)
	}
}

func TestOnlyABatchThatHasGrownCanBeRefused(t *testing.T) {
	for name, plugins := range map[string][]chain.Plugin{"no scheduler": nil, "the first size": {asking(8)}, "a smaller size": {asking(4)}} {
		c := build(t, plugins...)
		for k := range 2 {
			if before := save(t, c); c.RefuseBatch() == nil || !slices.Equal(before, save(t, c)) {
				t.Errorf("%s: the refusal before step %d was accepted, or changed the state", name, k)
			}
			step(t, c, ordinary)
		}
	}
}

func TestWhatCountsAsAskingForABatch(t *testing.T) {
	for name, test := range map[string]struct {
		asks    []int
		isFixed bool
		want    int
	}{
		"a size with no reason": {[]int{16}, false, 16},
		"the size as it is":     {[]int{8}, false, 8},
		"a size, and then none": {[]int{16, 0}, false, 16},
		"no size":               {[]int{0}, false, 0},
		"a batch that is fixed": {[]int{16}, true, 0},
	} {
		c, o := build(t, asking(test.asks...)), ordinary
		o.FixedBatch = test.isFixed
		for k := range 2 {
			if d := step(t, c, o); d.AsksForBatch() != (test.want > 0) || d.BatchSize != max(8, test.want) || c.AskedBatch() != test.want {
				t.Errorf("%s: step %d is %+v, and the size in force %d", name, k, d, c.AskedBatch())
			}
			if c = resume(t, c, build(t, asking(test.asks...))); c.AskedBatch() != test.want {
				t.Errorf("%s: the size in force is %d after a resume", name, c.AskedBatch())
			}
		}
	}
}
