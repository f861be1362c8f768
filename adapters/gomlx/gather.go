package gomlx

import (
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/pkg/chain"
)

// accumulation describes the batches that have been gathered for the coming update. In their sums, here and in the
// slots gradient, probed and squares, each batch is weighted by its size over FirstSize.
type accumulation struct {
	Parts     int      `json:"parts"`
	Samples   int      `json:"samples"`
	FirstSize int      `json:"first_size"`
	Weights   savedSet `json:"weights"`
	// LossSum weights each batch by its size. It leaves out a loss that is not finite, which JSON cannot hold.
	LossSum float64 `json:"loss_sum"`
	// NormSqSum sums their Euclidean squared norms, likewise only those that are finite.
	NormSqSum float64 `json:"norm_sq_sum"`
	NonFinite bool    `json:"non_finite"`
	// KeptLossSum is LossSum at the kept weights, over Compared samples.
	KeptLossSum float64 `json:"kept_loss_sum,omitzero"`
	Compared    int     `json:"compared,omitzero"`
	Probing     bool    `json:"probing"`
	// Population is that of the batches, if they are dealt from one shuffle.
	Population int `json:"population"`
}

// gather adds the batch in flight to the coming update.
func (t *Trainer) gather(loss, normSq float64) {
	pending, b := &t.state.Pending, &t.batch
	if b.pass == nil {
		if t.latest == nil {
			// An empty batch before the model is built has nothing to add to.
			return
		}
		b.pass, b.results, b.probed = &pass{set: t.latest.set}, zeros(t.latest.set), zeros(t.latest.set)
	}
	set := b.pass.set
	if pending.Probing = pending.Probing && set == t.state.Previous.set; !pending.Probing {
		free(b.probed)
		b.probed = nil
	}
	gradients := b.results[:len(set.weights)]
	if pending.Parts == 0 {
		pending.FirstSize = b.draw.Size
		set.put(gradient, gradients)
		if pending.Probing {
			set.put(probed, b.probed)
		}
	} else {
		if pending.Parts == 1 && t.rule.form.Preconditioned {
			t.squareFirstPart(pending.Weights.set)
		}
		t.addPart(set, float64(b.draw.Size)/float64(pending.FirstSize), gradients, b.probed)
	}
	t.gatherSamples(b.results[len(set.weights):])
	if kept, ok := b.keptLoss.Get(); ok {
		pending.KeptLossSum, pending.Compared = pending.KeptLossSum+kept*float64(b.draw.Size), pending.Compared+b.draw.Size
	}
	pending.Parts++
	pending.Samples += b.draw.Size
	pending.Weights.set = t.weights.union(pending.Weights.set, set)
	if !b.draw.Independent {
		pending.Population = b.draw.Population
	}
	if chain.IsFinite(loss) && chain.IsFinite(normSq) {
		pending.LossSum += loss * float64(b.draw.Size)
		pending.NormSqSum += normSq * float64(b.draw.Size) / float64(pending.FirstSize)
	} else {
		pending.NonFinite = true
	}
}

func zeros(set *weightSet) []*tensors.Tensor {
	values := make([]*tensors.Tensor, len(set.weights))
	for i, w := range set.weights {
		values[i] = tensors.FromShape(w.Shape())
	}
	return values
}

// squareFirstPart starts the squares that Adam needs entry by entry, as its metric is not known until the whole gradient is.
func (t *Trainer) squareFirstPart(set *weightSet) {
	set.put(squares, t.programs.run(programKey{name: "squaring", set: set}, nil,
		func(_ *model.Scope, g *graph.Graph, _ []*graph.Node) (results []*graph.Node) {
			for _, w := range set.weights {
				results = append(results, graph.Square(precise(w.node(gradient, g))))
			}
			return results
		}))
}

func (t *Trainer) addPart(set *weightSet, share float64, gradients, probes []*tensors.Tensor) {
	for _, w := range set.weights {
		if !w.has(gradient) {
			// The earlier parts, of another task, did not use this weight.
			w.put(gradient, tensors.FromShape(w.Shape()))
			if t.rule.form.Preconditioned {
				t.squareFirstPart(t.weights.set([]string{w.Path()}))
			}
		}
	}
	args := t.programs.donate(t.programs.donate(nil, gradients...), probes...)
	if share != 1 {
		args = append(args, share)
	}
	t.programs.run(programKey{"accumulating", set, [2]bool{probes != nil, share != 1}}, args,
		func(_ *model.Scope, g *graph.Graph, args []*graph.Node) []*graph.Node {
			add := func(w *weight, s slot, x *graph.Node) {
				if share != 1 {
					x = graph.Mul(x, widen(args[len(args)-1], x))
				}
				w.kept[s].SetNodeValue(graph.Add(w.node(s, g), x))
			}
			for i, w := range set.weights {
				add(w, gradient, args[i])
				if t.rule.form.Preconditioned {
					add(w, squares, graph.Square(precise(args[i])))
				}
				if probes != nil {
					add(w, probed, args[len(set.weights)+i])
				}
			}
			return nil
		})
}

// average turns the gathered gradients into means.
func (t *Trainer) average() {
	pending := t.state.Pending
	if pending.Parts == 1 {
		return
	}
	set, kept := pending.Weights.set, []slot{gradient}
	if pending.Probing {
		kept = append(kept, probed)
	}
	t.programs.run(programKey{"averaging", set, len(kept)}, []any{pending.share()},
		func(_ *model.Scope, g *graph.Graph, args []*graph.Node) []*graph.Node {
			for _, w := range set.weights {
				for _, s := range kept {
					sum := w.node(s, g)
					w.kept[s].SetNodeValue(graph.Mul(sum, widen(args[0], sum)))
				}
			}
			return nil
		})
}

// share turns a gathered sum into a mean.
func (a *accumulation) share() float64 { return float64(a.FirstSize) / float64(a.Samples) }
