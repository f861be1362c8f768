package update

import (
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/gomlx/internal/device"
)

// During a step, gomlx's learning rate variable holds what the program put there. Between steps it shows the rate in
// force. The rest is in variables too, so that a checkpoint never holds one without the others.
var ratePath = "/" + optimizer.Scope + "/" + optimizer.ParamLearningRate

const (
	// OwnRatePath holds the rate that the program would have used for the latest batch, after any schedule.
	OwnRatePath = device.Scope + "/own_rate"
	// shownPath holds the rate in force, or ownStands. hiddenPath holds the program's value while that is being shown.
	shownPath  = device.Scope + "/shown_rate"
	hiddenPath = device.Scope + "/hidden_rate"
	ownStands  = -1
)

func (o *Optimizer) ownRate() *model.Variable {
	return o.device.Store.GetVariable(OwnRatePath).SetTrainable(false)
}

// OwnRate is the value of OwnRatePath.
func (o *Optimizer) OwnRate(g *graph.Graph) *graph.Node { return o.ownRate().NodeValue(g) }

func (o *Optimizer) ownRateGraph(g *graph.Graph) *graph.Node {
	rate := o.device.Store.GetVariable(ratePath).NodeValue(g)
	if o.decays {
		step := graph.OnePlus(optimizer.GetGlobalStepVar(o.device.Store).NodeValue(g))
		rate = graph.Div(rate, graph.Sqrt(device.As(step, rate)))
	}
	if o.adam != nil && o.adam.Backoff > 0 {
		steps := o.adamState("step", g)
		rate = graph.Where(graph.LessThan(steps, graph.Scalar(g, steps.DType(), o.adam.Backoff)), graph.ZerosLike(rate), rate)
	}
	o.device.Own(OwnRatePath, rate.DType(), 0).SetNodeValue(graph.Identity(rate))
	return rate
}

// rateVariables are nil until the optimizer has been prepared.
func (o *Optimizer) rateVariables() (rate, shown, hidden *model.Variable) {
	if rate = o.device.Store.GetVariable(ratePath); rate == nil {
		return nil, nil, nil
	}
	return rate, o.device.Own(shownPath, rate.DType(), ownStands), o.device.Own(hiddenPath, rate.DType(), 0)
}

// HideRate starts a step. It gives the variable back to the program, unless the program has set it since ShowRate.
func (o *Optimizer) HideRate() {
	rate, shown, hidden := o.rateVariables()
	if rate == nil {
		return
	}
	if inForce := device.Scalar(shown.MustValue()); inForce != ownStands && inForce == device.Scalar(rate.MustValue()) {
		device.Swap(rate, hidden)
	}
}

// SetRate says which rate an update has used, and which the program would have.
func (o *Optimizer) SetRate(inForce, own float64) {
	_, shown, _ := o.rateVariables()
	if inForce == own {
		inForce = ownStands
	}
	setScalar(shown, inForce)
}

// ShowRate ends a step. It leaves the variable alone while the program's own rate stands.
func (o *Optimizer) ShowRate() {
	rate, shown, hidden := o.rateVariables()
	if rate == nil {
		return
	}
	if inForce := device.Scalar(shown.MustValue()); inForce != ownStands {
		device.Swap(rate, hidden)
		setScalar(rate, inForce)
	}
}

func setScalar(v *model.Variable, value float64) {
	device.Must(v.SetValue(tensors.MustFromAnyValue(shapes.CastAsDType(value, v.DType()))))
}
