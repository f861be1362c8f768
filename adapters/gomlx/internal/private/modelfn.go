package private

import (
	"reflect"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
)

// ModelFn converts any of the signatures that train.NewTrainer takes. gomlx does not export its own conversion.
func ModelFn[M train.ModelFnCompatible](modelFn M) train.ModelFn {
	fn := reflect.ValueOf(modelFn)
	return func(scope *model.Scope, spec any, inputs []*graph.Node) (predictions []*graph.Node) {
		args, next := []reflect.Value{reflect.ValueOf(scope)}, 0
		for i := 1; i < fn.Type().NumIn(); i++ {
			switch fn.Type().In(i) {
			case reflect.TypeFor[*graph.Graph]():
				args = append(args, reflect.ValueOf(inputs[0].Graph()))
			case reflect.TypeFor[[]*graph.Node]():
				args = append(args, reflect.ValueOf(inputs))
			case reflect.TypeFor[*graph.Node]():
				args = append(args, reflect.ValueOf(inputs[next]))
				next++
			default:
				args = append(args, reflect.ValueOf(&spec).Elem())
			}
		}
		for _, result := range fn.Call(args) {
			switch result := result.Interface().(type) {
			case *graph.Node:
				predictions = append(predictions, result)
			case []*graph.Node:
				predictions = result
			}
		}
		return predictions
	}
}
