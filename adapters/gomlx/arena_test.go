package gomlx_test

import (
	"reflect"
	"testing"

	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/gomlx/ml/train/loss"

	estune "github.com/estune/estune/adapters/gomlx"
)

func TestTheBackendKeepsItsWayOfRunningOperations(t *testing.T) {
	mode := func(config string, tuned bool) int64 {
		on, err := gobackend.New(config)
		check(t, err)
		defer on.Finalize()
		if tuned {
			estune.NewTrainer(on, newStore(), linear, loss.MeanSquaredError, sgd(), nil, nil, estune.Options{})
		}
		return reflect.ValueOf(on).Elem().FieldByName("OpsExecutionType").Int()
	}
	if mode("", true) != mode("ops_parallel", false) || mode("ops_sequential", true) != mode("ops_sequential", false) {
		t.Error("the mode has changed")
	}
}
