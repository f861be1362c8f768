// Package history keeps earlier weights: the first, those before the last update, their average, and a copy to go back to.
package history

import (
	"slices"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
)

// keptScope holds the copy to go back to. No graph reads it, so it stays in host memory.
const keptScope = device.Scope + "/good"

// State is saved as JSON.
type State struct {
	// Origin, Previous and Lead are the weights that have those slots filled.
	Origin   weights.Saved `json:"origin"`
	Previous weights.Saved `json:"previous"`
	Lead     weights.Saved `json:"lead"`
	// Kept holds the paths of the copy's variables, in order. LostCopy says that the chain has yet to hear that it is gone.
	Kept     []string `json:"good,omitzero"`
	LostCopy bool     `json:"lost_copy,omitzero"`
}

// History is the State of one store.
type History struct {
	State
	Device *device.Device
}

// Meet copies each weight before its first update.
func (h *History) Meet(set *weights.Set) {
	if first := set.Where(func(w *weights.Weight) bool { return !w.Has(weights.Origin) }); first != nil {
		first.CopyTo(weights.Origin, first.Values())
		h.Origin.Set = first.Union(h.Origin.Set)
	}
}

// KeepPrevious copies the weights before an update, and their gradients.
func (h *History) KeepPrevious(set *weights.Set, gradients []*tensors.Tensor) {
	set.CopyTo(weights.PreviousGradient, gradients)
	set.CopyTo(weights.Previous, set.Values())
	h.Previous.Set = set
}

// DropPrevious frees them.
func (h *History) DropPrevious() {
	if h.Previous.Set != nil {
		h.Previous.Discard(weights.Previous, weights.PreviousGradient)
		h.Previous.Set = nil
	}
}

// StartLead gives the weights that are new to the average a lead of zero.
func (h *History) StartLead(set *weights.Set) {
	if fresh := set.Where(func(w *weights.Weight) bool { return !w.Has(weights.Lead) }); fresh != nil {
		fresh.Put(weights.Lead, fresh.Zeros())
		h.Lead.Set = fresh.Union(h.Lead.Set)
	}
}

// DropLead ends the average.
func (h *History) DropLead() {
	if h.Lead.Set != nil {
		h.Lead.Discard(weights.Lead)
		h.Lead.Set = nil
	}
}

// AtPrevious calls do with the weights as they were before the last update.
func (h *History) AtPrevious(do func()) {
	swap := func() {
		for _, w := range h.Previous.Weights {
			device.Swap(w.Variable, w.Slots[weights.Previous])
		}
	}
	swap()
	defer swap()
	do()
}

// Keep makes a new copy of the weights, and of the other variables that training changes.
func (h *History) Keep(others ...[]string) {
	old := h.Kept
	h.Kept = []string{}
	h.Extend(append(others, old)...)
}

// Extend adds variables that are newer than the copy, as they are before their first update.
func (h *History) Extend(others ...[]string) {
	if h.Kept == nil {
		return
	}
	for _, paths := range others {
		h.add(paths)
	}
	h.add(h.Origin.Paths)
}

func (h *History) add(paths []string) {
	for _, path := range paths {
		i, isKept := slices.BinarySearch(h.Kept, path)
		if isKept {
			continue
		}
		if v := h.Device.Store.GetVariable(path); v != nil && v.HasValue() {
			device.Must(h.Device.Own(keptScope+path, v.DType(), 0).SetValue(device.Check(v.MustValue().LocalClone())))
			h.Kept = slices.Insert(h.Kept, i, path)
		}
	}
}

// lend gives a variable a clone of its kept value, if it has one, and returns the value that it had.
func (h *History) lend(v *model.Variable) (own *tensors.Tensor) {
	if _, ok := slices.BinarySearch(h.Kept, v.Path()); !ok {
		return nil
	}
	if kept := h.Device.Store.GetVariable(keptScope + v.Path()); kept.Shape().Equal(v.Shape()) {
		own = v.MustValue()
		device.Must(v.SetValuePreservingOld(device.Check(kept.MustValue().LocalClone())))
	}
	return own
}

// GoBack puts the copy back.
func (h *History) GoBack() {
	for _, path := range h.Kept {
		if v := h.Device.Store.GetVariable(path); v != nil {
			if own := h.lend(v); own != nil {
				device.Free(own)
			}
		}
	}
	h.DropPrevious()
	h.DropLead()
}

// AtKept calls do with the weights of the copy.
func (h *History) AtKept(do func()) {
	for _, w := range h.Origin.Weights {
		if own := h.lend(w.Variable); own != nil {
			defer func() { device.Must(w.SetValue(own)) }()
		}
	}
	do()
}

// CanGoBack is false, once, after a checkpoint has left the copy out. The chain then has another taken.
func (h *History) CanGoBack() bool {
	lost := h.LostCopy
	h.LostCopy = false
	return !lost
}

// Claim finds the tensors of a restored State, and forgets what the checkpoint has left out.
func (h *History) Claim(index *weights.Index) {
	index.Claim(&h.Previous, weights.Previous, weights.PreviousGradient)
	index.Claim(&h.Lead, weights.Lead)
	isWhole := index.Claim(&h.Origin, weights.Origin)
	for _, path := range h.Kept {
		if kept := h.Device.Store.GetVariable(keptScope + path); kept != nil {
			// gomlx loads every variable as trainable.
			kept.SetTrainable(false)
		} else {
			isWhole = false
		}
	}
	if !isWhole {
		h.Kept, h.LostCopy = nil, h.LostCopy || h.Kept != nil
	}
}
