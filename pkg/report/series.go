package report

import (
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// maxBuckets is about two for each pixel of a chart's width.
const maxBuckets = 1024

// position is a place in a run.
type position struct{ step, samples int64 }

// bucket sums up the values of neighbouring steps.
type bucket struct {
	first, last    position
	count          float64
	mean, min, max float64
}

func (b *bucket) absorb(next *bucket) {
	b.last, b.count = next.last, b.count+next.count
	if next.mean != b.mean {
		share := next.count / b.count
		b.mean = b.mean*(1-share) + next.mean*share
	}
	if next.min < b.min {
		b.min = next.min
	}
	if next.max > b.max {
		b.max = next.max
	}
}

// series is a quantity over a run, in buckets of 2^shift steps.
type series struct {
	buckets []bucket
	shift   uint
}

func (s *series) add(at position, x float64) {
	if !(math.Abs(x) <= math.MaxFloat64) {
		return
	}
	// A run that is resumed from a checkpoint repeats the steps after it.
	for len(s.buckets) > 0 && s.buckets[len(s.buckets)-1].first.step >= at.step {
		s.buckets = s.buckets[:len(s.buckets)-1]
	}
	s.push(&bucket{first: at, last: at, count: 1, mean: x, min: x, max: x})
	s.shrink(maxBuckets)
}

func (s *series) addValue(at position, v chain.Value) {
	if x, ok := v.Get(); ok {
		s.add(at, x)
	}
}

func (s *series) push(b *bucket) {
	if n := len(s.buckets); n > 0 && s.buckets[n-1].first.step>>s.shift == b.first.step>>s.shift {
		s.buckets[n-1].absorb(b)
	} else {
		s.buckets = append(s.buckets, *b)
	}
}

// shrink widens the buckets until there are at most limit.
func (s *series) shrink(limit int) {
	for len(s.buckets) > limit {
		narrow := s.buckets
		s.buckets, s.shift = s.buckets[:0], s.shift+1
		for _, b := range narrow {
			s.push(&b)
		}
	}
}

// coarse returns at most limit buckets, and leaves s as it is.
func (s *series) coarse(limit int) []bucket {
	c := series{buckets: slices.Clone(s.buckets), shift: s.shift}
	c.shrink(limit)
	return c.buckets
}

func (s *series) isEmpty() bool { return len(s.buckets) == 0 }

// tail returns the last part of the buckets, and at least one. s must not be empty.
func (s *series) tail(share float64) []bucket {
	return s.buckets[len(s.buckets)-max(1, int(share*float64(len(s.buckets)))):]
}

// lateMean is the mean over the last twentieth of the run.
func (s *series) lateMean() float64 {
	tail := s.tail(0.05)
	all := tail[0]
	for _, b := range tail[1:] {
		all.absorb(&b)
	}
	return all.mean
}

// lateMedian is the median over the last fiftieth of the run or its last five values, for quantities with wild values.
func (s *series) lateMedian() float64 {
	var means []float64
	for _, b := range s.buckets[max(0, len(s.buckets)-max(5, len(s.buckets)/50)):] {
		means = append(means, b.mean)
	}
	slices.Sort(means)
	return means[len(means)/2]
}
