package gomlx

import (
	"slices"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
)

// goodScope holds the copy to go back to after a collapse. No graph reads it, so it stays in host memory.
const goodScope = ownScope + "/good"

// goodCopy lists the variables that have a value under goodScope, in order.
type goodCopy []string

func hostClone(v *model.Variable) *tensors.Tensor {
	value, err := v.MustValue().LocalClone()
	must(err)
	return value
}

// keepCopy copies the variables of the given paths.
func keepCopy(store *model.Store, paths []string) goodCopy {
	slices.Sort(paths)
	paths = slices.DeleteFunc(slices.Compact(paths), func(path string) bool { return store.GetVariable(path) == nil })
	for _, path := range paths {
		value := hostClone(store.GetVariable(path))
		if kept := store.GetVariable(goodScope + path); kept != nil {
			must(kept.SetValue(value))
		} else {
			store.VariableWithValue(goodScope+path, value).SetTrainable(false)
		}
	}
	return paths
}

// claim finds the copy in a store that a checkpoint has filled. It is false if the checkpoint has left a part out.
func (c goodCopy) claim(store *model.Store) bool {
	for _, path := range c {
		kept := store.GetVariable(goodScope + path)
		if kept == nil {
			return false
		}
		// gomlx loads every variable as trainable.
		kept.SetTrainable(false)
	}
	return true
}

// valueFor returns a clone of what was kept of a variable, or nil.
func (c goodCopy) valueFor(store *model.Store, v *model.Variable) *tensors.Tensor {
	if _, ok := slices.BinarySearch(c, v.Path()); !ok {
		return nil
	}
	if kept := store.GetVariable(goodScope + v.Path()); kept.Shape().Equal(v.Shape()) {
		return hostClone(kept)
	}
	return nil
}

// putBack also clears those of the optimizer's variables that are newer than the copy.
func (c goodCopy) putBack(store *model.Store, optimizerState []string) {
	for _, path := range optimizerState {
		v := store.GetVariable(path)
		must(v.SetValue(tensors.FromShape(v.Shape())))
	}
	for _, path := range c {
		if v := store.GetVariable(path); v != nil {
			if value := c.valueFor(store, v); value != nil {
				must(v.SetValue(value))
			}
		}
	}
}

// lend gives weights their kept values until the returned function is called.
func (c goodCopy) lend(store *model.Store, set *weightSet) (giveBack func()) {
	own := map[*model.Variable]*tensors.Tensor{}
	for _, w := range set.weights {
		if value := c.valueFor(store, w.Variable); value != nil {
			own[w.Variable] = w.MustValue()
			must(w.SetValuePreservingOld(value))
		}
	}
	return func() {
		for v, value := range own {
			must(v.SetValue(value))
		}
	}
}
