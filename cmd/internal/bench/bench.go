// Package bench compares estune's default settings with the best of a learning-rate sweep, on small tasks of many
// kinds.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/stress"
)

// Options says what to run.
type Options struct {
	Images, Text *data.Set
	// Tasks and Methods are chosen by name. Nil means all.
	Tasks, Methods []string
	// Optimizer, if it is set, is one of OtherOptimizers, and takes the place of each task's own.
	Optimizer string
	// SkipHeldOut leaves out the tasks that are set aside, for work on a rule.
	SkipHeldOut bool
	Seeds       int
	// Length, if it is set, multiplies each task's steps, for the sweep too.
	Length float64
	// Recipe describes a new chain for one of estune's runs.
	Recipe func(recipe.Mode) (recipe.Options, error)
	// Dir holds results.jsonl. The sweeps that it has are not run again.
	Dir string
	// Logs writes each of estune's runs into Dir/logs.
	Logs bool
	// Export writes each task into Dir/tasks, for the peers.
	Export   bool
	Progress io.Writer
}

const maxLength = 100

func (o *Options) checkOptimizer() error {
	if o.Optimizer != "" && !isOther(o.Optimizer) {
		return fmt.Errorf("unknown optimizer %q; the choices are %v", o.Optimizer, OtherOptimizers())
	}
	return nil
}

// Run trains every chosen task under a sweep and under each chosen method.
func Run(ctx context.Context, o Options) (table *Table, err error) {
	chosenNames, taskErr := choose("task", Tasks(), Tasks(), o.Tasks)
	chosenMethods, methodErr := choose("method", methods, Methods(), o.Methods)
	sources, sourceErr := newSources(o.Images, o.Text)
	if err := errors.Join(taskErr, methodErr, sourceErr, o.checkOptimizer()); err != nil {
		return nil, err
	}
	if o.Seeds < 1 {
		return nil, fmt.Errorf("the number of seeds is %d; it must be at least 1", o.Seeds)
	}
	if !(o.Length >= 0 && o.Length <= maxLength) {
		return nil, fmt.Errorf("the length is %g; it must be above 0 and at most %d", o.Length, maxLength)
	}
	chosenTasks := slices.DeleteFunc(slices.Clone(tasks), func(t task) bool {
		return t.HeldOut && o.SkipHeldOut || !slices.Contains(chosenNames, t.Name) || o.Optimizer != "" && isOther(t.Optimizer)
	})
	for i := range chosenTasks {
		chosenTasks[i] = *chosenTasks[i].cutTo(cmp.Or(o.Length, 1))
		chosenTasks[i].Optimizer = cmp.Or(o.Optimizer, chosenTasks[i].Optimizer)
	}
	if err := os.MkdirAll(o.Dir, 0o755); err != nil {
		return nil, err
	}
	results, err := openLedger(filepath.Join(o.Dir, "results.jsonl"))
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, results.file.Close()) }()

	table = &Table{Rows: make([]Row, len(chosenTasks))}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range chosenTasks {
		group.Go(func() (err error) {
			c := contest{options: &o, task: &chosenTasks[i], ledger: results}
			if table.Rows[i], err = c.hold(groupCtx, sources, chosenMethods); err != nil {
				return fmt.Errorf("task %s: %w", c.task.Name, err)
			}
			fmt.Fprintln(o.Progress, "finished", c.task.Name)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	table.kinds.methods = ofFullLength(chosenMethods)
	kinds := stress.Contest{Methods: table.kinds.methods, Recipe: o.Recipe, Optimizer: o.Optimizer}
	table.kinds.outcomes, err = kinds.Hold(ctx, stress.OfKinds(chosenNames, o.Seeds))
	return table, err
}
