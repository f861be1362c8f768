package analysis

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
)

// readLog fits a study's measurements if the log has them, as they are far more exact, and else the noise samples.
func readLog(r io.Reader, fStar *float64) (result *Result, err error) {
	reader := runlog.NewReader(r)
	study, run := newMeasurements(fStar), steps{lowest: math.Inf(1)}
	studyBatch := 0
	for record, err := range reader.All() {
		switch m := record.Measurement; {
		case err != nil:
			return nil, err
		case record.Event == runlog.EventStep:
			run.add(&record.Step.Input)
		case m != nil:
			if studyBatch == 0 {
				studyBatch = m.BatchSize
			}
			row := es.Row{FullGradNormSq: m.FullGradNormSq, Moment: m.GradSecondMoment}
			if err := study.add(m.Loss, m.FullGradNormSq, rebatch(row, float64(m.BatchSize), float64(studyBatch))); err != nil {
				return nil, fmt.Errorf("line %d: %w", record.Line, err)
			}
		}
	}
	if study.count >= fewestRows || study.count > 0 && run.history.Samples() == 0 {
		if result, err = study.result(); err == nil {
			result.BatchSize = studyBatch
		}
	} else {
		result, err = run.result(fStar)
	}
	if err == nil && reader.CutOff() {
		result.Notes = append(result.Notes, "the last line was left out: it is cut off")
	}
	return result, err
}

// rebatch is the second moment that a row would have had with another batch size. A size of 0 is unknown.
func rebatch(r es.Row, from, to float64) float64 {
	if from == to || from == 0 || to == 0 {
		return r.Moment
	}
	grad := min(r.FullGradNormSq, r.Moment)
	return max(0, grad+(r.Moment-grad)*from/to)
}

// stepsPerMeasurement is the number of batches whose mean ‖g‖² counts as one measurement of E‖g‖².
const stepsPerMeasurement = 10

// steps collects a run's noise samples, and the second moments against which their fit is checked.
type steps struct {
	history es.History
	lowest  float64
	// size is that of the last batch, and batch its effective size.
	size  int
	batch float64

	open      check
	predicted float64
	envelope  es.Envelope
	checks    thinned
}

func (s *steps) add(in *chain.Input) {
	o := &in.Observation
	s.size, s.batch, s.lowest = o.BatchSize, es.EffectiveBatch(o), min(s.lowest, o.Loss)
	if in.Noise.IsKnown() {
		s.history.Add(es.NoiseRow(in))
	}
	second, hasSecond := o.SecondMoment().Get()
	grad, hasGrad := in.Signals.Number(signals.FullGradNormSq).Get()
	row := es.Row{Loss: o.Loss, FullGradNormSq: grad, Moment: second, Weight: 1}
	if !hasSecond || !hasGrad || !row.IsUsable() {
		return
	}
	if s.open.batch != s.batch || s.open.Weight == stepsPerMeasurement {
		// The forecast is made from the run's own fit at this step, which is not part of the measurement.
		s.predicted = in.Signals.Number(signals.FittedSecondMoment).Or(0)
		s.open = check{batch: s.batch, bound: s.predicted * s.envelope.Factor()}
		return
	}
	if s.open.Pool(&row); s.open.Weight == stepsPerMeasurement {
		s.envelope.Add(s.predicted, s.open.Moment)
		s.checks.add(s.open)
	}
}

func (s *steps) result(given *float64) (*Result, error) {
	if s.history.Samples() == 0 {
		return nil, errors.New("the log has no noise samples: the loop must answer probes, or report per-sample or per-part norms")
	}
	fStar, source := chooseFStar(given, s.lowest)
	fit := s.history.Fit(given)
	if given == nil {
		if fit = fit.WithFStar(fStar, 0); fit.FStar != fStar {
			source = "estimated: the lowest that leaves C at 0 or more"
		}
	}
	for i := range s.checks.kept {
		c := &s.checks.kept[i]
		moment := rebatch(c.Row, c.batch, s.batch)
		if c.Moment > 0 {
			c.Moment, c.bound = moment, c.bound*(moment/c.Moment)
		}
	}
	result := &Result{FStarSource: source, BatchSize: s.size, Rows: s.history.Samples(), Method: methodInstrumented}
	result.finish(fit.ForBatch(s.batch), s.checks.kept)
	return result, nil
}
