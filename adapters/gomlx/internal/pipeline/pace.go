package pipeline

import (
	"cmp"
	"math"

	"github.com/gomlx/gomlx/ml/train"
)

// Sizes is what the program has said of the run's length and its batches.
type Sizes struct {
	Budget     int64
	FixedBatch bool
	MaxBatch   int
	// Accumulate is the number of batches in an update before any growth.
	Accumulate int
}

// counts is saved as JSON.
type counts struct {
	// GlobalStep is gomlx's, and SinceGlobalStep counts the batches since it last moved.
	GlobalStep      int64 `json:"global_step"`
	SinceGlobalStep int   `json:"since_global_step"`
	// Batches counts all batches, skipped and pending ones too, and Seen their samples.
	Batches int64 `json:"batches"`
	Seen    int64 `json:"seen"`
	// LargestPart is the size of the data set's batches, short ones aside.
	LargestPart int `json:"largest_part"`
	// Inherited is the batch size of a state that was saved before the chain kept it. It holds until the chain asks for one.
	Inherited int `json:"asked,omitzero"`
	// Ended says that a loop without a stated budget has reached the end that it announced, and Overrun that training went on after it.
	Ended   bool `json:"ended"`
	Overrun bool `json:"overrun"`
	// LastLoss is the last finite one that a loop has seen.
	LastLoss float64 `json:"last_loss"`
}

// Pace counts the batches, and says how many make an update and how long the run is.
type Pace struct {
	Sizes
	counts
	// loop is the one that is running, if any is, and isReading says that the Dataset's next batch is for it.
	loop      *train.Loop
	isReading bool
}

// count reports whether gomlx's global step moves. It does so as if the batch had never grown, so that a program's step
// counts, schedules and resumed runs keep their length in samples.
func (p *Pace) count(size int) bool {
	p.LargestPart, p.Batches, p.Seen = max(p.LargestPart, size), p.Batches+1, p.Seen+int64(size)
	if p.SinceGlobalStep++; p.SinceGlobalStep >= p.Accumulate {
		p.SinceGlobalStep = 0
	}
	return p.SinceGlobalStep == 0
}

// parts is the number of batches in an update. Growth is by whole batches, which keeps the compiled shapes, the memory
// and the batch-norm statistics as they were.
func (p *Pace) parts(asked int) int {
	part := max(1, p.LargestPart)
	grown := int(math.Round(float64(cmp.Or(asked, p.Inherited)) / float64(part)))
	if p.MaxBatch > 0 {
		grown = min(grown, p.MaxBatch/part)
	}
	return max(p.Accumulate, grown)
}

// budget is the length of the run in samples, or 0 if it is unknown.
func (p *Pace) budget() int64 {
	if p.Budget > 0 || p.loop == nil || p.loop.EndStep < 0 || p.Overrun {
		return p.Budget
	}
	meanSize := float64(p.Seen) / float64(max(1, p.Batches))
	return p.Seen + int64(meanSize*float64(max(0, p.loop.EndStep-p.loop.LoopStep-1)))
}
