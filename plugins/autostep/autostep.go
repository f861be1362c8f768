// Package autostep finds the step size that a run's measurements support.
//
// At a step size η, gradient noise holds the loss about η·E‖g‖²/4 above where it would settle. The plugin chooses
// that product, the allowance, and divides by the second moment. The run's progress gives a range for the allowance.
// Within that range it stays as near as it can to what the distance travelled suggests, which also bounds it.
package autostep

import (
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "autostep"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	Without string `json:"without" doc:"A part of the rule to leave out, to see what it does: distance, gap, spread, noise, persistence, optimizer, spike or warm-up."`
}

// The parts of the rule.
const (
	partDistance    = "distance"
	partGap         = "gap"
	partSpread      = "spread"
	partNoise       = "noise"
	partPersistence = "persistence"
	partOptimizer   = "optimizer"
	partSpike       = "spike"
	partWarmUp      = "warm-up"
)

var parts = []string{partDistance, partGap, partSpread, partNoise, partPersistence, partOptimizer, partSpike, partWarmUp}

const (
	// The second moment counts as at least longShare of its long mean, so that shrinking gradients do not raise the step.
	longShare = 0.65
	// A gradient whose squared norm is over spikeRatio times the mean shrinks its own step.
	spikeRatio = 2
	// memory is the share of the run so far that the allowance is averaged over.
	memory = 0.15
	// The first step, of which nothing is known, moves the weights by at most firstMove of their norm.
	firstMove = 0.002
)

type state struct {
	FirstBatch int `json:"first_batch"`
	// Steps counts those with a gradient, in batches of the first size.
	Steps        float64 `json:"steps"`
	LogAllowance float64 `json:"log_allowance"`
	travel
	record
	phase
}

// Plugin is the automatic step's monitor.
type Plugin struct {
	chain.RewindingState[state]
	without string
}

// New returns the monitor.
func New(s Settings) (*Plugin, error) {
	if s.Without != "" && !slices.Contains(parts, s.Without) {
		return nil, fmt.Errorf("without is %q; the parts of the rule are %v", s.Without, parts)
	}
	return &Plugin{without: s.Without}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Monitor, Patient: true, StateVersion: 2, FirstMeasure: chain.MeasureWeights,
		Doc:      "Finds the step size that the run's measurements support, with its warm-up and decay.",
		Needs:    []chain.Signal{signals.LossSlope, signals.SecondMoment},
		Uses:     []chain.Signal{signals.LossSlopeError, signals.LongSecondMoment, signals.Persistence, signals.NoiseScale, signals.L},
		Provides: []chain.Signal{signals.AutoStep, signals.WarmUp, signals.Decay, signals.Travel, signals.SupportedStep},
	}
}

// GoBack implements chain.Rewinder. The schedule stays, as the samples since the copy are spent.
func (p *Plugin) GoBack() {
	now := p.State.phase
	p.RewindingState.GoBack()
	p.State.phase = now
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		s.FirstBatch = o.BatchSize
	}
	growth := float64(o.BatchSize) / float64(s.FirstBatch)
	p.shape(in, growth, out)
	s.recordLoss(o.Loss)
	second := max(in.Signals.Number(signals.SecondMoment).Or(0), longShare*in.Signals.Number(signals.LongSecondMoment).Or(0))
	if second <= 0 {
		if in.Step == maxDistanceGap {
			out.Emit(chain.EventUnavailable, "no gradient has been measured in the optimizer's metric, or all were zero, so there is no automatic step")
		}
		out.Measure = chain.MeasureWeights
		return nil
	}
	isFirst, weight := s.Steps == 0, 1/(1+memory*s.Steps/growth)
	out.Measure = s.measureTravel(in, second, isFirst)
	s.Steps += growth

	e := p.gather(in, second, growth)
	allowance := e.allowance(p.without != partDistance)
	if isFirst {
		allowance = min(allowance, firstMove*s.scale()*math.Sqrt(second))
	}
	if allowance > 0 {
		s.LogAllowance += weight * (math.Log(min(allowance, chain.MaxMagnitude)) - s.LogAllowance)
	}
	if e.start > 0 {
		out.Set(signals.Travel, min(normShare*math.Exp(s.LogAllowance)/e.start, chain.MaxMagnitude))
	}
	gain := o.Optimizer.Gain()
	out.Set(signals.SupportedStep, min(p.supported(&e, o)/second/gain, chain.MaxMagnitude))

	// A preconditioner damps a spike by itself.
	if !o.Optimizer.Preconditioned && p.without != partSpike {
		out.Outlook.ShrinkAbove = spikeRatio * second
		second = max(second, o.GradNormSq/spikeRatio)
	}
	step := min(math.Exp(s.LogAllowance)/second/gain, chain.MaxMagnitude)
	out.Set(signals.AutoStep, step)
	s.reckonTravel(s.WarmUp*step*gain*math.Sqrt(second), e.proven() > 0)
	return nil
}
