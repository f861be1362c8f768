package gomlx

import (
	"slices"
	"strings"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
)

// ownScope holds all that the adapter keeps in the store.
const ownScope = "/estune"

// slot names a tensor that is kept for each weight. Slots are variables of the store, so checkpoints take them along.
type slot int

const (
	// origin is the weight at the first step.
	origin slot = iota
	// previous and previousGradient are the weight and its gradient before the last update, if a probe is to follow.
	previous
	previousGradient
	// gradient gathers the coming update's gradient, and probed that of the same samples at the previous weights.
	gradient
	probed
	// squares holds the samples' squared gradients: entry by entry under Adam, which gathers those of an update's parts
	// here too, and else their sum.
	squares
	slots
)

var slotNames = [slots]string{"origin", "previous", "previous_gradient", "gradient", "probed", "squares"}

// weight is a trained variable with its slots.
type weight struct {
	*model.Variable
	kept   [slots]*model.Variable
	filled [slots]bool
}

// vacant is the value of an empty slot. gomlx cannot save a variable without a value, nor bring a deleted one back into
// a compiled graph, and its mean of several checkpoints needs a value that it can add to a full slot.
func (w *weight) vacant() *tensors.Tensor { return tensors.FromShape(shapes.Make(w.DType())) }

func (w *weight) has(s slot) bool { return w.filled[s] }

// put takes over the tensor, and frees what the slot held.
func (w *weight) put(s slot, t *tensors.Tensor) {
	must(w.kept[s].SetValue(t))
	w.filled[s] = true
}

// take empties the slot and hands over its tensor.
func (w *weight) take(s slot) *tensors.Tensor {
	t := w.kept[s].MustValue()
	must(w.kept[s].SetValuePreservingOld(w.vacant()))
	w.filled[s] = false
	return t
}

func (w *weight) node(s slot, g *graph.Graph) *graph.Node { return w.kept[s].NodeValue(g) }

// weightSet is the weights of one graph or update, in the order of their paths. Equal sets are the same pointer.
type weightSet struct {
	weights []*weight
	paths   []string
}

func (s *weightSet) size() (values int) {
	for _, w := range s.weights {
		values += w.Shape().Size()
	}
	return values
}

// claim marks slots as filled by a checkpoint. It is false if the checkpoint has left one out.
func (s *weightSet) claim(kept ...slot) bool {
	if s == nil {
		return false
	}
	for _, w := range s.weights {
		for _, k := range kept {
			if k != squares && !w.kept[k].Shape().Equal(w.Shape()) {
				return false
			}
			w.filled[k] = true
		}
	}
	return true
}

// put fills a slot from the first tensors, and returns the rest.
func (s *weightSet) put(kept slot, values []*tensors.Tensor) []*tensors.Tensor {
	for i, w := range s.weights {
		w.put(kept, values[i])
	}
	return values[len(s.weights):]
}

// swap exchanges the weights with what a slot holds.
func (s *weightSet) swap(kept slot) {
	for _, w := range s.weights {
		own, other := w.MustValue(), w.kept[kept].MustValue()
		must(w.SetValuePreservingOld(other))
		must(w.kept[kept].SetValuePreservingOld(own))
	}
}

type weightIndex struct {
	store  *model.Store
	byPath map[string]*weight
	sets   map[string]*weightSet
}

func newWeightIndex(store *model.Store) weightIndex {
	return weightIndex{store: store, byPath: map[string]*weight{}, sets: map[string]*weightSet{}}
}

// set finds the variables of the given paths. It returns nil if there are none, or if the store lacks one.
func (x *weightIndex) set(paths []string) *weightSet {
	paths = slices.Compact(slices.Sorted(slices.Values(paths)))
	key := strings.Join(paths, "\n")
	if set, ok := x.sets[key]; ok || len(paths) == 0 {
		return set
	}
	set := &weightSet{paths: paths}
	for _, path := range paths {
		if x.byPath[path] == nil {
			v := x.store.GetVariable(path)
			if v == nil {
				return nil
			}
			x.byPath[path] = x.newWeight(v)
		}
		set.weights = append(set.weights, x.byPath[path])
	}
	x.sets[key] = set
	return set
}

func (x *weightIndex) newWeight(v *model.Variable) *weight {
	w := &weight{Variable: v}
	for s, name := range slotNames {
		path := ownScope + "/" + name + v.Path()
		if w.kept[s] = x.store.GetVariable(path); w.kept[s] == nil {
			w.kept[s] = x.store.VariableWithValue(path, w.vacant())
		}
		// gomlx loads every variable as trainable.
		w.kept[s].SetTrainable(false)
	}
	return w
}

func (x *weightIndex) union(a, b *weightSet) *weightSet {
	if a == nil || a == b {
		return b
	}
	return x.set(slices.Concat(a.paths, b.paths))
}
