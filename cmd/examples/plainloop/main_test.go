package main

import (
	"bytes"
	"strings"
	"testing"
)

func TestItNearsTheTrueWeights(t *testing.T) {
	var log bytes.Buffer
	trained, best, err := run(&log)
	if err != nil || !(trained < 1.02*best) {
		t.Errorf("the test loss is %v, and %v with the true weights; %v", trained, best, err)
	}
	for _, field := range []string{"step_cap", "L", "A", "B", "C", "noise_scale", "regime", "batch_change"} {
		if !strings.Contains(log.String(), `"`+field+`"`) {
			t.Errorf("the log has no %s", field)
		}
	}
}
