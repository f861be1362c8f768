package stress

import "slices"

var (
	narrow = []int{32}
	deep   = []int{32, 32}
)

// kinds has a task for each kind of job that is known to mislead a step rule.
var kinds = []Task{
	{Name: "fits-its-data", Data: moons, Inputs: 2, Samples: 1000, Hidden: deep, Optimizer: adam, Batch: 32, Steps: 2000},
	{Name: "fits-its-data-momentum", Data: moons, Inputs: 2, Samples: 1000, Hidden: deep, Optimizer: momentum, Batch: 32, Steps: 2000},
	{Name: "memorises", Data: classes, Inputs: 24, Samples: 300, Noise: 0.1, Hidden: narrow, Optimizer: adam, Batch: 32, Steps: 3000},
	{Name: "rare-positives", Data: rarePositives, Inputs: 16, Samples: 20000, Hidden: deep, Optimizer: adam, Batch: 32, Steps: 1500},
	{Name: "rare-positives-momentum", Data: rarePositives, Inputs: 16, Samples: 20000, Hidden: deep, Optimizer: momentum, Batch: 32, Steps: 1500},
	{Name: "heavy-tails", Data: heavyTails, Inputs: 8, Samples: 8000, Noise: 0.7, Hidden: narrow, Optimizer: adam, Batch: 32, Steps: 1000},
	{Name: "batch-term", Data: counts, Inputs: 8, Samples: 8000, Hidden: narrow, Optimizer: adam, Batch: 32, Steps: 1000},
	{Name: "weak-signal", Data: regression, Inputs: 8, Samples: 50000, Noise: 7, Hidden: deep, Optimizer: adam, Batch: 64, Steps: 1000},
	{Name: "weak-signal-momentum", Data: regression, Inputs: 8, Samples: 50000, Noise: 7, Hidden: deep, Optimizer: momentum, Batch: 64, Steps: 1000},
	{Name: "ordered", Data: classes, Inputs: 24, Samples: 4000, Order: sorted, Hidden: narrow, Optimizer: adam, Batch: 32, Steps: 1000},
	{Name: "policy-gradient", Data: bandit, Inputs: 8, Samples: 3000, Noise: 0.3, Hidden: narrow, Tanh: true, Optimizer: adam, Batch: 64, Steps: 1000},
	{Name: "new-targets", Data: classes, Inputs: 16, Samples: 4000, Change: newTargets, Hidden: narrow, Optimizer: adam, Batch: 32, Steps: 1000},
	{Name: "loss-drops", Data: regression, Inputs: 8, Samples: 4000, Noise: 0.1, Change: offsetDown, Hidden: deep, Optimizer: momentum, Batch: 32, Steps: 1000},
	{Name: "loss-rises", Data: regression, Inputs: 8, Samples: 4000, Noise: 0.1, Change: rising, Hidden: deep, Optimizer: adam, Batch: 32, Steps: 1000},
	{Name: "noise-free", Data: regression, Inputs: 2, Samples: 128, Order: whole, Hidden: deep, Tanh: true, Optimizer: adam, Batch: 128, Steps: 600},
	{Name: "noise-free-momentum", Data: regression, Inputs: 2, Samples: 128, Order: whole, Hidden: deep, Tanh: true, Optimizer: momentum, Batch: 128, Steps: 600},
	{Name: "short-linear", Data: farLine, Inputs: 3, Samples: 500, Noise: 0.02, Order: whole, Optimizer: sgd, Batch: 500, Steps: 100},
	{Name: "short-network", Data: classes, Inputs: 24, Samples: 4000, Hidden: narrow, Optimizer: adam, Batch: 32, Steps: 30},
}

// Kinds lists the names of the awkward kinds.
func Kinds() []string {
	names := make([]string, len(kinds))
	for i := range kinds {
		names[i] = kinds[i].Name
	}
	return names
}

// OfKinds returns each named kind's task with the seeds from 0. It passes over other names.
func OfKinds(names []string, seeds int) (tasks []Task) {
	for _, t := range kinds {
		for t.Seed = 0; slices.Contains(names, t.Name) && t.Seed < uint64(seeds); t.Seed++ {
			tasks = append(tasks, t)
		}
	}
	return tasks
}
