package pipeline

import (
	"math"

	"github.com/gomlx/compute"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/pkg/chain"
)

// plansFrom is the length of a run, in batches, that repays compiling the model a second time, with its update. For
// ResNet-18 on a GPU that takes 10 s, and the other calls of a step 2 ms. On a CPU they cost too little.
func plansFrom(backend compute.Backend) int64 {
	if device.IsGo(backend) || backend.HasSharedBuffers() {
		return math.MaxInt64
	}
	return 5000
}

// plan is the chain's plan, if the coming pass can carry it out. It depends only on what is saved, so a resumed run
// follows the same plans.
//
// A gomlx call returns when the device has finished. So the step is reported at once, which costs no wait, and no step is
// ever left open.
func (p *Pipeline) plan() (chain.Plan, bool) {
	plan, ok := p.Chain.Plan()
	h := &p.history
	isAlone := p.accumulator.Pending.Parts == 0 && p.partsWanted() == 1 && p.runner.Size() == plan.BatchSize
	isReady := h.Origin.Set != nil && (plan.Average.IsSet() && h.Lead.Set == h.Origin.Set || !plan.Average.IsSet() && h.Lead.Set == nil)
	// Early on the average starts and the batch grows, and either would leave a graph compiled in vain.
	size := int64(max(1, p.Pace.LargestPart))
	isLong := max(p.Pace.budget(), p.Pace.Seen)/size >= p.PlansFrom && p.Pace.Batches >= p.PlansFrom/10
	// XLA rounds a planned update in its own way, and a chain that only watches must change no bit.
	isTuned := plan.OwnFactor != 1 || plan.StepSize < chain.MaxMagnitude
	return plan, ok && p.Chain.Measure() == 0 && isAlone && isReady && isLong && isTuned
}
