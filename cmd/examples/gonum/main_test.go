package main

import "testing"

func TestItNearsTheNoiseFloor(t *testing.T) {
	if loss, err := train(); err != nil || !(loss < 1.5*floor) {
		t.Errorf("the test loss is %v, and its floor %v; %v", loss, floor, err)
	}
}
