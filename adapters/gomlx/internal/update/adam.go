package update

import (
	"path"

	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
)

func (o *Optimizer) adamState(name string, g *graph.Graph) *graph.Node {
	return o.device.Store.GetVariable(path.Join("/", o.adam.Scope, name)).NodeValue(g)
}

// Preconditioner is the P that Adam will divide by once the gradient has entered it: √v̂ + ε.
func (o *Optimizer) Preconditioner(w *weights.Weight, gradient *graph.Node) *graph.Node {
	state := func(name string) *graph.Node { return device.As(o.adamState(name, gradient.Graph()), gradient) }
	moment := graph.MulScalar(state(w.Path()+"_2nd_moment"), o.adam.Beta2)
	if o.adam.Adamax {
		return graph.AddScalar(graph.Max(moment, graph.Abs(gradient)), o.adam.Epsilon)
	}
	step := graph.OnePlus(state("step"))
	debias := graph.Reciprocal(graph.OneMinus(graph.Pow(graph.Scalar(step.Graph(), step.DType(), o.adam.Beta2), step)))
	moment = graph.Add(moment, graph.MulScalar(graph.Square(gradient), 1-o.adam.Beta2))
	return graph.AddScalar(graph.Sqrt(graph.Mul(moment, debias)), o.adam.Epsilon)
}
