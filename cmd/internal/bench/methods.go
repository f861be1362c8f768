package bench

import (
	"fmt"
	"slices"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/stress"
)

type method = stress.Method

var methods = []method{
	{Name: "auto", Mode: recipe.Auto},
	{Name: "measured", Mode: recipe.Auto, Measured: true},
	{Name: "ahead", Mode: recipe.Auto, Ahead: true},
	{Name: "unknown-length", Mode: recipe.Auto, UnknownLength: true, Growth: true},
	{Name: "growth", Mode: recipe.Auto, Growth: true},
	{Name: "half-steps", Mode: recipe.Auto, Share: 0.5},
	{Name: "three-quarter-steps", Mode: recipe.Auto, Share: 0.75},
	{Name: "guard-1", Mode: recipe.Guard, TunedTimes: 1},
	{Name: "guard-10", Mode: recipe.Guard, TunedTimes: 10},
	{Name: "guard-100", Mode: recipe.Guard, TunedTimes: 100},
	{Name: "guard-1000", Mode: recipe.Guard, TunedTimes: 1000},
}

// ofFullLength leaves out the methods that are given fewer steps, which would count as ruined for that alone.
func ofFullLength(chosen []method) []method {
	return slices.DeleteFunc(slices.Clone(chosen), func(m method) bool { return m.Share > 0 })
}

// Methods lists the ways in which estune is run.
func Methods() []string { return names(methods, func(m method) string { return m.Name }) }

// Tasks lists the tasks, and then the awkward kinds.
func Tasks() []string {
	return append(names(tasks, func(t task) string { return t.Name }), stress.Kinds()...)
}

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
