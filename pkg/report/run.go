package report

import (
	"errors"
	"io"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
)

// run is what a report keeps of one run.
type run struct {
	source string
	start  runlog.Start
	end    *runlog.End
	// reached is the furthest position of any event, and updated that of a step.
	reached, updated position

	firstLoss                         float64
	loss, skippedLoss, gradNorm       series
	trainLoss, testLoss, testAccuracy series
	fullLoss, fullGradNorm            series

	stepSize, wantedStepSize, stepCap, limited series
	limits                                     limitTally
	batchSize                                  series
	firstBatch, lastBatch                      int
	batchInForce                               runlog.BatchInForce

	// online is the fit that the chain made while training, and study that of the measurements on the whole data set.
	online, study fitHistory
	refit         es.Refit
	// decayed says that the last step size over the batch size was well under its largest, which is peakStep.
	// Averaging counts as a decay.
	decayed  bool
	peakStep float64

	notices noticeList
	// Of the skipped steps, lastSkips came after the last update.
	skipped, lastSkips, recoveries int64
	// damaged counts the lines that could not be read, and damage is the first one's error.
	damaged         int
	damage          error
	cutOff, resumed bool
	// isOpenEnded says that the last update did not know the length of the run.
	isOpenEnded bool
	// setback is that signal at the last step.
	setback chain.Value
}

// estimate is a constant of the fit with its interval.
type estimate struct{ value, low, high series }

// fitHistory is an ES fit over time.
type fitHistory struct {
	a, b, c                           estimate
	measured, fitted, envelope, ratio series
	noiseScale                        series
	// inRegime holds 1 for the steps in each of shadedRegimes, and 0 for the others.
	inRegime    [len(shadedRegimes)]series
	regime      string
	regimeSince int64
	// shares and gap are the latest, if the log has them.
	shares es.Shares
	gap    chain.Value
	// lastDetermined is the latest regime other than undetermined, which held until determinedUntil.
	lastDetermined  string
	determinedUntil int64
}

var shadedRegimes = [...]string{signals.RegimeSuboptimality, signals.RegimeGeometry, signals.RegimeBaseline}

// readRuns reads a log that holds at most limit runs, one after another.
func readRuns(log io.Reader, source string, limit int) ([]*run, error) {
	reader := runlog.NewReader(log)
	r := &run{source: source}
	runs := []*run{r}
	var start *runlog.Start
	for record, err := range reader.All() {
		if errors.Is(err, runlog.ErrDamaged) {
			if r.damaged++; r.damage == nil {
				r.damage = err
			}
			continue
		}
		if err != nil {
			return nil, err
		}
		// A start event alone does not begin a run, as a resumed run may write another.
		if record.Start != nil {
			start = record.Start
			continue
		}
		if r.isRestartedBy(record) {
			r = &run{source: source}
			runs = append(runs, r)
		}
		if len(runs) > limit {
			return nil, errTooManyRuns
		}
		if start != nil {
			r.start, start = *start, nil
		}
		r.add(record)
	}
	r.cutOff = reader.CutOff()
	if len(runs) == 1 && r.loss.isEmpty() && r.fullLoss.isEmpty() && r.skipped == 0 {
		return nil, errors.Join(errors.New("it has no step and no measurement; a report is made from a run.jsonl, with one JSON object a line"), r.damage)
	}
	return runs, nil
}

// isRestartedBy reports whether the record belongs to the beginning of another run.
func (r *run) isRestartedBy(record runlog.Record) bool {
	switch {
	case record.Step != nil:
		return record.Step.Step == 0 && r.updated.step > 0
	case record.Eval != nil:
		return record.Eval.Step == 0 && r.reached.step > 0
	case record.Measurement != nil:
		return record.Measurement.Step == 0 && r.reached.step > 0
	}
	return false
}

func (r *run) add(record runlog.Record) {
	if record.Step != nil {
		r.setback = record.Step.Signals.Number(signals.Setback)
	}
	switch {
	case record.Step != nil && record.Step.Decision.GoBack:
		r.recoveries++
		r.refit.Signals(&record.Step.Input)
	case record.Step != nil && record.Step.Decision.Skip:
		r.addSkipped(record.Step)
	case record.Step != nil:
		r.addStep(record.Step)
	case record.Eval != nil:
		e := record.Eval
		at := r.reach(e.Step, e.Samples)
		r.trainLoss.addValue(at, e.TrainLoss)
		r.testLoss.addValue(at, e.TestLoss)
		r.testAccuracy.addValue(at, e.TestAccuracy)
	case record.Measurement != nil:
		r.addMeasurement(record.Measurement)
	case record.Notice != nil:
		r.notices.add(record.Event, record.Notice)
	case record.End != nil:
		r.end = record.End
	}
}

func (r *run) reach(step, samples int64) position {
	at := position{max(0, step), max(0, samples)}
	r.reached = position{max(r.reached.step, at.step), max(r.reached.samples, at.samples)}
	return at
}

func (r *run) addSkipped(s *runlog.Step) {
	r.skipped, r.lastSkips = r.skipped+1, r.lastSkips+1
	if !s.Observation.NonFinite {
		r.skippedLoss.add(position{s.Step + 1, s.Samples}, s.Observation.Loss)
	}
}

func (r *run) addStep(s *runlog.Step) {
	o, d, board := &s.Observation, &s.Decision, &s.Signals
	samplesBefore := s.Samples
	if samplesBefore == 0 && s.Step > 0 {
		samplesBefore = r.updated.samples // The log does not count samples.
	}
	at := r.reach(s.Step+1, samplesBefore+int64(o.BatchSize))
	if r.loss.isEmpty() {
		r.firstLoss, r.firstBatch = o.Loss, o.BatchSize
	}
	r.resumed = r.resumed || at.step <= r.updated.step
	r.updated, r.end, r.lastSkips = at, nil, 0
	if r.batchInForce.Add(o.BatchSize); d.BatchRule != "" {
		r.lastBatch = d.BatchSize
	} else {
		r.lastBatch = r.batchInForce.Size
	}
	r.peakStep = max(r.peakStep, d.StepSize/float64(r.batchInForce.Size))
	r.decayed = d.Average.IsSet() || d.StepSize/float64(r.batchInForce.Size) < r.peakStep/4

	r.isOpenEnded = o.Budget == 0
	r.loss.add(at, o.Loss)
	r.batchSize.add(at, float64(o.BatchSize))
	r.stepSize.add(at, d.StepSize)
	r.wantedStepSize.add(at, d.WantedStepSize)
	r.stepCap.addValue(at, board.Number(signals.StepCap))
	r.limited.add(at, indicator(d.Limited()))
	r.limits.add(at.step, d, board.Number(signals.StepCap))

	var measured chain.Value
	if s.Observed {
		r.gradNorm.add(at, math.Sqrt(o.GradNormSq))
		measured = o.SecondMoment()
	}
	board = r.refit.Signals(&s.Input)
	if shares, ok := es.ReadShares(board); ok {
		r.online.shares, r.online.gap = shares, board.Number(signals.LossGap)
	}
	fit := runlog.Fit{
		A: board.Number(signals.A), ALow: board.Number(signals.ALow), AHigh: board.Number(signals.AHigh),
		B: board.Number(signals.BFit), BLow: board.Number(signals.B), BHigh: board.Number(signals.BHigh),
		C: board.Number(signals.C), CLow: board.Number(signals.CLow), CHigh: board.Number(signals.CHigh),
		FittedSecondMoment: board.Number(signals.FittedSecondMoment), Envelope: board.Number(signals.Envelope),
		NoiseScale: board.Number(signals.NoiseScale), Regime: board.Label(signals.Regime),
	}
	if !fit.B.IsKnown() {
		fit.B = fit.BLow
	}
	r.online.add(at, measured, &fit)
}

func (r *run) addMeasurement(m *runlog.Measurement) {
	at := r.reach(m.Step, m.Samples)
	r.fullLoss.add(at, m.Loss)
	r.fullGradNorm.add(at, math.Sqrt(m.FullGradNormSq))
	r.testAccuracy.addValue(at, m.TestAccuracy)
	for j, share := range signals.Shares {
		r.study.shares[j] = m.Shares[share.Regime]
	}
	if fStar, ok := m.FStar.Get(); ok {
		r.study.gap = chain.Known(max(0, m.Loss-fStar))
	}
	r.study.add(at, chain.Known(m.GradSecondMoment), &m.Fit)
	if r.loss.isEmpty() {
		r.lastBatch = m.BatchSize
	}
}

// bestFit is the study's fit if there is one, as it rests on exact measurements.
func (r *run) bestFit() *fitHistory {
	if r.study.regime != "" {
		return &r.study
	}
	return &r.online
}

func (h *fitHistory) add(at position, measured chain.Value, f *runlog.Fit) {
	h.a.add(at, f.A, f.ALow, f.AHigh)
	h.b.add(at, f.B, f.BLow, f.BHigh)
	h.c.add(at, f.C, f.CLow, f.CHigh)
	h.measured.addValue(at, measured)
	h.fitted.addValue(at, f.FittedSecondMoment)
	h.envelope.addValue(at, f.Envelope)
	h.noiseScale.addValue(at, f.NoiseScale)
	h.ratio.add(at, measured.Or(math.NaN())/f.FittedSecondMoment.Or(math.NaN()))
	for i, regime := range shadedRegimes {
		h.inRegime[i].add(at, indicator(f.Regime == regime))
	}
	if f.Regime != h.regime {
		h.regime, h.regimeSince = f.Regime, at.step
	}
	if f.Regime != "" && f.Regime != signals.RegimeUndetermined {
		h.lastDetermined, h.determinedUntil = f.Regime, at.step
	}
}

func (e *estimate) add(at position, value, low, high chain.Value) {
	e.value.addValue(at, value)
	if low.IsKnown() {
		e.low.addValue(at, low)
		e.high.add(at, high.Or(hugeValue)) // The log leaves out an upper end that does not exist.
	}
}

func indicator(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
