package gomlx_test

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
	"testing"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/rs/zerolog"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

type named struct {
	stream
	name string
}

func (n named) Name() string { return n.name }

func TestEvaluationsReachTheLog(t *testing.T) {
	var log bytes.Buffer
	logger := zerolog.New(&log)
	quarter := metric.NewMeanMetric("Accuracy", "acc", metric.AccuracyMetricType, func(_ *model.Scope, labels, _ []*graph.Node) *graph.Node {
		return graph.Scalar(labels[0].Graph(), labels[0].DType(), 0.25)
	}, nil)
	trainer := estune.NewTrainer(backend, newStore(), linear, loss.MeanSquaredError, sgd(), nil, []metric.Interface{quarter},
		estune.Options{Recipe: recipe.Options{Logger: &logger}})
	run(t, trainer, stream{}, 3)
	log.Reset()
	one, broken := stream{end: 1}, stream{end: 1, alter: func(_ int, r rows) { r.y[0] = math.NaN() }}
	var losses []chain.Value
	for _, ds := range []train.Dataset{one, named{one, "Training"}, trainer.Dataset(one), broken} {
		results, err := trainer.Eval(ds)
		check(t, err)
		losses = append(losses, chain.Known(results[0].Value().(float64)))
	}
	var got []runlog.Eval
	for line := range bytes.Lines(log.Bytes()) {
		var event struct {
			Event string
			runlog.Eval
		}
		if check(t, json.Unmarshal(line, &event)); event.Event == runlog.EventEval {
			got = append(got, event.Eval)
		}
	}
	if want := []runlog.Eval{
		{Step: 3, Samples: 48, TestLoss: losses[0], TestAccuracy: chain.Known(0.25)},
		{Step: 3, Samples: 48, TrainLoss: losses[0]},
		{Step: 3, Samples: 48, TrainLoss: losses[0]},
		{Step: 3, Samples: 48, TestAccuracy: chain.Known(0.25)},
	}; !slices.Equal(got, want) {
		t.Errorf("the log is\n%s\nwant %+v", &log, want)
	}
}
