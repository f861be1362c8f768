// Package run trains a built-in model into a folder, from which the run can be resumed.
package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/gomlx/backend"
)

const (
	// DefaultParent holds the numbered folders of runs that were given none.
	DefaultParent = "runs"
	// DefaultCheckpointEvery is the most work that a crash loses.
	DefaultCheckpointEvery = time.Minute
)

// ErrInterrupted is wrapped by the error of a run whose context ended. The run was saved first.
var ErrInterrupted = errors.New("interrupted")

// ErrSpoiled is wrapped by the error of a run that reached its end, with all its files, and whose result is in doubt.
var ErrSpoiled = errors.New("the run finished, but its result is in doubt")

// ResumableError ended a run that can go on from the checkpoint of Step.
type ResumableError struct {
	Err  error
	Step int
	// Out is the folder to resume.
	Out string
}

func (e *ResumableError) Error() string {
	return fmt.Sprintf("%v\nthe checkpoint of step %d is safe; go on with --resume --out %s", e.Err, e.Step, e.Out)
}

func (e *ResumableError) Unwrap() error { return e.Err }

// Options describe a run, and where it goes.
type Options struct {
	Settings Settings
	// Out is the run's folder. If it is empty, that is a new one in DefaultParent, or under Resume the latest there.
	Out string
	// Resume goes on from the folder's checkpoint. If the folder holds no run, one starts.
	Resume          bool
	CheckpointEvery time.Duration
	TensorBoard     bool
	// LeastSteps refuses a shorter run.
	LeastSteps int
	// Progress, if set, is told how the run goes.
	Progress io.Writer
	// Observe, if set, is called before the first step and after each. It must change no variable.
	Observe func(context.Context, Moment) error
}

// Moment is a run between two steps.
type Moment struct {
	*Task
	// Step counts the batches of the starting size so far, Updates the updates, and Samples their samples.
	Step             int
	Updates, Samples int64
	// Logger writes to the run's log, which is at LogPath.
	Logger  *zerolog.Logger
	LogPath string
}

// Train runs to the end of the budget, and writes the log, the summary and the report. If ctx ends first, it saves a
// checkpoint and returns ErrInterrupted.
func Train(ctx context.Context, o Options) (_ *Summary, err error) {
	if err := o.Settings.Validate(); err != nil {
		return nil, err
	}
	if o.Progress == nil {
		o.Progress = io.Discard
	}
	o.CheckpointEvery = cmp.Or(o.CheckpointEvery, DefaultCheckpointEvery)
	device, err := backend.Open()
	if err != nil {
		return nil, err
	}
	defer device.Finalize()

	s := &session{options: o, started: time.Now()}
	defer func() { err = errors.Join(err, s.close()) }()
	saved, err := s.findCheckpoint()
	if err != nil {
		return nil, err
	}
	settings := o.Settings
	if saved != nil {
		if settings, err = saved.Settings.ResumedBy(settings); err != nil {
			return nil, err
		}
	}
	if s.task, err = newTask(ctx, settings, device, o.Progress); err != nil {
		return nil, err
	}
	if steps := s.task.Settings.Steps; steps < o.LeastSteps {
		return nil, fmt.Errorf("the run has %d steps, and needs at least %d", steps, o.LeastSteps)
	}
	if err := s.open(saved); err != nil {
		return nil, err
	}
	summary, err := s.run(ctx)
	if err != nil && !errors.Is(err, errHopeless) && !errors.Is(err, ErrSpoiled) {
		err = &ResumableError{Err: err, Step: s.savedStep, Out: s.folder.Path}
	}
	return summary, err
}

// findCheckpoint claims the folder of a run that is to be resumed, and reads its checkpoint.
func (s *session) findCheckpoint() (*checkpoint, error) {
	if !s.options.Resume {
		return nil, nil
	}
	var err error
	if s.folder, err = Claim(cmp.Or(s.options.Out, Latest(DefaultParent)), DefaultParent); err != nil {
		return nil, err
	}
	say := func(message string) { fmt.Fprintln(s.options.Progress, message) }
	saved, err := s.folder.loadCheckpoint(say)
	if saved == nil && err == nil {
		if name := s.folder.Holds(LogFile, SummaryFile, ReportFile); name != "" {
			return nil, fmt.Errorf("%s has a %s but no checkpoint to resume from; choose another --out", s.folder.Path, name)
		}
		say(fmt.Sprintf("%s holds no run to resume, so one starts", s.folder.Path))
	}
	return saved, err
}
