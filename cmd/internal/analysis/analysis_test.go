package analysis

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/bound"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/report"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
)

func near(a, b, tolerance float64) bool { return math.Abs(a-b) <= tolerance*math.Abs(b) }

func read(t *testing.T, text string, fStar *float64) *Result {
	t.Helper()
	result, err := Read(strings.NewReader(text), fStar)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// knownLog is the log of the known-answer problem, whose batch doubles half-way.
func knownLog(t *testing.T, p *estest.Problem, offset float64) string {
	var text strings.Builder
	c, err := recipe.New(recipe.Options{Mode: recipe.Monitor, Logger: new(zerolog.New(&text))})
	if err != nil {
		t.Fatal(err)
	}
	for step := range 2000 {
		o, grad := p.Observe(32<<(step/1000), chain.MeasureNoise|c.Measure())
		o.Loss += offset
		if _, err := c.Step(&o); err != nil {
			t.Fatal(err)
		}
		p.Update(0.02, grad)
	}
	return text.String()
}

func TestALogGivesTheConstantsOfItsLastBatch(t *testing.T) {
	p := estest.New(2)
	log, truth := knownLog(t, p, 0), p.Constants().ForBatch(64)
	r := read(t, log, new(p.FStar()))
	if r.BatchSize != 64 || r.Rows != 2000 || !near(r.A, truth.A, 0.1) || !near(r.B-1, truth.B-1, 0.6) || !near(r.C, truth.C, 0.1) || r.Confounded {
		t.Errorf("got %+v, want %v", r.fit, truth)
	}
	if f := r.Forecast; f.Count < 150 || f.Covered < 0.95 || f.MedianRatio > 2 || math.Abs(r.Residuals.Mean) > 0.1 {
		t.Errorf("forecast %+v, residuals %+v", *f, *r.Residuals)
	}
	if cut := read(t, log[:len(log)-40], new(p.FStar())); len(cut.Notes) != 1 || !near(cut.A, r.A, 0.01) {
		t.Errorf("cut off: A = %g, notes %q", cut.A, cut.Notes)
	}
	// A floor of 100 is no f* of 0. The noise shows it, as C would be negative.
	if raised := read(t, knownLog(t, estest.New(2), 100), nil); !near(raised.A, r.A, 1e-6) || !near(raised.FStar, 100, 0.01) {
		t.Errorf("with a floor: A = %g, not %g; f* = %g", raised.A, r.A, raised.FStar)
	}
}

// earlier turns a log into one of a release that logged no shares.
func earlier(log string) string {
	return regexp.MustCompile(`"\w+_share\w*":[^,]+,`).ReplaceAllString(log, "")
}

func TestTheLogTheFitTheReportAndTheBoundAgree(t *testing.T) {
	log := knownLog(t, estest.New(3), 0)
	var want struct {
		A, C   float64
		Regime string
	}
	for line := range strings.Lines(log) {
		if strings.Contains(line, `"event":"step"`) && json.Unmarshal([]byte(line), &want) != nil {
			t.Fatal(line)
		}
	}
	short := `{"event":"step","step":2001,"loss":0.1,"step_size":0,"batch_size":2,"observation":{"loss":0.1,"batch_size":2,"grad_norm_sq":0.3}}` + "\n"
	for name, text := range map[string]string{"today's": log, "an earlier release's": earlier(log), "one that ends in a short batch": earlier(log) + short} {
		r := read(t, text, nil)
		if !near(r.A, want.A, 1e-4) || !near(r.C, want.C, 1e-4) || r.Regime != want.Regime || r.BatchSize != 64 {
			t.Errorf("%s: %+v and %s for batches of %d, but the run logged %+v", name, r.Constants, r.Regime, r.BatchSize, want)
		}
		var page report.Report
		if err := page.Read(strings.NewReader(text), name); err != nil {
			t.Fatal(err)
		}
		for _, words := range []string{want.Regime + "-dominated", r.shares.String(), "and the batch 64"} {
			if !strings.Contains(page.Summary(), words) {
				t.Errorf("%s: no %q in %s", name, words, page.Summary())
			}
		}
		if a, err := bound.Ask(bound.Request{L: new(2.0)}, strings.NewReader(text)); err != nil || !near(a.A, want.A, 1e-4) {
			t.Errorf("%s: the bound has %+v, %v", name, a, err)
		}
	}
}

func TestTheRecordJudgesTheRegimeByWhatCameLater(t *testing.T) {
	r := read(t, knownLog(t, estest.New(3), 0), nil).Record
	falls := r.Claims[signals.RegimeSuboptimality]
	if r.Named.Of != 1800 || r.Named.Held < 1600 || r.Close.Of != 39 || r.Close.Held < 36 || falls.Of < 6 || falls.Held != falls.Of {
		t.Errorf("got %+v", *r)
	}
	// The same run, said to have been at its baseline throughout.
	mislabelled := strings.ReplaceAll(knownLog(t, estest.New(3), 0), `"regime":"suboptimality"`, `"regime":"baseline"`)
	if stays := read(t, mislabelled, nil).Record.Claims[signals.RegimeBaseline]; stays.Of < 6 || stays.Held > 0 {
		t.Errorf("a false baseline came true in %+v", stays)
	}
}

func TestAStudysMeasurementsAreFittedForOneBatchSize(t *testing.T) {
	var text strings.Builder
	logger, one := zerolog.New(&text), es.Constants{A: 6, B: 9, C: 2}
	for k := range 10 {
		batch, gap, grad := 4<<(k/5), 2/float64(k+1), float64(1+k%3)
		m := runlog.Measurement{Step: int64(k), BatchSize: batch, Loss: gap, FullGradNormSq: grad}
		m.GradSecondMoment = one.ForBatch(float64(batch)).SecondMoment(gap, grad)
		if err := m.Log(&logger); err != nil {
			t.Fatal(err)
		}
	}
	if r := read(t, text.String(), new(0.0)); r.BatchSize != 4 || !near(r.A, 1.5, 1e-9) || !near(r.B, 3, 1e-9) || !near(r.C, 0.5, 1e-9) {
		t.Errorf("got %+v for batches of %d", r.Constants, r.BatchSize)
	}
}

const header = "loss,full_grad_norm_sq,grad_second_moment\n"

func noisyTable(rows int, truth es.Constants) string {
	text, random := bytes.NewBufferString(header), rand.New(rand.NewPCG(1, 2))
	for k := range rows {
		loss := 0.1 + 3*math.Exp(-4*float64(k)/float64(rows))
		grad := loss * (0.5 + 2.5*random.Float64())
		fmt.Fprintf(text, "%.6g,%.6g,%.6g\n", loss, grad, truth.SecondMoment(loss, grad)*(1+0.1*random.NormFloat64()))
	}
	return text.String()
}

func TestALongTableIsFittedInBoundedMemory(t *testing.T) {
	truth := es.Constants{A: 1.5, B: 0.7, C: 0.3}
	r := read(t, noisyTable(2*maxRows+5, truth), nil)
	if r.Rows != 2*maxRows+5 || len(r.measurements) > maxRows || !near(r.A, truth.A, 0.02) || !near(r.B, truth.B, 0.03) || !near(r.C, truth.C, 0.02) {
		t.Errorf("%d rows, %d kept: %+v", r.Rows, len(r.measurements), r.fit)
	}
	// The errors are normal, so 96% lie under 1.175 times the fit.
	if !near(r.Residuals.RMS, 0.1, 0.02) || !near(r.Envelope.Factor, 1.175, 0.01) || r.Forecast.Covered < 0.95 || r.Drifting {
		t.Errorf("%+v, %+v, %+v", *r.Residuals, *r.Envelope, *r.Forecast)
	}
}

func TestChangingConstantsAreFlagged(t *testing.T) {
	first, second := noisyTable(200, es.Constants{A: 1, B: 1, C: 1}), noisyTable(200, es.Constants{A: 3, B: 1, C: 2})
	if r := read(t, first+second[len(header):], nil); !r.Drifting {
		t.Errorf("got %+v", r.fit)
	}
}

func FuzzRead(f *testing.F) {
	f.Add(noisyTable(40, es.Constants{A: 1, B: 1, C: 1}))
	f.Add(header + strings.Repeat("0,0,0\n", 5))
	f.Add(header + "1e-300,1e149,1e-140\n-1e149,-3,1e149\n1,1,1\n1,1,1\n2,0,1e-320\n")
	f.Add(`{"event":"step","step":1,"loss":1,"step_size":1,"batch_size":2,"noise_sample":{"parts":2,"loss":1,"full_grad_norm_sq":1,"noise":1}}`)
	f.Fuzz(func(t *testing.T, text string) { checkWritable(t, text) })
}

func TestExtremeNumbersGiveAResultThatCanBeWritten(t *testing.T) {
	number := rapid.SampledFrom([]float64{0, 0, 1, 2, 3.5, 1e-320, 1e-149, 1e-90, 1e90, 1e149, -1, -1e149})
	rapid.Check(t, func(t *rapid.T) {
		text := header
		for range rapid.IntRange(3, 40).Draw(t, "rows") {
			text += fmt.Sprintf("%g,%g,%g\n", number.Draw(t, "loss"), number.Draw(t, "G"), math.Abs(number.Draw(t, "moment")))
		}
		checkWritable(t, text)
	})
}

func checkWritable(t interface{ Errorf(string, ...any) }, text string) {
	r, err := Read(strings.NewReader(text), nil)
	if err != nil {
		return
	}
	if _, err := json.Marshal(r); err != nil || r.WriteText(io.Discard) != nil || !(min(r.ALow, r.BLow, r.CLow) >= 0) {
		t.Errorf("%+v: %v", r, err)
	}
}
