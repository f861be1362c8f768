package chain_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

func TestNoteOnceSaysEachMessageOnceAcrossResumes(t *testing.T) {
	var events []chain.Event
	c := build(t, recorder(&events))
	for range 3 {
		for _, message := range []string{"one", "one", "other"} {
			c.NoteOnce("once", message)
		}
		c.Note("always", "one")
		// The notes have yet to reach a step.
		c = resume(t, c, build(t, recorder(&events)))
		step(t, c, ordinary)
	}
	always := chain.Event{Name: "always", Message: "one"}
	if want := []chain.Event{{Name: "once", Message: "one"}, {Name: "once", Message: "other"}, always, always, always}; !slices.Equal(events, want) {
		t.Errorf("got %v, want %v", events, want)
	}
}

func TestNoteOnceKeepsTheStateSmall(t *testing.T) {
	var events []chain.Event
	c := build(t, recorder(&events))
	for k := range 2000 {
		c.NoteOnce("once", fmt.Sprint("message ", k))
		c.NoteOnce("once", fmt.Sprint("message ", max(0, k-10)))
		step(t, c, ordinary)
	}
	if state := save(t, c); len(events) != 2000 || len(state) > 4000 {
		t.Errorf("%d events, and a state of %d bytes", len(events), len(state))
	}
}
