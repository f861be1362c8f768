package remote

import (
	"errors"
	"fmt"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

// remotePlugin is the host's side of a plugin: each call waits for its answer.
type remotePlugin struct {
	process  *Process
	spec     chain.Spec
	stateful bool
	steps    protocol.Plugin_StepsClient
	grads    gradEncoder
	wants    gradRequests
	// failure is why the plugin takes no more steps, and isReported whether a step has returned it.
	failure    error
	isReported bool
}

// gradRequests remembers whether a plugin asked for per-sample gradients, so that they go to no other.
type gradRequests struct {
	step      int64
	now, next bool
}

// at reports whether the step is owed gradients. A skipped step comes again under the same number and request.
func (g *gradRequests) at(step int64) bool {
	if step != g.step {
		g.step, g.now = step, g.next
	}
	return g.now
}

func (r *remotePlugin) Spec() chain.Spec { return r.spec }

func (r *remotePlugin) Step(in *chain.Input, out *chain.Output) error {
	var grads [][]float64
	if r.wants.at(in.Step) && r.spec.Role != chain.Sink {
		grads = in.Observation.SampleGrads
	}
	reply, err := r.exchange(encodeInput(in, &r.spec), grads)
	if err != nil {
		r.isReported = true
		return err
	}
	decodeOutput(reply, out)
	r.wants.next = out.Measure.Has(chain.MeasureSampleGrads)
	return nil
}

// exchange is a step's one round trip.
func (r *remotePlugin) exchange(input *protocol.Input, grads [][]float64) (reply *protocol.Output, err error) {
	if r.failure != nil {
		return nil, r.failure
	}
	r.failure = r.process.call(1, func() error {
		last, err := r.grads.encode(grads, r.send)
		if err == nil {
			last.Input = input
			err = r.send(last)
		}
		// When Send gives EOF, Recv has the cause.
		if err = unlessEOF(err); err == nil {
			reply, err = r.steps.Recv()
		}
		return err
	})
	if r.failure == nil && reply.Error != nil {
		r.failure = errors.New(*reply.Error)
	}
	return reply, r.failure
}

// send gives each request a full timeout, so that the deadline does not depend on the size of the gradients.
func (r *remotePlugin) send(request *protocol.StepRequest) error {
	r.process.watchdog.arm(1)
	return r.steps.Send(request)
}

// Save returns no state for a plugin that has died since its last step, as that must not cost the run its checkpoint.
func (r *remotePlugin) Save() (state []byte, err error) {
	if !r.stateful || r.failure != nil {
		return nil, nil
	}
	p := r.process
	err = p.call(slowCall, func() error {
		stream, err := p.rpc.Save(p.ctx, &protocol.Empty{})
		if err == nil {
			state, _, err = receiveState(stream.Recv)
		}
		return err
	})
	if err != nil && p.isAbandoned() {
		r.failure = err
		p.child.console.tell(fmt.Sprintf("the checkpoint lacks this plugin's state: %v", err))
		return nil, nil
	}
	return state, err
}

func (r *remotePlugin) Restore(version int, state []byte) error {
	if !r.stateful || r.failure != nil {
		return r.failure
	}
	// What the plugin last asked for is not in its state.
	r.wants = gradRequests{step: -1, next: true}
	p := r.process
	err := p.call(slowCall, func() error {
		stream, err := p.rpc.Restore(p.ctx)
		if err != nil {
			return err
		}
		for data := range slices.Chunk(state, chunkSize) {
			if stream.Send(&protocol.StateChunk{Data: data, Version: int64(version)}) != nil {
				break // CloseAndRecv has the cause.
			}
		}
		_, err = stream.CloseAndRecv()
		return err
	})
	if p.isAbandoned() {
		r.failure = err
	}
	return err
}

func (r *remotePlugin) Close() (err error) {
	p := r.process
	defer p.Stop()
	if !p.isAbandoned() {
		err = p.call(slowCall, func() error {
			_, err := p.rpc.Close(p.ctx, &protocol.Empty{})
			return err
		})
	}
	if !r.isReported {
		r.isReported = true
		return errors.Join(r.failure, err)
	}
	return err
}
