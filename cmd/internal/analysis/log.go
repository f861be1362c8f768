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
	study, run := newMeasurements(fStar), steps{refit: es.Refit{FStar: fStar}}
	studyBatch := 0
	for record, err := range reader.All() {
		switch m := record.Measurement; {
		case err != nil:
			return nil, err
		case record.Step != nil:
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
	if study.count >= fewestRows || study.count > 0 && run.size == 0 {
		if result, err = study.latest(); err == nil {
			result.BatchSize = studyBatch
		}
	} else {
		result, err = run.result()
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

// steps follows a run's fit, and how it compares with the run's measurements.
type steps struct {
	refit    es.Refit
	recorder recorder
	// latest is the fit at the last step that had one.
	latest Result
	// size is the batch size of that fit.
	size  int
	batch runlog.BatchInForce

	// count counts the noise samples, and samples is the measurement being pooled from them.
	count        int
	samples      es.Row
	measurements thinned[measurement]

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
	o, board := &in.Observation, s.refit.Signals(in)
	if in.Decision.Skip {
		return
	}
	s.recorder.add(in, board)
	if o.BatchSize != s.batch.Last {
		s.expected = 0
	}
	isInForce := s.batch.Add(o.BatchSize)
	fit, isFitted := es.ReadFit(board)
	if isFitted && isInForce {
		s.size = o.BatchSize
		shares, _ := es.ReadShares(board)
		s.latest.describe(fit, shares, board.Label(signals.Regime))
	}
	if sample := es.NoiseRow(in); in.Noise.IsKnown() && sample.IsUsable() {
		s.count++
		if s.samples.Pool(&sample); s.count%samplesPerMeasurement == 0 {
			m := s.samples
			m.FullGradNormSq = max(0, m.FullGradNormSq)
			m.Moment = m.FullGradNormSq + m.Moment/es.EffectiveBatch(o)
			s.measurements.add(measurement{m, fit.SecondMoment(m.Loss, m.FullGradNormSq)})
			s.samples = es.Row{}
		}
	}
	if second, ok := o.SecondMoment().Get(); ok && s.expected > 0 {
		s.check(second)
	}
	if s.fitted = board.Number(signals.FittedSecondMoment).Or(0); s.expected == 0 {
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

func (s *steps) result() (*Result, error) {
	if s.size == 0 {
		return nil, errors.New("the log has no noise samples: the loop must answer probes, or report per-sample or per-part norms")
	}
	r := &s.latest
	r.FStarSource, r.BatchSize, r.Rows, r.Method = sourceOf(s.refit.FStar, "as the run estimated it, or was told"), s.size, s.count, methodInstrumented
	loose := 0
	for _, share := range r.shares {
		if share.High-share.Low > 0.5 {
			loose++
		}
	}
	r.Confounded = loose > 1
	r.Record = s.recorder.finish()
	r.assess(s.measurements.kept, s.forecasts.kept)
	return r, nil
}
