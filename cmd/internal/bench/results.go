package bench

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
)

// Result is how one run ended.
type Result struct {
	Task string `json:"task"`
	// Fingerprint tells the task's definition and data from others of the same name.
	Fingerprint string `json:"fingerprint"`
	Method      string `json:"method"`
	// Rate is the peak rate that the run was given, if any.
	Rate float64 `json:"rate,omitzero"`
	Seed uint64  `json:"seed"`
	// Loss is the final loss on the whole training set, above the task's floor.
	Loss     float64 `json:"loss"`
	Accuracy float64 `json:"accuracy,omitzero"`
	Updates  int     `json:"updates"`
	Diverged bool    `json:"diverged,omitzero"`
}

// key is the result without its outcome.
func (r Result) key() Result {
	return Result{Task: r.Task, Fingerprint: r.Fingerprint, Method: r.Method, Rate: r.Rate, Seed: r.Seed}
}

// ledger is a file of results, one JSON object a line. Of two results for the same run the later counts.
type ledger struct {
	mutex   sync.Mutex
	file    *os.File
	results map[Result]Result
}

func openLedger(path string) (*ledger, error) {
	content, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// A line that was cut off is run again.
	whole := content[:bytes.LastIndexByte(content, '\n')+1]
	l := &ledger{results: map[Result]Result{}}
	for decoder := json.NewDecoder(bytes.NewReader(whole)); decoder.More(); {
		var r Result
		if err := decoder.Decode(&r); err != nil {
			return nil, fmt.Errorf("%s is not a file of benchmark results: %w", path, err)
		}
		l.results[r.key()] = r
	}
	if len(whole) < len(content) {
		if err := os.Truncate(path, int64(len(whole))); err != nil {
			return nil, err
		}
	}
	l.file, err = os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	return l, err
}

func (l *ledger) find(run Result) (Result, bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	r, ok := l.results[run.key()]
	return r, ok
}

func (l *ledger) add(r Result) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.results[r.key()] = r
	return json.NewEncoder(l.file).Encode(r)
}
