package gomlx

// FollowPlans has a run of any length follow the chain's plans, on any backend.
func (t *Trainer) FollowPlans() *Trainer {
	t.pipeline.PlansFrom = 0
	return t
}
