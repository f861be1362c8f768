package analysis

import (
	"errors"
	"fmt"
	"io"

	"github.com/estune/estune/cmd/internal/table"
	"github.com/estune/estune/pkg/es"
)

// maxRows bounds the rows kept of a file. Past it, neighbours are pooled for the fit and thinned for the residuals.
const maxRows = 1 << 16

// measurements collects measured second moments.
type measurements struct {
	given   *float64
	rows    []es.Row
	count   int
	lowest  float64
	rolling es.Rolling
	point   es.Point
	// unpooled holds rows as they were measured, for the residuals.
	unpooled  thinned[measurement]
	forecasts thinned[float64]
}

func newMeasurements(fStar *float64) *measurements {
	return &measurements{given: fStar, rolling: es.Rolling{FStar: fStar}}
}

func (m *measurements) add(loss, fullGradNormSq, secondMoment float64) error {
	row := es.Row{Loss: loss, FullGradNormSq: fullGradNormSq, Moment: secondMoment, Weight: 1}
	if secondMoment < 0 {
		return fmt.Errorf("grad_second_moment is %g, and a mean of squares cannot be negative", secondMoment)
	} else if !row.IsUsable() {
		return errors.New("a number is beyond the limit of 1e150")
	}
	if m.count++; m.count == 1 || loss < m.lowest {
		m.lowest = loss
	}
	m.point = m.rolling.Add(row)
	m.unpooled.add(measurement{row, m.point.Fitted})
	addForecast(&m.forecasts, m.point.Bound, secondMoment)

	if n := len(m.rows); n > 0 && m.rows[n-1].Weight < m.rows[0].Weight {
		m.rows[n-1].Pool(&row)
		return nil
	}
	if len(m.rows) == maxRows {
		for i := range maxRows / 2 {
			m.rows[i] = m.rows[2*i]
			m.rows[i].Pool(&m.rows[2*i+1])
		}
		m.rows = m.rows[:maxRows/2]
	}
	m.rows = append(m.rows, row)
	return nil
}

// fewestRows is the number of constants.
const fewestRows = 3

func (m *measurements) begin() (*Result, error) {
	if m.count < fewestRows {
		return nil, fmt.Errorf("three constants need at least %d rows, and the file has %d", fewestRows, m.count)
	}
	result := &Result{Rows: m.count, Method: methodPlain}
	if m.given != nil && m.lowest < *m.given {
		result.Notes = append(result.Notes, fmt.Sprintf("the smallest loss, %g, is under the given f*", m.lowest))
	}
	return result, nil
}

// latest is the fit at the last measurement, as a study logs it.
func (m *measurements) latest() (*Result, error) {
	result, err := m.begin()
	if err != nil {
		return nil, err
	}
	result.FStarSource = sourceOf(m.given, "estimated from the loss curve")
	result.describe(m.point.Fit, m.point.Shares, m.point.Regime)
	result.assess(m.unpooled.kept, m.forecasts.kept)
	return result, nil
}

// whole fits one set of constants to all the rows, which may be in any order.
func (m *measurements) whole() (*Result, error) {
	result, err := m.begin()
	if err != nil {
		return nil, err
	}
	fStar, source := 0.0, "assumed, as no loss is negative"
	if m.given != nil {
		fStar = *m.given
	} else if m.lowest < 0 {
		fStar, source = m.lowest, "assumed: the smallest loss, as some are negative"
	}
	result.FStarSource = sourceOf(m.given, source)
	fit, instrumented := es.FitMoments(m.rows, fStar)
	if instrumented {
		result.Method = methodInstrumented
	}
	rows := m.unpooled.kept
	for i := range rows {
		rows[i].fitted = fit.SecondMoment(rows[i].Loss, rows[i].FullGradNormSq)
	}
	last := &rows[len(rows)-1]
	shares := fit.Shares(es.Exactly(last.Loss-fStar), last.FullGradNormSq)
	result.describe(fit, shares, shares.Regime(""))
	result.assess(rows, m.forecasts.kept)
	return result, nil
}

func readTable(r io.Reader, fStar *float64) (*Result, error) {
	m := newMeasurements(fStar)
	summary, err := table.Read(r, []string{"loss", "full_grad_norm_sq", "grad_second_moment"},
		func(values []float64) error { return m.add(values[0], values[1], values[2]) })
	if err != nil {
		return nil, err
	}
	result, err := m.whole()
	if err == nil {
		result.Notes = append(summary.Notes, result.Notes...)
	}
	return result, err
}
