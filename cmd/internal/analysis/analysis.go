// Package analysis fits the Expected Smoothness model to a file: a run's log, or a table of measurements.
package analysis

import (
	"fmt"
	"io"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/runlog"
)

// Result is a file's fit. The limits are those of 90% intervals; an upper limit that does not exist is unknown.
type Result struct {
	es.Constants
	ALow  float64     `json:"A_low"`
	AHigh chain.Value `json:"A_high"`
	BLow  float64     `json:"B_low"`
	BHigh chain.Value `json:"B_high"`
	CLow  float64     `json:"C_low"`
	CHigh chain.Value `json:"C_high"`
	FStar float64     `json:"f_star"`
	// FStarSource says in words where FStar came from.
	FStarSource string `json:"f_star_source"`
	// BatchSize is the size that the constants are for, if the file tells.
	BatchSize int `json:"batch_size,omitzero"`
	// Rows counts the measurements or noise samples behind the fit.
	Rows   int    `json:"rows"`
	Method string `json:"method"`
	// Confounded says that the data cannot tell the constants apart, and Drifting that they change along the file.
	Confounded bool `json:"confounded"`
	Drifting   bool `json:"drifting"`
	// Regime and Shares are those at the end.
	Regime    string              `json:"regime"`
	Shares    map[string]es.Range `json:"shares"`
	Record    *Record             `json:"record,omitempty"`
	Residuals *Residuals          `json:"residuals,omitempty"`
	Envelope  *Envelope           `json:"envelope,omitempty"`
	Forecast  *Forecast           `json:"forecast,omitempty"`
	// Notes say what was left out of the file.
	Notes []string `json:"notes,omitempty"`

	fit          es.Fit
	shares       es.Shares
	measurements []measurement
}

// measurement is a measured second moment, with the fit's value for it.
type measurement struct {
	es.Row
	fitted float64
}

// The values of Result.Method.
const (
	methodPlain        = "weighted least squares"
	methodInstrumented = "instrumental variables"
)

// drifting is the es.Fit.Drift from which a result is flagged.
const drifting = 4

// Read fits a log or a table, in one pass and in bounded memory. fStar is nil if the loss's infimum is unknown.
func Read(r io.Reader, fStar *float64) (*Result, error) {
	if fStar != nil && !(math.Abs(*fStar) < 1e100) {
		return nil, fmt.Errorf("f* is %g; it must be a loss that the run could have", *fStar)
	}
	r, isLog := runlog.Detect(r)
	if isLog {
		return readLog(r, fStar)
	}
	return readTable(r, fStar)
}

func sourceOf(given *float64, otherwise string) string {
	if given != nil {
		return "given"
	}
	return otherwise
}

// describe takes a fit for the batch size of the result.
func (r *Result) describe(fit es.Fit, shares es.Shares, regime string) {
	r.fit, r.shares, r.Regime = fit, shares, regime
	r.Constants, r.FStar, r.Confounded, r.Drifting = fit.Best, fit.FStar, fit.Confounded, fit.Drift >= drifting
	r.ALow, r.BLow, r.CLow = fit.Low.A, fit.Low.B, fit.Low.C
	r.AHigh, r.BHigh, r.CHigh = es.Limit(fit.High.A), es.Limit(fit.High.B), es.Limit(fit.High.C)
}
