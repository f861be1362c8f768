// Package study trains one model under the four samplers, measures the terms of Expected Smoothness as it goes, and
// judges the three claims of the paper's experiments.
package study

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/estune/estune/cmd/internal/run"
	"github.com/estune/estune/pkg/sampler"
)

// DefaultParent holds the numbered folders of studies that were given none.
const DefaultParent = "studies"

const (
	format      = 1
	planFile    = "study.json"
	verdictFile = "verdict.json"

	// leastMeasurements leaves the first phase more of them than the model has constants.
	leastMeasurements = 12
	maxSeeds          = 100
)

// Design says how much a study measures. A zero field takes its default, or under Resume its saved value.
type Design struct {
	// Measurements counts those after the one at the start.
	Measurements int `json:"measurements"`
	// Draws is the number of batches behind each second moment.
	Draws int `json:"draws"`
	// Seeds is the number of runs under each sampler. Only the first is measured throughout.
	Seeds int `json:"seeds"`
}

// DefaultDesign holds the defaults.
var DefaultDesign = Design{Measurements: 30, Draws: 50, Seeds: 3}

func (d Design) or(other Design) Design {
	return Design{cmp.Or(d.Measurements, other.Measurements), cmp.Or(d.Draws, other.Draws), cmp.Or(d.Seeds, other.Seeds)}
}

// Options describe a study, and where it goes.
type Options struct {
	// Settings are those of every run, but for the sampler and the seed, which counts up. The batch never grows.
	// Unless they say otherwise, a run is 600 steps of plain SGD at the constant rate 0.1.
	Settings run.Settings
	Design
	// Out is the study's folder. If it is empty, that is a new one in DefaultParent, or under Resume the latest there.
	Out      string
	Resume   bool
	Progress io.Writer
}

// plan is study.json, which keeps the runs that are yet to start like those that have.
type plan struct {
	Format   int          `json:"format"`
	Settings run.Settings `json:"settings"`
	Design   Design       `json:"design"`
}

func newPlan(o *Options) plan {
	s := o.Settings
	// The samplers are compared under the same steps and batches, which a guard or growth would change.
	s.FixedBatch, s.Unguarded = true, true
	s.Optimizer, s.Seed = cmp.Or(s.Optimizer, "sgd"), cmp.Or(s.Seed, new(int64(1)))
	if s.Optimizer == "sgd" {
		s.Rate = cmp.Or(s.Rate, "0.1")
	}
	if s.Epochs == 0 {
		s.Steps = cmp.Or(s.Steps, 600)
	}
	return plan{Format: format, Settings: s, Design: o.or(DefaultDesign)}
}

func (p *plan) validate() error {
	switch d := p.Design; {
	case d.Measurements < leastMeasurements:
		return fmt.Errorf("--measurements is %d; the fits need at least %d", d.Measurements, leastMeasurements)
	case d.Draws < 1:
		return fmt.Errorf("--draws is %d; it must be above 0", d.Draws)
	case d.Seeds < 1 || d.Seeds > maxSeeds:
		return fmt.Errorf("--seeds is %d; it must be between 1 and %d", d.Seeds, maxSeeds)
	}
	return nil
}

// resumedPlan returns the folder's plan, if the options do not contradict it.
func resumedPlan(folder *run.Folder, o *Options) (p plan, err error) {
	content, err := os.ReadFile(folder.File(planFile))
	if err == nil {
		err = json.Unmarshal(content, &p)
	}
	switch {
	case err != nil:
		return p, fmt.Errorf("reading %s: %w", folder.File(planFile), err)
	case p.Format != format || p.Settings.Seed == nil:
		return p, fmt.Errorf("%s is no study of format %d", folder.File(planFile), format)
	case o.or(p.Design) != p.Design:
		return p, fmt.Errorf("the study was started with --measurements %d --draws %d --seeds %d; leave those flags out",
			p.Design.Measurements, p.Design.Draws, p.Design.Seeds)
	}
	p.Settings, err = p.Settings.ResumedBy(o.Settings)
	return p, cmp.Or(err, p.validate())
}

// Run carries out the study, and writes a folder for each run, the report and the verdict.
func Run(ctx context.Context, o Options) (_ *Verdict, err error) {
	p := newPlan(&o)
	if err := cmp.Or(o.Settings.Validate(), p.validate()); err != nil {
		return nil, err
	}
	if o.Resume {
		o.Out = cmp.Or(o.Out, run.Latest(DefaultParent))
	}
	folder, err := run.Claim(o.Out, DefaultParent)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, folder.Release()) }()
	if o.Resume && folder.Holds(planFile) != "" {
		p, err = resumedPlan(folder, &o)
	} else {
		err = folder.RefuseUsed(planFile, verdictFile)
	}
	if err != nil {
		return nil, err
	}

	var arms []arm
	var logs []string
	for _, kind := range sampler.Kinds() {
		arms = append(arms, arm{sampler: kind})
		logs = append(logs, filepath.Join(folder.File(string(kind)), run.LogFile))
	}
	for repeat := range p.Design.Seeds {
		for i := range arms {
			if err := p.train(ctx, &arms[i], repeat, folder, &o); err != nil {
				return nil, resumeHint(err, folder)
			}
		}
	}
	verdict := judge(arms, window(p.Design.Measurements))
	verdict.Folder = folder.Path
	return verdict, errors.Join(folder.WriteJSON(verdictFile, verdict), verdict.writeReport(folder, logs))
}

func resumeHint(err error, folder *run.Folder) error {
	if resumable, ok := errors.AsType[*run.ResumableError](err); ok {
		resumable.Out = folder.Path
	}
	return err
}

// train runs one seed under the arm's sampler, and adds its results to the arm.
func (p *plan) train(ctx context.Context, a *arm, repeat int, folder *run.Folder, o *Options) error {
	settings, name := p.Settings, string(a.sampler)
	settings.Sampler, settings.Seed = a.sampler, new(*settings.Seed+int64(repeat))
	if settings.Steps > 0 {
		settings.Epochs = 0
	}
	if repeat > 0 {
		name = fmt.Sprintf("%s-seed%d", name, *settings.Seed)
	}
	r := &recorder{design: p.Design, endOnly: repeat > 0}
	summary, err := run.Train(ctx, run.Options{
		Settings: settings, Out: folder.File(name), Resume: o.Resume, Progress: o.Progress, LeastSteps: p.Design.Measurements,
		Observe: func(ctx context.Context, m run.Moment) error {
			if m.Step == 0 && folder.Holds(planFile) == "" {
				// The first run has settled the defaults.
				p.Settings = m.Settings
				if err := folder.WriteJSON(planFile, p); err != nil {
					return err
				}
			}
			return r.observe(ctx, m)
		},
	})
	// A study is of whatever run there was, and the log has the warnings.
	if err != nil && !errors.Is(err, run.ErrSpoiled) {
		return err
	}
	rows, err := readMeasurements(filepath.Join(summary.Folder, run.LogFile))
	switch {
	case err != nil:
		return err
	case summary.StopReason != "":
		return fmt.Errorf("a study needs whole runs, and %s was %s", name, summary.StopReason)
	case len(rows) == 0 || repeat == 0 && len(rows) <= p.Design.Measurements:
		return fmt.Errorf("the log of %s has lost measurements; remove that folder and resume", summary.Folder)
	case repeat == 0:
		a.rows = rows
	}
	a.losses, a.accuracies = append(a.losses, rows[len(rows)-1].Loss), append(a.accuracies, summary.TestAccuracy.Or(0))
	a.updates, a.limited = a.updates+summary.Updates, a.limited+summary.Limited
	return nil
}
