package remote

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

// emptyServer answers each request at once, without looking at it.
type emptyServer struct {
	protocol.UnimplementedPluginServer
}

func (emptyServer) Describe(context.Context, *protocol.Empty) (*protocol.Description, error) {
	return &protocol.Description{}, nil
}

func (emptyServer) Steps(stream protocol.Plugin_StepsServer) error {
	for {
		if _, err := stream.Recv(); err != nil {
			return unlessEOF(err)
		}
		if err := stream.Send(&protocol.Output{}); err != nil {
			return err
		}
	}
}

// typicalInput is a step with a noise measurement and twenty signals.
func typicalInput() *chain.Input {
	in := &chain.Input{
		Step: 1000, Samples: 128_000, Requested: chain.MeasureNoise,
		Observation: chain.Observation{
			Loss: 0.7, BatchSize: 128, GradNormSq: 0.3, MetricGradNormSq: chain.Known(3), Parts: 128, PartNormSq: chain.Known(40),
			OwnStepSize: chain.Known(0.1), Budget: 1e6, Optimizer: chain.Optimizer{Momentum: 0.9, Dampening: 0.9, Preconditioned: true},
		},
		Noise:    chain.NoiseSample{Parts: 128, Loss: 0.7, FullGradNormSq: 2, Noise: 38},
		Decision: chain.Decision{StepSize: 0.1, WantedStepSize: 0.1, StepRule: "stepsize", StepReason: "the automatic step size", BatchSize: 128},
	}
	for i := range 20 {
		in.Signals.Put(chain.Reading{Signal: chain.NewNumber(fmt.Sprint("signal_", i)), Number: chain.Known(float64(i) + 0.5)})
	}
	return in
}

// benchLimit reads two signals, provides one and bounds the step, as the built-in cap does.
type benchLimit struct{ first, second chain.Number }

func newBenchLimit(struct{}) (benchLimit, error) {
	return benchLimit{chain.NewNumber("signal_1"), chain.NewNumber("signal_7")}, nil
}

func (p benchLimit) Spec() chain.Spec {
	return chain.Spec{Name: "limit", Role: chain.Limit, Needs: []chain.Signal{p.first, p.second}, Provides: []chain.Signal{stepCount}}
}

func (p benchLimit) Step(in *chain.Input, out *chain.Output) error {
	bound := 2 / (in.Signals.Number(p.first).Or(1) * in.Signals.Number(p.second).Or(1))
	out.Set(stepCount, bound)
	out.StepSize, out.Reason = chain.Known(bound), "the step must stay below its bound"
	return nil
}

// BenchmarkRoundTrip interleaves a plugin's step with two empty calls to another process over the same transport: an
// ordinary call, and one message each way on an open stream. It reports medians, and the step's ratio to each.
func BenchmarkRoundTrip(b *testing.B) {
	empty := must(Launch(Command{Args: program("empty")}))
	defer empty.Stop()
	stream := must(empty.rpc.Steps(empty.ctx))
	limit := must(Start(Command{Args: program("limit")}, nil))
	defer limit.Close()
	queued := must(Start(Command{Args: program("plugin")}, []byte(`{"role": "sink"}`)))
	defer queued.Close()

	in, out := typicalInput(), &chain.Output{}
	calls := []func() error{
		func() error { out.Reset(); return limit.Step(in, out) },
		func() error { _, err := empty.rpc.Describe(empty.ctx, &protocol.Empty{}); return err },
		func() error {
			if err := stream.Send(&protocol.StepRequest{}); err != nil {
				return err
			}
			_, err := stream.Recv()
			return err
		},
		func() error { return queued.Step(in, out) },
	}
	const burst = 50
	micros := make([][]float64, len(calls))
	for b.Loop() {
		for i, call := range calls {
			for range burst {
				start := time.Now()
				if err := call(); err != nil {
					b.Fatal(err)
				}
				micros[i] = append(micros[i], float64(time.Since(start).Nanoseconds())/1e3)
			}
		}
		must(queued.Save()) // The sink catches up outside the timings.
	}
	median := func(i int) float64 { return slices.Sorted(slices.Values(micros[i]))[len(micros[i])/2] }
	b.ReportMetric(0, "ns/op")
	for i, unit := range []string{"µs/step", "µs/empty-call", "µs/empty-message", "µs/sink-step"} {
		b.ReportMetric(median(i), unit)
	}
	b.ReportMetric(median(0)/median(1), "step/empty-call")
	b.ReportMetric(median(0)/median(2), "step/empty-message")
}

func BenchmarkSampleGrads(b *testing.B) {
	plugin := must(Start(Command{Args: program("limit")}, nil)).(*remotePlugin)
	defer plugin.Close()
	grads := make([][]float64, 32)
	for i := range grads {
		grads[i] = make([]float64, 250_000)
	}
	b.SetBytes(32 * 250_000 * float64Size)
	for b.Loop() {
		must(plugin.exchange(encodeInput(typicalInput(), &plugin.spec), grads))
	}
}
