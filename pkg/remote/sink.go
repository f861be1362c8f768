package remote

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

const (
	// sinkBacklog is how many steps a sink may fall behind before it misses some: about 50 MB with the default chain.
	sinkBacklog = 1 << 14
	// maxHeldEvents bounds the events of missed steps that are kept for the next step that fits.
	maxHeldEvents = 1000
	// sinkSaveWait is the longest that a checkpoint waits for a sink to catch up.
	sinkSaveWait = 2 * time.Second
)

// eventStepsMissed tells a sink that it fell so far behind that steps were left out.
const eventStepsMissed = "steps_missed"

// sink feeds a remote sink from a queue, so that training never waits for it.
type sink struct {
	// remote belongs to the goroutine that empties the queue, until done is closed.
	remote *remotePlugin
	// queue has one place more than steps may take, so that a request to save always finds room.
	queue   chan func()
	done    chan struct{}
	failure atomic.Pointer[error]
	// saving is the answer to a request to save that is still in the queue, and state the latest answer.
	saving chan savedState
	state  []byte

	missed, missedInAll int
	heldEvents          []*protocol.Event
	isReported          bool
	isClosed            bool
}

type savedState struct {
	data []byte
	err  error
}

func newSink(remote *remotePlugin, backlog int) *sink {
	s := &sink{remote: remote, queue: make(chan func(), backlog+1), done: make(chan struct{})}
	go func() {
		defer close(s.done)
		for job := range s.queue {
			if job(); remote.failure != nil && s.failure.Load() == nil {
				s.failure.Store(new(remote.failure))
			}
		}
	}()
	return s
}

func (s *sink) Spec() chain.Spec { return s.remote.spec }

func (s *sink) Step(in *chain.Input, _ *chain.Output) error {
	if failure := s.failure.Load(); failure != nil {
		s.isReported = true
		return *failure
	}
	if s.isClosed {
		return errors.New("it is closed")
	}
	if len(s.queue) >= cap(s.queue)-1 {
		s.miss(in)
		return nil
	}
	input := encodeInput(in, &s.remote.spec)
	if s.missed > 0 {
		notice := &protocol.Event{Name: eventStepsMissed, Message: fmt.Sprintf("this sink fell behind and missed %d steps", s.missed)}
		input.Events = append(append(s.heldEvents, notice), input.Events...)
		s.missed, s.heldEvents = 0, nil
	}
	s.queue <- func() { s.deliver(input) }
	return nil
}

func (s *sink) deliver(input *protocol.Input) {
	r := s.remote
	if reply, err := r.exchange(input, nil); err == nil {
		var out chain.Output
		decodeOutput(reply, &out)
		r.failure = out.Check(&r.spec)
	}
}

func (s *sink) miss(in *chain.Input) {
	if s.missedInAll == 0 {
		go s.remote.process.child.console.tell("this sink is too far behind, and misses steps until it catches up")
	}
	s.missed++
	s.missedInAll++
	room := min(len(in.Events), maxHeldEvents-len(s.heldEvents))
	s.heldEvents = append(s.heldEvents, mirror[[]*protocol.Event](in.Events[:room])...)
}

// Save returns the sink's state after all steps so far or, if the sink is too far behind, the latest that it gave.
func (s *sink) Save() ([]byte, error) {
	if !s.remote.stateful || s.isClosed {
		return s.state, nil
	}
	deadline := time.After(sinkSaveWait)
	for isCurrent := false; !isCurrent; {
		if s.saving == nil {
			answer := make(chan savedState, 1)
			s.saving, isCurrent = answer, true
			s.queue <- func() {
				data, err := s.remote.Save()
				answer <- savedState{data, err}
			}
		}
		select {
		case saved := <-s.saving:
			if s.saving = nil; saved.err != nil {
				return nil, saved.err
			}
			s.state = saved.data
		case <-deadline:
			s.remote.process.child.console.tell("this sink is behind, so the checkpoint has an earlier state of it")
			return s.state, nil
		}
	}
	return s.state, nil
}

func (s *sink) Restore(version int, state []byte) error {
	if s.isClosed {
		return errors.New("it is closed")
	}
	answer := make(chan error)
	s.queue <- func() { answer <- s.remote.Restore(version, state) }
	err := <-answer
	if err == nil {
		s.state, s.saving = state, nil
	}
	return err
}

// Close gives the sink six timeouts to catch up, and returns an error if it has not seen every step.
func (s *sink) Close() error {
	if s.isClosed {
		return nil
	}
	s.isClosed = true
	close(s.queue)
	p := s.remote.process
	select {
	case <-s.done:
	case <-time.After(slowCall * p.command.Timeout):
		s.missedInAll += len(s.queue) + 1
		s.isReported = true
		p.abandon()
		<-s.done
	}
	s.remote.isReported = s.isReported
	err := s.remote.Close()
	if s.missedInAll > 0 {
		err = errors.Join(err, fmt.Errorf("it was too slow, and missed %d steps", s.missedInAll))
	}
	return err
}
