package chain_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

var x, y = chain.NewNumber("x"), chain.NewNumber("y")

func TestOrderFollowsRolesAndNeedsNotTheListing(t *testing.T) {
	plugins := []chain.Plugin{
		plugin("a-sink", chain.Sink, nil),
		plugin("b-step", chain.StepScheduler, nil),
		plugin("c-reader", chain.Monitor, nil).needs(x),
		plugin("d-batch", chain.BatchScheduler, nil),
		plugin("e-writer", chain.Monitor, nil).provides(x),
		plugin("f-limit", chain.Limit, nil),
	}
	want := []string{"e-writer", "c-reader", "d-batch", "b-step", "f-limit", "a-sink"}
	for range 2 {
		var got []string
		for _, spec := range build(t, plugins...).Specs() {
			got = append(got, spec.Name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("order %v, want %v", got, want)
		}
		slices.Reverse(plugins)
	}
}

func TestBadWiringIsRefused(t *testing.T) {
	monitor := func(name string) *fake { return plugin(name, chain.Monitor, nil) }
	for want, plugins := range map[string][]chain.Plugin{
		`"a" needs the signal "x", which no plugin`: {monitor("a").needs(x)},
		`"a" and "b" both provide the signal "x"`:   {monitor("a").provides(x), monitor("b").provides(x)},
		`two plugins are named "a"`:                 {monitor("a"), plugin("a", chain.Sink, nil)},
		"depends on its own":                        {monitor("a").needs(x).provides(y), monitor("b").needs(y).provides(x)},
		"as a chain.Label":                          {monitor("a").needs(chain.NewLabel("x")), monitor("b").provides(x)},
		"provides after it":                         {monitor("a").needs(x), plugin("b", chain.Limit, nil).provides(x)},
		"a chain has one":                           {plugin("a", chain.StepScheduler, nil), plugin("b", chain.StepScheduler, nil)},
		"a signal without a name":                   {monitor("a").provides(chain.NewNumber(""))},
		`has the role "boss"`:                       {plugin("a", "boss", nil)},
		"has no name":                               {monitor("")},
		"is nil":                                    {nil},
	} {
		if _, err := chain.New(plugins...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
