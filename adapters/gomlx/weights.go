package gomlx

import (
	"slices"
	"strings"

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
	// squares gathers the squared gradients of the update's parts: entry by entry under Adam, and else their sum.
	squares
	slots
)

var slotNames = [slots]string{"origin", "previous", "previous_gradient", "gradient", "probed", "squares"}

// weight is a trained variable with its slots.
type weight struct {
	*model.Variable
	kept [slots]*model.Variable
}

// vacant is the value of an empty slot. gomlx cannot save a variable without a value, nor bring a deleted one back
// into a compiled graph.
func vacant() *tensors.Tensor { return tensors.FromScalar(uint8(0)) }

func (w *weight) has(s slot) bool { return w.kept[s].DType().IsFloat() }

// put takes over the tensor, and frees what the slot held.
func (w *weight) put(s slot, t *tensors.Tensor) { must(w.kept[s].SetValue(t)) }

// take empties the slot and hands over its tensor.
func (w *weight) take(s slot) *tensors.Tensor {
	t := w.kept[s].MustValue()
	must(w.kept[s].SetValuePreservingOld(vacant()))
	return t
}

func (w *weight) node(s slot, g *graph.Graph) *graph.Node { return w.kept[s].NodeValue(g) }

// weightSet is the weights of one graph or update, in the order of their paths. Equal sets are the same pointer.
type weightSet struct {
	weights []*weight
	paths   []string
}

func (s *weightSet) have(kept slot) bool {
	return !slices.ContainsFunc(s.weights, func(w *weight) bool { return !w.has(kept) })
}

func (s *weightSet) drop(kept ...slot) {
	for _, w := range s.weights {
		for _, k := range kept {
			if w.has(k) {
				w.put(k, vacant())
			}
		}
	}
}

// put fills a slot from the first tensors, and returns the rest.
func (s *weightSet) put(kept slot, values []*tensors.Tensor) []*tensors.Tensor {
	for i, w := range s.weights {
		w.put(kept, values[i])
	}
	return values[len(s.weights):]
}

type weightIndex struct {
	store  *model.Store
	byPath map[string]*weight
	sets   map[string]*weightSet
	// resumed says that the slots found in the store belong to this run.
	resumed bool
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
			w.kept[s] = x.store.VariableWithValue(path, vacant())
		} else if !x.resumed {
			w.put(slot(s), vacant())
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
