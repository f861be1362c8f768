// Package batchgrowth doubles the batch while the fitted noise says that this pays.
//
// Below the noise scale tr Σ/‖∇f‖², a batch of twice the size bears nearly twice the step, so half the updates make
// the same progress on the same samples. Above it they do not, nor where the curvature leaves no room for that step.
package batchgrowth

import (
	"cmp"
	"fmt"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "batchgrowth"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	MaxFactor int     `json:"max_factor" doc:"The largest batch, as a multiple of the first. 1 turns growth off. Default 16."`
	Room      float64 `json:"room" doc:"The batch doubles only while the automatic step, as one of plain SGD, is under room/L. More saves updates, and costs some loss. Default 1."`
}

const (
	defaultMaxFactor = 16
	// settleUpdates are made at each size before the next, so that the fit has seen it.
	settleUpdates = 40
	// The first earlyShare of a run keeps its batch: curvature, not noise, limits it.
	earlyShare = 0.1
	// The samples so far must fill minBatchesSeen of the new batch: however noisy, a run needs that many updates.
	minBatchesSeen = 100
	// minUpdatesLeft must remain at the new size, for the decay to act on.
	minUpdatesLeft = 20
	// Twice a step of defaultRoom/L is still stable.
	defaultRoom = 1
)

type state struct {
	First int `json:"first"`
	Size  int `json:"size"`
	// Updates have been made at Size.
	Updates int `json:"updates"`
	// Refused is a size that the loop could not fit.
	Refused int `json:"refused"`
}

// Plugin is the batch scheduler.
type Plugin struct {
	chain.JSONState[state]
	maxFactor int
	room      float64
}

// New returns the scheduler.
func New(s Settings) (*Plugin, error) {
	if s.MaxFactor < 0 {
		return nil, fmt.Errorf("max_factor is %d; it must be at least 1", s.MaxFactor)
	}
	if !(s.Room >= 0) {
		return nil, fmt.Errorf("room is %g; it must be positive", s.Room)
	}
	return &Plugin{maxFactor: cmp.Or(s.MaxFactor, defaultMaxFactor), room: cmp.Or(s.Room, defaultRoom)}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.BatchScheduler, Patient: true, StateVersion: 1,
		Doc:   "Doubles the batch while the fitted noise says that this pays.",
		Needs: []chain.Signal{signals.NoiseScale},
		Uses:  []chain.Signal{signals.AutoStep, signals.L},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if o.FixedBatch {
		return nil
	}
	if s.First == 0 {
		s.First = o.BatchSize
	}
	if s.Refused == 0 {
		// A loop that enlarges its batch by itself is not asked to go back.
		s.Size = max(s.Size, o.BatchSize)
	}
	if o.BatchSize >= s.Size {
		s.Updates = min(s.Updates+1, settleUpdates)
	}
	out.Reason = "the batch stays as it is"
	if o.RefusedBatch > 0 && in.Decision.BatchSize < s.Size {
		s.Refused, s.Size = o.RefusedBatch, in.Decision.BatchSize
		out.Reason = "the loop could not fit the larger batch"
	} else if reason := p.reasonToDouble(in); reason != "" {
		s.Size, s.Updates, out.Reason = 2*s.Size, 0, reason
	}
	out.BatchSize = s.Size
	return nil
}

func (p *Plugin) reasonToDouble(in *chain.Input) string {
	s, o := &p.State, &in.Observation
	if s.Updates < settleUpdates || s.Refused > 0 || s.Size > cmp.Or(min(o.Population, chain.MaxBatchSize), chain.MaxBatchSize)/2 {
		return ""
	}
	next, samples, budget := 2*float64(s.Size), float64(in.Samples), float64(o.Budget)
	factor := next / float64(s.First)
	if factor > float64(p.maxFactor) || samples < minBatchesSeen*next {
		return ""
	}
	if budget > 0 && (samples < earlyShare*budget || budget-samples < minUpdatesLeft*next) {
		return ""
	}
	autoStep, smoothness := in.Signals.Number(signals.AutoStep).Or(0), in.Signals.Number(signals.L).Or(0)
	if in.Signals.Number(signals.NoiseScale).Or(0) <= next || autoStep*o.Optimizer.Gain()*smoothness > p.room {
		return ""
	}
	return "the noise scale is above twice the batch, and the curvature has room for twice the step"
}
