package gomlx_test

import (
	"testing"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/graph/nanlogger"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/pkg/chain"
)

func TestAProbeUsesTheStepsGraphAndLeavesItsMetricsAndLogsAlone(t *testing.T) {
	var builds, logs int
	counted := func(scope *model.Scope, x *graph.Node) *graph.Node {
		builds++
		y := network(scope, x)
		y.SetLogged("prediction")
		return y
	}
	plain := train.NewTrainer(backend, newStore(), network, loss.MeanSquaredError, sgd().WithLearningRate(0.05), nil, nil)
	want, err := train.NewLoop(plain).RunSteps(stream{}, 5)
	check(t, err)

	options, seen := recorded(t, asking(chain.MeasureProbe))
	probed := newTrainer(counted, sgd().WithLearningRate(0.05), options)
	probed.OnExecCreation(func(exec *model.Exec, _ train.GraphType) {
		exec.SetNodeLogger(func(*graph.Graph, []string, []*tensors.Tensor, []graph.NodeId) { logs++ })
	})
	got, err := probed.NewLoop().RunSteps(probed.Dataset(stream{}), 5)
	check(t, err)
	wantSameVariables(t, probed.Store(), plain.Store(), "/metrics")
	if !got[1].Equal(want[1]) {
		t.Errorf("the moving average of the loss is %v, want %v", got[1], want[1])
	}
	if builds != 1 || logs != 5 || seen.seen[4].Probe.StepNormSq == 0 {
		t.Errorf("the model was built %d times and logged %d times, and the last probe is %+v", builds, logs, seen.seen[4].Probe)
	}
}

func TestAProbeMayBeTheFirstUseOfAGraph(t *testing.T) {
	options, want := recorded(t, fixedStep(0.05), asking(chain.MeasureProbe))
	unbroken := newTrainer(network, sgd(), options)
	run(t, unbroken, stream{}, 3)

	dir := t.TempDir()
	options, _ = recorded(t, fixedStep(0.05), asking(chain.MeasureProbe))
	stopped, saver := checkpointed(t, dir, sgd(), options)
	run(t, stopped, stream{}, 2)
	check(t, saver.Save())
	options, got := recorded(t, fixedStep(0.05), asking(chain.MeasureProbe))
	resumed, _ := checkpointed(t, dir, sgd(), options)
	logger := nanlogger.New()
	logger.AttachToTrainer(resumed.Trainer)
	resumed.Store().SetParam(optimizer.ParamNanLogger, logger)
	run(t, resumed, stream{from: 2}, 1)

	wantSameVariables(t, resumed.Store(), unbroken.Store(), "/metrics")
	if probe := got.seen[len(got.seen)-1].Probe; probe != want.seen[2].Probe || probe.StepNormSq == 0 {
		t.Errorf("the probe is %+v, want %+v", probe, want.seen[2].Probe)
	}
}
