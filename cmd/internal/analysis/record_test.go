package analysis

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/estune/estune/pkg/signals"
)

var logs = flag.String("logs", "", "a pattern of logs, whose records TestTheRecordOfLogs adds up")

// TestTheRecordOfLogs gives the figures of docs/fit.md for real runs.
func TestTheRecordOfLogs(t *testing.T) {
	paths, _ := filepath.Glob(*logs)
	if len(paths) == 0 {
		t.Skip("-logs matches no file")
	}
	var named, near, ahead, namedRuns, nearRuns Tally
	claims := map[string]Tally{}
	sum := func(a, b Tally) Tally { return Tally{a.Held + b.Held, a.Of + b.Of} }
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		result, err := Read(bytes.NewReader(text), nil)
		if err != nil || result.Record == nil {
			fmt.Printf("%s has no record: %v\n", path, err)
			continue
		}
		r := result.Record
		fmt.Printf("%s: named %v, close %v, ahead %.2f against %.2f, claims %v\n", path, r.Named, r.Close, r.Error.Or(0), r.BoundedError.Or(0), r.Claims)
		named, near, ahead = sum(named, r.Named), sum(near, r.Close), ahead.with(r.Error.Or(1) < r.BoundedError.Or(0))
		namedRuns, nearRuns = namedRuns.with(10*r.Named.Held >= 8*r.Named.Of), nearRuns.with(10*r.Close.Held >= 9*r.Close.Of)
		for _, share := range signals.Shares {
			claims[share.Regime] = sum(claims[share.Regime], r.Claims[share.Regime])
		}
	}
	fmt.Printf("all: named %v, over 80%% in runs %v; close %v, over 90%% in runs %v; better than bounded variance in runs %v; claims %v\n",
		named, namedRuns, near, nearRuns, ahead, claims)
	if 10*named.Held < 8*named.Of || 10*near.Held < 9*near.Of {
		t.Error("over all the logs, a regime must be named on 80% of the steps, and the fit be close in 90% of the windows")
	}
}
