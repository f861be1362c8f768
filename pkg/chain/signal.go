package chain

import (
	"iter"
	"sync"
)

// Signal names a value that one plugin provides and others read. It is a Number or a Label. Two signals of the same
// name are the same signal, in any package or process.
type Signal interface {
	Name() string
	slot() int
}

type handle struct {
	name  string
	index int
}

// Name is the signal's name in logs and on the wire.
func (h handle) Name() string { return h.name }
func (h handle) slot() int    { return h.index }

// slots interns names, so that reading a signal costs an index and not a hash. It only grows.
var slots = struct {
	sync.Mutex
	byName map[string]int
}{byName: map[string]int{}}

func intern(name string) handle {
	slots.Lock()
	defer slots.Unlock()
	index, ok := slots.byName[name]
	if !ok {
		index = len(slots.byName) + 1 // Slot 0 stays empty, for handles that were never named.
		slots.byName[name] = index
	}
	return handle{name: name, index: index}
}

// Number is a numeric signal.
type Number struct{ handle }

// NewNumber returns the numeric signal of that name.
func NewNumber(name string) Number { return Number{intern(name)} }

// Label is a text signal. The empty text means unknown.
type Label struct{ handle }

// NewLabel returns the text signal of that name.
func NewLabel(name string) Label { return Label{intern(name)} }

// Reading is a signal with its value: Number for a numeric signal, Label for a text one.
type Reading struct {
	Signal Signal
	Number Value
	Label  string
}

// IsKnown reports whether the reading has a value.
func (r Reading) IsKnown() bool { return r.Number.known || r.Label != "" }

type cell struct {
	number Value
	label  string
}

// Board holds each signal's latest value, which stays until its provider sets another. The zero Board is empty.
type Board struct {
	cells []cell
	order []Signal
	index map[int]bool
}

// Number reads a numeric signal.
func (b *Board) Number(s Number) Value {
	if s.index >= len(b.cells) {
		return Value{}
	}
	return b.cells[s.index].number
}

// Label reads a text signal.
func (b *Board) Label(s Label) string {
	if s.index >= len(b.cells) {
		return ""
	}
	return b.cells[s.index].label
}

// All yields the known signals, in the order of their providers.
func (b *Board) All() iter.Seq[Reading] {
	return func(yield func(Reading) bool) {
		for _, s := range b.order {
			c := b.cells[s.slot()]
			if r := (Reading{Signal: s, Number: c.number, Label: c.label}); r.IsKnown() && !yield(r) {
				return
			}
		}
	}
}

// Put stores a reading. It is for hosts and tests; a plugin sets its signals through Output.
func (b *Board) Put(r Reading) {
	slot := r.Signal.slot()
	if !b.index[slot] {
		if b.index == nil {
			b.index = map[int]bool{}
		}
		b.index[slot] = true
		b.order = append(b.order, r.Signal)
		b.cells = append(b.cells, make([]cell, max(0, slot+1-len(b.cells)))...)
	}
	b.cells[slot] = cell{number: r.Number, label: r.Label}
}
