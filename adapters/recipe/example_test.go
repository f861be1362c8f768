package recipe_test

import (
	"fmt"
	"log"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// halving is a step scheduler that halves the step each time.
type halving struct{}

func (halving) Spec() chain.Spec { return chain.Spec{Name: "halving", Role: chain.StepScheduler} }

func (halving) Step(in *chain.Input, out *chain.Output) error {
	out.StepSize = chain.Known(1 / float64(int64(1)<<min(in.Step, 20)))
	return nil
}

// A plugin of your own takes the place of a built-in one. The rest of the chain stays, so the cap still limits it.
func Example_replaceAPlugin() {
	c, err := recipe.New(recipe.Options{Without: []string{"stepsize"}, Extra: []chain.Plugin{halving{}}})
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		d, err := c.Step(&chain.Observation{Loss: 1, BatchSize: 8, GradNormSq: 1, Probe: chain.Probe{Curvature: 3, StepNormSq: 1}})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%.2f by %s\n", d.StepSize, d.StepRule)
	}
	// Output:
	// 0.66 by cap
	// 0.50 by halving
	// 0.25 by halving
}
