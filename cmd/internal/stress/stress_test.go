package stress

import (
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/estune/estune/adapters/recipe"
)

func defaults(mode recipe.Mode) (recipe.Options, error) { return recipe.Options{Mode: mode}, nil }

func TestNoKindIsRuinedAndAGoodRateIsLeftAlone(t *testing.T) {
	contest := Contest{Recipe: defaults, Methods: []Method{
		{Name: "auto", Mode: recipe.Auto},
		{Name: "growth", Mode: recipe.Auto, Growth: true},
		{Name: "guard-100", Mode: recipe.Guard, TunedTimes: 100},
		{Name: "guard-1", Mode: recipe.Guard, TunedTimes: 1},
	}}
	outcomes, err := contest.Hold(t.Context(), OfKinds(Kinds(), 1))
	if err != nil || len(outcomes) != len(kinds) {
		t.Fatalf("%d of %d kinds have a sound sweep; error %v", len(outcomes), len(kinds), err)
	}
	for _, o := range outcomes {
		for i, m := range contest.Methods {
			lost, isRuined := o.Lost(o.Figures[i]), o.Ruined(o.Figures[i])
			if m.Growth {
				// Growth gives up a few percent for its fewer updates.
				isRuined = isRuined && lost > 2*ruinShare
			}
			if isRuined || m.TunedTimes == 1 && lost > 0.005 {
				t.Errorf("%s under %s loses %.3f of the sweep's progress, and the usual rate %.3f", o.Task.Name, m.Name, lost, o.Lost(o.Usual))
			}
		}
	}
}

func TestTheKindsRuinAnUnguardedRate(t *testing.T) {
	contest := Contest{Recipe: defaults, Methods: []Method{{Mode: recipe.Monitor, TunedTimes: 100}}}
	outcomes, err := contest.Hold(t.Context(), OfKinds([]string{"short-linear", "short-network"}, 1))
	if err != nil || len(outcomes) != 2 || slices.ContainsFunc(outcomes, func(o Outcome) bool { return !o.Ruined(o.Figures[0]) }) {
		t.Errorf("%+v, error %v", outcomes, err)
	}
}

func TestGeneratedTasksAreRepeatableAndVaried(t *testing.T) {
	seen := map[any]bool{}
	for seed := range uint64(400) {
		task := Generate(seed)
		if !reflect.DeepEqual(task, Generate(seed)) || task.Steps < 20 || task.Batch > task.Samples {
			t.Fatalf("seed %d gives %v", seed, &task)
		}
		seen[task.Data], seen[task.Optimizer], seen[task.Order], seen[task.Change], seen[len(task.Hidden)] = true, true, true, true, true
	}
	const sources, optimizers, orders, changes, depths = 8, 3, 3, 7, 4
	if len(seen) != sources+optimizers+orders+changes+depths {
		t.Errorf("the tasks have %v", seen)
	}
}

func TestGradientsMatchDifferencesOfTheLoss(t *testing.T) {
	for _, data := range []source{regression, counts, classes, rarePositives, tokens, bandit} {
		for _, plain := range []bool{false, true} {
			task := Task{Data: data, Inputs: 3, Samples: 400, Hidden: []int{5, 5}, Tanh: !plain, Norm: !plain, Skip: !plain, Steps: 1, LossScale: 3}
			j := newJobs(&task)()
			j.draw(0, 4)
			var miss, size float64
			for i, w := range j.weights {
				const h = 1e-3
				moved := slices.Clone(j.weights)
				moved[i] = w + h
				above := j.evaluate(nil, moved)
				moved[i] = w - h
				want := (above - j.evaluate(nil, moved)) / (2 * h)
				miss, size = math.Hypot(miss, float64(j.grad[i])-want), math.Hypot(size, want)
			}
			if !(miss < 0.01*size) {
				t.Errorf("%v: the gradient of norm %g is off by %g", &task, size, miss)
			}
		}
	}
}

// The answers are PyTorch's and prodigyopt's, in double precision.
func TestOptimizersMatchPyTorch(t *testing.T) {
	for name, want := range map[optimizerKind][]float64{
		adam: {2.946648, 0.028357, 4.6889}, momentum: {5.033107, 4.813951, 4.84306}, sgd: {4.536662, 5, 3.381903},
		"prodigy": {4.966584, 4.966585, 4.966576},
	} {
		x := []float32{1, -2, 3}
		if name == "prodigy" {
			// Its first steps would be lost in float32's rounding anywhere but at zero.
			clear(x)
		}
		plain, peer := newOptimizer(name, &network{size: len(x)}), newProdigy(x)
		for k := range 60 {
			grad, factor := []float32{x[0] - 5, 10 * (x[1] - 5), (x[2] - 5) / 10}, 1-float64(k)/100
			if name == "prodigy" {
				peer.step(x, grad, factor)
			} else {
				plain.step(x, grad, 0.05*factor)
			}
		}
		if !slices.EqualFunc(x, want, func(a float32, b float64) bool { return math.Abs(float64(a)-b) < 1e-4 }) {
			t.Errorf("%s ends at %v, want %v", name, x, want)
		}
	}
}
