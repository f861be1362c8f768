package gomlx_test

import (
	"iter"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	chosen "github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/pkg/chain"
)

// backend is the one that GOMLX_BACKEND names. The go backend gets no workers, which would only spin on graphs this small.
var backend = func() compute.Backend {
	b, err := chosen.Open()
	if err == nil && b.String() == "go" {
		b, err = gobackend.New("parallelism=0")
	}
	if err != nil {
		panic(err)
	}
	return b
}()

const features = 3

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Fatalf("got the error %v, want one with %q", err, part)
	}
}

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got-want) <= tolerance*math.Abs(want)) {
		t.Errorf("%s is %.10g, want %.10g", what, got, want)
	}
}

func newStore() *model.Store {
	store := model.NewStore()
	store.SetParam(model.ParamInitialSeed, int64(7))
	return store
}

// rows are samples of a noisy linear problem.
type rows struct {
	x [][]float64
	y []float64
}

func draw(seed uint64, n int) (r rows) {
	random := rand.New(rand.NewPCG(seed, 1))
	for range n {
		x := []float64{random.NormFloat64(), 2 * random.NormFloat64(), random.NormFloat64() / 2}
		r.x, r.y = append(r.x, x), append(r.y, x[0]-2*x[1]+3*x[2]+random.NormFloat64()/2)
	}
	return r
}

func (r rows) slice(from, to int) rows { return rows{r.x[from:to], r.y[from:to]} }

func (r rows) batch() train.Batch {
	return train.Batch{
		Inputs: []*tensors.Tensor{tensors.MustFromAnyValue(r.x)},
		Labels: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(append([]float64(nil), r.y...), len(r.y), 1)},
	}
}

// gradient is that of the linear model's mean squared error.
func (r rows) gradient(w []float64) []float64 {
	g := make([]float64, features)
	for i, x := range r.x {
		for j := range g {
			g[j] += 2 * (inner(x, w) - r.y[i]) * x[j] / float64(len(r.x))
		}
	}
	return g
}

func inner(a, b []float64) (sum float64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

// combine returns a + scale·b.
func combine(a []float64, scale float64, b []float64) []float64 {
	sum := make([]float64, len(a))
	for i := range a {
		sum[i] = a[i] + scale*b[i]
	}
	return sum
}

func start() []float64 { return []float64{0.5, 0.25, -1} }

func linear(scope *model.Scope, x *graph.Node) *graph.Node {
	w := scope.VariableWithValue("w", start()).NodeValue(x)
	return graph.MatMul(x, graph.Reshape(w, features, 1))
}

func weightsOf(store *model.Store) []float64 {
	return store.GetVariable("/w").MustValue().Value().([]float64)
}

func wantWeights(t *testing.T, store *model.Store, want []float64) {
	t.Helper()
	for i, w := range weightsOf(store) {
		near(t, "a weight", w, want[i], 1e-10)
	}
}

// network has dropout and a running statistic, which a second pass could disturb.
func network(scope *model.Scope, x *graph.Node) *graph.Node {
	hidden := graph.Tanh(layers.NewDense(scope.In("hidden"), x, 8).WithBias(true).Done())
	if scope.IsTraining(x.Graph()) {
		mean := scope.VariableWithValue("running_mean", 0.0).SetTrainable(false)
		mean.SetNodeValue(graph.Add(graph.MulScalar(mean.NodeValue(x), 0.9), graph.ReduceAllMean(hidden)))
	}
	return layers.NewDense(scope.In("out"), layers.DropoutStatic(scope, hidden, 0.2), 1).WithBias(true).Done()
}

// stream yields the batches from to end, each drawn from its own number. With no end it goes on for ever.
type stream struct {
	from, end int
	size      func(i int) int
	alter     func(i int, r rows)
}

func (stream) Name() string { return "stream" }

func (s stream) Iter() iter.Seq2[train.Batch, error] {
	return func(yield func(train.Batch, error) bool) {
		for i := s.from; s.end == 0 || i < s.end; i++ {
			size := 16
			if s.size != nil {
				size = s.size(i)
			}
			r := draw(uint64(i), size)
			if s.alter != nil {
				s.alter(i, r)
			}
			if !yield(r.batch(), nil) {
				return
			}
		}
	}
}

// plugin is a plugin made of a function.
type plugin struct {
	spec chain.Spec
	step func(*chain.Input, *chain.Output)
}

func (p plugin) Spec() chain.Spec { return p.spec }

func (p plugin) Step(in *chain.Input, out *chain.Output) error {
	p.step(in, out)
	return nil
}

func fixedStep(size float64) chain.Plugin {
	return plugin{chain.Spec{Name: "fixed", Role: chain.StepScheduler}, func(_ *chain.Input, out *chain.Output) { out.StepSize = chain.Known(size) }}
}

func asking(measure chain.Measure) chain.Plugin {
	return plugin{chain.Spec{Name: "asking", Role: chain.Monitor, FirstMeasure: measure}, func(_ *chain.Input, out *chain.Output) { out.Measure = measure }}
}

func growing(step int64, size int) chain.Plugin {
	return plugin{chain.Spec{Name: "growing", Role: chain.BatchScheduler}, func(in *chain.Input, out *chain.Output) {
		if in.Step == step {
			out.BatchSize = size
		}
	}}
}

// record is a sink that keeps what it sees.
type record struct {
	seen        []chain.Observation
	noise       []chain.NoiseSample
	decisions   []chain.Decision
	events      []chain.Event
	sampleGrads [][][]float64
}

func (*record) Spec() chain.Spec { return chain.Spec{Name: "record", Role: chain.Sink} }

func (r *record) Step(in *chain.Input, _ *chain.Output) error {
	r.seen, r.noise = append(r.seen, in.Observation), append(r.noise, in.Noise)
	r.sampleGrads = append(r.sampleGrads, in.Observation.SampleGrads)
	r.decisions, r.events = append(r.decisions, in.Decision), append(r.events, in.Events...)
	return nil
}

func (r *record) count(event string) (n int) {
	for _, e := range r.events {
		if e.Name == event {
			n++
		}
	}
	return n
}

func recorded(t testing.TB, plugins ...chain.Plugin) (estune.Options, *record) {
	t.Helper()
	r := &record{}
	c, err := chain.New(append(plugins, r)...)
	check(t, err)
	return estune.Options{Chain: c}, r
}

func sgd() *optimizer.SGDConfig { return optimizer.StochasticGradientDescent() }

func newTrainer(modelFn func(*model.Scope, *graph.Node) *graph.Node, opt optimizer.Interface, options estune.Options) *estune.Trainer {
	return estune.NewTrainer(backend, newStore(), modelFn, loss.MeanSquaredError, opt, nil, nil, options)
}

func step(t testing.TB, trainer *estune.Trainer, r rows) {
	t.Helper()
	_, err := trainer.TrainStep(r.batch())
	check(t, err)
}

func run(t testing.TB, trainer *estune.Trainer, ds train.Dataset, steps int) {
	t.Helper()
	_, err := trainer.NewLoop().RunSteps(trainer.Dataset(ds), steps)
	check(t, err)
}

// wantSameVariables compares, bit for bit, every variable of want outside the given scopes.
func wantSameVariables(t *testing.T, got, want *model.Store, except ...string) {
	t.Helper()
	wantNearVariables(t, got, want, 0, except...)
}

func wantNearVariables(t *testing.T, got, want *model.Store, tolerance float64, except ...string) {
	t.Helper()
	same := (*tensors.Tensor).Equal
	if tolerance > 0 {
		same = func(a, b *tensors.Tensor) bool { return a.InDelta(b, tolerance) }
	}
variables:
	for v := range want.IterVariables() {
		for _, scope := range except {
			if strings.HasPrefix(v.Path(), scope) {
				continue variables
			}
		}
		if other := got.GetVariable(v.Path()); other == nil || !same(other.MustValue(), v.MustValue()) {
			t.Errorf("%s differs", v.Path())
		}
	}
}

// gradientOptimizer is what plain gomlx needs in order to accumulate.
type gradientOptimizer interface {
	optimizer.Interface
	train.OptimizeWithGradients
}

// unknown hides an optimizer's type, so that it is measured.
func unknown(opt optimizer.Interface) optimizer.Interface {
	return struct{ gradientOptimizer }{opt.(gradientOptimizer)}
}

// optimizers has one of each form that the adapter treats differently.
func optimizers() map[string]func() optimizer.Interface {
	return map[string]func() optimizer.Interface{
		"sgd":      func() optimizer.Interface { return sgd().WithLearningRate(0.05) },
		"momentum": func() optimizer.Interface { return estune.Momentum{LearningRate: 0.01, Beta: 0.9, WeightDecay: 0.01} },
		"measured": func() optimizer.Interface {
			return unknown(optimizer.Adam().LearningRate(0.01).Done())
		},
		"adagrad": func() optimizer.Interface { return written{0.1, adagrad} },
		"adamw":   func() optimizer.Interface { return optimizer.Adam().LearningRate(0.01).WeightDecay(0.01).Done() },
	}
}
