package runlog

import "github.com/estune/estune/pkg/chain"

func parseObservation(s *scanner, o *chain.Observation) {
	for key := range s.members() {
		switch string(key) {
		case "loss":
			o.Loss = s.float()
		case "batch_size":
			o.BatchSize = int(s.count())
		case "grad_norm_sq":
			o.GradNormSq = s.float()
		case "non_finite":
			o.NonFinite = s.bool()
		case "metric_grad_norm_sq":
			o.MetricGradNormSq = s.optional()
		case "parts":
			o.Parts = int(s.count())
		case "part_norm_sq":
			o.PartNormSq = s.optional()
		case "grad_variance":
			o.GradVariance = s.optional()
		case "population":
			o.Population = int(s.count())
		case "distance_sq":
			o.DistanceSq = s.optional()
		case "weight_norm_sq":
			o.WeightNormSq = s.optional()
		case "probe":
			parseProbe(s, &o.Probe)
		case "kept_loss":
			o.KeptLoss = s.optional()
		case "can_go_back":
			o.CanGoBack = s.bool()
		case "optimizer":
			parseOptimizer(s, &o.Optimizer)
		case "own_step_size":
			o.OwnStepSize = s.optional()
		case "budget":
			o.Budget = s.count()
		case "fixed_batch":
			o.FixedBatch = s.bool()
		case "refused_batch":
			o.RefusedBatch = int(s.count())
		default:
			s.value()
		}
	}
}

func parseProbe(s *scanner, p *chain.Probe) {
	for key := range s.members() {
		switch string(key) {
		case "curvature":
			p.Curvature = s.float()
		case "step_norm_sq":
			p.StepNormSq = s.float()
		case "cross":
			p.Cross = s.optional()
		case "difference_sq":
			p.DifferenceSq = s.optional()
		default:
			s.value()
		}
	}
}

func parseOptimizer(s *scanner, o *chain.Optimizer) {
	for key := range s.members() {
		switch string(key) {
		case "momentum":
			o.Momentum = s.float()
		case "dampening":
			o.Dampening = s.float()
		case "nesterov":
			o.Nesterov = s.bool()
		case "preconditioned":
			o.Preconditioned = s.bool()
		case "measured":
			o.Measured = s.bool()
		case "steady_gain":
			o.SteadyGain = s.float()
		case "alternating_gain":
			o.AlternatingGain = s.float()
		case "trial_step":
			o.TrialStep = s.float()
		default:
			s.value()
		}
	}
}

func parseNoise(s *scanner, n *chain.NoiseSample) {
	for key := range s.members() {
		switch string(key) {
		case "parts":
			n.Parts = int(s.count())
		case "loss":
			n.Loss = s.float()
		case "full_grad_norm_sq":
			n.FullGradNormSq = s.float()
		case "noise":
			n.Noise = s.float()
		default:
			s.value()
		}
	}
}
