package study

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/estune/estune/pkg/es"
)

// series makes 31 measurements with 1% of error, of a run whose constants change after its first third.
func series(early, late es.Constants, disturbance float64) (rows []es.Row) {
	random := rand.New(rand.NewPCG(1, 2))
	for k := range 31 {
		row, constants := es.Row{Loss: 4 * math.Exp(-float64(k)/20), FullGradNormSq: 0.5 + random.Float64(), Weight: 1}, late
		if k <= 10 {
			constants = early
		}
		row.Moment = constants.SecondMoment(row.Loss, row.FullGradNormSq) * math.Exp((0.01+disturbance)*random.NormFloat64())
		rows = append(rows, row)
	}
	return rows
}

var suboptimal, geometric = es.Constants{A: 1, B: 1.2, C: 1}, es.Constants{A: 0.1, B: 9, C: 0.2}

func TestPhasesAreFoundOnlyWhereTheyAre(t *testing.T) {
	for name, c := range map[string]struct {
		rows []es.Row
		want Outcome
	}{
		"two phases":       {series(suboptimal, geometric, 0), Held},
		"never geometric":  {series(suboptimal, suboptimal, 0), Failed},
		"always geometric": {series(geometric, geometric, 0), Failed},
		"drowned in error": {series(suboptimal, geometric, 0.8), Undecided},
	} {
		if got := splitPhases(c.rows); got.Outcome != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestTheFitHoldsOnlyIfItPredicts(t *testing.T) {
	if got := track(series(geometric, geometric, 0), 10); got.Outcome != Held || got.Error > 0.02 || got.BoundedError < 0.1 {
		t.Errorf("exact constants gave %+v", got)
	}
	if got := track(series(geometric, geometric, 0.4), 10); got.Outcome != Failed {
		t.Errorf("an unrelated second moment gave %+v", got)
	}
}

func TestComparison(t *testing.T) {
	// The samplers' mean square is 2·var(1.5, 3.5, 5.5) = 8 and the residual's is 1/2, so F = 16 on 2 and 2 degrees of
	// freedom, for which p = 1/(1+F).
	values := [][]float64{{0.5, 2.5}, {3, 4}, {5.5, 5.5}}
	if c := compare(values, 1); c.Gap != 4 || math.Abs(c.P.Or(0)-1.0/17) > 1e-9 || c.outcome() != Undecided {
		t.Errorf("got %+v", c)
	}
	for want, c := range map[Outcome]Comparison{
		Held:      compare(values, 4),
		Failed:    compare([][]float64{{1, 1.1, 0.9}, {3, 3, 3.1}}, 1),
		Undecided: compare([][]float64{{1}, {3}}, 1),
	} {
		if c.outcome() != want {
			t.Errorf("%+v is %s, want %s", c, c.outcome(), want)
		}
	}
}
