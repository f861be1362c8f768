package gomlx

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/estune/estune/pkg/chain"
)

const (
	stateFormat = 2
	// stateParam is the store's parameter that takes the state into gomlx's checkpoints.
	stateParam = ownScope + "/state"
)

// state is all of a run but its tensors, which are variables of the store.
type state struct {
	Format int             `json:"format"`
	Chain  json.RawMessage `json:"chain"`
	// GlobalStep is gomlx's, and SinceGlobalStep counts the batches since it last moved.
	GlobalStep      int64 `json:"global_step"`
	SinceGlobalStep int   `json:"since_global_step"`
	// Batches counts all batches, skipped and pending ones too, and Seen their samples.
	Batches int64 `json:"batches"`
	Seen    int64 `json:"seen"`
	// LargestPart is the size of the data set's batches, short ones aside.
	LargestPart int `json:"largest_part"`
	// Asked is the batch size in force, or 0 before any change, and Refused one that the chain has yet to hear of.
	Asked   int `json:"asked"`
	Refused int `json:"refused"`
	// Ended says that a loop without a stated budget has reached its end, and Overrun that training went on after it.
	Ended    bool    `json:"ended"`
	Overrun  bool    `json:"overrun"`
	LastLoss float64 `json:"last_loss"`
	// Told lists the measurements of which the chain has heard why they cannot be taken.
	Told chain.Measure `json:"told"`
	// Origin and Previous are the weights that have those slots filled.
	Origin   savedSet     `json:"origin"`
	Previous savedSet     `json:"previous"`
	Pending  accumulation `json:"pending"`
	// Good is the copy to go back to, and LostCopy says that the chain has yet to hear that it is gone.
	Good     goodCopy `json:"good,omitzero"`
	LostCopy bool     `json:"lost_copy,omitzero"`
}

// savedSet is saved as paths, which are looked up only at the next step: the store may be filled after Restore.
type savedSet struct {
	set   *weightSet
	paths []string
}

func (s savedSet) MarshalJSON() ([]byte, error) {
	if s.set != nil {
		return json.Marshal(s.set.paths)
	}
	return json.Marshal(s.paths)
}

func (s *savedSet) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &s.paths) }

// Save returns the state of the Trainer and its chain, for a program with checkpoints of its own. These must also hold
// every variable of the store, under whose scope /estune shapes change from step to step. gomlx's
// checkpoints need no call: they hold both.
func (t *Trainer) Save() (data []byte, err error) {
	if err := t.ready(); err != nil {
		return nil, err
	}
	saved := t.state
	saved.Format = stateFormat
	if saved.Chain, err = t.chain.Save(); err != nil {
		return nil, fmt.Errorf("estune: %w", err)
	}
	return json.Marshal(saved)
}

// Restore loads what Save wrote. After an error the state is as it was.
func (t *Trainer) Restore(data []byte) error {
	if t.err != nil {
		return t.err
	}
	saved, err := parseState(data)
	if err == nil {
		err = t.load(saved)
	}
	if err != nil {
		return fmt.Errorf("estune: %w", err)
	}
	return nil
}

func parseState(data []byte) (saved state, err error) {
	if err := json.Unmarshal(data, &saved); err != nil {
		return saved, fmt.Errorf("the saved state is damaged or cut off: %w", err)
	}
	if saved.Format < 1 || saved.Format > stateFormat {
		return saved, fmt.Errorf("the saved state has format %d, and this release reads formats 1 to %d", saved.Format, stateFormat)
	}
	if p := saved.Pending; min(p.Parts, saved.Asked, saved.Refused, saved.LargestPart) < 0 || p.Parts > 0 && (p.FirstSize < 1 || p.Samples < p.Parts) {
		return saved, errors.New("the saved state is damaged: a count is out of range")
	}
	return saved, nil
}

func (t *Trainer) load(saved state) error {
	if err := t.chain.Restore(saved.Chain); err != nil {
		return err
	}
	saved.Chain = nil
	t.state, t.unresolved = saved, true
	t.Store().SetParam(stateParam, liveState{t})
	return nil
}

// liveState is the value of stateParam. It costs nothing until a checkpoint writes it, as a string.
type liveState struct{ trainer *Trainer }

// unsaved starts the value of a state that could not be saved. An error would leave gomlx's checkpoint half written,
// and the weights lost.
const unsaved = "not saved: "

func (s liveState) MarshalJSON() ([]byte, error) {
	data, err := s.trainer.Save()
	if err != nil {
		return json.Marshal(unsaved + err.Error())
	}
	return json.Marshal(string(data))
}

func (liveState) String() string { return "saved with each checkpoint" }

// adoptState takes up the state that a gomlx checkpoint has put in the store.
func (t *Trainer) adoptState() {
	if value, _ := t.Store().GetParam(stateParam); value != (liveState{t}) {
		if text, ok := value.(string); ok {
			t.resume(text)
		} else if value == nil && t.Store().GetVariable(ownRatePath) != nil {
			t.startAfresh("the checkpoint's parameters, which hold its state, were left out")
		}
		t.Store().SetParam(stateParam, liveState{t})
	}
	if t.unresolved {
		t.unresolved = false
		t.resolve()
	}
}

func (t *Trainer) startAfresh(cause string) {
	t.chain.Note(chain.EventStateDropped, "tuning starts afresh, as "+cause)
}

func (t *Trainer) resume(text string) {
	if strings.HasPrefix(text, unsaved) {
		t.startAfresh("its state was " + text)
		return
	}
	saved, err := parseState([]byte(text))
	must(err)
	if step := t.GlobalStep(); step != saved.GlobalStep {
		t.startAfresh(fmt.Sprintf("its saved state is of global step %d and the store is at %d", saved.GlobalStep, step))
		return
	}
	must(t.load(saved))
}

// resolve finds the tensors that a restored state refers to.
func (t *Trainer) resolve() {
	for _, w := range t.weights.byPath {
		w.filled = [slots]bool{}
	}
	s, pending := &t.state, &t.state.Pending
	find := func(saved *savedSet, kept ...slot) bool {
		if *saved = (savedSet{set: t.weights.set(saved.paths)}); !saved.set.claim(kept...) {
			saved.set = nil
		}
		return saved.set != nil
	}
	if !find(&s.Origin, origin) || !s.Good.claim(t.Store()) {
		s.Good, s.LostCopy = nil, s.LostCopy || s.Good != nil
	}
	pending.Probing = find(&s.Previous, previous, previousGradient) && pending.Probing
	if pending.Parts == 0 {
		return
	}
	if !find(&pending.Weights, gradient, squares) {
		t.chain.Note(chain.EventUnavailable, "the checkpoint lacks the gradients that were being accumulated, so their batches are left out")
		*pending = accumulation{}
	}
	pending.Probing = pending.Probing && pending.Weights.set.claim(probed)
	if s.Format == 1 && pending.Parts > 0 && !t.rule.form.Preconditioned {
		t.migrateNormSqSum()
	}
}

// migrateNormSqSum finds what format 1 kept in the slot squares, from an update's second part on.
func (t *Trainer) migrateNormSqSum() {
	pending := &t.state.Pending
	entry, wanted := gradNormSq, sumsWanted{}
	if pending.Parts > 1 {
		entry, wanted = squaresSum, sumsWanted{squares: true}
	}
	if sum := t.sum(pending.Weights.set, wanted)[entry]; chain.IsFinite(sum) {
		pending.NormSqSum = sum
	} else {
		pending.NonFinite = true
	}
}
