package persample

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/adapters/gomlx/internal/device"
)

// trace follows the samples through the graph of a loss.
type trace struct {
	samples int
	// nodes feed the loss, and are in the order in which they were built.
	nodes []*graph.Node
	// active nodes pass a gradient to a weight.
	active map[*graph.Node]bool
	// places holds the nodes that have a separate part for each sample.
	places map[*graph.Node]place
	// pooled nodes are sums over the samples. Active nodes that are neither placed nor pooled are shared: functions of
	// the weights alone.
	pooled map[*graph.Node]bool
}

func newTrace(loss *graph.Node, batch, weights []*graph.Node) (*trace, error) {
	t := &trace{
		samples: dims(batch[0])[0],
		active:  map[*graph.Node]bool{}, places: map[*graph.Node]place{}, pooled: map[*graph.Node]bool{},
	}
	for _, input := range batch {
		if input.Shape().IsDynamic() {
			return nil, errors.New("the batch has a dynamic axis")
		}
		if input.Rank() > 0 && dims(input)[0] == t.samples {
			t.places[input] = place{0, 1}
		}
	}
	for _, weight := range weights {
		t.active[weight] = true
	}
	t.collect(loss, map[*graph.Node]bool{})
	for _, node := range t.nodes {
		if err := t.follow(node); err != nil {
			return nil, err
		}
	}
	for _, node := range slices.Backward(t.nodes) {
		if err := t.claimInputs(node); err != nil {
			return nil, err
		}
	}
	readsBatch := map[*graph.Node]bool{}
	for _, node := range t.nodes {
		readsBatch[node] = slices.Contains(batch, node) || slices.ContainsFunc(node.Inputs(), func(x *graph.Node) bool { return readsBatch[x] })
		if t.isShared(node) && (readsBatch[node] || slices.ContainsFunc(node.Inputs(), t.isActivePart)) {
			return nil, coupled(node)
		}
	}
	if !t.pooled[loss] {
		return nil, errors.New("the loss is not a sum over the first axis of the inputs")
	}
	return t, nil
}

func (t *trace) collect(node *graph.Node, seen map[*graph.Node]bool) {
	if seen[node] {
		return
	}
	seen[node] = true
	for _, input := range node.Inputs() {
		t.collect(input, seen)
	}
	t.nodes = append(t.nodes, node)
}

func (t *trace) isActivePart(node *graph.Node) bool {
	_, placed := t.places[node]
	return placed && t.active[node]
}

func (t *trace) isShared(node *graph.Node) bool {
	return t.active[node] && !t.isActivePart(node) && !t.pooled[node]
}

func coupled(node *graph.Node) error {
	return fmt.Errorf("the samples meet in a %s operation, as they do under batch norm", op(node))
}

// follow places a node from its inputs. A node that takes no gradient is left unplaced where that fails.
func (t *trace) follow(node *graph.Node) error {
	inputs := node.Inputs()
	if !node.StopGradient() && (node.NumOutputs() > 1 || node.DType().IsFloat()) && slices.ContainsFunc(inputs, func(x *graph.Node) bool { return t.active[x] }) {
		t.active[node] = true
	}
	if t.active[node] && slices.ContainsFunc(inputs, func(x *graph.Node) bool { return t.pooled[x] }) {
		t.pooled[node] = true
		if !t.keepsSum(node) {
			return coupled(node)
		}
		return nil
	}
	var found []place
	for k, input := range inputs {
		from, placed := t.places[input]
		if !placed {
			continue
		}
		to, kept := forward(node, k, from, t.samples)
		switch {
		case kept && (found == nil || found[0] == to):
			found = append(found, to)
		case !t.active[node]:
			return nil
		case op(node) == "ReduceSum":
			t.pooled[node] = true
		case isKnown(node):
			return coupled(node)
		default:
			return noRule(node)
		}
	}
	if found != nil {
		t.places[node] = found[0]
	}
	return nil
}

func isKnown(node *graph.Node) bool {
	return slices.Contains(elementwise, op(node)) || slices.Contains([]string{"BatchNormForTraining", "DotGeneral", "ReduceMax", "ReduceMin"}, op(node))
}

func noRule(node *graph.Node) error {
	return fmt.Errorf("there is no per-sample rule for this use of the %s operation", op(node))
}

// keepsSum reports whether a node is still a sum over the samples: linear in its pooled inputs, and apart from any
// one sample.
func (t *trace) keepsSum(node *graph.Node) bool {
	inputs := node.Inputs()
	for _, input := range inputs {
		if _, placed := t.places[input]; placed {
			return false
		}
	}
	switch op(node) {
	case "Add", "Sub", "Neg", "Reshape", "ReduceSum", "ConvertDType", "Identity":
		return true
	case "Where":
		return !slices.ContainsFunc(inputs, t.isShared)
	case "Mul":
		return !t.active[inputs[0]] || !t.active[inputs[1]]
	case "Div":
		return !t.active[inputs[1]]
	}
	return false
}

// claimInputs places the inputs that have a part for each sample without being computed from the batch, such as an
// embedding of positions.
func (t *trace) claimInputs(node *graph.Node) error {
	if !t.isActivePart(node) {
		return nil
	}
	if len(node.Inputs()) == 0 {
		return fmt.Errorf("the weight %s has a part for each sample", node.GetParameterName())
	}
	for k, input := range node.Inputs() {
		if !t.active[input] {
			continue
		}
		from, apart := backward(node, k, t.places[node], t.samples)
		if earlier, placed := t.places[input]; t.pooled[input] || placed && (!apart || earlier != from) {
			return coupled(node)
		}
		if apart {
			t.places[input] = from
		}
	}
	return nil
}

// stackOf splits a tensor into a stack, by the place of its samples.
func (t *trace) stackOf(x *graph.Node, at place) *graph.Node {
	x = device.Precise(x)
	each := slices.Clone(dims(x))
	each[at.axis] /= t.samples
	if before := product(each[:at.axis]) * at.outer; before > 1 {
		x = graph.Transpose(graph.Reshape(x, before, t.samples, -1), 0, 1)
	}
	return graph.Reshape(x, slices.Concat([]int{t.samples}, each)...)
}
