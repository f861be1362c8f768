package update

import (
	"cmp"
	"math"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
	"github.com/estune/estune/pkg/chain"
)

// Planned is all that the graph of a planned update depends on. The zero value is no plan.
type Planned struct {
	// Ready holds the weights that need nothing copied before an update.
	Ready      *weights.Set
	IsAveraged bool
}

// The entries of a PlanInput.
const (
	stepSize = iota
	shrinkAbove
	ownFactor
	push
	fade
	maxLoss
	maxGradNormSq
)

// PlanInput takes a plan into a graph. It is in double precision, so that the graph and the chain agree on each bound.
func PlanInput(p chain.Plan) *tensors.Tensor {
	entries := []float64{
		stepSize: p.StepSize, shrinkAbove: cmp.Or(p.ShrinkAbove, math.MaxFloat64), ownFactor: p.OwnFactor,
		push: p.Average.Push, fade: p.Average.Fade, maxLoss: p.MaxLoss, maxGradNormSq: p.MaxGradNormSq,
	}
	return tensors.FromFlatDataAndDimensions(entries, len(entries))
}

// CanFollow reports whether a plan can be followed for these weights. A measured optimizer's sample is of all of them.
func (o *Optimizer) CanFollow(p Planned, set *weights.Set) bool {
	return set == p.Ready || !o.Form.Measured && set.Union(p.Ready) == p.Ready
}

// Follow makes the update of a PlanInput inside the trainer's graph. It is chain.Plan's Rate and Skips, on the device.
func (o *Optimizer) Follow(p Planned, input *graph.Node, set *weights.Set, hooks Hooks, gradients []*graph.Node, loss, normSq *graph.Node) {
	g := input.Graph()
	plan := func(entry int) *graph.Node { return graph.Reshape(graph.Slice(input, graph.AxisElem(entry))) }
	s := step{loss: graph.StopGradient(loss)}
	loss, normSq = device.As(loss, input), device.As(normSq, input)
	s.rate = graph.Where(graph.GreaterThan(normSq, plan(shrinkAbove)), graph.Mul(plan(stepSize), graph.Div(plan(shrinkAbove), normSq)), plan(stepSize))
	own := device.As(o.OwnRate(g), input)
	s.rate = graph.Where(graph.IsPositive(plan(ownFactor)), graph.Min(s.rate, graph.Mul(own, plan(ownFactor))), s.rate)
	if p.IsAveraged {
		s.push, s.fade = plan(push), plan(fade)
	}
	passes := graph.LogicalAnd(graph.LessOrEqual(loss, plan(maxLoss)), graph.LessOrEqual(normSq, plan(maxGradNormSq)))
	// The chain will refuse an own rate that is negative or not finite.
	isUsable := graph.LogicalAnd(graph.IsFinite(graph.Add(loss, own)), graph.IsNonNegative(own))
	onlyIf(graph.LogicalAnd(passes, isUsable), func() {
		// The host counts the step after the pass.
		stepVar := optimizer.GetGlobalStepVar(o.device.Store)
		uncounted := stepVar.NodeValue(g)
		defer stepVar.SetNodeValue(uncounted)
		stepVar.SetNodeValue(graph.OnePlus(uncounted))
		o.updateGraph(set, hooks, gradients, s)
	})
}

// onlyIf undoes all that change does to variables, unless the condition holds.
func onlyIf(condition *graph.Node, change func()) {
	g, earlier := condition.Graph(), map[*model.Variable]*graph.Node{}
	for v := range device.Changed(g) {
		earlier[v] = v.NodeValue(g)
	}
	change()
	for v, first := range device.Changed(g) {
		if before, after := cmp.Or(earlier[v], first), v.NodeValue(g); after.Id() != before.Id() {
			v.SetNodeValue(graph.Where(condition, after, before))
		}
	}
}
