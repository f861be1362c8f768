package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/rs/zerolog"

	estune "github.com/estune/estune/adapters/gomlx"
)

// contest is all the runs of one task.
type contest struct {
	options     *Options
	task        *task
	ledger      *ledger
	backend     compute.Backend
	problem     *problem
	fingerprint string
	// pretrained holds each seed's starting weights, for a fine-tuning task.
	pretrained []*model.Store
}

func (c *contest) hold(ctx context.Context, s *sources, chosen []method) (row Row, err error) {
	if err := c.prepare(s); err != nil {
		return row, err
	}
	defer c.backend.Finalize()
	row = Row{Task: c.task.Name, Optimizer: c.task.Optimizer, HeldOut: c.task.HeldOut, Methods: map[string]Score{}}
	var best rates
	if best, row.Best, err = c.sweep(ctx); err != nil {
		return row, err
	}
	row.Rate, row.IsLinear = best.peak, best.isLinear
	for _, m := range chosen {
		if m.Ahead {
			continue // gomlx follows no plan on the go backend.
		}
		if row.Methods[m.Name], err = c.runSeeds(ctx, m, rates{m.TunedTimes * best.peak, best.isLinear}); err != nil {
			return row, err
		}
	}
	c.addPeers(&row)
	if c.options.Export {
		err = c.export(row.Rate)
	}
	return row, err
}

func (c *contest) prepare(s *sources) (err error) {
	if c.problem, err = c.task.problem(s); err != nil {
		return err
	}
	// The tasks are too small to gain from threads, so the cores take one each.
	if c.backend, err = gobackend.New("ops_sequential,intra_call_parallelism=1"); err != nil {
		return err
	}
	sum := crc32.NewIEEE()
	if err := json.NewEncoder(sum).Encode([]any{c.task, c.options.Images.Train.Checksum(), c.options.Text.Train.Checksum()}); err != nil {
		return err
	}
	c.fingerprint = fmt.Sprintf("%08x", sum.Sum32())
	if c.task.pretraining == nil {
		return nil
	}
	source, err := c.task.pretraining(s)
	if err != nil {
		return err
	}
	for seed := range uint64(c.options.Seeds) {
		t := trial{task: c.task, seed: seed, backend: c.backend, store: model.NewStore()}
		if err := t.pretrain(source); err != nil {
			return err
		}
		c.pretrained = append(c.pretrained, t.store)
	}
	return nil
}

func (c *contest) newTrial(seed uint64) (t *trial, err error) {
	t = &trial{task: c.task, problem: c.problem, seed: seed, backend: c.backend, store: model.NewStore()}
	if c.pretrained != nil {
		t.store = c.pretrained[seed]
		t.store, err = t.weights()
	}
	return t, err
}

func (c *contest) runSeeds(ctx context.Context, m method, own rates) (Score, error) {
	runs := make([]Result, c.options.Seeds)
	for seed := range runs {
		if err := ctx.Err(); err != nil {
			return Score{}, err
		}
		run := Result{Task: c.task.Name, Fingerprint: c.fingerprint, Method: m.Name, Rate: own.peak, Seed: uint64(seed)}
		if known, ok := c.ledger.find(run); ok && isSweep(m) {
			runs[seed] = known
			continue
		}
		err := c.run(m, own, &run)
		if run.Diverged = errors.Is(err, errDiverged); err == nil || run.Diverged {
			err = c.ledger.add(run)
		}
		if err != nil {
			return Score{}, err
		}
		runs[seed] = run
	}
	return scoreOf(runs), nil
}

func (c *contest) run(m method, own rates, r *Result) error {
	t, err := c.newTrial(r.Seed)
	if err != nil {
		return err
	}
	defer t.store.Finalize()
	if m.Share > 0 {
		t.task = c.task.cutTo(m.Share)
	}
	if t.rates = own; isSweep(m) {
		r.Updates, err = c.task.Steps, t.trainPlain()
	} else {
		err = c.runTuned(t, m, r)
	}
	if err != nil {
		return err
	}
	return t.score(r)
}

func (c *contest) runTuned(t *trial, m method, r *Result) (err error) {
	options := estune.Options{FixedBatch: !m.Growth}
	if options.Recipe, err = c.options.Recipe(m.Mode); err != nil {
		return err
	}
	if !m.UnknownLength {
		options.Budget = int64(t.task.Steps * t.task.Batch)
	}
	if c.options.Logs {
		file, createErr := c.create("logs", fmt.Sprintf("%s.%s.%d.jsonl", r.Task, r.Method, r.Seed))
		if createErr != nil {
			return createErr
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		logger := zerolog.New(file)
		options.Recipe.Logger = &logger
	}
	return t.trainTuned(m, options, r)
}

func (c *contest) create(folder, name string) (*os.File, error) {
	folder = filepath.Join(c.options.Dir, folder)
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return nil, err
	}
	return os.Create(filepath.Join(folder, name))
}
