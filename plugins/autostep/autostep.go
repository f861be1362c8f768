// Package autostep finds the step size that a run's measurements support.
//
// At a step size η, gradient noise holds the loss about η·E‖g‖²/4 above where it would settle. The plugin chooses
// that product, the allowance, and divides by the second moment. The allowance is a weighted geometric mean of three
// estimates, each in units of the loss, and is raised where the ES fit finds that noise makes up most of the gradient.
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
	Without string `json:"without" doc:"A part of the rule to leave out, to see what it does: distance, gap, spread, noise, optimizer, spike or warm-up."`
}

// The parts of the rule.
const (
	partDistance  = "distance"
	partGap       = "gap"
	partSpread    = "spread"
	partNoise     = "noise"
	partOptimizer = "optimizer"
	partSpike     = "spike"
	partWarmUp    = "warm-up"
)

var parts = []string{partDistance, partGap, partSpread, partNoise, partOptimizer, partSpike, partWarmUp}

const (
	// The first step moves the weights by firstMove of their norm. Where that is zero or unknown it moves them by
	// firstDistance, or under a preconditioner has the size firstStep.
	firstMove     = 0.01
	firstDistance = 1e-4
	firstStep     = 1e-6
	// A gradient whose squared norm is over spikeRatio times the mean shrinks its own step.
	spikeRatio = 1.5
	// memory is the share of the run so far that the allowance is averaged over.
	memory = 0.1
	// The distance is measured each time the run has grown by 1/distanceDivisor, and at least every maxDistanceGap steps.
	distanceDivisor = 12
	maxDistanceGap  = 100
)

type state struct {
	FirstBatch int `json:"first_batch"`
	// Distance is the farthest that the weights have been from their start, and at least the first move.
	Distance     float64 `json:"distance"`
	HasDistance  bool    `json:"has_distance"`
	DistanceStep int64   `json:"distance_step"`
	// Steps counts those with a gradient, in batches of the first size.
	Steps        float64 `json:"steps"`
	LogAllowance float64 `json:"log_allowance"`
	WarmUp       float64 `json:"warm_up"`
	Overrun      bool    `json:"overrun"`
}

// Plugin is the automatic step's monitor.
type Plugin struct {
	chain.JSONState[state]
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
		Name: Name, Role: chain.Monitor, StateVersion: 1, FirstMeasure: chain.MeasureWeights,
		Doc:      "Finds the step size that the run's measurements support, with its warm-up and decay.",
		Needs:    []chain.Signal{signals.LossGap, signals.LossSpread, signals.SecondMoment},
		Uses:     []chain.Signal{signals.NoiseScale},
		Provides: []chain.Signal{signals.AutoStep, signals.WarmUp, signals.Decay},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		s.FirstBatch = o.BatchSize
	}
	growth := float64(o.BatchSize) / float64(s.FirstBatch)
	p.shape(in, growth, out)
	second := in.Signals.Number(signals.SecondMoment).Or(0)
	if second <= 0 {
		if in.Step == maxDistanceGap {
			out.Emit(chain.EventUnavailable, "no gradient has been measured in the optimizer's metric, or all were zero, so there is no automatic step")
		}
		out.Measure = chain.MeasureWeights
		return nil
	}
	out.Measure = p.trackDistance(in, second)

	weight := 1 / (1 + memory*s.Steps/growth)
	s.Steps += growth
	if estimate, ok := p.logAllowance(in, second, growth); ok {
		s.LogAllowance += weight * (estimate - s.LogAllowance)
	}
	// A preconditioner damps a spike by itself.
	if !o.Optimizer.Preconditioned && p.without != partSpike {
		second = max(second, o.GradNormSq/spikeRatio)
	}
	out.Set(signals.AutoStep, min(math.Exp(s.LogAllowance)/second/o.Optimizer.Gain(), chain.MaxMagnitude))
	return nil
}

func (p *Plugin) trackDistance(in *chain.Input, second float64) (next chain.Measure) {
	s, o := &p.State, &in.Observation
	if s.Distance == 0 {
		switch norm := math.Sqrt(o.WeightNormSq.Or(0)); {
		case norm > 0:
			s.Distance = firstMove * norm
		case o.Optimizer.Preconditioned:
			s.Distance = firstStep * math.Sqrt(second)
		default:
			s.Distance = firstDistance
		}
	}
	if distanceSq, ok := o.DistanceSq.Get(); ok {
		s.Distance, s.HasDistance = max(s.Distance, math.Sqrt(distanceSq)), true
	}
	if p.without == partDistance || in.Step-s.DistanceStep < min(in.Step/distanceDivisor, maxDistanceGap) {
		return 0
	}
	s.DistanceStep = in.Step
	return chain.MeasureDistance
}
