package report

import (
	"bufio"
	"bytes"
	"encoding/xml"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
)

func set(in *chain.Input, s chain.Number, x float64) {
	in.Signals.Put(chain.Reading{Signal: s, Number: chain.Known(x)})
}

// writeSteps logs the steps from first to last of a plausible run in which every value changes on every step.
func writeSteps(w io.Writer, first, last int64, change func(step int64, in *chain.Input)) {
	logger, rng := zerolog.New(w), rand.New(rand.NewPCG(1, 2))
	var in chain.Input
	for step := first; step <= last; step++ {
		jitter := func(x float64) float64 { return x * (1 + rng.Float64()/10) }
		in.Step, in.Samples = step-1, 32*(step-1)
		in.Observation = chain.Observation{Loss: jitter(1), BatchSize: 32, GradNormSq: jitter(4), Parts: 32, PartNormSq: chain.Known(jitter(99))}
		in.Noise = chain.NoiseSample{Parts: 32, Loss: in.Observation.Loss, FullGradNormSq: jitter(1), Noise: jitter(96)}
		in.Decision = chain.Decision{StepSize: 0.1, WantedStepSize: 0.1, BatchSize: 32, StepRule: "stepsize", StepReason: "automatic"}
		for i, s := range []chain.Number{
			signals.ALow, signals.A, signals.AHigh, signals.B, signals.BFit, signals.BHigh, signals.CLow, signals.C, signals.CHigh,
			signals.FittedSecondMoment, signals.Envelope, signals.L, signals.FStar, signals.LossMean, signals.LossSlope, signals.SecondMoment,
		} {
			set(&in, s, jitter(float64(1+i)))
		}
		for j, share := range signals.Shares {
			set(&in, share.Best, []float64{0.2, 0, 0.8}[j])
			set(&in, share.Low, []float64{0.1, 0, 0.6}[j])
			set(&in, share.High, []float64{0.3, 0.1, 0.9}[j])
		}
		set(&in, signals.LossGap, 0.25)
		set(&in, signals.NoiseScale, 96)
		set(&in, signals.StepCap, 0.4)
		in.Signals.Put(chain.Reading{Signal: signals.Regime, Label: []string{"suboptimality", "baseline"}[min(1, step/60)]})
		if change != nil {
			change(step, &in)
		}
		runlog.ObservationFields(runlog.StepFields(logger.Info().Str("event", runlog.StepEvent(&in)), &in), &in).Send()
	}
}

func logOf(first, last int64, change func(int64, *chain.Input)) string {
	var log strings.Builder
	writeSteps(&log, first, last, change)
	return log.String()
}

func read(t testing.TB, logs ...string) *Report {
	t.Helper()
	var r Report
	for _, log := range logs {
		if err := r.Read(strings.NewReader(log), "run"); err != nil {
			t.Fatal(err)
		}
	}
	return &r
}

func render(t testing.TB, r *Report) string {
	t.Helper()
	var page strings.Builder
	if err := r.Write(&page); err != nil {
		t.Fatal(err)
	}
	return page.String()
}

func wantAll(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in\n%.1500s", want, text)
		}
	}
}

func TestTheFirstSentenceHasTheTrouble(t *testing.T) {
	falling := func(step int64, in *chain.Input) { in.Observation.Loss /= float64(step) }
	event := func(name string) string { return fmt.Sprintf(`{"event":%q,"step":1,"message":"m"}`+"\n", name) }
	for want, log := range map[string]string{
		"but it ended far above its best, by 0.6.": logOf(1, 400, func(step int64, in *chain.Input) {
			if falling(step, in); step > 300 {
				in.Observation.Loss += 0.6
				in.Signals.Put(chain.Reading{Signal: signals.Setback, Number: chain.Known(0.6)})
			}
		}),
		"but the run skipped 3 steps, near the end at a loss of 4,680.": logOf(1, 400, falling) + logOf(401, 403, func(_ int64, in *chain.Input) {
			in.Step, in.Observation.Loss, in.Decision = 400, 4680, chain.Decision{Skip: true, BatchSize: 32}
		}),
		"but the run skipped its last 9 steps.": logOf(1, 400, falling) + logOf(401, 409, func(_ int64, in *chain.Input) {
			in.Step, in.Observation.NonFinite, in.Decision = 400, true, chain.Decision{Skip: true, BatchSize: 32}
		}),
		"but the run skipped 1 step.":            logOf(1, 1, func(_ int64, in *chain.Input) { in.Decision.Skip = true }) + event(chain.EventSkipping) + logOf(1, 400, falling),
		"but a plugin failed.":                   logOf(1, 400, falling) + event(chain.EventPluginFailed),
		"but the run's length was not given, so": logOf(1, 400, falling) + event(chain.EventUnknownLength),
	} {
		if first := read(t, log).runs[0].findings()[0]; !first.Trouble || !strings.Contains(first.Lead, want) {
			t.Errorf("no %q in %+v", want, first)
		}
	}
	for _, log := range []string{logOf(1, 400, falling), logOf(1, 400, nil)} {
		if first := read(t, log).runs[0].findings()[0]; strings.Contains(first.Lead, "but") {
			t.Errorf("a sound run opens with %+v", first)
		}
	}
}

func TestTheOpeningSentences(t *testing.T) {
	wantAll(t, read(t, logOf(1, 100, nil)).Summary(),
		"100 updates on 3,200 samples", "ended baseline-dominated. That has held since step 60",
		"No limit cut the step", "25% of the cap",
		// 1 + 96/32 = 4 falls to 1 + 96/64 = 2.5.
		"A larger batch would help.", "38% fewer updates and 25% more samples")

	wantAll(t, read(t, logOf(1, 100, func(step int64, in *chain.Input) {
		set(in, signals.NoiseScale, 4)
		if step > 10 && step <= 30 {
			in.Decision.WantedStepSize, in.Decision.StepRule, in.Decision.StepReason = 5, "stepcap", "2/(L·B)"
		}
		if step == 90 {
			in.Decision.StepSize = 1.2
		}
		if step > 80 {
			in.Signals.Put(chain.Reading{Signal: signals.Regime, Label: signals.RegimeUndetermined})
		}
	})).Summary(),
		"ended undetermined", "Up to step 80 it was baseline-dominated", "“stepcap” cut the step on 20% of the updates",
		"at step 30 (2/(L·B))", "above the cap 2/(L·B) on 1 update, by up to 3 times", "would not help")

	wantAll(t, read(t, `{"event":"step","step":1,"loss":2,"step_size":0.1,"batch_size":4}`).Summary(),
		"1 update on 4 samples", "regime is unknown", "was never known", "would help is unknown")
}

func TestTheAdviceFollowsFromTheRegimeAndTheRun(t *testing.T) {
	log := func(regime string, noiseScale, lastStep float64) string {
		return logOf(1, 100, func(step int64, in *chain.Input) {
			in.Signals.Put(chain.Reading{Signal: signals.Regime, Label: regime})
			in.Observation.Loss += 1 / float64(step)
			if set(in, signals.NoiseScale, noiseScale); step > 90 {
				in.Decision.StepSize, in.Decision.WantedStepSize = lastStep, lastStep
			}
		})
	}
	evals := func(last float64) string {
		return fmt.Sprintf(`{"event":"eval","step":5,"test_loss":1}`+"\n"+`{"event":"eval","step":100,"test_loss":%g}`+"\n", last)
	}
	for want, log := range map[string]string{
		"Train longer. The loss curve points to about 0.25":           log(signals.RegimeSuboptimality, 96, 0.1) + evals(1.01),
		"Get more data, or regularise. The test loss ended 0.5 above": log(signals.RegimeSuboptimality, 96, 0.1) + evals(1.5),
		"Grow the batch. That lowers B":                               log(signals.RegimeGeometry, 96, 0.1),
		"already outweighs this noise":                                log(signals.RegimeGeometry, 4, 0.1),
		"Decay the step.":                                             log(signals.RegimeBaseline, 96, 0.1),
		"In a longer run, grow the batch.":                            log(signals.RegimeBaseline, 96, 0.001),
		"The noise will stay, but the batch":                          log(signals.RegimeBaseline, 4, 0.001),
	} {
		wantAll(t, read(t, log).Summary(), want, "suboptimality 20% (10 to 30), geometry 0% (0 to 10), baseline 80% (60 to 90)")
	}
}

func TestTroubleIsSaid(t *testing.T) {
	log := logOf(1, 50, nil) + logOf(51, 51, func(_ int64, in *chain.Input) { in.Decision.Skip = true }) +
		`{"event":"skip","step":51,"message":"it overflowed"}` + "\n" + `{"event":"step","step":5` + "\n" + logOf(41, 70, nil) + `{"event":"st`
	r := read(t, log)
	wantAll(t, r.Summary(), "70 updates", "skipped 1 step. First at step 51, where it overflowed", "repeats some steps", "line 53 is damaged", "cut off")
	if run := r.runs[0]; len(run.loss.buckets) != 70 || run.limits.steps != 70 {
		t.Errorf("%d points and %d steps for 70 updates", len(run.loss.buckets), run.limits.steps)
	}
}

// pointsOf returns the coordinates of a plot's first shape of a class.
func pointsOf(t *testing.T, p plot, class string) (xs, ys []float64) {
	t.Helper()
	i := slices.IndexFunc(p.Shapes, func(s shape) bool { return strings.HasPrefix(s.Class, class) })
	if i < 0 {
		t.Fatalf("%q has no %s", p.Title, class)
	}
	for _, pair := range regexp.MustCompile(`[ML](\S+) ([^MLh]+)`).FindAllStringSubmatch(p.Shapes[i].Path, -1) {
		x, _ := strconv.ParseFloat(pair[1], 64)
		y, _ := strconv.ParseFloat(pair[2], 64)
		xs, ys = append(xs, x), append(ys, y)
	}
	return xs, ys
}

func tickAt(t *testing.T, ticks []tick, label string) float64 {
	t.Helper()
	i := slices.IndexFunc(ticks, func(k tick) bool { return k.Label == label })
	if i < 0 {
		t.Fatalf("no tick %q in %v", label, ticks)
	}
	return ticks[i].At
}

func TestASpikeOfOneStepIsDrawnWhereTheAxesSay(t *testing.T) {
	r := read(t, logOf(1, 20000, func(step int64, in *chain.Input) {
		if step == 15000 {
			in.Observation.Loss = 1000
		}
	}))
	loss := newPage(r.runs).Overview.Plots[0]
	xs, ys := pointsOf(t, loss, "band")
	peak := slices.Index(ys, slices.Min(ys))
	if x, y := tickAt(t, loss.XTicks, "15k"), tickAt(t, loss.YTicks, "1000"); math.Abs(xs[peak]-x) > 1 || ys[peak] != y {
		t.Errorf("the peak is at (%v, %v), want (%v, %v)", xs[peak], ys[peak], x, y)
	}
	if n := len(r.runs[0].loss.buckets); n > maxBuckets || n < maxBuckets/2 {
		t.Errorf("%d buckets", n)
	}
}

func TestRegimesAreShadedWhereTheyHeld(t *testing.T) {
	a := newPage(read(t, logOf(1, 100, nil)).runs).Runs[0].Rows[2].Plots[0]
	early, _ := pointsOf(t, a, "shade suboptimality")
	late, _ := pointsOf(t, a, "shade baseline")
	if change := tickAt(t, a.XTicks, "60"); slices.Max(early) != change || slices.Min(late) != change || slices.Max(late) != a.Right {
		t.Errorf("the shades span %v and %v, and step 60 is at %v", early, late, change)
	}
}

func TestTheLargestReportIsUnder5MB(t *testing.T) {
	wild := func(step int64, in *chain.Input) {
		for reading := range in.Signals.All() {
			if s, ok := reading.Signal.(chain.Number); ok {
				set(in, s, math.Exp(9*rand.Float64()))
			}
		}
		in.Signals.Put(chain.Reading{Signal: signals.Regime, Label: shadedRegimes[step/2%3]})
	}
	var notices strings.Builder
	for i := range 500 {
		fmt.Fprintf(&notices, `{"event":"e%d","step":1,"message":"%s"}`+"\n", i%40, strings.Repeat("x", 2*maxNoticeLength))
	}
	log := logOf(1, 2*maxBuckets-1, wild) + notices.String()
	one := read(t, log).runs
	for _, runs := range []int{1, 2, maxRuns} {
		if size := len(render(t, &Report{runs: slices.Repeat(one, runs)})); size > 5e6 {
			t.Errorf("%d runs take %d bytes", runs, size)
		}
	}
	if err := (&Report{runs: slices.Repeat(one, maxRuns)}).Read(strings.NewReader(log), "more"); err == nil {
		t.Error("a run past the limit was taken")
	}
}

func TestAStudyOfSeveralSamplers(t *testing.T) {
	var log bytes.Buffer
	logger := zerolog.New(&log)
	for _, name := range []string{"normal", "independent"} {
		_ = runlog.Start{Name: name}.Log(&logger)
		for step := range int64(5) {
			x := 1 / float64(1+step)
			fit := runlog.Fit{A: chain.Known(2), FittedSecondMoment: chain.Known(4 * x), NoiseScale: chain.Known(500), Regime: "geometry"}
			_ = runlog.Measurement{Step: 10 * step, Samples: 80 * step, BatchSize: 8, Loss: x, FullGradNormSq: x, GradSecondMoment: 5 * x, Fit: fit}.Log(&logger)
		}
	}
	r := read(t, log.String())
	wantAll(t, r.Summary(), "normal\n", "independent\n", "from 1 to 0.2", "geometry-dominated", "500 samples and the batch 8")
	wantAll(t, render(t, r), "2 runs compared", "Norm of the full gradient", "Noise study")
	residuals := newPage(r.runs).Runs[1].Rows[0].Plots[1]
	if _, ys := pointsOf(t, residuals, "dots"); len(ys) != 5 || ys[4] != tickAt(t, residuals.YTicks, "1.25") {
		t.Errorf("the residuals are at %v, with ticks %v", ys, residuals.YTicks)
	}
}

// checkMarkup fails if the page has an element or an attribute that the template lacks, or a number that is none.
func checkMarkup(t *testing.T, page string) {
	t.Helper()
	decoder := xml.NewDecoder(strings.NewReader(strings.ToValidUTF8(page, "?")))
	decoder.Strict, decoder.AutoClose = false, xml.HTMLAutoClose
	for token, err := decoder.Token(); token != nil || err != io.EOF; token, err = decoder.Token() { //nolint:errorlint // Token returns io.EOF itself.
		if err != nil {
			t.Fatal(err)
		}
		element, ok := token.(xml.StartElement)
		if ok && !strings.Contains(pageSource, "<"+element.Name.Local) {
			t.Errorf("the element %v", element)
		}
		for _, a := range element.Attr {
			if name := a.Name.Local; !strings.Contains(pageSource, " "+name+`="`) || name == "d" && strings.ContainsAny(a.Value, "NI") {
				t.Errorf("the attribute %v", a)
			}
		}
	}
}

func TestUsersTextStaysText(t *testing.T) {
	const text = `</title></svg>"><script>alert(1)</script><img src=x onerror=alert(1)>{{.}}` + "\x1b[2J"
	var log bytes.Buffer
	logger := zerolog.New(&log)
	_ = runlog.Start{Name: text, Settings: map[string]any{text: text}}.Log(&logger)
	writeSteps(&log, 1, 3, func(_ int64, in *chain.Input) {
		in.Decision.WantedStepSize, in.Decision.StepRule, in.Decision.StepReason = 1, text, text
		in.Signals.Put(chain.Reading{Signal: signals.Regime, Label: text})
	})
	logger.Info().Str("event", text).Int("step", 1).Msg(text)
	_ = runlog.End{Reason: text}.Log(&logger)
	for _, r := range []*Report{read(t, log.String()), read(t, log.String(), log.String())} {
		r.Preface = strings.TrimSuffix(text, "\x1b[2J")
		page := render(t, r)
		checkMarkup(t, page)
		wantAll(t, page, "&lt;script&gt;alert(1)")
		if strings.Contains(r.Summary(), "\x1b") {
			t.Error("the summary has an escape code for the terminal")
		}
	}
}

func FuzzAnyNumbersCanBeDrawn(f *testing.F) {
	for _, pair := range [][2]float64{{0, 0}, {1, 1}, {-1, 3}, {-math.MaxFloat64, math.MaxFloat64}, {5e-324, 1e-323}, {1e-300, 1e308}, {1, 1 + 1e-15}, {1e20, 1e20 + 1e12}} {
		f.Add(pair[0], pair[1])
	}
	f.Fuzz(func(t *testing.T, a, b float64) {
		if math.IsNaN(a - a + b - b) {
			t.Skip()
		}
		checkMarkup(t, render(t, read(t, logOf(1, 4, func(step int64, in *chain.Input) {
			x := [...]float64{a, b}[step%2]
			in.Observation.Loss, in.Observation.GradNormSq, in.Decision.StepSize = x, x, x
			for reading := range in.Signals.All() {
				if s, ok := reading.Signal.(chain.Number); ok {
					set(in, s, x)
				}
			}
		}))))
	})
}

// BenchmarkMillionSteps reports on a log of about a gigabyte.
//
//	go test ./pkg/report -run '^$' -bench MillionSteps
func BenchmarkMillionSteps(b *testing.B) {
	log, page := filepath.Join(b.TempDir(), runlog.FileName), filepath.Join(b.TempDir(), "report.html")
	file, err := os.Create(log)
	if err != nil {
		b.Fatal(err)
	}
	defer file.Close()
	buffered := bufio.NewWriter(file)
	writeSteps(buffered, 1, 1e6, nil)
	if err := buffered.Flush(); err != nil {
		b.Fatal(err)
	}
	for b.Loop() {
		if err := WriteFile(page, log); err != nil {
			b.Fatal(err)
		}
	}
	for unit, path := range map[string]string{"log-MB": log, "report-MB": page} {
		if info, err := os.Stat(path); err == nil {
			b.ReportMetric(float64(info.Size())/1e6, unit)
		}
	}
}
