package reduce

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"
)

func TestACrewDoesEachTaskOnceAndGivesAThreadOneAtATime(t *testing.T) {
	var c crew
	for round := range 2000 {
		threads := 2 + round%4
		done, busy := make([]int, 1+round%13), make([]atomic.Bool, threads)
		c.run(len(done), threads, func(task, thread int) {
			if busy[thread].Swap(true) {
				t.Errorf("thread %d has two tasks", thread)
			}
			runtime.Gosched()
			done[task]++
			busy[thread].Store(false)
		})
		for task, times := range done {
			if times != 1 {
				t.Fatalf("round %d: task %d was done %d times", round, task, times)
			}
		}
	}
	for deadline := time.Now().Add(10 * time.Second); c.helpers.Load() > 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the helpers do not end")
		}
	}
}
