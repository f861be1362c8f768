package study

import (
	"context"
	"fmt"
	"os"

	"github.com/estune/estune/cmd/internal/run"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/runlog"
)

// recorder observes one run: it measures at the start and at evenly spaced steps, and logs each with the fit so far.
type recorder struct {
	design Design
	// endOnly is set for the further seeds, which only show how much a run's end varies.
	endOnly bool
	meter   *meter
	rolling es.Rolling
}

// window is the number of measurements after which predictions are judged: a third of the run, as the first phase is.
func window(measurements int) int { return max(leastMeasurements/2, measurements/3) }

func (r *recorder) observe(ctx context.Context, m run.Moment) error {
	steps := m.Settings.Steps
	if m.Step != steps && (r.endOnly || m.Step != 0 && !run.Due(m.Step, steps, r.design.Measurements)) {
		return nil
	}
	if r.meter == nil {
		if err := r.begin(m); err != nil {
			return err
		}
	}
	row, err := r.meter.measure(ctx, r.design.Draws, uint64(*m.Settings.Seed)^uint64(m.Step+1)<<32)
	if err != nil {
		return err
	}
	if !row.IsUsable() {
		return fmt.Errorf("the full loss or gradient overflows at step %d; use a lower --lr", m.Step)
	}
	return runlog.Measurement{
		Step: m.Updates, Samples: m.Samples, BatchSize: m.Settings.Batch,
		Loss: row.Loss, FullGradNormSq: row.FullGradNormSq, GradSecondMoment: row.Moment,
		Fit: loggedFit(r.rolling.Add(row), row, m.Settings.Batch),
	}.Log(m.Logger)
}

// begin also takes up the measurements of a run that is resumed.
func (r *recorder) begin(m run.Moment) (err error) {
	if r.meter, err = newMeter(m.Task); err != nil {
		return err
	}
	earlier, err := readMeasurements(m.LogPath)
	for _, row := range earlier {
		r.rolling.Add(row)
	}
	return err
}

func loggedFit(point es.Point, row es.Row, batchSize int) (logged runlog.Fit) {
	if row.FullGradNormSq > 0 {
		logged.NoiseScale = chain.Known(float64(batchSize) * max(0, row.Moment/row.FullGradNormSq-1))
	}
	if point.Bound == 0 {
		// So few measurements fit any constants.
		return logged
	}
	best, low, high := point.Best, point.Low, point.High
	logged.A, logged.ALow, logged.AHigh = chain.Known(best.A), chain.Known(low.A), es.Limit(high.A)
	logged.B, logged.BLow, logged.BHigh = chain.Known(best.B), chain.Known(low.B), es.Limit(high.B)
	logged.C, logged.CLow, logged.CHigh = chain.Known(best.C), chain.Known(low.C), es.Limit(high.C)
	logged.FStar, logged.Regime, logged.Shares = chain.Known(point.FStar), point.Regime, point.Shares.ByRegime()
	logged.FittedSecondMoment, logged.Envelope = chain.Known(point.Fitted), chain.Known(point.Bound)
	return logged
}

func readMeasurements(path string) (rows []es.Row, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for record, err := range runlog.NewReader(file).All() {
		if err != nil {
			return nil, fmt.Errorf("reading %s: %w", path, err)
		}
		if m := record.Measurement; m != nil {
			rows = append(rows, es.Row{Loss: m.Loss, FullGradNormSq: m.FullGradNormSq, Moment: m.GradSecondMoment, Weight: 1})
		}
	}
	return rows, nil
}
