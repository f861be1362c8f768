package pipeline

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/estune/estune/adapters/gomlx/internal/accumulate"
	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/history"
	"github.com/estune/estune/adapters/gomlx/internal/update"
	"github.com/estune/estune/pkg/chain"
)

const (
	format = 3
	// stateParam is the store's parameter that takes the state into gomlx's checkpoints.
	stateParam = device.Scope + "/state"
	// unsaved starts its value if the state could not be saved. An error would leave gomlx's checkpoint half written, and
	// the weights lost.
	unsaved = "not saved: "
)

// saved is each part's state, which is all of a run but its tensors: those are variables of the store.
type saved struct {
	Format int             `json:"format"`
	Chain  json.RawMessage `json:"chain"`
	counts
	history.State
	Pending accumulate.Update `json:"pending"`
}

// Save returns the state as JSON.
func (p *Pipeline) Save() ([]byte, error) {
	if err := p.Ready(); err != nil {
		return nil, err
	}
	chainState, err := p.Chain.Save()
	if err != nil {
		return nil, fmt.Errorf("estune: %w", err)
	}
	return json.Marshal(saved{format, chainState, p.Pace.counts, p.history.State, p.accumulator.Pending})
}

// Restore loads what Save wrote. After an error the state is as it was.
func (p *Pipeline) Restore(data []byte) error {
	if p.Err != nil {
		return p.Err
	}
	s, err := parse(data)
	if err == nil {
		err = p.load(s)
	}
	if err != nil {
		return fmt.Errorf("estune: %w", err)
	}
	return nil
}

func parse(data []byte) (s saved, err error) {
	if err := json.Unmarshal(data, &s); err != nil {
		return s, fmt.Errorf("the saved state is damaged or cut off: %w", err)
	}
	if s.Format < 1 || s.Format > format {
		return s, fmt.Errorf("the saved state has format %d, and this release reads formats 1 to %d", s.Format, format)
	}
	if u := &s.Pending; min(u.Parts, s.Inherited, s.LargestPart) < 0 || u.Parts > 0 && (u.FirstSize < 1 || u.Samples < u.Parts) {
		return s, errors.New("the saved state is damaged: a count is out of range")
	}
	return s, nil
}

func (p *Pipeline) load(s saved) error {
	if err := p.Chain.Restore(s.Chain); err != nil {
		return err
	}
	p.Pace.counts, p.history.State, p.accumulator.Pending, p.unclaimed = s.counts, s.State, s.Pending, s.Format
	p.device.Store.SetParam(stateParam, liveState{p})
	return nil
}

// liveState is the value of stateParam. It costs nothing until a checkpoint writes it, as a string.
type liveState struct{ pipeline *Pipeline }

func (s liveState) MarshalJSON() ([]byte, error) {
	data, err := s.pipeline.Save()
	if err != nil {
		return json.Marshal(unsaved + err.Error())
	}
	return json.Marshal(string(data))
}

func (liveState) String() string { return "saved with each checkpoint" }

// adoptCheckpoint takes up the state that a gomlx checkpoint has put in the store, and finds a restored state's tensors.
func (p *Pipeline) adoptCheckpoint() {
	if value, _ := p.device.Store.GetParam(stateParam); value != (liveState{p}) {
		if obstacle := p.resume(value); obstacle != "" {
			p.Chain.Note(chain.EventStateDropped, "tuning starts afresh, as "+obstacle)
		}
		p.device.Store.SetParam(stateParam, liveState{p})
	}
	if p.unclaimed == 0 {
		return
	}
	p.index.Forget()
	p.history.Claim(p.index)
	if !p.accumulator.Claim(p.index, p.history.Previous.Set != nil) {
		p.Chain.Note(chain.EventUnavailable, "the checkpoint lacks the gradients that were being accumulated, so their batches are left out")
	}
	if p.unclaimed == 1 {
		p.accumulator.MigrateFormat1()
	}
	p.unclaimed = 0
}

// resume loads the value of stateParam, or says why a run that has trained before cannot go on from it.
func (p *Pipeline) resume(value any) (obstacle string) {
	text, ok := value.(string)
	switch {
	case value == nil && p.device.Store.GetVariable(update.OwnRatePath) != nil:
		return "the checkpoint's parameters, which hold its state, were left out"
	case !ok:
		return ""
	case strings.HasPrefix(text, unsaved):
		return "its state was " + text
	}
	s := device.Check(parse([]byte(text)))
	if step := p.Trainer.GlobalStep(); step != s.GlobalStep {
		return fmt.Sprintf("its saved state is of global step %d and the store is at %d", s.GlobalStep, step)
	}
	device.Must(p.load(s))
	return ""
}
