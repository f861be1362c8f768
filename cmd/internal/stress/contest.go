package stress

import (
	"cmp"
	"context"
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/estune/estune/adapters/recipe"
)

// Method is one way of running estune on a task.
type Method struct {
	Name string
	Mode recipe.Mode
	// TunedTimes is the loop's own rate, as a multiple of the sweep's best.
	TunedTimes            float64
	UnknownLength, Growth bool
	// Measured leaves SGD and Adam undescribed, as all other optimizers are.
	Measured bool
	// Ahead decides ordinary steps before their gradients are known.
	Ahead bool
	// Share, if it is set, is how much of the baseline's steps the run gets. The generated tasks do not use it.
	Share float64
}

// Contest trains tasks under a sweep, under Prodigy and under each of its methods.
type Contest struct {
	Methods []Method
	// Optimizer, if it is set, takes the place of each task's own.
	Optimizer string
	// Recipe describes a new chain for one of estune's runs.
	Recipe func(recipe.Mode) (recipe.Options, error)
}

// Outcome is how a task's runs ended. Figures has one for each method.
type Outcome struct {
	Task Task
	Baseline
	Figures []float64
}

// Hold returns the outcomes of the tasks whose sweep is sound, in their order.
func (c *Contest) Hold(ctx context.Context, tasks []Task) ([]Outcome, error) {
	all := make([]Outcome, len(tasks))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range tasks {
		group.Go(func() (err error) {
			if err = ctx.Err(); err == nil {
				all[i], err = c.run(&tasks[i])
			}
			return err
		})
	}
	var sound []Outcome
	err := group.Wait()
	for _, o := range all {
		if o.isSound() {
			sound = append(sound, o)
		}
	}
	return sound, err
}

// HoldGenerated draws tasks from successive seeds until count of them are sound.
func (c *Contest) HoldGenerated(ctx context.Context, seed uint64, count int) (outcomes []Outcome, err error) {
	for len(outcomes) < count && err == nil {
		tasks := make([]Task, count-len(outcomes))
		for i := range tasks {
			tasks[i], seed = Generate(seed), seed+1
		}
		var more []Outcome
		more, err = c.Hold(ctx, tasks)
		outcomes = append(outcomes, more...)
	}
	return outcomes, err
}

func (c *Contest) run(t *Task) (Outcome, error) {
	t.Optimizer = cmp.Or(optimizerKind(c.Optimizer), t.Optimizer)
	newJob := newJobs(t)
	o := Outcome{Task: *t, Baseline: newBaseline(t, newJob)}
	if !o.isSound() {
		return o, nil
	}
	for _, m := range c.Methods {
		options, err := c.Recipe(m.Mode)
		if err != nil {
			return o, err
		}
		figure, err := newJob().trainTuned(m, options, swept(t, m.TunedTimes*o.Rate))
		if err != nil {
			return o, fmt.Errorf("task %s: %w", t.Name, err)
		}
		o.Figures = append(o.Figures, figure)
	}
	return o, nil
}
