package theory_test

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/sampler"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/theory"
)

// parabolas is the finite sum of fᵢ = Lᵢ(x − cᵢ)²/2.
type parabolas struct{ curvatures, centres []float64 }

var uneven = parabolas{[]float64{1, 0.5, 4, 2, 0.25}, []float64{-1, 2, 0.5, -0.3, 3}}

func (p parabolas) grad(i int, x float64) float64 { return p.curvatures[i] * (x - p.centres[i]) }

func (p parabolas) at(x float64) (loss, grad float64) {
	n := float64(len(p.centres))
	for i, c := range p.centres {
		loss, grad = loss+p.grad(i, x)*(x-c)/(2*n), grad+p.grad(i, x)/n
	}
	return loss, grad
}

// sum has f* as its heterogeneity, since each fᵢ reaches 0.
func (p parabolas) sum() theory.FiniteSum {
	f := theory.FiniteSum{Smoothness: p.curvatures}
	_, slope := p.at(0)
	f.Heterogeneity, _ = p.at(-slope / f.L())
	return f
}

// outcome is a batch: its probability, and the weight of each sample in its gradient.
type outcome struct {
	chance  float64
	weights []float64
}

func allDraws(q []float64, batch int) []outcome {
	all := []outcome{{1, make([]float64, len(q))}}
	for range batch {
		var longer []outcome
		for _, o := range all {
			for i := range q {
				weights := slices.Clone(o.weights)
				weights[i] += 1 / (float64(batch*len(q)) * q[i])
				longer = append(longer, outcome{o.chance * q[i], weights})
			}
		}
		all = longer
	}
	return all
}

// allSubsets takes each sample with its probability, and if size is not 0 keeps the subsets of that size.
func allSubsets(p []float64, size int) (all []outcome) {
	var total float64
	for members := range uint(1) << len(p) {
		o := outcome{1, make([]float64, len(p))}
		for i := range p {
			if members>>i&1 == 1 {
				o.chance, o.weights[i] = o.chance*p[i], 1/(float64(len(p))*p[i])
			} else {
				o.chance *= 1 - p[i]
			}
		}
		if size == 0 || bits.OnesCount(members) == size {
			all, total = append(all, o), total+o.chance
		}
	}
	for i := range all {
		all[i].chance /= total
	}
	return all
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func near(a, b, tolerance float64) bool {
	return math.Abs(a-b) <= tolerance*max(math.Abs(a), math.Abs(b))
}

// Proposition 1 loses only in taking the largest of the weighted Lᵢ. Where those are equal it is exact on parabolas,
// so the enumeration pins each constant from both sides.
func TestProposition1AgainstEveryBatch(t *testing.T) {
	even := parabolas{slices.Repeat([]float64{2}, 5), uneven.centres}
	q, p := []float64{0.1, 0.3, 0.2, 0.15, 0.25}, []float64{0.2, 0.9, 0.5, 1, 0.35}
	for batch := 1; batch <= 5; batch++ {
		f, share := uneven.sum(), slices.Repeat([]float64{float64(batch) / 5}, 5)
		bestP := must(f.BestP(batch))
		for name, c := range map[string]struct {
			problem   parabolas
			constants es.Constants
			batches   []outcome
			exact     bool
		}{
			"uniform draws":  {even, must(even.sum().Replacement(batch, nil)), allDraws(slices.Repeat([]float64{0.2}, 5), batch), true},
			"any q":          {uneven, must(f.Replacement(batch, q)), allDraws(q, batch), false},
			"best q":         {uneven, must(f.Replacement(batch, f.BestQ())), allDraws(f.BestQ(), batch), true},
			"any p":          {uneven, must(f.Independent(p)), allSubsets(p, 0), false},
			"best p":         {uneven, must(f.Independent(bestP)), allSubsets(bestP, 0), true},
			"even, τ-nice":   {even, must(even.sum().TauNice(batch)), allSubsets(share, batch), true},
			"uneven, τ-nice": {uneven, must(f.TauNice(batch)), allSubsets(share, batch), false},
			"equation (10)": {
				even, must(even.sum().Replacement(1, nil)).ForBatch(float64(batch)), allDraws(slices.Repeat([]float64{0.2}, 5), batch), true,
			},
		} {
			for _, x := range []float64{-30, -1, 0.2, 0.5, 4} {
				var mean, second float64
				for _, o := range c.batches {
					var g float64
					for i, w := range o.weights {
						g += w * c.problem.grad(i, x)
					}
					mean, second = mean+o.chance*g, second+o.chance*g*g
				}
				loss, grad := c.problem.at(x)
				bound := c.constants.SecondMoment(loss-c.problem.sum().Heterogeneity, grad*grad)
				if !near(mean, grad, 1e-10) || second > bound*(1+1e-10) || c.exact && !near(second, bound, 1e-10) {
					t.Errorf("%s, batch %d, x = %g: mean %g of %g, second moment %g, bound %g", name, batch, x, mean, grad, second, bound)
				}
			}
		}
	}
}

func TestTheBestProbabilitiesBeatTheirNeighbours(t *testing.T) {
	f, random := uneven.sum(), rand.New(rand.NewPCG(1, 2))
	q, p := f.BestQ(), must(f.BestP(2))
	if size := p[0] + p[1] + p[2] + p[3] + p[4]; !near(size, 2, 1e-12) {
		t.Errorf("the expected batch is %g, want 2", size)
	}
	for range 100 {
		i, shift := random.IntN(5), 0.02*random.Float64()
		moved := func(chances []float64) []float64 {
			chances = slices.Clone(chances)
			chances[i] += shift
			chances[(i+1+random.IntN(4))%5] -= shift
			return chances
		}
		if must(f.Replacement(2, moved(q))).A <= must(f.Replacement(2, q)).A || must(f.Independent(moved(p))).A <= must(f.Independent(p)).A {
			t.Fatalf("moving %g to sample %d lowered A", shift, i)
		}
	}
}

func TestTheMeanOfManyRunsStaysUnderTheorem1(t *testing.T) {
	const runs, steps, batch, start = 300, 100, 2, 3.0
	f, p := uneven.sum(), []float64{0.2, 0.6, 0.5, 0.4, 0.3}
	uniform := func(kind sampler.Kind) func(uint64) (*sampler.Sampler, error) {
		return func(seed uint64) (*sampler.Sampler, error) { return sampler.New(kind, 5, batch, seed) }
	}
	for name, c := range map[string]struct {
		constants es.Constants
		sampler   func(seed uint64) (*sampler.Sampler, error)
	}{
		"normal":      {must(f.TauNice(batch)), uniform(sampler.Normal)},
		"τ-nice":      {must(f.TauNice(batch)), uniform(sampler.TauNice)},
		"replacement": {must(f.Replacement(batch, nil)), uniform(sampler.Replacement)},
		"importance":  {must(f.Replacement(batch, f.BestQ())), func(seed uint64) (*sampler.Sampler, error) { return sampler.NewImportance(f.BestQ(), batch, seed) }},
		"independent": {must(f.Independent(p)), func(seed uint64) (*sampler.Sampler, error) { return sampler.NewIndependent(p, seed) }},
	} {
		first, _ := uneven.at(start)
		problem := theory.Problem{L: f.L(), Constants: c.constants, Gap: first - f.Heterogeneity}
		for _, kind := range schedule.Kinds() {
			for _, stepSize := range []float64{0.02, 0.3} {
				stepAt := func(k int) float64 { return stepSize * kind.Factor(float64(k), steps, 0.6) }
				var gaps, grads [steps]float64
				for seed := range uint64(runs) {
					x, draws, b := start, must(c.sampler(seed)), sampler.Batch{}
					for k := range steps {
						loss, grad := uneven.at(x)
						gaps[k], grads[k] = gaps[k]+(loss-f.Heterogeneity)/runs, grads[k]+grad*grad/runs
						draws.Draw(&b)
						var g float64
						for j, i := range b.Indices {
							g += b.Weights[j] * uneven.grad(i, x)
						}
						x -= stepAt(k) * g
					}
				}
				// The proof bounds the mean weighted by the steps, which is a harder test than the minimum. On parabolas
				// that can hold with equality, so it is allowed the error of a mean of runs.
				var tally theory.Tally
				var weighted, length float64
				for k := range steps {
					tally.Add(problem, stepAt(k), gaps[k])
					weighted, length = weighted+stepAt(k)*grads[k], length+stepAt(k)
				}
				ladder := []float64{
					max(slices.Min(grads[:]), 0.97*weighted/length),
					must(tally.Observed(problem.Gap)), must(tally.APriori(problem.Gap)),
				}
				if stepwise := must(tally.Stepwise(problem.Gap)); !slices.IsSorted(ladder) || stepwise < slices.Min(grads[:]) || stepwise > ladder[1]*(1+1e-12) {
					t.Errorf("%s, %s from %g: measured, observed and a priori are %g, and stepwise %g", name, kind, stepSize, ladder, stepwise)
				}
				if kind == schedule.Constant && stepSize == 0.02 && ladder[1] > 2*ladder[0] {
					t.Errorf("%s: the bound %g is loose against %g", name, ladder[1], ladder[0])
				}
			}
		}
	}
}

func TestTheorem1ByHand(t *testing.T) {
	p := theory.Problem{L: 2, Constants: es.Constants{A: 3, B: 1.5, C: 4}}
	var tally theory.Tally
	tally.Add(p, 0.5, 10)
	tally.Add(p, 0.25, 6)
	// (2·10 + 2·2·3·(0.25·10 + 0.0625·6) + 2·4·0.3125) / ((2 − 1.5)·0.75), and the same with δ₁ ≤ 2.5·10 + 1.
	if got := must(tally.Observed(10)); !near(got, 152, 1e-12) {
		t.Errorf("observed: %g, want 152", got)
	}
	if got := must(tally.APriori(10)); !near(got, 192, 1e-12) {
		t.Errorf("a priori: %g, want 192", got)
	}
	tally.Add(p, p.MaxStep(), 5)
	if _, err := tally.Observed(10); err == nil {
		t.Error("a step at the cap was admitted")
	}
	must(tally.Stepwise(10))
	tally.Add(p, 1, 5)
	if _, err := tally.Stepwise(10); err == nil {
		t.Error("a step over the cap was admitted")
	}
}

var example = theory.Problem{L: 2, Constants: es.Constants{A: 0.1, B: 1.1, C: 0.3}, Gap: 5}

func TestPlansMatchTheSumOverEveryStep(t *testing.T) {
	for _, kind := range schedule.Kinds() {
		for _, steps := range []int64{1, 7, 1024, 1025, 100_000} {
			var tally theory.Tally
			for k := range steps {
				tally.Add(example, 0.01*kind.Factor(float64(k), float64(steps), 0.3), 0)
			}
			s := theory.Schedule{Kind: kind, Power: 0.3}
			if got, want := example.Plan(s, steps, 0.01).Bound, must(tally.APriori(example.Gap)); !near(got, want, 1e-7) {
				t.Errorf("%s, %d steps: %g, want %g", kind, steps, got, want)
			}
			best := example.Plan(s, steps, 0)
			if best.Bound > min(example.Plan(s, steps, best.StepSize*0.99).Bound, example.Plan(s, steps, best.StepSize*1.01).Bound) {
				t.Errorf("%s, %d steps: %g is not the best step", kind, steps, best.StepSize)
			}
		}
	}
}

func TestStepsForIsTheFirstToReachTheTarget(t *testing.T) {
	for _, kind := range schedule.Kinds() {
		s := theory.Schedule{Kind: kind, Power: 0.5}
		for _, stepSize := range []float64{0, 0.2} {
			first := int64(1)
			for example.Plan(s, first, stepSize).Bound > 8 {
				first++
			}
			if plan, ok := example.StepsFor(8, s, stepSize); !ok || plan.Steps != first {
				t.Errorf("%s at %g: %+v, want %d steps", kind, stepSize, plan, first)
			}
		}
	}
	constant := theory.Schedule{Kind: schedule.Constant}
	nearest, ok := example.StepsFor(1e-3, constant, 0.2)
	if ok || nearest.Bound > min(example.Plan(constant, nearest.Steps-1, 0.2).Bound, example.Plan(constant, nearest.Steps+1, 0.2).Bound) {
		t.Errorf("a target under the noise floor gave %+v, %v", nearest, ok)
	}
}

func TestRatesAreThoseOfTheBound(t *testing.T) {
	p := theory.Problem{L: 1, Constants: es.Constants{B: 1, C: 1}, Gap: 1}
	for _, c := range []struct {
		schedule theory.Schedule
		stepSize float64
		rate     string
		order    func(k float64) float64
	}{
		{theory.Schedule{Kind: schedule.Harmonic}, 1, "O(1/log K)", func(k float64) float64 { return 1 / math.Log(k) }},
		{theory.Schedule{Kind: schedule.Polynomial, Power: 0.25}, 1, "O(1/K^0.25)", func(k float64) float64 { return math.Pow(k, -0.25) }},
		{theory.Schedule{Kind: schedule.Polynomial, Power: 0.7}, 1, "O(1/K^0.3)", func(k float64) float64 { return math.Pow(k, -0.3) }},
		{theory.Schedule{Kind: schedule.Polynomial, Power: 0.5}, 1, "O(log K/K^0.5)", func(k float64) float64 { return math.Log(k) / math.Sqrt(k) }},
		{theory.Schedule{Kind: schedule.Constant}, 1e-6, "O(1/(ηK)) + O(η)", func(k float64) float64 { return 1e6/k + 1e-6/2 }},
		{theory.Schedule{Kind: schedule.Cosine}, 1e-6, "O(1/(ηK)) + O(η)", func(k float64) float64 { return 2e6/k + 3e-6/8 }},
	} {
		scaled := func(k float64) float64 { return p.Plan(c.schedule, int64(k), c.stepSize).Bound / c.order(k) }
		if c.schedule.Rate() != c.rate || !near(scaled(1e10), scaled(1e14), 0.05) {
			t.Errorf("%v: rate %s; bound over order goes from %g to %g", c.schedule, c.schedule.Rate(), scaled(1e10), scaled(1e14))
		}
	}
}
