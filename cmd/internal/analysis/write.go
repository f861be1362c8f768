package analysis

import (
	"bufio"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// WriteText writes the result for a person.
func (r *Result) WriteText(w io.Writer) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(t, "E‖g‖² ≈ 2A(f − f*) + B‖∇f‖² + C, from %d rows by %s", r.Rows, r.Method)
	if r.BatchSize > 0 {
		fmt.Fprintf(t, ", for batches of %d", r.BatchSize)
	}
	fmt.Fprint(t, "\n\n\testimate\t90% interval\n")
	constant := func(name string, best, low float64, high chain.Value) {
		if limit, ok := high.Get(); ok {
			fmt.Fprintf(t, "%s\t%.6g\t%.4g to %.4g\n", name, best, low, limit)
		} else {
			fmt.Fprintf(t, "%s\t%.6g\t%.4g or more\n", name, best, low)
		}
	}
	constant("A", r.A, r.ALow, r.AHigh)
	constant("B", r.B, r.BLow, r.BHigh)
	constant("C", r.C, r.CLow, r.CHigh)
	fmt.Fprintf(t, "\nf*\t%.6g (%s)\nregime\t%s\nshares of the noise\t%s\n", r.FStar, r.FStarSource, r.Regime, r.shares.String())
	if r.Record != nil {
		r.Record.writeText(t)
	}
	if x := r.Residuals; x != nil {
		fmt.Fprintf(t, "residuals\tmean %+.1f%%, RMS %.1f%%, from %+.1f%% to %+.1f%% of the fitted value\n", 100*x.Mean, 100*x.RMS, 100*x.Min, 100*x.Max)
	}
	if x := r.Envelope; x != nil {
		fmt.Fprintf(t, "envelope\t%.3g × the fit (A %.4g, B %.4g, C %.4g) is above %.1f%% of the measurements\n", x.Factor, x.A, x.B, x.C, 100*x.Covered)
	}
	if x := r.Forecast; x != nil {
		fmt.Fprintf(t, "forecast\tthe running envelope covered %.1f%% of %d later measurements, at %.2f times their size in the median\n",
			100*x.Covered, x.Count, x.MedianRatio)
	}
	if r.Confounded {
		fmt.Fprint(t, "\nThe data cannot tell the constants apart: other values within the intervals fit as well.\n")
	}
	if r.Drifting {
		fmt.Fprint(t, "\nThe residuals drift: no one set of constants describes the whole file, and the intervals are wider for it.\n")
	}
	return t.Flush()
}

func (r *Record) writeText(w io.Writer) {
	fmt.Fprintf(w, "record\twithin a third of the measured E‖g‖² in %d of %d windows of %d steps\n", r.Close.Held, r.Close.Of, windowSteps)
	if miss, ok := r.Error.Get(); ok {
		fmt.Fprintf(w, "\toff by %.1f%% one window ahead in the median, against %.1f%% for bounded variance\n", 100*miss, 100*r.BoundedError.Or(0))
	}
	for _, share := range signals.Shares {
		if claims := r.Claims[share.Regime]; claims.Of > 0 {
			fmt.Fprintf(w, "\t%s came true in %d of %d windows, judged %d times as far into the run\n", share.Regime, claims.Held, claims.Of, later)
		}
	}
}

// WriteResiduals writes each measurement with its fitted value and residual, as CSV.
func (r *Result) WriteResiduals(w io.Writer) error {
	b := bufio.NewWriter(w)
	fmt.Fprintln(b, "loss,full_grad_norm_sq,grad_second_moment,fitted,residual")
	for _, c := range r.measurements {
		fmt.Fprintf(b, "%g,%g,%g,%g,%g\n", c.Loss, c.FullGradNormSq, c.Moment, c.fitted, c.Moment-c.fitted)
	}
	return b.Flush()
}
