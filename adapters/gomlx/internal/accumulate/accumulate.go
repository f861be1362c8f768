// Package accumulate gathers the passes of one update.
package accumulate

import (
	"slices"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/pass"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
	"github.com/estune/estune/pkg/chain"
)

// Comparison is what a batch gave at earlier weights, as far as it was tried there.
type Comparison struct {
	// Probed are its gradients at the weights before the last update, as the slot Probed holds them.
	Probed   []*tensors.Tensor
	KeptLoss chain.Value
}

// Update describes the batches of one update, and is saved as JSON. In its sums, here and in the slots Gradient, Probed
// and Squares, each batch is weighted by its size over FirstSize.
type Update struct {
	Parts     int           `json:"parts"`
	Samples   int           `json:"samples"`
	FirstSize int           `json:"first_size"`
	Weights   weights.Saved `json:"weights"`
	// LossSum weights each batch by its size. It leaves out a loss that is not finite, which JSON cannot hold.
	LossSum float64 `json:"loss_sum"`
	// NormSqSum sums their Euclidean squared norms, likewise only those that are finite.
	NormSqSum float64 `json:"norm_sq_sum"`
	NonFinite bool    `json:"non_finite"`
	// KeptLossSum is LossSum at the kept weights, over Compared samples.
	KeptLossSum float64 `json:"kept_loss_sum,omitzero"`
	Compared    int     `json:"compared,omitzero"`
	// Probing says that every batch has been probed.
	Probing bool `json:"probing"`
	// Population is that of the batches, if they are dealt from one shuffle.
	Population int `json:"population"`

	// Last is the latest pass, whose tensors are gone. It and SampleGrads are lost in a checkpoint.
	Last        pass.Result `json:"-"`
	SampleGrads [][]float64 `json:"-"`
}

// Share turns a gathered sum into a mean.
func (u *Update) Share() float64 { return float64(u.FirstSize) / float64(u.Samples) }

// Accumulator holds the coming update.
type Accumulator struct {
	Pending Update
	device  *device.Device
	// squares says that the parts' squares are needed entry by entry: Adam's metric is not known until the whole gradient is.
	squares bool
}

// New returns an empty Accumulator.
func New(on *device.Device, optimizer chain.Optimizer) *Accumulator {
	return &Accumulator{device: on, squares: optimizer.Preconditioned}
}

// Add takes over a pass and its tensors.
func (a *Accumulator) Add(part pass.Result, earlier Comparison) {
	u, set, size := &a.Pending, part.Set, part.Draw.Size
	if u.Probing = earlier.Probed != nil; u.Parts == 0 {
		u.FirstSize = size
		if !part.IsPlanned {
			set.Put(weights.Gradient, part.Gradients)
		}
		if u.Probing {
			set.Put(weights.Probed, earlier.Probed)
		}
		if part.Squares != nil {
			set.Put(weights.Squares, part.Squares)
		}
	} else {
		a.addPart(set, float64(size)/float64(u.FirstSize), part.Gradients, earlier.Probed)
	}
	u.Parts, u.Samples, u.Weights.Set = u.Parts+1, u.Samples+size, set.Union(u.Weights.Set)
	u.Last, u.SampleGrads = part, append(u.SampleGrads, part.SampleGrads...)
	if kept, ok := earlier.KeptLoss.Get(); ok {
		u.KeptLossSum, u.Compared = u.KeptLossSum+kept*float64(size), u.Compared+size
	}
	if !part.Draw.Independent {
		u.Population = part.Draw.Population
	}
	if chain.IsFinite(part.Loss) && chain.IsFinite(part.NormSq) {
		u.LossSum += part.Loss * float64(size)
		u.NormSqSum += part.NormSq * float64(size) / float64(u.FirstSize)
	} else {
		u.NonFinite = true
	}
}

func (a *Accumulator) addPart(set *weights.Set, share float64, gradients, probed []*tensors.Tensor) {
	if a.Pending.Parts == 1 {
		a.startSquares(a.Pending.Weights.Set)
	}
	// The earlier parts may be of another task.
	if unused := set.Where(func(w *weights.Weight) bool { return !w.Has(weights.Gradient) }); unused != nil {
		unused.Put(weights.Gradient, unused.Zeros())
		a.startSquares(unused)
	}
	args := device.Donate(slices.Concat(gradients, probed)...)
	if share != 1 {
		args = append(args, share)
	}
	a.device.Run("accumulating", [3]any{set, probed != nil, share != 1}, args, func(g *graph.Graph, args []*graph.Node) []*graph.Node {
		for i, w := range set.Weights {
			add := func(s weights.Slot, x *graph.Node) {
				if share != 1 {
					x = graph.Mul(x, device.As(args[len(args)-1], x))
				}
				w.Slots[s].SetNodeValue(graph.Add(w.Slots[s].NodeValue(g), x))
			}
			add(weights.Gradient, args[i])
			if a.squares {
				add(weights.Squares, graph.Square(device.Precise(args[i])))
			}
			if probed != nil {
				add(weights.Probed, args[len(set.Weights)+i])
			}
		}
		return nil
	})
}

func (a *Accumulator) startSquares(set *weights.Set) {
	if !a.squares {
		return
	}
	set.Put(weights.Squares, a.device.RunCopying("squaring", set, nil, func(g *graph.Graph, _ []*graph.Node) (squares []*graph.Node) {
		for _, w := range set.Weights {
			squares = append(squares, graph.Square(w.Node(weights.Gradient, g)))
		}
		return squares
	}))
}

// Take hands the update over, with means in the slots Gradient and Probed, and starts the next.
func (a *Accumulator) Take() *Update {
	u := a.Pending
	if a.Pending = (Update{}); u.Parts == 1 {
		return &u
	}
	set, sums := u.Weights.Set, []weights.Slot{weights.Gradient}
	if u.Probing {
		sums = append(sums, weights.Probed)
	}
	a.device.Run("averaging", [2]any{set, u.Probing}, []any{u.Share()}, func(g *graph.Graph, args []*graph.Node) []*graph.Node {
		for _, w := range set.Weights {
			for _, s := range sums {
				sum := w.Slots[s].NodeValue(g)
				w.Slots[s].SetNodeValue(graph.Mul(sum, device.As(args[0], sum)))
			}
		}
		return nil
	})
	return &u
}

// Claim finds the tensors of a restored update. It is false, and drops the update, if the checkpoint has left them out.
func (a *Accumulator) Claim(index *weights.Index, hasPrevious bool) bool {
	u, probed := &a.Pending, a.Pending.Weights
	if u.Parts > 0 && !index.Claim(&u.Weights, weights.Gradient, weights.Squares) {
		*u = Update{}
		return false
	}
	u.Probing = u.Probing && hasPrevious && index.Claim(&probed, weights.Probed)
	return true
}

// MigrateFormat1 finds NormSqSum, which that format kept in the slot Squares from an update's second part on.
func (a *Accumulator) MigrateFormat1() {
	u := &a.Pending
	if u.Parts == 0 || a.squares {
		return
	}
	sum := device.Read(a.device.Run("migrating", [2]any{u.Weights.Set, u.Parts}, nil, func(g *graph.Graph, _ []*graph.Node) (terms []*graph.Node) {
		for _, w := range u.Weights.Weights {
			squares := w.Node(weights.Squares, g)
			if u.Parts == 1 {
				squares = graph.Square(w.Node(weights.Gradient, g))
			}
			terms = append(terms, device.Total(squares))
		}
		return []*graph.Node{device.Sum(g, terms)}
	})[0])[0]
	if u.NonFinite = u.NonFinite || !chain.IsFinite(sum); !u.NonFinite {
		u.NormSqSum = sum
	}
}
