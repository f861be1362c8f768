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

// One batch says little about E‖g‖², so a measurement is the mean of several.
const (
	samplesPerMeasurement = 5
	stepsPerMeasurement   = 10
)

// steps collects a run's noise samples, and the record of its envelope.
type steps struct {
	history es.History
	lowest  float64
	// size is that of the last batch, and batch its effective size.
	size  int
	batch float64

	// samples is the noise measurement being pooled.
	samples      es.Row
	measurements thinned[es.Row]

	// fitted is the run's own fit of ‖g‖², and each follows how single batches compare with it.
	fitted float64
	each   es.Envelope
	// moments is the measurement of ‖g‖² being pooled, and expected what was predicted before it.
	moments   es.Row
	expected  float64
	envelope  es.Envelope
	forecasts thinned[float64]
}

func (s *steps) add(in *chain.Input) {
	o := &in.Observation
	if o.BatchSize != s.size {
		s.expected = 0
	}
	s.size, s.batch, s.lowest = o.BatchSize, es.EffectiveBatch(o), min(s.lowest, o.Loss)
	if sample := es.NoiseRow(in); in.Noise.IsKnown() && sample.IsUsable() {
		s.history.Add(sample)
		if s.samples.Pool(&sample); s.history.Samples()%samplesPerMeasurement == 0 {
			s.measurements.add(s.samples)
			s.samples = es.Row{}
		}
	}
	if second, ok := o.SecondMoment().Get(); ok && s.expected > 0 {
		s.check(second)
	}
	if s.fitted = in.Signals.Number(signals.FittedSecondMoment).Or(0); s.expected == 0 {
		s.moments, s.expected = es.Row{}, s.fitted*math.Exp(s.each.Bias)
	}
}

func (s *steps) check(secondMoment float64) {
	s.each.Add(s.fitted, secondMoment)
	if s.moments.Pool(&es.Row{Moment: secondMoment, Weight: 1}); s.moments.Weight == stepsPerMeasurement {
		addForecast(&s.forecasts, s.expected*s.envelope.Factor(), s.moments.Moment)
		s.envelope.Add(s.expected, s.moments.Moment)
		s.expected = 0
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
	for i := range s.measurements.kept {
		m := &s.measurements.kept[i]
		m.FullGradNormSq = max(0, m.FullGradNormSq)
		m.Moment = m.FullGradNormSq + m.Moment/s.batch
	}
	result := &Result{FStarSource: source, BatchSize: s.size, Rows: s.history.Samples(), Method: methodInstrumented}
	result.finish(fit.ForBatch(s.batch), s.measurements.kept, s.forecasts.kept)
	return result, nil
}
