// Package parity_test checks that the gomlx and PyTorch adapters measure and decide alike.
package parity_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/rs/zerolog"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
)

const (
	steps, batchSize = 30, 16
	tolerance        = 1e-6
)

type problem struct {
	Hidden, Out [][]float64
	X, Y        [][][]float64
}

func newProblem() (p problem) {
	random := rand.New(rand.NewPCG(1, 2))
	matrix := func(rows, columns int) (m [][]float64) {
		for i := range rows {
			m = append(m, nil)
			for range columns {
				m[i] = append(m[i], random.NormFloat64()/2)
			}
		}
		return m
	}
	p.Hidden, p.Out = matrix(4, 8), matrix(8, 1)
	for range steps {
		x, y := matrix(batchSize, 4), matrix(batchSize, 1)
		for i := range x {
			y[i][0] += x[i][0] - 2*x[i][1]*x[i][2]
		}
		p.X, p.Y = append(p.X, x), append(p.Y, y)
	}
	return p
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (p problem) trainInGomlx(opt optimizer.Interface) []byte {
	network := func(scope *model.Scope, x *graph.Node) *graph.Node {
		hidden := graph.Tanh(graph.MatMul(x, scope.VariableWithValue("hidden", p.Hidden).NodeValue(x)))
		return graph.MatMul(hidden, scope.VariableWithValue("out", p.Out).NodeValue(x))
	}
	var log bytes.Buffer
	logger := zerolog.New(&log)
	trainer := estune.NewTrainer(must(gobackend.New("")), model.NewStore(), network, loss.MeanSquaredError, opt, nil, nil,
		estune.Options{Budget: steps * batchSize, FixedBatch: true, Recipe: recipe.Options{Logger: &logger}})
	defer trainer.Close()
	for k := range steps {
		x, y := tensors.MustFromAnyValue(p.X[k]), tensors.MustFromAnyValue(p.Y[k])
		must(trainer.TrainStep(train.Batch{Inputs: []*tensors.Tensor{x}, Labels: []*tensors.Tensor{y}}))
	}
	return log.Bytes()
}

func (p problem) trainInPyTorch(t *testing.T, python string) (folder string) {
	folder = t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, "problem.json"), must(json.Marshal(p)), 0o600); err != nil {
		t.Fatal(err)
	}
	binary := filepath.Join(folder, "estune-pipe.exe")
	run := exec.Command(python, "in_pytorch.py", folder)
	run.Env = append(os.Environ(), "ESTUNE_BINARY="+binary, "PYTHONPATH="+must(filepath.Abs("../src")))
	for _, cmd := range []*exec.Cmd{exec.Command("go", "build", "-o", binary, "github.com/estune/estune/cmd/estune-pipe"), run} {
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", cmd, err, output)
		}
	}
	return folder
}

// numbers returns the numbers of a log's steps, each under a name such as "3 observation.probe.cross".
func numbers(log []byte) map[string]float64 {
	found := map[string]float64{}
	var add func(prefix string, fields map[string]any)
	add = func(prefix string, fields map[string]any) {
		for key, value := range fields {
			if x, ok := value.(float64); ok && key != "own_step_size" {
				found[prefix+key] = x
			} else if inner, ok := value.(map[string]any); ok {
				add(prefix+key+".", inner)
			}
		}
	}
	for line := range bytes.Lines(log) {
		var event map[string]any
		if json.Unmarshal(line, &event) == nil && event["event"] == "step" {
			add(fmt.Sprint(event["step"], " "), event)
		}
	}
	return found
}

func TestGomlxAndPyTorchAgree(t *testing.T) {
	python := os.Getenv("ESTUNE_TEST_PYTHON")
	if python == "" || testing.Short() {
		t.Skip("it needs ESTUNE_TEST_PYTHON, a Python with torch")
	}
	p := newProblem()
	folder := p.trainInPyTorch(t, python)
	for name, opt := range map[string]optimizer.Interface{
		"sgd":      optimizer.StochasticGradientDescent().WithDecay(false).Done(),
		"momentum": estune.Momentum{Beta: 0.9, WeightDecay: 0.01},
		"adamw":    optimizer.Adam().Betas(0.9, 0.999).Epsilon(1e-7).WeightDecay(0.01).Done(),
	} {
		t.Run(name, func(t *testing.T) {
			want, got := numbers(p.trainInGomlx(opt)), numbers(must(os.ReadFile(filepath.Join(folder, name+".jsonl"))))
			for _, key := range []string{"step_size", "L", "step_cap", "C", "noise_scale", "observation.grad_norm_sq"} {
				if _, ok := want[fmt.Sprint(steps, " ", key)]; !ok {
					t.Errorf("the last step has no %s", key)
				}
			}
			worst := 0.0
			for key, x := range want {
				y, ok := got[key]
				if !ok || math.Abs(x-y) > tolerance*math.Abs(x) {
					t.Errorf("step %s is %g in gomlx and %g in PyTorch", key, x, y)
				} else if x != 0 {
					worst = max(worst, math.Abs(y/x-1))
				}
			}
			t.Logf("%d numbers agree within %.1e", len(want), worst)
		})
	}
}
