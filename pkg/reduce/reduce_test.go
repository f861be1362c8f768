package reduce

import (
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
)

func randomRows[T Float](rows, width int) [][]T {
	rng := rand.New(rand.NewPCG(uint64(rows), uint64(width)))
	flat := make([]T, rows*width)
	for i := range flat {
		flat[i] = T(rng.Float64() - 0.4)
	}
	return slices.Collect(slices.Chunk(flat, width))
}

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got-want) <= tolerance*math.Abs(want)) {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func bothTypes(t *testing.T, single, double func(*testing.T)) {
	t.Run("float32", single)
	t.Run("float64", double)
}

// shapes reach every path: short rows, rests of rows and of lanes, several tiles, and threads.
var shapes = [][2]int{{1, 1}, {3, 2}, {9, 7}, {64, 100}, {5, 3*tileWidth + 1}, {7, 9 * tileWidth}, {30001, 11}, {131, tileWidth + 6}}

func TestAgainstTheDefinition(t *testing.T) {
	bothTypes(t, testDefinition[float32], testDefinition[float64])
}

func testDefinition[T Float](t *testing.T) {
	batch := Batch[T]{KeepSquares: true} // One for all shapes, so that stale memory would show.
	for _, shape := range shapes {
		rows, weights, metric := randomRows[T](shape[0], shape[1]), randomRows[T](1, shape[0])[0], make([]T, shape[1])
		const samples = 3
		size := float64(samples * len(rows))
		wantMean := make([]float64, shape[1])
		var gradNormSq, partNormSq, metricNormSq float64
		for j := range wantMean {
			metric[j] = T(1 + j%5)
			var square float64
			for i, row := range rows {
				partMean := float64(weights[i]) * float64(row[j]) / samples
				wantMean[j] += partMean * samples / size
				square += partMean * partMean * samples / size
			}
			gradNormSq, partNormSq, metricNormSq = gradNormSq+wantMean[j]*wantMean[j], partNormSq+square, metricNormSq+square/float64(metric[j])
		}
		for _, early := range []int{0, 1, len(rows) / 2, len(rows)} {
			mean := make([]T, shape[1])
			if err := batch.Add(Parts[T]{Grads: rows[:early], Weights: weights[:early], Samples: samples}); err != nil {
				t.Fatal(err)
			}
			m, err := batch.Finish(mean, Parts[T]{Grads: rows[early:], Weights: weights[early:], Samples: samples})
			if err != nil || m.Parts != len(rows) || m.Samples != int(size) {
				t.Fatal(shape, m, err)
			}
			what := fmt.Sprint(shape, " after ", early, ": ")
			near(t, what+"GradNormSq", m.GradNormSq, gradNormSq, 1e-12)
			near(t, what+"PartNormSq", m.PartNormSq, partNormSq, 1e-12)
			near(t, what+"MetricPartNormSq", batch.MetricPartNormSq(metric).Or(-1), metricNormSq, 1e-12)
			for j, want := range wantMean {
				if got := mean[j]; got != T(want) && math.Abs(float64(got)-want) > 1e-14+2*math.Abs(float64(T(want))-want) {
					t.Fatalf("%smean[%d] is %v, want %v", what, j, mean[j], want)
				}
			}
		}
	}
}

func TestFloat32LosesNothingToLongSumsOrItsRange(t *testing.T) {
	for _, x := range []float32{0.1, 1e-30, 1e30} {
		const rows = 1 << 20
		var batch Batch[float32]
		mean := make([]float32, 5)
		m, err := batch.Finish(mean, Parts[float32]{Grads: slices.Repeat([][]float32{{x, x, x, x, x}}, rows)})
		want, _ := new(big.Float).Mul(big.NewFloat(5*float64(x)), big.NewFloat(float64(x))).Float64()
		if err != nil || mean[0] != x || mean[4] != x {
			t.Errorf("the mean of %v is %v, %v", x, mean, err)
		}
		near(t, "PartNormSq", m.PartNormSq, want, 1e-11)
		near(t, "GradNormSq", m.GradNormSq, want, 1e-15)
	}
}

func TestKernelsMatchThePortableOnes(t *testing.T) {
	bothTypes(t, testKernels[float32], testKernels[float64])
}

func testKernels[T Float](t *testing.T) {
	for width := 1; width < 300; width += 1 + width/8 {
		rows, weights := [4][]T(randomRows[T](4, width)), [4]float64{float64(T(0.3)), 1, -7, float64(T(1e-3))}
		fast := randomRows[float64](1, width)[0]
		slow, fastDst, slowDst := slices.Clone(fast), make([]T, width), make([]T, width)
		var fastNorms, slowNorms [4]float64
		addFourRows(fast, &rows, &weights, &fastNorms)
		addFourRowsPortable(slow, &rows, &weights, &slowNorms)
		addSquares(fast, rows[1], 0.7)
		addSquaresPortable(slow, rows[1], 0.7)
		got := []any{fastNorms, addRow(fast, rows[0], weights[0]), scale(fastDst, fast, 0.1), normSq(rows[2]), fast, fastDst}
		want := []any{slowNorms, addRowPortable(slow, rows[0], weights[0]), scalePortable(slowDst, slow, 0.1), normSqPortable(rows[2]), slow, slowDst}
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("width %d:\n%v\n%v", width, got, want)
		}
	}
}

func TestThreadsChangeNothing(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, shape := range shapes {
		rows := randomRows[float64](shape[0], shape[1])
		var results []any
		for _, threads := range []int{1, 5} {
			runtime.GOMAXPROCS(threads)
			mean := make([]float64, shape[1])
			m, _ := new(Batch[float64]).Finish(mean, Parts[float64]{Grads: rows})
			results = append(results, []any{m, mean})
		}
		if !reflect.DeepEqual(results[0], results[1]) {
			t.Errorf("%v: the results differ", shape)
		}
	}
}

func TestBadPartsLeaveTheBatchAsItWas(t *testing.T) {
	var batch Batch[float64]
	mean := make([]float64, 2)
	if _, err := batch.Finish(mean, Parts[float64]{}); err == nil {
		t.Error("an empty batch has a mean")
	}
	_ = batch.Add(Parts[float64]{Grads: [][]float64{{3, 4}}})
	for want, parts := range map[string]Parts[float64]{
		"3 values where 2": {Grads: [][]float64{{1, 2}, {1, 2, 3}}},
		"1 values where 2": {Grads: [][]float64{{1}}},
		"is empty":         {Grads: [][]float64{{}}},
		"2 weights for 1":  {Grads: [][]float64{{1, 2}}, Weights: []float64{1, 1}},
		"-1 samples":       {Grads: [][]float64{{1, 2}}, Samples: -1},
	} {
		if err := batch.Add(parts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
	if m, err := batch.Finish(mean, Parts[float64]{}); err != nil || m != (Moments{1, 1, 25, 25}) {
		t.Error(m, err)
	}
}

func TestStreamingDoesNotAllocate(t *testing.T) {
	batch, mean := Batch[float32]{KeepSquares: true}, make([]float32, 1000)
	row := Parts[float32]{Grads: randomRows[float32](1, len(mean))}
	if n := testing.AllocsPerRun(5, func() {
		for range 100 {
			_ = batch.Add(row)
		}
		_, _ = batch.Finish(mean, row)
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
