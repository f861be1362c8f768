// Package weights names sets of trained variables, and holds the tensors that the adapter keeps for each.
package weights

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/compute/support/xslices"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/adapters/gomlx/internal/device"
)

// Slot names a tensor that is kept for each weight. Slots are variables of the store, so checkpoints take them along.
type Slot int

// Package history fills the first four slots, and package accumulate the others.
const (
	// Origin is the Thin weight at its first step.
	Origin Slot = iota
	// Previous and PreviousGradient are the weight and its Thin gradient before the last update, if a probe is to follow.
	Previous
	PreviousGradient
	// Lead is that of chain.Average.
	Lead
	// Gradient gathers the coming update's gradient, and Probed that of the same samples at the previous weights,
	// after ReduceProbed.
	Gradient
	Probed
	// Squares holds the samples' squared gradients: entry by entry under Adam, which gathers those of an update's parts
	// here too, and else their sum.
	Squares
	slots
)

var slotNames = [slots]string{"origin", "previous", "previous_gradient", "lead", "gradient", "probed", "squares"}

// Weight is a trained variable with its slots.
type Weight struct {
	*model.Variable
	Slots  [slots]*model.Variable
	filled [slots]bool
}

// Has reports whether the slot is filled.
func (w *Weight) Has(s Slot) bool { return w.filled[s] }

// Put takes over the tensor, and frees what the slot held.
func (w *Weight) Put(s Slot, t *tensors.Tensor) {
	device.Must(w.Slots[s].SetValue(t))
	w.filled[s] = true
}

// Node is a slot's value in a graph, in at least single precision.
func (w *Weight) Node(s Slot, g *graph.Graph) *graph.Node {
	return device.Precise(w.Slots[s].NodeValue(g))
}

// Set is the weights of one graph or update, in the order of their paths. Equal sets are the same pointer.
type Set struct {
	Weights []*Weight
	Paths   []string
	// Size counts their values.
	Size  int
	index *Index
}

// Put fills a slot.
func (s *Set) Put(slot Slot, values []*tensors.Tensor) {
	for i, w := range s.Weights {
		w.Put(slot, values[i])
	}
}

// Take empties slots, and hands over what they held.
//
// An empty slot holds a zero: gomlx cannot save a variable without a value, nor bring a deleted one back into a compiled
// graph, and its mean of several checkpoints needs a value that it can add to a full slot.
func (s *Set) Take(from ...Slot) (values []*tensors.Tensor) {
	for _, w := range s.Weights {
		for _, slot := range from {
			if w.Has(slot) {
				values, w.filled[slot] = append(values, w.Slots[slot].MustValue()), false
				device.Must(w.Slots[slot].SetValuePreservingOld(tensors.FromShape(shapes.Make(w.DType()))))
			}
		}
	}
	return values
}

// Discard empties slots.
func (s *Set) Discard(from ...Slot) { s.index.device.Recycle(s.Take(from...)) }

// Values are the weights' own tensors.
func (s *Set) Values() []*tensors.Tensor {
	return xslices.Map(s.Weights, func(w *Weight) *tensors.Tensor { return w.MustValue() })
}

// CopyTo fills a slot with copies of a tensor for each weight, which are thin unless the slot is Previous.
func (s *Set) CopyTo(slot Slot, values []*tensors.Tensor) {
	isWhole := slot == Previous || !slices.ContainsFunc(s.Weights, (*Weight).IsLarge)
	s.Put(slot, s.index.device.RunCopying("copying", [2]any{s, isWhole}, device.Lend(values...), func(_ *graph.Graph, values []*graph.Node) (copies []*graph.Node) {
		for i, x := range values {
			if !isWhole {
				x = s.Weights[i].Thin(x)
			}
			copies = append(copies, graph.Identity(x))
		}
		return copies
	}))
}

// Zeros makes a tensor of zeros for each weight.
func (s *Set) Zeros() (zeros []*tensors.Tensor) {
	for _, w := range s.Weights {
		zeros = append(zeros, tensors.FromShape(w.Shape()))
	}
	return zeros
}

// Where returns the weights that pass a test, or nil if none does.
func (s *Set) Where(test func(*Weight) bool) *Set {
	var paths []string
	for _, w := range s.Weights {
		if test(w) {
			paths = append(paths, w.Path())
		}
	}
	if len(paths) == len(s.Paths) {
		return s
	}
	return s.index.Set(paths)
}

// Union adds other, which may be nil.
func (s *Set) Union(other *Set) *Set {
	if other == nil || other == s {
		return s
	}
	return s.index.Set(slices.Concat(s.Paths, other.Paths))
}

// Index makes the sets of one store.
type Index struct {
	device *device.Device
	byPath map[string]*Weight
	sets   map[string]*Set
}

// NewIndex returns an empty index.
func NewIndex(on *device.Device) *Index {
	return &Index{device: on, byPath: map[string]*Weight{}, sets: map[string]*Set{}}
}

// Set finds the variables of the given paths. It returns nil if there are none, or if the store lacks one.
func (x *Index) Set(paths []string) *Set {
	if len(paths) == 0 {
		return nil
	}
	paths = slices.Compact(slices.Sorted(slices.Values(paths)))
	key := strings.Join(paths, "\n")
	if set, ok := x.sets[key]; ok {
		return set
	}
	set := &Set{Paths: paths, index: x}
	for _, path := range paths {
		w := x.byPath[path]
		if w == nil {
			if w = (&Weight{Variable: x.device.Store.GetVariable(path)}); w.Variable == nil {
				return nil
			}
			for s, name := range slotNames {
				w.Slots[s] = x.device.Own(device.Scope+"/"+name+path, w.DType(), 0)
			}
			x.byPath[path] = w
		}
		set.Weights, set.Size = append(set.Weights, w), set.Size+w.Shape().Size()
	}
	x.sets[key] = set
	return set
}

// Forget marks all slots as empty.
func (x *Index) Forget() {
	for _, w := range x.byPath {
		w.filled = [slots]bool{}
	}
}

// Saved is a Set that is saved as its paths. They are looked up only by Claim, as the store may be filled later.
type Saved struct {
	*Set
	paths []string
}

// MarshalJSON writes the paths.
func (s Saved) MarshalJSON() ([]byte, error) {
	if s.Set != nil {
		return json.Marshal(s.Paths)
	}
	return json.Marshal(s.paths)
}

// UnmarshalJSON reads the paths.
func (s *Saved) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &s.paths) }

// Claim finds a saved set, and marks slots as filled by its checkpoint. It is false, and leaves no set, if the checkpoint
// has left one out.
func (x *Index) Claim(saved *Saved, filled ...Slot) bool {
	set := x.Set(saved.paths)
	if *saved = (Saved{}); set == nil {
		return false
	}
	for _, w := range set.Weights {
		if slices.ContainsFunc(filled, func(s Slot) bool { return !w.fits(s) }) {
			return false
		}
	}
	for _, w := range set.Weights {
		for _, s := range filled {
			w.filled[s] = true
		}
	}
	for _, s := range filled {
		set.thinReleased(s)
	}
	saved.Set = set
	return true
}

// fits reports whether a checkpoint has filled the slot.
func (w *Weight) fits(s Slot) bool {
	switch shape, thin := w.Slots[s].Shape(), w.ThinShape(); {
	case s == Squares || shape.Equal(w.Shape()):
		return true
	case s == Probed:
		return w.IsLarge() && shape.Size() == thin.Size()+1
	default:
		return (s == Origin || s == PreviousGradient) && shape.Equal(thin)
	}
}

// thinReleased migrates a slot that was saved whole, as formats 1 and 2 did.
func (s *Set) thinReleased(slot Slot) {
	whole := s.Where(func(w *Weight) bool { return w.IsLarge() && w.Slots[slot].Shape().Equal(w.Shape()) })
	switch {
	case whole == nil:
	case slot == Probed:
		whole.Put(slot, whole.ReduceProbed(whole.Take(slot)))
	case slot == Origin || slot == PreviousGradient:
		values := whole.Take(slot)
		whole.CopyTo(slot, values)
		device.Free(values...)
	}
}
