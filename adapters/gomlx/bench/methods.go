package bench

import (
	"fmt"
	"slices"

	"github.com/estune/estune/adapters/recipe"
)

// sweep is the method name of the baseline's runs.
const sweep = "sweep"

// method is one way of running estune on a task.
type method struct {
	name string
	mode recipe.Mode
	// tunedTimes is the loop's own rate, as a multiple of the sweep's best.
	tunedTimes    float64
	unknownLength bool
	growth        bool
}

var methods = []method{
	{name: "auto", mode: recipe.Auto},
	{name: "unknown-length", mode: recipe.Auto, unknownLength: true, growth: true},
	{name: "growth", mode: recipe.Auto, growth: true},
	{name: "guard-1", mode: recipe.Guard, tunedTimes: 1},
	{name: "guard-10", mode: recipe.Guard, tunedTimes: 10},
	{name: "guard-100", mode: recipe.Guard, tunedTimes: 100},
	{name: "guard-1000", mode: recipe.Guard, tunedTimes: 1000},
}

// Methods lists the ways in which estune is run.
func Methods() []string { return names(methods, func(m method) string { return m.name }) }

// Tasks lists the tasks.
func Tasks() []string { return names(tasks, func(t task) string { return t.Name }) }

func names[T any](items []T, name func(T) string) []string {
	listed := make([]string, len(items))
	for i, item := range items {
		listed[i] = name(item)
	}
	return listed
}

// choose returns the items that are wanted, by their names in known. No names means all.
func choose[T any](kind string, items []T, known, wanted []string) ([]T, error) {
	if wanted == nil {
		return items, nil
	}
	var chosen []T
	for _, name := range wanted {
		i := slices.Index(known, name)
		if i < 0 {
			return nil, fmt.Errorf("unknown %s %q; the known ones are %v", kind, name, known)
		}
		chosen = append(chosen, items[i])
	}
	return chosen, nil
}
