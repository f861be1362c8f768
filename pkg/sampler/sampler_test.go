package sampler_test

import (
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/sampler"
)

func TestEachEpochHasEverySampleOnceWhateverTheBatchSizes(t *testing.T) {
	const population = 50
	s := must(sampler.New(sampler.Normal, population, 1, 3))
	var b sampler.Batch
	var drawn []int
	for _, size := range []int{7, 7, 32, 1, 64, 39} {
		_ = s.SetBatchSize(size)
		s.Draw(&b)
		drawn = append(drawn, b.Indices...)
	}
	for epoch := range slices.Chunk(drawn, population) {
		if sorted := slices.Compact(slices.Sorted(slices.Values(epoch))); len(sorted) != population || sorted[population-1] != population-1 {
			t.Errorf("an epoch has %v", sorted)
		}
	}
	if slices.Equal(drawn[:population], drawn[population:2*population]) {
		t.Error("two epochs have the same order")
	}
}

func TestARestoredSamplerGoesOnAlike(t *testing.T) {
	for k, law := range laws() {
		var want, got sampler.Batch
		for range 4 {
			law.sampler.Draw(&want)
		}
		_ = law.sampler.SetBatchSize(3)
		var saved sampler.State
		_ = json.Unmarshal(must(json.Marshal(law.sampler.State())), &saved)

		restored := laws()[k].sampler
		restored.Draw(&got)
		if err := restored.Restore(saved); err != nil {
			t.Fatal(err)
		}
		for range 10 {
			law.sampler.Draw(&want)
			restored.Draw(&got)
			if !reflect.DeepEqual(got, want) {
				t.Fatalf("%s drew %v, want %v", law.name, got, want)
			}
		}
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	failure := func(_ *sampler.Sampler, err error) error { return err }
	for want, err := range map[string]error{
		"unknown sampler": failure(sampler.New("shuffle", 5, 1, 0)),
		"no samples":      failure(sampler.New(sampler.Normal, 0, 1, 0)),
		"between 1 and 5": failure(sampler.New(sampler.TauNice, 5, 6, 0)),
		"size is 0":       failure(sampler.New(sampler.Replacement, 5, 0, 0)),
		"q[1] is 0":       failure(sampler.NewImportance([]float64{1, 0}, 1, 0)),
		"q[0] is NaN":     failure(sampler.NewImportance([]float64{math.NaN()}, 1, 0)),
		"p[0] is 1.5":     failure(sampler.NewIndependent([]float64{1.5}, 0)),
		"p is empty":      failure(sampler.NewIndependent(nil, 0)),
		"on 6 samples":    must(sampler.New(sampler.Normal, 5, 1, 0)).Restore(sampler.State{Kind: sampler.Normal, Population: 6}),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// samplersOf draws batches of about 128, with probabilities that span twelve orders of magnitude where they may.
func samplersOf(population int) map[string]*sampler.Sampler {
	skewed := make([]float64, population)
	for i := range skewed {
		skewed[i] = min(1, 128*27.6/float64(population)*math.Exp(-27.6*float64(i)/float64(population)))
	}
	samplers := map[string]*sampler.Sampler{
		"importance":         must(sampler.NewImportance(skewed, 128, 1)),
		"independent-with-p": must(sampler.NewIndependent(skewed, 1)),
	}
	for _, kind := range sampler.Kinds() {
		samplers[string(kind)] = must(sampler.New(kind, population, 128, 1))
	}
	return samplers
}

func TestADrawDoesNotAllocate(t *testing.T) {
	for name, s := range samplersOf(10_000) {
		var b sampler.Batch
		if allocations := testing.AllocsPerRun(200, func() { s.Draw(&b) }); allocations > 0 {
			t.Errorf("%s allocates %g times a draw", name, allocations)
		}
	}
}

func BenchmarkDraw(b *testing.B) {
	for _, population := range []int{1e4, 1e7} {
		for name, s := range samplersOf(population) {
			b.Run(fmt.Sprintf("%s/n=%d", name, population), func(b *testing.B) {
				var batch sampler.Batch
				for b.Loop() {
					s.Draw(&batch)
				}
			})
		}
	}
}
