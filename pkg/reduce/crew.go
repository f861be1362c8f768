package reduce

import (
	"runtime"
	"sync/atomic"
	"time"
)

// linger is how long a helper looks for another job before it ends. Waking a thread takes about as long, which is
// longer than a pass over a million values.
const linger = 100 * time.Microsecond

// crew shares out tasks among threads. The zero crew is ready, and needs no closing.
type crew struct {
	latest  atomic.Pointer[job]
	helpers atomic.Int64
}

type job struct {
	do                 func(task, thread int)
	tasks, threads     int64
	joined, next, done atomic.Int64
}

// run calls do for each task, on threads that are numbered from 0. It never waits for a helper to wake: one that
// comes late finds no task, and touches nothing.
func (c *crew) run(tasks, threads int, do func(task, thread int)) {
	j := &job{do: do, tasks: int64(tasks), threads: int64(threads)}
	c.latest.Store(j)
	for c.helpers.Load() < j.threads-1 {
		c.helpers.Add(1)
		go c.help()
	}
	j.work(0)
	for j.done.Load() < j.tasks {
		runtime.Gosched()
	}
	c.latest.Store(nil)
}

func (c *crew) help() {
	defer c.helpers.Add(-1)
	var last *job
	for idleSince := time.Now(); time.Since(idleSince) < linger; runtime.Gosched() {
		if j := c.latest.Load(); j != nil && j != last {
			if thread := j.joined.Add(1); thread < j.threads {
				j.work(int(thread))
			}
			last, idleSince = j, time.Now()
		}
	}
}

func (j *job) work(thread int) {
	for task := j.next.Add(1) - 1; task < j.tasks; task = j.next.Add(1) - 1 {
		j.do(int(task), thread)
		j.done.Add(1)
	}
}
