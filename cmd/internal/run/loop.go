package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
)

// errHopeless marks a failure that resuming would only repeat.
var errHopeless = errors.New("the weights are finite, but too large to go on from; start again with --lr auto or a lower rate")

// leastScored is the least number of training samples behind the final loss. A short run scores no more than it saw.
const leastScored = 500

func (s *session) run(ctx context.Context) (*Summary, error) {
	if s.at.Step == 0 {
		s.display.say(fmt.Sprintf("Training %v, into %s", s.task, s.folder.Path))
	} else {
		s.display.say(fmt.Sprintf("Resuming %v, from step %d in %s", s.task, s.at.Step, s.folder.Path))
	}
	var summary *Summary
	err := s.train(ctx)
	if err == nil {
		err = s.save()
	}
	if err == nil {
		summary, err = s.finish(ctx)
	}
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		if err = s.save(); err == nil {
			err = ErrInterrupted
		}
	}
	return summary, err
}

func (s *session) ended() bool { return s.at.Step >= s.task.Settings.Steps || s.at.StopReason != "" }

func (s *session) train(ctx context.Context) error {
	if err := s.review(ctx); err != nil || s.ended() {
		return err
	}
	for batch, err := range s.batches.Iter() {
		if err != nil {
			return err
		}
		metrics, err := s.trainer.TrainStep(batch)
		for _, metric := range metrics {
			metric.MustFinalizeAll()
		}
		s.at.Step, s.at.Reviewed = s.at.Step+1, false
		if err = s.record(err); err == nil && s.ended() {
			err = s.record(s.trainer.Flush())
		}
		if err == nil {
			err = s.review(ctx)
		}
		if err != nil || s.ended() {
			return err
		}
		if time.Since(s.savedAt) >= s.options.CheckpointEvery {
			if err := s.save(); err != nil {
				return err
			}
		}
	}
	return nil
}

// record takes note of the trainer's decision, if it has made one, and passes on its error.
func (s *session) record(err error) error {
	if !s.trainer.Decided() {
		return err
	}
	last := s.trainer.Chain().Last()
	if last.Decision.Skip && last.Decision.Stop {
		return fmt.Errorf("%s\n%w", last.Decision.StopReason, errHopeless)
	}
	s.at.add(last)
	for _, event := range last.Events {
		if event.Name == chain.EventSkip || event.IsTrouble() && event.Name != chain.EventStop {
			s.display.say(fmt.Sprintf("step %d: %s", s.at.Step, event.Message))
		}
	}
	s.display.show(s.at.Step, last)
	return err
}

// review evaluates and observes the latest step, once. If ctx ends in its course, it has logged nothing, and is
// repeated when the run is resumed.
func (s *session) review(ctx context.Context) error {
	if s.at.Reviewed {
		return ctx.Err()
	}
	tuner := s.trainer.Chain()
	var test score
	var err error
	// The last step's evaluation comes with the summary.
	if s.at.Step > 0 && !s.ended() && Due(s.at.Step, s.task.Settings.Steps, evaluations(s.task)) {
		test, err = s.evaluator.score(ctx, s.task.Data.Test, s.task.Data.Test.Len())
	}
	if err == nil && s.options.Observe != nil {
		err = s.options.Observe(ctx, Moment{s.task, s.at.Step, tuner.Steps(), tuner.Samples(), s.log.Logger, s.folder.File(LogFile)})
	}
	if err == nil {
		err = s.logScores(score{}, test)
	}
	if err != nil {
		return err
	}
	s.at.Reviewed = true
	return cmp.Or(s.log.Err(), ctx.Err())
}

func (s *session) logScores(training, test score) error {
	if !test.loss.IsKnown() {
		return nil
	}
	tuner := s.trainer.Chain()
	return runlog.Eval{
		Step: tuner.Steps(), Samples: tuner.Samples(), TrainLoss: training.loss, TestLoss: test.loss, TestAccuracy: test.accuracy,
	}.Log(s.log.Logger)
}

// finish comes after the last checkpoint, so resuming a run that has ended does this again.
func (s *session) finish(ctx context.Context) (*Summary, error) {
	set, tuner := s.task.Data, s.trainer.Chain()
	training, err := s.evaluator.score(ctx, set.Train, int(min(max(tuner.Samples(), leastScored), int64(set.Train.Len()))))
	if err != nil {
		return nil, err
	}
	test, err := s.evaluator.score(ctx, set.Test, set.Test.Len())
	if err != nil {
		return nil, err
	}
	board := &tuner.Last().Signals
	summary := &Summary{
		Format: summaryFormat, Parameters: models.Parameters(s.task.Store),
		TrainLoss: training.loss, TestLoss: test.loss, TestAccuracy: test.accuracy,
		Updates: tuner.Steps(), Samples: tuner.Samples(), Seconds: s.seconds(), Course: s.at.Course,
		StepCap: board.Number(signals.StepCap), NoiseScale: board.Number(signals.NoiseScale), Regime: board.Label(signals.Regime),
		Settings: s.task.Settings.flags(), Folder: s.folder.Path, task: s.task,
	}
	if rise, ok := board.Number(signals.Setback).Get(); ok {
		summary.Failures = append(slices.Clip(summary.Failures), fmt.Sprintf("the loss ended %.3g above its best", rise))
	}
	end := runlog.End{Step: summary.Updates, Samples: summary.Samples, Seconds: summary.Seconds, Reason: summary.StopReason}
	if err := errors.Join(s.logScores(training, test), end.Log(s.log.Logger)); err != nil {
		return nil, err
	}
	if _, err := s.log.Sync(); err != nil {
		return nil, err
	}
	if err := s.folder.WriteJSON(SummaryFile, summary); err != nil {
		return nil, err
	}
	if err := s.folder.writeReport(s.folder.File(LogFile)); err != nil {
		return summary, err
	}
	if !summary.TrainLoss.IsKnown() {
		return summary, fmt.Errorf("the final loss is not finite\n%w", errHopeless)
	}
	if len(summary.Failures) > 0 {
		return summary, fmt.Errorf("%w: %s", ErrSpoiled, strings.Join(summary.Failures, "; "))
	}
	return summary, nil
}
