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
	// Regime is that of the last measurement.
	Regime    string     `json:"regime"`
	Residuals *Residuals `json:"residuals,omitempty"`
	Envelope  *Envelope  `json:"envelope,omitempty"`
	Forecast  *Forecast  `json:"forecast,omitempty"`
	// Notes say what was left out of the file.
	Notes []string `json:"notes,omitempty"`

	fit          es.Fit
	measurements []es.Row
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

// chooseFStar takes the given f*, else 0 unless a loss is lower.
func chooseFStar(given *float64, lowestLoss float64) (fStar float64, source string) {
	switch {
	case given != nil:
		return *given, "given"
	case lowestLoss < 0:
		return lowestLoss, "assumed: the smallest loss, as some are negative"
	}
	return 0, "assumed, as no loss is negative"
}

// finish fills in all that follows from the fit, which is for the batch size of the result.
func (r *Result) finish(fit es.Fit, measurements []es.Row, forecasts []float64) {
	r.fit, r.measurements, r.Forecast = fit, measurements, newForecast(forecasts)
	r.Constants, r.FStar, r.Confounded, r.Drifting = fit.Best, fit.FStar, fit.Confounded, fit.Drift >= drifting
	r.ALow, r.BLow, r.CLow = fit.Low.A, fit.Low.B, fit.Low.C
	r.AHigh, r.BHigh, r.CHigh = es.Limit(fit.High.A), es.Limit(fit.High.B), es.Limit(fit.High.C)
	var last es.Row
	if n := len(measurements); n > 0 {
		last = measurements[n-1]
	}
	r.Regime = fit.Regime(last.Loss, last.FullGradNormSq, "")
	r.assess()
}
