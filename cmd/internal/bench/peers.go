package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/core/tensors/numpy"
)

// export writes the task for the PyTorch runner: its definition as JSON, and its data, starting weights and sample
// order as NumPy arrays.
func (c *contest) export(tunedRate float64) error {
	arrays := map[string]*tensors.Tensor{}
	for split, e := range map[string]*examples{"train": c.problem.Train, "test": c.problem.Test} {
		if e != nil {
			all := e.batch(e.rows())
			arrays[split+"_inputs"], arrays[split+"_targets"] = all.Inputs[0], all.Labels[0]
		}
	}
	for seed := range uint64(c.options.Seeds) {
		t, err := c.newTrial(seed)
		if err != nil {
			return err
		}
		// The weights come into being with the first graph.
		if _, _, err := t.evaluate(c.problem.Train); err != nil {
			return err
		}
		for v := range t.store.Scope(networkScope).IterVariables() {
			arrays[fmt.Sprintf("seed%d%s", seed, v.Path())] = v.MustValue()
		}
		arrays[fmt.Sprintf("order%d", seed)] = tensors.FromValue(c.problem.Train.order(c.task.Steps*c.task.Batch, seed))
	}
	definition, err := json.Marshal(struct {
		*task
		Fingerprint string  `json:"fingerprint"`
		Floor       float64 `json:"floor"`
		TunedRate   float64 `json:"tuned_rate"`
		Seeds       int     `json:"seeds"`
	}{c.task, c.fingerprint, c.problem.Floor, tunedRate, c.options.Seeds})
	if err != nil {
		return err
	}
	file, err := c.create("tasks", c.task.Name+".npz")
	if err != nil {
		return err
	}
	return errors.Join(numpy.ToNpzWriter(arrays, file), file.Close(),
		os.WriteFile(filepath.Join(c.options.Dir, "tasks", c.task.Name+".json"), definition, 0o644))
}

// addPeers scores the runs that the PyTorch runner has added to the ledger.
func (c *contest) addPeers(row *Row) {
	for _, name := range peers {
		var runs []Result
		for seed := range uint64(c.options.Seeds) {
			if r, ok := c.ledger.find(Result{Task: c.task.Name, Fingerprint: c.fingerprint, Method: name, Seed: seed}); ok {
				runs = append(runs, r)
			}
		}
		if len(runs) == c.options.Seeds {
			row.Methods[name] = scoreOf(runs)
		}
	}
}

// peers are the methods of the PyTorch runner.
var peers = []string{"auto-torch", "prodigy", "d-adaptation", "dog", "schedule-free", "schedule-free-tuned",
	"prodigy-schedule-free", "mechanic"}
