package main

import "testing"

func TestItLearns(t *testing.T) {
	if accuracy, err := run(300); err != nil || accuracy < 0.75 {
		t.Errorf("the accuracy is %v; %v", accuracy, err)
	}
}
