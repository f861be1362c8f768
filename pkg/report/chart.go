package report

import (
	"math"
	"slices"
	"strconv"

	"github.com/estune/estune/pkg/signals"
)

// style says how a trace is drawn. Its text is a class of page.css.
type style string

const (
	solid  style = "solid"
	dashed style = "dashed"
	dotted style = "dotted"
	// noisy is a smoothed line over the whole range of the values.
	noisy style = "noisy"
	// points marks each value, and joins them.
	points style = "points"
	// interval fills the space between a trace's series and its upper one.
	interval style = "interval"
)

// trace is a series in a chart.
type trace struct {
	Label string
	Style style
	// Colour is a class of page.css.
	Colour        string
	series, upper *series
	// secondary traces widen the axis only so far, and are cut off beyond.
	secondary bool
}

// chart is what a plot shows.
type chart struct {
	title, caption string
	traces         []trace
	// alwaysLog asks for a logarithmic axis whatever the range. Otherwise that is for a wide range with nothing negative.
	alwaysLog bool
	percent   bool
	// reference is a value to draw a rule at, if not 0.
	reference float64
	// regimes, or the steps where marked is 1, are shaded.
	regimes *fitHistory
	marked  *series
}

// canvas is what the charts of a row share.
type canvas struct {
	width float64
	// bySamples puts samples on the horizontal axis in place of steps, and end is its last value.
	bySamples bool
	end       float64
	// buckets bounds the points of a trace.
	buckets int
}

// A plot's height and margins, in the units of its view box.
const (
	plotHeight                                       = 250
	marginLeft, marginRight, marginTop, marginBottom = 50, 16, 8, 38
	// smoothBuckets bounds the points of a noisy trace's line.
	smoothBuckets = 128
	// maxMarkers is the most points that are marked one by one.
	maxMarkers = 60
)

// plot is a chart laid out for the template.
type plot struct {
	Title, Caption, XLabel string
	Width, Height          float64
	Left, Right, Bottom    float64
	XTicks, YTicks         []tick
	Shapes                 []shape
	Legend                 []trace
}

type tick struct {
	At    float64
	Label string
}

type shape struct{ Class, Path string }

// pen draws paths in a plot's coordinates.
type pen struct {
	canvas
	x, y axis
	path []byte
}

func (c canvas) draw(ch chart) plot {
	p := plot{
		Title: ch.title, Caption: ch.caption, XLabel: "step", Width: c.width, Height: plotHeight,
		Left: marginLeft, Right: c.width - marginRight, Bottom: plotHeight - marginBottom,
	}
	if c.bySamples {
		p.XLabel = "samples"
	}
	ch.traces = slices.DeleteFunc(slices.Clone(ch.traces), func(t trace) bool { return t.series.isEmpty() })
	if len(ch.traces) == 0 {
		return p
	}
	pen := &pen{canvas: c, x: newAxis(0, max(c.end, 1), false, 0), y: ch.valueAxis()}
	for _, x := range pen.x.ticks() {
		if x >= 1e3 && x < 1e4 && c.end >= 1e4 {
			p.XTicks = append(p.XTicks, tick{pen.left(x), tickLabel(x/1e3) + "k"})
		} else if x == math.Trunc(x) {
			p.XTicks = append(p.XTicks, tick{pen.left(x), tickLabel(x)})
		}
	}
	for _, y := range pen.y.ticks() {
		label := tickLabel(y)
		if ch.percent {
			label = tickLabel(100*y) + "%"
		}
		p.YTicks = append(p.YTicks, tick{pen.top(y), label})
	}
	p.addShading(pen, &ch)
	if ch.reference != 0 {
		pen.to('M', pen.left(0), pen.top(ch.reference))
		pen.to('L', p.Right, pen.top(ch.reference))
		p.add(pen, "reference")
	}
	// Bands go first, so that they hide no line.
	for _, t := range ch.traces {
		p.addBand(pen, t)
	}
	for _, t := range ch.traces {
		p.addLine(pen, t)
	}
	p.Legend = append(slices.DeleteFunc(ch.traces, func(t trace) bool { return t.Label == "" }), p.Legend...)
	return p
}

// add takes the pen's path, and reports whether it had one.
func (p *plot) add(pen *pen, class string) bool {
	if len(pen.path) == 0 {
		return false
	}
	p.Shapes, pen.path = append(p.Shapes, shape{class, string(pen.path)}), pen.path[:0]
	return true
}

func (p *plot) addShading(pen *pen, ch *chart) {
	if ch.regimes != nil {
		for i, regime := range shadedRegimes {
			pen.spans(&ch.regimes.inRegime[i], marginTop, 0.5)
			if p.add(pen, "shade "+regime) {
				p.Legend = append(p.Legend, trace{Label: regime, Style: "shade", Colour: regime})
			}
		}
		p.Legend = append(p.Legend, trace{Label: signals.RegimeUndetermined, Style: "blank"})
	}
	if ch.marked != nil {
		pen.spans(ch.marked, p.Bottom-6, 0)
		if p.add(pen, "mark alert") {
			p.Legend = append(p.Legend, trace{Label: "a limit cut the step", Style: "mark", Colour: "alert"})
		}
	}
}

func (p *plot) addBand(pen *pen, t trace) {
	lower := t.series.coarse(pen.buckets)
	switch {
	case t.Style == interval:
		pen.line('M', t.upper.coarse(pen.buckets), meanOf)
		slices.Reverse(lower)
		pen.line('L', lower, meanOf)
	case t.Style == noisy || slices.ContainsFunc(lower, func(b bucket) bool { return pen.top(b.min)-pen.top(b.max) > 2 }):
		pen.line('M', lower, func(b bucket) float64 { return b.max })
		slices.Reverse(lower)
		pen.line('L', lower, func(b bucket) float64 { return b.min })
	}
	p.add(pen, "band "+string(t.Style)+" "+t.Colour)
}

func (p *plot) addLine(pen *pen, t trace) {
	if t.Style == interval {
		return
	}
	limit := pen.buckets
	if t.Style == noisy {
		limit = min(limit, smoothBuckets)
	}
	buckets := t.series.coarse(limit)
	pen.line('M', buckets, meanOf)
	p.add(pen, "line "+string(t.Style)+" "+t.Colour)
	if len(buckets) == 1 || (t.Style == points && len(buckets) <= maxMarkers) {
		for _, b := range buckets {
			pen.to('M', pen.middle(b), pen.top(b.mean))
			pen.path = append(pen.path, "h0"...)
		}
		p.add(pen, "dots "+t.Colour)
	}
}

func meanOf(b bucket) float64 { return b.mean }

func (p *pen) left(x float64) float64 {
	return tenths(marginLeft + p.x.share(x)*(p.width-marginLeft-marginRight))
}

func (p *pen) top(y float64) float64 {
	return tenths(marginTop + (1-p.y.share(y))*(plotHeight-marginTop-marginBottom))
}

func tenths(x float64) float64 { return math.Round(10*x) / 10 }

func (c canvas) along(at position) float64 {
	if c.bySamples {
		return float64(at.samples)
	}
	return float64(at.step)
}

func (p *pen) middle(b bucket) float64 { return p.left(p.along(b.first)/2 + p.along(b.last)/2) }

func (p *pen) to(command byte, x, y float64) {
	p.path = strconv.AppendFloat(append(p.path, command), x, 'f', -1, 64)
	p.path = strconv.AppendFloat(append(p.path, ' '), y, 'f', -1, 64)
}

func (p *pen) line(command byte, buckets []bucket, value func(bucket) float64) {
	for _, b := range buckets {
		p.to(command, p.middle(b), p.top(value(b)))
		command = 'L'
	}
}

// spans draws a box from top to the axis over each stretch in which the mean of s is above the threshold.
func (p *pen) spans(s *series, top, threshold float64) {
	buckets := s.coarse(p.buckets)
	for i := 0; i < len(buckets); i++ {
		if buckets[i].mean <= threshold {
			continue
		}
		from := p.left(p.along(buckets[i].first))
		for i < len(buckets) && buckets[i].mean > threshold {
			i++
		}
		end := buckets[i-1].last
		if i < len(buckets) {
			end = buckets[i].first
		}
		to := max(p.left(p.along(end)), tenths(from+1))
		p.to('M', from, top)
		p.to('L', to, top)
		p.to('L', to, plotHeight-marginBottom)
		p.to('L', from, plotHeight-marginBottom)
	}
}
