package es

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Monitor turns a run's steps into the signals of the fit. The esfit plugin runs it during a run, and Refit over a log.
type Monitor struct {
	Online   Online   `json:"online"`
	Envelope Envelope `json:"envelope"`
	// Batch is the number of independent samples that the signals are for, and Fitted the latest fit of ‖g‖².
	Batch  float64 `json:"batch"`
	Fitted float64 `json:"fitted"`
}

// Signals lists all that a Monitor sets.
func Signals() []chain.Signal {
	all := []chain.Signal{
		signals.Envelope, signals.NoiseScale, signals.FullGradNormSq, signals.FittedSecondMoment,
		signals.A, signals.ALow, signals.AHigh, signals.B, signals.BFit, signals.BHigh,
		signals.C, signals.CLow, signals.CHigh, signals.FStar, signals.LossGap, signals.LossGapError,
	}
	for _, share := range signals.Shares {
		all = append(all, share.Best, share.Low, share.High)
	}
	return all
}

// Step takes a step, and sets the signals that it changes.
func (m *Monitor) Step(in *chain.Input, options Options, out *chain.Output) {
	refitted := m.Online.Add(in, options)
	if !m.Online.IsKnown() {
		return
	}
	level, estimate := &m.Online.Level, &m.Online.Estimate
	// The batches of some samplers vary a little in size.
	if measured, ok := in.Observation.SecondMoment().Get(); ok && level.Batch < 1.5*m.Batch && m.Batch < 1.5*level.Batch {
		m.Envelope.Add(m.Fitted, measured)
	}
	if refitted || level.Batch != m.Batch {
		m.Batch = level.Batch
		estimate.publish(m.Batch, out)
	}
	scale, grad := level.noiseScale(in, in.Signals.Number(signals.L))
	recent := level.row()
	m.Fitted = max(recent.FullGradNormSq, estimate.Best.ForBatch(m.Batch).SecondMoment(recent.Loss-estimate.FStar, recent.FullGradNormSq))
	out.Set(signals.NoiseScale, scale)
	out.Set(signals.FullGradNormSq, grad)
	out.SetValue(signals.FittedSecondMoment, Limit(m.Fitted))
	// Just after a change in the data the fit may be far off, and the envelope must not follow it.
	if !(m.Fitted > level.Second/3 && m.Fitted < 3*level.Second) {
		m.Fitted = level.Second
	}
	out.SetValue(signals.Envelope, Limit(m.Fitted*m.Envelope.Factor()))
}

func (e *Estimate) publish(batch float64, out *chain.Output) {
	fit := e.ForBatch(batch)
	out.Set(signals.A, fit.Best.A)
	out.Set(signals.ALow, fit.Low.A)
	out.SetValue(signals.AHigh, Limit(fit.High.A))
	out.Set(signals.B, fit.Low.B)
	out.Set(signals.BFit, fit.Best.B)
	out.SetValue(signals.BHigh, Limit(fit.High.B))
	out.Set(signals.C, fit.Best.C)
	out.Set(signals.CLow, fit.Low.C)
	out.SetValue(signals.CHigh, Limit(fit.High.C))
	out.Set(signals.FStar, fit.FStar)
	out.Set(signals.LossGap, e.Gap.Best)
	out.Set(signals.LossGapError, e.Gap.Error())
	for j, share := range signals.Shares {
		out.Set(share.Best, e.Shares[j].Best)
		out.Set(share.Low, e.Shares[j].Low)
		out.Set(share.High, e.Shares[j].High)
	}
}

// ReadFit returns the fit that is on a board, and whether there is one.
func ReadFit(board *chain.Board) (Fit, bool) {
	read := func(s chain.Number) float64 { return board.Number(s).Or(0) }
	upper := func(s chain.Number) float64 { return board.Number(s).Or(Unbounded) }
	return Fit{
		Best:  Constants{A: read(signals.A), B: read(signals.BFit), C: read(signals.C)},
		Low:   Constants{A: read(signals.ALow), B: read(signals.B), C: read(signals.CLow)},
		High:  Constants{A: upper(signals.AHigh), B: upper(signals.BHigh), C: upper(signals.CHigh)},
		FStar: read(signals.FStar),
	}, board.Number(signals.A).IsKnown()
}

// ReadShares returns the shares that are on a board, and whether there are any.
func ReadShares(board *chain.Board) (shares Shares, ok bool) {
	for j, s := range signals.Shares {
		shares[j] = Range{Best: board.Number(s.Best).Or(0), Low: board.Number(s.Low).Or(0), High: board.Number(s.High).Or(0)}
	}
	return shares, board.Number(signals.Shares[0].Best).IsKnown()
}

// Refit gives each step of a log today's fit, so that all who read it agree. A fit that the run made itself stands,
// unless it is of a release that logged no shares, or FStar is given.
type Refit struct {
	// FStar is the loss's infimum, or nil for the run's own.
	FStar *float64

	monitor Monitor
	out     chain.Output
	board   chain.Board
	regime  string
}

// Signals takes the log's next step, and returns the board that holds its fit and regime. That is good until the next call.
func (r *Refit) Signals(in *chain.Input) *chain.Board {
	if in.Decision.GoBack {
		*r = Refit{FStar: r.FStar}
	}
	board := &in.Signals
	if _, isCurrent := ReadShares(board); !isCurrent || r.FStar != nil {
		if r.out.Reset(); !in.Decision.Skip {
			r.monitor.Step(in, Options{FStar: r.FStar}, &r.out)
		}
		for reading := range r.out.Readings() {
			r.board.Put(reading)
		}
		if !r.monitor.Online.IsKnown() {
			return board
		}
	} else if board.Label(signals.Regime) != "" {
		return board
	} else {
		for reading := range board.All() {
			r.board.Put(reading)
		}
	}
	shares, _ := ReadShares(&r.board)
	r.regime = shares.Regime(r.regime)
	r.board.Put(chain.Reading{Signal: signals.Regime, Label: r.regime})
	return &r.board
}
