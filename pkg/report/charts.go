package report

import "slices"

func overviewCharts(runs []*run, names []string) []chart {
	loss, accuracy, norm := chart{title: "Loss"}, chart{title: "Test accuracy", percent: true}, chart{title: "Gradient norm"}
	if r := runs[0]; len(runs) == 1 {
		loss.traces = []trace{
			{Label: "batch", Style: noisy, Colour: "main", series: &r.loss},
			{Label: "training set", Style: points, Colour: "ink", series: firstWithData(&r.fullLoss, &r.trainLoss)},
			{Label: "test set", Style: points, Colour: "second", series: &r.testLoss},
		}
		accuracy.traces = []trace{{Label: "test set", Style: points, Colour: "second", series: &r.testAccuracy}}
		norm.traces = []trace{
			{Label: "batch", Style: noisy, Colour: "main", series: &r.gradNorm},
			{Label: "training set", Style: points, Colour: "ink", series: &r.fullGradNorm},
		}
	} else {
		// A study's exact measurements stand in for the batches' if every run has them.
		exact := !slices.ContainsFunc(runs, func(r *run) bool { return r.fullLoss.isEmpty() })
		for i, r := range runs {
			add := func(ch *chart, s style, values *series) {
				ch.traces = append(ch.traces, trace{Label: names[i], Style: s, Colour: runColour(i), series: values})
			}
			add(&accuracy, points, &r.testAccuracy)
			if exact {
				loss.title, norm.title = "Loss on the training set", "Norm of the full gradient"
				add(&loss, points, &r.fullLoss)
				add(&norm, points, &r.fullGradNorm)
			} else {
				add(&loss, noisy, firstWithData(&r.loss, &r.fullLoss))
				add(&norm, noisy, &r.gradNorm)
			}
		}
	}
	if !slices.ContainsFunc(runs, func(r *run) bool { return !r.testAccuracy.isEmpty() }) {
		return []chart{loss, norm}
	}
	return []chart{loss, accuracy, norm}
}

func firstWithData(preferred, fallback *series) *series {
	if preferred.isEmpty() {
		return fallback
	}
	return preferred
}

// rows are the plots of one run alone.
func (r *run) rows(c canvas) (rows []row) {
	if !r.loss.isEmpty() {
		rows = append(rows, c.row("Step and batch", "", r.stepChart(), r.batchChart()))
	}
	const model = "Expected Smoothness models a batch's gradient g as E‖g‖² ≈ 2A·(f − f*) + B·‖∇f‖² + C. "
	if !r.study.measured.isEmpty() {
		rows = append(rows, r.study.rows(c, "Noise study", model+"Here its terms were measured on the whole training set.", points, points)...)
	}
	if !r.online.a.value.isEmpty() || len(rows) < 2 {
		rows = append(rows, r.online.rows(c, "Noise while training", model+"This fit was made during the run, from its own batches.", noisy, solid)...)
	}
	return rows
}

func (r *run) stepChart() chart {
	ch := chart{
		title: "Step size against its cap", caption: "Above 2/(L·B) a step can make the loss rise. The cap is a ceiling, not a target.",
		alwaysLog: true, marked: &r.limited,
		traces: []trace{
			{Label: "step size", Style: solid, Colour: "main", series: &r.stepSize},
			{Label: "cap", Style: dashed, Colour: "alert", series: &r.stepCap},
		},
	}
	if len(r.limits.rules) > 0 {
		ch.traces = append(ch.traces, trace{Label: "before the limits", Style: dotted, Colour: "ink", series: &r.wantedStepSize, secondary: true})
	}
	return ch
}

func (r *run) batchChart() chart {
	return chart{
		title: "Batch size against the noise scale", caption: "Well below the noise scale, twice the batch needs about half the updates.",
		alwaysLog: true,
		traces: []trace{
			{Label: "batch size", Style: solid, Colour: "main", series: &r.batchSize},
			{Label: "noise scale", Style: solid, Colour: "second", series: &r.online.noiseScale},
			{Label: "noise scale on the training set", Style: points, Colour: "ink", series: &r.study.noiseScale},
		},
	}
}

func (h *fitHistory) rows(c canvas, heading, intro string, measurements, estimates style) []row {
	constant := func(title string, e *estimate) chart {
		return chart{title: title, alwaysLog: e != &h.b, regimes: h, traces: []trace{
			{Label: "estimate", Style: estimates, Colour: "ink", series: &e.value},
			{Label: "90% interval", Style: interval, Colour: "ink", series: &e.low, upper: &e.high, secondary: true},
		}}
	}
	return []row{
		c.row(heading, intro,
			chart{title: "Second moment E‖g‖², measured and fitted", traces: []trace{
				{Label: "measured", Style: measurements, Colour: "main", series: &h.measured},
				{Label: "fitted", Style: solid, Colour: "second", series: &h.fitted, secondary: true},
				{Label: "envelope", Style: dashed, Colour: "alert", series: &h.envelope, secondary: true},
			}},
			chart{title: "Residuals", alwaysLog: true, reference: 1, traces: []trace{
				{Label: "measured ÷ fitted", Style: measurements, Colour: "main", series: &h.ratio},
			}},
		),
		c.row("", "", constant("A, the weight of suboptimality", &h.a), constant("B, the weight of the gradient", &h.b), constant("C, the baseline", &h.c)),
	}
}
