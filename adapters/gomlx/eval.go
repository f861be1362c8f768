package gomlx

import (
	"slices"
	"strings"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/pipeline"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

// Eval is train.Trainer's, and also logs an eval event. A data set that Dataset has wrapped, or whose name starts with
// "train", gives the training loss. Any other gives the test loss, and the first accuracy among the metrics.
func (t *Trainer) Eval(ds train.Dataset) ([]*tensors.Tensor, error) {
	isTraining := strings.HasPrefix(strings.ToLower(ds.Name()), "train")
	if wrapped, ok := ds.(*pipeline.Dataset); ok {
		ds, isTraining = wrapped.Dataset, true
	}
	// A trainer that cannot train can still evaluate.
	canLog := t.logger != nil && t.pipeline.Ready() == nil
	results, err := t.Trainer.Eval(ds)
	if err != nil || !canLog {
		return results, err
	}
	first := func(metricType string) (value chain.Value) {
		i := slices.IndexFunc(t.EvalMetrics(), func(m metric.Interface) bool { return m.MetricType() == metricType })
		if i >= 0 && results[i].IsScalar() && chain.IsFinite(device.Scalar(results[i])) {
			value = chain.Known(device.Scalar(results[i]))
		}
		return value
	}
	event := runlog.Eval{Step: t.Chain().Steps(), Samples: t.Chain().Samples()}
	if isTraining {
		event.TrainLoss = first(metric.LossMetricType)
	} else {
		event.TestLoss, event.TestAccuracy = first(metric.LossMetricType), first(metric.AccuracyMetricType)
	}
	return results, event.Log(t.logger)
}
