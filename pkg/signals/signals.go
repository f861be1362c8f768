// Package signals names the signals of the built-in plugins, so that plugins can read one another's without importing
// one another. Norms and curvatures are in the optimizer's metric.
package signals

import "github.com/estune/estune/pkg/chain"

// Signals of the progress plugin.
var (
	// LossMean is the recent mean of the loss.
	LossMean = chain.NewNumber("loss_mean")
	// LossSlope is −df/d ln k, how fast the loss falls as the run grows longer. It is never negative.
	LossSlope = chain.NewNumber("loss_slope")
	// LossSlopeError is the standard error of LossSlope.
	LossSlopeError = chain.NewNumber("loss_slope_error")
	// LossSpread is the recent mean distance of a batch's loss from LossMean.
	LossSpread = chain.NewNumber("loss_spread")
	// Persistence is how far the loss wanders upward over several steps, against what independent batches would give.
	// It is 1 for shuffled data, and larger for ordered or reused batches and for a run that keeps getting worse.
	Persistence = chain.NewNumber("persistence")
	// SecondMoment is the recent mean of ‖g‖².
	SecondMoment = chain.NewNumber("second_moment")
	// LongSecondMoment is its mean over most of the run.
	LongSecondMoment = chain.NewNumber("long_second_moment")
)

// L is the curvature along recent updates, from the smoothness plugin.
var L = chain.NewNumber("L")

// Signals of the esfit plugin. A, B and C, and their 90% intervals, are for the batch size in force.
var (
	A     = chain.NewNumber("A")
	ALow  = chain.NewNumber("A_low")
	AHigh = chain.NewNumber("A_high")
	// B is the value that the data supports, and so the one in the cap: the lower end of its interval, at least 1.
	B = chain.NewNumber("B")
	// BFit is the best estimate of B.
	BFit  = chain.NewNumber("B_fit")
	BHigh = chain.NewNumber("B_high")
	C     = chain.NewNumber("C")
	CLow  = chain.NewNumber("C_low")
	CHigh = chain.NewNumber("C_high")
	// FStar is the f* that A and C refer to.
	FStar = chain.NewNumber("f_star")
	// LossGap is δ = f − f*, the loss that training on would remove, and LossGapError its standard error.
	LossGap      = chain.NewNumber("loss_gap")
	LossGapError = chain.NewNumber("loss_gap_error")
	// FullGradNormSq is the recent mean of G = ‖∇f‖².
	FullGradNormSq = chain.NewNumber("full_grad_norm_sq")
	// NoiseScale is tr Σ/G, in samples.
	NoiseScale = chain.NewNumber("noise_scale")
	// FittedSecondMoment is the fit's E‖g‖² at the present loss and G.
	FittedSecondMoment = chain.NewNumber("fitted_second_moment")
	// Envelope is an upper bound on coming measurements of ‖g‖².
	Envelope = chain.NewNumber("envelope")
)

// Share is the part of the noise that the term of one regime holds, from 0 to 1, with its 90% interval.
type Share struct {
	Regime          string
	Best, Low, High chain.Number
}

// Shares are those of 2Aδ, (B−1)·G and C, from the esfit plugin: suboptimality_share, suboptimality_share_low and so on.
var Shares = [...]Share{newShare(RegimeSuboptimality), newShare(RegimeGeometry), newShare(RegimeBaseline)}

func newShare(regime string) Share {
	name := regime + "_share"
	return Share{regime, chain.NewNumber(name), chain.NewNumber(name + "_low"), chain.NewNumber(name + "_high")}
}

// Regime names the term of the ES model that holds most of the noise. It comes from the regime plugin.
var Regime = chain.NewLabel("regime")

// The values of Regime.
const (
	RegimeSuboptimality = "suboptimality"
	RegimeGeometry      = "geometry"
	RegimeBaseline      = "baseline"
	RegimeUndetermined  = "undetermined"
)

// Signals of the autostep plugin. The product of the first three is the automatic step size.
var (
	// AutoStep is the step size that the run's measurements support now, before warm-up and decay.
	AutoStep = chain.NewNumber("auto_step")
	// WarmUp rises to 1 at the start of the run.
	WarmUp = chain.NewNumber("warm_up")
	// Decay falls from 1 towards its end.
	Decay = chain.NewNumber("decay")
	// Travel is how far the automatic step is on course to move the weights over the run, as a share of their first norm.
	Travel = chain.NewNumber("travel")
	// SupportedStep is the step size that the loss, the curvature or the size of the weights speaks for. Unlike AutoStep
	// it owes nothing to the distance travelled, which a step that is too large would inflate.
	SupportedStep = chain.NewNumber("supported_step")
)

// Overruled is 1 while the guard has put the automatic step in place of the loop's own, and else 0.
var Overruled = chain.NewNumber("overruled")

// Signals of the recovery plugin.
var (
	// Recoveries counts the times that the run has gone back to earlier weights. It is unknown before the first.
	Recoveries = chain.NewNumber("recoveries")
	// Setback is how far the loss is above its best. It is known only while that is far.
	Setback = chain.NewNumber("setback")
)

// StepCap is 2/(L·B) in the optimizer's form, from the cap plugin.
var StepCap = chain.NewNumber("step_cap")
