package run

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/sampled"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/sampler"
	"github.com/estune/estune/plugins/tensorboard"
)

// position is how far a run has come.
type position struct {
	// Step counts the batches of the starting size. Reviewed says that what follows this step is in the log.
	Step     int     `json:"step"`
	Reviewed bool    `json:"reviewed"`
	Seconds  float64 `json:"seconds"`
	Course
}

// session is one process's share of a run.
type session struct {
	options Options
	task    *Task
	folder  *Folder
	log     *runlog.File
	// logTo stands for the log in the chain's logger, which is made before the log is opened.
	logTo   struct{ io.Writer }
	display *display

	trainer   *gomlx.Trainer
	batches   *sampled.Dataset
	evaluator evaluator

	at           position
	dataChecksum string
	// started is when at.Seconds was last brought up to date.
	started, savedAt time.Time
	savedStep        int
}

// open readies the run, from a checkpoint if one is given. It leaves the folder's files alone until all else has worked.
func (s *session) open(saved *checkpoint) error {
	task, settings := s.task, &s.task.Settings
	draws, err := sampler.New(settings.Sampler, task.Data.Train.Len(), settings.Batch, uint64(*settings.Seed))
	if err != nil {
		return err
	}
	plan, err := chainConfig(settings)
	if err != nil {
		return err
	}
	if s.folder == nil {
		if s.folder, err = Claim(s.options.Out, DefaultParent); err != nil {
			return err
		}
		if err := s.folder.RefuseUsed(); err != nil {
			return err
		}
	}
	if err := s.buildTrainer(plan); err != nil {
		return err
	}
	s.display, s.dataChecksum = newDisplay(s.options.Progress, settings.Steps), task.dataChecksum()
	if saved == nil {
		// From here on the folder can be resumed, whenever the process dies.
		saved = &checkpoint{Settings: *settings, DataChecksum: s.dataChecksum, Sampler: draws.State()}
		err = s.folder.saveCheckpoint(saved)
	} else if err = s.restore(saved, draws); err != nil {
		err = fmt.Errorf("resuming %s: %w", s.folder.Path, err)
	}
	if err != nil {
		return err
	}
	s.batches, s.savedAt = sampled.New(draws, task.uploadedBatch), time.Now()
	return s.openLog(saved.LogBytes, plan)
}

func (s *session) buildTrainer(plan *config.File) (err error) {
	task, settings := s.task, &s.task.Settings
	plan.Logger = new(zerolog.New(&s.logTo).With().Timestamp().Logger())
	if s.options.TensorBoard || s.options.Resume && s.folder.Holds(tensorboard.Name) != "" {
		addTensorBoard(plan, s.folder.File(tensorboard.Name))
	}
	tuner, err := plan.NewChain()
	if err != nil {
		return err
	}
	rate, _ := settings.ownRate()
	s.trainer = gomlx.NewTrainer(task.Backend, task.Store, task.Model, loss.SparseCategoricalCrossEntropyLogits,
		newOptimizer(settings.Optimizer, rate, *settings.WeightDecay), nil, nil,
		gomlx.Options{Chain: tuner, Budget: task.budget(), FixedBatch: settings.FixedBatch, MaxBatch: task.Data.Train.Len()})
	s.evaluator, err = newEvaluator(task)
	return errors.Join(s.trainer.Err(), err)
}

func (s *session) restore(saved *checkpoint, draws *sampler.Sampler) error {
	if saved.DataChecksum != s.dataChecksum {
		return fmt.Errorf("%s is not the data that the run began with", s.task.Settings.Data)
	}
	s.at, s.savedStep = saved.Position, saved.Position.Step
	if err := errors.Join(draws.Restore(saved.Sampler), saved.fill(s.task.Store)); err != nil || saved.Trainer == nil {
		return err
	}
	return s.trainer.Restore(saved.Trainer)
}

func (s *session) seconds() float64 {
	now := time.Now()
	s.at.Seconds, s.started = s.at.Seconds+now.Sub(s.started).Seconds(), now
	return s.at.Seconds
}

// save syncs the log first, so that a checkpoint never counts on lines that a crash could lose.
func (s *session) save() error {
	logBytes, err := s.log.Sync()
	if err != nil {
		return err
	}
	trainer, err := s.trainer.Save()
	if err != nil {
		return err
	}
	s.seconds()
	err = s.folder.saveCheckpoint(&checkpoint{
		Settings: s.task.Settings, DataChecksum: s.dataChecksum, Position: s.at, Sampler: s.batches.State(),
		LogBytes: logBytes, Trainer: trainer, Variables: variablesOf(s.task.Store),
	})
	if err == nil {
		s.savedAt, s.savedStep = time.Now(), s.at.Step
	}
	return err
}

func (s *session) close() (err error) {
	if s.display != nil {
		s.display.clear()
	}
	if s.trainer != nil {
		err = s.trainer.Close()
	}
	if s.log != nil {
		_ = s.log.Close() // A run that succeeds has synced it.
	}
	if s.task != nil {
		s.task.Store.Finalize()
	}
	if s.folder != nil {
		err = errors.Join(err, s.folder.Release())
	}
	return err
}
