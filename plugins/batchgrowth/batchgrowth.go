// Package batchgrowth doubles the batch in place of decaying the step, while the fitted noise says that this pays.
package batchgrowth

import (
	"fmt"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "batchgrowth"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	MaxFactor int `json:"max_factor" doc:"The largest batch, as a multiple of the first. 1 turns growth off. Default 16."`
}

const defaultMaxFactor = 16

type state struct {
	First   int `json:"first"`
	Size    int `json:"size"`
	Refused int `json:"refused"`
}

// Plugin is the batch scheduler.
type Plugin struct {
	chain.JSONState[state]
	settings Settings
}

// New returns the scheduler.
func New(s Settings) (*Plugin, error) {
	if s.MaxFactor < 0 {
		return nil, fmt.Errorf("max_factor is %d; it must be at least 1", s.MaxFactor)
	}
	if s.MaxFactor == 0 {
		s.MaxFactor = defaultMaxFactor
	}
	return &Plugin{settings: s}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.BatchScheduler, StateVersion: 1,
		Doc:  "Doubles the batch in place of decaying the step, while the fitted noise says that this pays.",
		Uses: []chain.Signal{signals.NoiseScale},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if o.FixedBatch {
		return nil
	}
	if s.First == 0 {
		s.First, s.Size = o.BatchSize, o.BatchSize
	}
	out.Reason = "the batch stays as it is"
	if o.RefusedBatch > s.First && o.RefusedBatch <= s.Size {
		s.Refused, s.Size = o.RefusedBatch, max(s.First, o.RefusedBatch/2)
		out.Reason = "the loop could not fit the larger batch"
	}
	next, left := 2*s.Size, float64(o.Budget-in.Samples)/float64(o.Budget)
	if o.Budget > 0 && o.BatchSize >= s.Size && next/s.First <= p.settings.MaxFactor && next <= chain.MaxBatchSize &&
		(s.Refused == 0 || next < s.Refused) && left*left*float64(next/s.First) < 1 && left*float64(o.Budget) > 8*float64(next) &&
		in.Signals.Number(signals.NoiseScale).Or(0) > float64(next) {
		s.Size, out.Reason = next, "the noise scale is above the doubled batch, and the step is due to halve"
	}
	out.BatchSize = s.Size
	return nil
}
