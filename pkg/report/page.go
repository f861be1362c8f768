package report

import (
	"cmp"
	"fmt"
	"html/template"
	"maps"
	"slices"
	"time"
)

// page is what page.html shows.
type page struct {
	Title, Preface string
	Style          template.CSS
	Several        bool
	// Overview plots all runs together.
	Overview row
	Runs     []runView
}

type runView struct {
	Name, Colour string
	Settings     []setting
	Findings     []finding
	// These fill the table that compares several runs.
	Updates, Samples, Loss, Accuracy, Regime, Batch, Time string

	Rows        []row
	Notices     []notice
	NoticeCount string
}

type setting struct{ Name, Value string }

// row is a heading and the plots under it.
type row struct {
	Heading, Intro string
	Plots          []plot
}

// pageWidth is the width of a row, in the units of its plots.
const pageWidth = 1140

// runColours counts the classes run0, run1 and so on of page.css.
const runColours = 8

func runColour(i int) string { return fmt.Sprintf("run%d", i%runColours) }

func newPage(runs []*run) page {
	// The style sheet is the package's own file, with no text from a log in it.
	p := page{Style: template.CSS(styleSource), Several: len(runs) > 1}
	names := distinctNames(runs)
	// Runs are compared by their samples, as batch growth makes their steps unlike.
	shared := canvas{bySamples: p.Several, buckets: min(maxBuckets, 2*maxBuckets/len(runs))}
	for _, r := range runs {
		shared.bySamples = shared.bySamples && r.reached.samples > 0
	}
	for i, r := range runs {
		shared.end = max(shared.end, shared.along(r.reached))
		own := canvas{end: float64(r.reached.step), buckets: shared.buckets}
		p.Runs = append(p.Runs, r.view(names[i], runColour(i), own))
	}
	p.Overview = shared.row("Training", "", overviewCharts(runs, names)...)
	if p.Title = names[0]; p.Several {
		p.Title = counted(int64(len(runs)), "run") + " compared"
	}
	return p
}

func (c canvas) row(heading, intro string, charts ...chart) row {
	r := row{Heading: heading, Intro: intro}
	c.width = pageWidth / float64(len(charts))
	for _, ch := range charts {
		r.Plots = append(r.Plots, c.draw(ch))
	}
	return r
}

// distinctNames adds the log's name, and then a number, to the names that several runs share.
func distinctNames(runs []*run) []string {
	names := make([]string, len(runs))
	for i, r := range runs {
		names[i] = shorten(cmp.Or(r.start.Name, r.source), maxNameLength)
	}
	extend := func(suffix func(i int) string) {
		uses := map[string]int{}
		for _, name := range names {
			uses[name]++
		}
		for i, name := range names {
			if text := suffix(i); uses[name] > 1 && text != name {
				names[i] += " (" + text + ")"
			}
		}
	}
	extend(func(i int) string { return shorten(runs[i].source, maxNameLength) })
	extend(func(i int) string { return fmt.Sprint(i + 1) })
	return names
}

func (r *run) view(name, colour string, c canvas) runView {
	const unknown = "–"
	v := runView{
		Name: name, Colour: colour, Findings: r.findings(), Rows: r.rows(c),
		Updates: whole(r.reached.step), Samples: whole(r.reached.samples), Loss: unknown, Accuracy: unknown, Time: unknown,
		Regime: shorten(cmp.Or(r.bestFit().regime, unknown), maxNameLength), Batch: whole(int64(r.lastBatch)),
	}
	if _, last, known := r.losses(); known {
		v.Loss = rounded(last)
	}
	if !r.testAccuracy.isEmpty() {
		v.Accuracy = accuracy(r.testAccuracy.tail(0)[0].mean)
	}
	if r.end != nil {
		v.Time = time.Duration(r.end.Seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
	}
	keys := slices.Sorted(maps.Keys(r.start.Settings))
	for _, key := range keys[:min(len(keys), maxSettings)] {
		v.Settings = append(v.Settings, setting{shorten(key, maxNameLength), settingText(r.start.Settings[key])})
	}
	for _, kind := range r.notices.kinds {
		v.Notices = append(v.Notices, kind.kept...)
	}
	slices.SortStableFunc(v.Notices, func(a, b notice) int { return cmp.Compare(a.Step, b.Step) })
	if v.NoticeCount = counted(r.notices.total, "event"); int64(len(v.Notices)) < r.notices.total {
		v.NoticeCount += ": the first few and the last of each kind"
	}
	return v
}

func settingText(value any) string {
	if x, ok := value.(float64); ok && x == float64(int64(x)) {
		value = int64(x)
	}
	return shorten(fmt.Sprint(value), maxNameLength)
}
