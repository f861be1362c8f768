// Package pipe lets a training loop in any language use a chain: one JSON line in for each step, one reply line out.
package pipe

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

const (
	// protocol is the version of the lines and of the saved state.
	protocol = 1
	// maxLine is the longest line, in bytes: about three million gradient values.
	maxLine = 64 << 20
	maxSize = 1 << 50
)

// Options holds what a loop would otherwise repeat on every line, and the form of the replies.
type Options struct {
	// Steps is the length of the run in batches of the first size, or 0 if it is unknown.
	Steps int64
	// StepSize is the loop's own step size, for lines that give none.
	StepSize chain.Value
	// NeedsOwnStepSize refuses a step whose own step size is unknown, as the chain would then answer 0.
	NeedsOwnStepSize bool
	// Terse cuts a step's reply down to what the loop must act on.
	Terse bool
	// Ahead adds the plan for the coming step to the replies.
	Ahead bool
	// Log, if there is one, gets the loop's evaluations.
	Log *zerolog.Logger
}

// Server answers the lines of one run.
type Server struct {
	chain   *chain.Chain
	options Options
	replies zerolog.Logger
	request request
	// firstBatch is the size in which Options.Steps counts.
	firstBatch int
}

// NewServer returns a server for the chain, which the caller closes.
func NewServer(c *chain.Chain, options Options) *Server { return &Server{chain: c, options: options} }

// Serve answers each line of r with one line on w, until r ends. It passes over blank lines.
func (s *Server) Serve(r io.Reader, w io.Writer) error {
	out := bufio.NewWriter(w)
	s.replies = zerolog.New(out)
	lines := runlog.NewLines(r, maxLine)
	for {
		line, err := lines.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err == nil && len(bytes.TrimSpace(line)) == 0:
			continue
		case err == nil:
			err = s.answer(line)
		case !errors.Is(err, runlog.ErrLineTooLong):
			return fmt.Errorf("reading a line: %w", err)
		}
		if err != nil {
			s.replyError(err)
		}
		if err := out.Flush(); err != nil {
			return fmt.Errorf("writing a reply: %w", err)
		}
	}
}

// answer replies to a line, or returns why it cannot be used and leaves all as it was.
func (s *Server) answer(line []byte) error {
	r := &s.request
	if err := r.decode(line); err != nil {
		return err
	}
	if r.Command == "" {
		return s.step(r)
	}
	if r.Loss.IsKnown() {
		return errors.New("a line is a step or a command, not both")
	}
	switch r.Command {
	case "save":
		state, err := s.save()
		if err != nil {
			return err
		}
		s.replies.Log().Bytes("state", state).Send()
	case "restore":
		if err := s.restore([]byte(r.State)); err != nil {
			return err
		}
		s.replyStatus()
	case "refuse_batch":
		if err := s.chain.RefuseBatch(); err != nil {
			return err
		}
		s.replyStatus()
	case "places":
		if r.Size < 1 || r.Size > maxSize {
			return fmt.Errorf("size is %d; it must be between 1 and %d", r.Size, int64(maxSize))
		}
		s.replies.Log().Ints64("places", chain.SamplePlaces(r.Size)).Send()
	case "eval":
		if err := s.logEval(r.evaluation); err != nil {
			return err
		}
		s.replyStatus()
	case "status":
		s.replyStatus()
	default:
		return fmt.Errorf("unknown command %.80q; the commands are status, save, restore, refuse_batch, places and eval", r.Command)
	}
	return nil
}

func (s *Server) step(r *request) error {
	o, err := r.observation()
	if err != nil {
		return err
	}
	if !o.OwnStepSize.IsKnown() {
		o.OwnStepSize = s.options.StepSize
	}
	if s.options.NeedsOwnStepSize && !o.OwnStepSize.IsKnown() && !o.NonFinite {
		return errors.New("own_step_size is missing; this mode needs it on each line, or --lr")
	}
	if err := o.Validate(); err != nil {
		return err
	}
	if s.chain.Steps() == 0 || s.firstBatch == 0 {
		s.firstBatch = o.BatchSize
	}
	if first := int64(s.firstBatch); o.Budget == 0 {
		o.Budget = min(s.options.Steps, math.MaxInt64/first) * first
	}
	for _, n := range r.Notes {
		if n.Once {
			s.chain.NoteOnce(n.Name, n.Message)
		} else {
			s.chain.Note(n.Name, n.Message)
		}
	}
	if _, err := s.chain.Step(o); err != nil {
		return err
	}
	s.replyStep(s.chain.Last())
	return nil
}

type savedState struct {
	Format     int             `json:"format"`
	FirstBatch int             `json:"first_batch"`
	Chain      json.RawMessage `json:"chain"`
}

func (s *Server) save() ([]byte, error) {
	state, err := s.chain.Save()
	if err != nil {
		return nil, err
	}
	return json.Marshal(savedState{Format: protocol, FirstBatch: s.firstBatch, Chain: state})
}

func (s *Server) restore(data []byte) error {
	var saved savedState
	switch err := json.Unmarshal(data, &saved); {
	case len(data) == 0:
		return errors.New("state is missing")
	case err != nil:
		return fmt.Errorf("the saved state is damaged or cut off: %w", err)
	case saved.Format != protocol:
		return fmt.Errorf("the saved state has format %d, and this release reads format %d", saved.Format, protocol)
	case saved.FirstBatch < 0 || saved.FirstBatch > chain.MaxBatchSize:
		return errors.New("the saved state is damaged: a count is out of range")
	}
	if err := s.chain.Restore(saved.Chain); err != nil {
		return err
	}
	s.firstBatch = saved.FirstBatch
	return nil
}
