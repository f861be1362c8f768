package gomlx_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/pkg/chain"
)

// A table's stride would be 5, and so meet a fifth of its columns, if nothing kept it from that.
const tableRows, tableColumns = 420, 200

func table(scope *model.Scope, x *graph.Node) *graph.Node {
	w := scope.VariableWithValue("w", tensors.FromScalarAndDimensions(float32(0.01), tableRows, tableColumns))
	return graph.MatMul(graph.ConvertDType(x, dtypes.Float32), w.NodeValue(x))
}

// tableBatch has large labels in every fifth column. A sparse one moves three rows of the table.
type tableBatch struct{ x, y *mat.Dense }

func drawForTable(seed uint64, isSparse bool) tableBatch {
	random, b := rand.New(rand.NewPCG(seed, 2)), tableBatch{mat.NewDense(4, tableRows, nil), mat.NewDense(4, tableColumns, nil)}
	b.x.Apply(func(_, j int, _ float64) float64 {
		if isSparse && j%150 != 7 {
			return 0
		}
		return 1 + random.NormFloat64()
	}, b.x)
	b.y.Apply(func(_, j int, _ float64) float64 { return [5]float64{30, -10, -10, -10, -10}[j%5] }, b.y)
	return b
}

func (b tableBatch) step(t *testing.T, trainer *estune.Trainer) {
	t.Helper()
	tensor := func(m *mat.Dense) []*tensors.Tensor {
		values := make([]float32, len(m.RawMatrix().Data))
		for i, x := range m.RawMatrix().Data {
			values[i] = float32(x)
		}
		return []*tensors.Tensor{tensors.FromFlatDataAndDimensions(values, 4, m.RawMatrix().Cols)}
	}
	_, err := trainer.TrainStep(train.Batch{Inputs: tensor(b.x), Labels: tensor(b.y)})
	check(t, err)
}

func (b tableBatch) gradient(w []float64) []float64 {
	var residual, g mat.Dense
	residual.Mul(b.x, mat.NewDense(tableRows, tableColumns, w))
	residual.Sub(&residual, b.y)
	g.Mul(b.x.T(), &residual)
	g.Scale(2.0/(4*tableColumns), &g)
	return g.RawMatrix().Data
}

func tableOf(t *testing.T, trainer *estune.Trainer) []float64 {
	t.Helper()
	return device.Read(cloned(t, trainer.Store()).GetVariable("/w").MustValue())
}

func tableTrainer(t *testing.T, store *model.Store, opt optimizer.Interface) (*estune.Trainer, *record) {
	t.Helper()
	options, seen := recorded(t, fixedStep(0.005), asking(allSums))
	trainer := estune.NewTrainer(backend, store, table, loss.MeanSquaredError, opt, nil, nil, options)
	check(t, trainer.AccumulateGradients(2))
	return trainer, seen
}

func TestALargeWeightIsMeasuredFromThinCopies(t *testing.T) {
	for _, c := range []struct{ isAdam, isSparse bool }{{false, false}, {true, false}, {false, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			opt := optimizer.Interface(sgd())
			if c.isAdam {
				opt = optimizer.Adam().Betas(0.9, 0.5).Done()
			}
			trainer, seen := tableTrainer(t, newStore(), opt)
			gradient := func(update uint64, w []float64) []float64 {
				g := combine(drawForTable(2*update, c.isSparse).gradient(w), 1, drawForTable(2*update+1, c.isSparse).gradient(w))
				floats.Scale(0.5, g)
				return g
			}
			var first, second []float64
			for i := range uint64(4) {
				if drawForTable(i, c.isSparse).step(t, trainer); i == 0 {
					first = tableOf(t, trainer)
				} else if i == 1 {
					second = tableOf(t, trainer)
				}
			}
			last, earlier, g, moved := gradient(0, first), gradient(1, first), gradient(1, second), combine(second, -1, first)
			metric := func(a, b []float64, power float64) (sum float64) {
				for i := range a {
					p := 1.0
					if c.isAdam {
						p = math.Sqrt((last[i]*last[i]+2*g[i]*g[i])/3) + 1e-7
					}
					sum += a[i] * b[i] * math.Pow(p, power)
				}
				return sum
			}
			o, difference := seen.seen[1], combine(last, -1, earlier)
			parts := [][]float64{drawForTable(2, c.isSparse).gradient(second), drawForTable(3, c.isSparse).gradient(second)}
			near(t, "the parts' norm", o.PartNormSq.Or(0), (metric(parts[0], parts[0], -1)+metric(parts[1], parts[1], -1))/2, 1e-4)
			near(t, "the curvature", o.Probe.Curvature, inner(combine(g, -1, earlier), moved), 0.01)
			near(t, "the step", o.Probe.StepNormSq, metric(moved, moved, 1), 1e-4)
			near(t, "the distance", o.DistanceSq.Or(0), metric(moved, moved, 1), 0.1)
			near(t, "the cross term", o.Probe.Cross.Or(0), metric(last, earlier, -1), 0.1)
			near(t, "the difference", o.Probe.DifferenceSq.Or(0), metric(difference, difference, -1), 0.1)
			held := 0
			for v := range trainer.Store().Scope(device.Scope).IterVariables() {
				held += v.Shape().Size()
			}
			if copies := float64(held) / (tableRows * tableColumns); copies > 1.2 {
				t.Errorf("%.2f copies of the weights wait for the next probe", copies)
			}
		})
	}
}

func TestThinCopiesResumeAndWholeOnesAreMigrated(t *testing.T) {
	for _, format := range []string{"2", "3"} {
		unbroken, want := tableTrainer(t, newStore(), sgd())
		drawForTable(0, false).step(t, unbroken)
		first := tableOf(t, unbroken)
		drawForTable(1, false).step(t, unbroken)
		drawForTable(2, false).step(t, unbroken)
		state, err := unbroken.Save()
		check(t, err)
		store, tolerance := cloned(t, unbroken.Store()), 0.0
		if format == "2" {
			last := combine(drawForTable(0, false).gradient(first), 1, drawForTable(1, false).gradient(first))
			floats.Scale(0.5, last)
			for slot, values := range map[string][]float64{"origin": first, "previous_gradient": last, "probed": drawForTable(2, false).gradient(first)} {
				whole := make([]float32, len(values))
				for i, x := range values {
					whole[i] = float32(x)
				}
				check(t, store.GetVariable("/estune/"+slot+"/w").SetValue(tensors.FromFlatDataAndDimensions(whole, tableRows, tableColumns)))
			}
			tolerance = 1e-3
		}
		resumed, got := tableTrainer(t, store, sgd())
		check(t, resumed.Restore([]byte(strings.Replace(string(state), `{"format":3`, `{"format":`+format, 1))))
		drawForTable(3, false).step(t, resumed)
		drawForTable(3, false).step(t, unbroken)
		numbers := func(o chain.Observation) []float64 {
			return []float64{o.DistanceSq.Or(math.NaN()), o.Probe.Curvature, o.Probe.Cross.Or(math.NaN()), o.Probe.DifferenceSq.Or(math.NaN())}
		}
		for i, x := range numbers(got.seen[0]) {
			near(t, fmt.Sprint("from format ", format, ", number ", i), x, numbers(want.seen[1])[i], tolerance)
		}
	}
}
