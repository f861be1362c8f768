package bound

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/estune/estune/cmd/internal/table"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/pkg/theory"
)

// Run is what the theorem says of the steps that a run took.
type Run struct {
	Steps int64 `json:"steps"`
	// Observed takes the gaps from the run's losses, and APriori from the descent lemma.
	Observed chain.Value `json:"observed"`
	APriori  chain.Value `json:"a_priori"`
	// Stepwise is Observed with each step in place of the largest.
	Stepwise chain.Value `json:"stepwise"`
	// Inapplicable says why there is no bound.
	Inapplicable string `json:"inapplicable,omitzero"`
	// Start is ‖∇f‖² at the first step: the run's own estimate, or else 2·L·gap. Vacuous says which bounds are no lower, and why.
	Start   float64 `json:"start"`
	Vacuous string  `json:"vacuous,omitzero"`
	// SmallestGrad is the run's own smallest estimate of ‖∇f‖², for comparison.
	SmallestGrad chain.Value `json:"smallest_full_grad_norm_sq,omitzero"`
}

func newRun(t *theory.Tally, gap float64) *Run {
	known := func(bound float64, err error) chain.Value {
		if err != nil {
			return chain.Value{}
		}
		return es.Limit(bound)
	}
	run := &Run{Steps: t.Steps, Observed: known(t.Observed(gap)), APriori: known(t.APriori(gap)), Stepwise: known(t.Stepwise(gap))}
	if _, err := t.Stepwise(gap); err != nil {
		run.Inapplicable = err.Error()
	}
	return run
}

func (a *Answer) read(r *Request, file io.Reader) error {
	file, isLog := runlog.Detect(file)
	if isLog {
		return a.readLog(r, file)
	}
	if err := a.settle(r); err != nil {
		return err
	}
	var tally theory.Tally
	fStar := or(r.FStar, 0)
	summary, err := table.Read(file, []string{"step_size", "loss"}, func(row []float64) error {
		step, gap := row[0], row[1]-fStar
		switch {
		case step < 0:
			return fmt.Errorf("step_size is %g; it cannot be negative", step)
		case gap < 0 && r.FStar == nil:
			return errors.New("the loss is negative, so f* is not 0; give it")
		case tally.Steps == 0:
			a.Gap = or(r.Gap, gap)
		}
		tally.Add(a.Problem, step, gap)
		return nil
	})
	if err != nil {
		return err
	}
	a.Run, a.Steps, a.Notes = newRun(&tally, a.Gap), tally.Steps, append(a.Notes, summary.Notes...)
	a.Run.judge(&tally, min(es.Unbounded, a.trivial()))
	return a.Validate()
}

// logged follows the constants of a log, and adds up the steps from the first at which all are known.
type logged struct {
	request *Request
	refit   es.Refit
	sizes   runlog.BatchInForce
	tally   theory.Tally
	steps   int64
	// problem, fStar and batch are those of the latest step.
	problem      theory.Problem
	fStar, batch float64
	// firstLoss is the run's, and startLoss that of the tally's first step.
	firstLoss, startLoss, lowestFStar, smallestGrad float64
	firstGrad                                       chain.Value
	notPlain                                        bool
}

func (l *logged) add(in *chain.Input) {
	o, r, board := &in.Observation, l.request, l.refit.Signals(in)
	if in.Decision.Skip {
		return
	}
	if l.steps++; l.steps == 1 {
		l.firstLoss = o.Loss
	}
	isInForce := l.sizes.Add(o.BatchSize)
	read := func(s chain.Number) float64 { return board.Number(s).Or(math.NaN()) }
	fitStar := board.Number(signals.FStar).Or(0)
	fStar, grad := or(r.FStar, fitStar), board.Number(signals.FullGradNormSq)
	c := es.Constants{A: read(signals.A), B: read(signals.B), C: read(signals.C)}
	// The cap's B is the least that the data support. The rest of the fitted geometry term must not be lost.
	c.C += max(0, board.Number(signals.BFit).Or(c.B)-c.B) * grad.Or(0)
	c.C = max(0, c.C+2*c.A*(fStar-fitStar))
	p := theory.Problem{L: or(r.L, in.Signals.Number(signals.L).Or(math.NaN())), Constants: r.override(c)}
	if math.IsNaN(p.L + p.A + p.B + p.C) {
		return
	}
	if l.tally.Steps == 0 {
		l.startLoss, l.firstGrad = o.Loss, grad
	}
	if isInForce || l.batch == 0 {
		l.problem, l.fStar, l.batch = p, fStar, float64(o.BatchSize)
	}
	l.lowestFStar, l.smallestGrad = min(l.lowestFStar, fStar), min(l.smallestGrad, grad.Or(math.Inf(1)))
	l.notPlain = l.notPlain || o.Optimizer != chain.Optimizer{} || in.Decision.Average.IsSet()
	l.tally.Add(p, in.Decision.StepSize, o.Loss-fStar)
}

func (a *Answer) readLog(r *Request, file io.Reader) error {
	if r.isSet() {
		return errors.New("a log has its own constants; give either a log or a sampler")
	}
	l := logged{request: r, lowestFStar: math.Inf(1), smallestGrad: math.Inf(1)}
	reader := runlog.NewReader(file)
	for record, err := range reader.All() {
		if err != nil {
			return err
		}
		if record.Step != nil {
			l.add(&record.Step.Input)
		}
	}
	if l.tally.Steps == 0 {
		return errors.New("no step of the log has all of L, A, B and C; give those that it lacks")
	}
	if reader.CutOff() {
		a.Notes = append(a.Notes, "the last line was left out: it is cut off")
	}
	a.Problem, a.Steps = l.problem, l.steps
	a.Gap = or(r.Gap, max(0, l.firstLoss-l.fStar))
	if r.Batch > 0 {
		a.Constants, l.batch = a.ForBatch(float64(r.Batch)/l.batch), float64(r.Batch)
	}
	a.Source = fmt.Sprintf("the log's last step, for batches of %g and f* = %.4g", l.batch, l.fStar)
	a.Run = newRun(&l.tally, max(0, l.startLoss-l.lowestFStar))
	if l.notPlain {
		a.Run = &Run{Steps: l.tally.Steps, Inapplicable: "the run used momentum, averaging or a preconditioner, and the theorem is for plain SGD"}
	}
	a.Run.SmallestGrad = es.Limit(l.smallestGrad)
	a.Run.judge(&l.tally, l.firstGrad.Or(min(es.Unbounded, a.trivial())))
	return a.Validate()
}
