package fused

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gomlx/compute/dtypes"
)

const (
	// A loop takes blockSize entries through all its operations at a time.
	blockSize = 512
	// jobSize entries are the least that a core takes, and workerSize entries repay waking another.
	jobSize, workerSize = 1 << 16, 1 << 18
)

type block = [blockSize]float32

// Program is a fused graph. It is not safe for concurrent use.
type Program struct {
	// early and late are the scalars that come before and after the loops.
	early, late        []*value
	jobs               []job
	entries, registers int
	workers            []*worker
}

// job is a part of a loop. Its sums are kept apart, so that the result does not depend on the number of cores.
type job struct {
	*loop
	from, to int
	totals   []float64
}

func (p *Program) addLoop(l *loop) {
	p.entries, p.registers = p.entries+l.count, max(p.registers, l.registers)
	for from := 0; from < l.count; from += jobSize {
		p.jobs = append(p.jobs, job{l, from, min(from+jobSize, l.count), make([]float64, len(l.sums))})
	}
}

// Run takes the flat slice of each tensor.
func (p *Program) Run(tensors []any) {
	evaluate(p.early, tensors)
	p.runLoops(tensors)
	for _, v := range p.late {
		v.number = 0
	}
	for _, j := range p.jobs {
		for i, s := range j.sums {
			s.number += j.totals[i]
		}
	}
	evaluate(p.late, tensors)
}

func evaluate(scalars []*value, tensors []any) {
	for _, v := range scalars {
		switch v.op {
		case constant, sum:
		case load:
			v.number = entry(tensors[v.tensor], v.start)
		case store:
			setEntry(tensors[v.tensor], v.start, v.a.number)
		default:
			v.number = v.op.apply(v.a.number, v.b.number)
		}
		if v.dtype == dtypes.Float32 {
			v.number = float64(float32(v.number))
		}
	}
}

func (p *Program) runLoops(tensors []any) {
	count := min(runtime.GOMAXPROCS(0), 1+p.entries/workerSize)
	for len(p.workers) < count {
		p.workers = append(p.workers, &worker{make([]block, p.registers), make([]*block, p.registers)})
	}
	var taken atomic.Int64
	work := func(w *worker) {
		for i := int(taken.Add(1)); i <= len(p.jobs); i = int(taken.Add(1)) {
			w.run(&p.jobs[i-1], tensors)
		}
	}
	var others sync.WaitGroup
	for _, w := range p.workers[1:count] {
		others.Go(func() { work(w) })
	}
	work(p.workers[0])
	others.Wait()
}

// worker has a block for each register. A register holds that, or a block of a tensor.
type worker struct {
	own  []block
	held []*block
}

func (w *worker) run(j *job, tensors []any) {
	longest := min(blockSize, j.to-j.from)
	for _, s := range j.scalars {
		to := &w.own[s.to]
		to[0], w.held[s.to] = float32(s.number), to
		fill.run(to, to, to, nil, longest)
	}
	for _, s := range j.sums {
		clear(w.own[s.to][:longest])
	}
	for from := j.from; from < j.to; from += blockSize {
		w.runBlock(j.body, tensors, from, min(blockSize, j.to-from))
	}
	for i, s := range j.sums {
		var total float64
		for _, x := range w.own[s.to][:longest] {
			total += float64(x)
		}
		j.totals[i] = total
	}
	// The tensors may be freed.
	clear(w.held)
}

func (w *worker) runBlock(body []instruction, tensors []any, from, count int) {
	for i := range body {
		in := &body[i]
		to, first := &w.own[in.to], w.held[in.first]
		switch in.op {
		case store:
			copy(tensors[in.tensor].([]float32)[in.start+from:], first[:count])
			continue
		case sum:
			// A short block has stale entries after its own.
			clear(first[count:])
			add.run(to, to, first, nil, count)
		case load:
			flat := tensors[in.tensor].([]float32)[in.start+from*in.stride:]
			switch {
			case in.stride > 1:
				for k := range to[:count] {
					to[k] = flat[k*in.stride]
				}
			case count < blockSize:
				copy(to[:count], flat)
			default:
				to = (*block)(flat)
				prefetch(flat[blockSize:min(len(flat), 2*blockSize)])
			}
		default:
			if s := in.into; s != nil && count == blockSize {
				to = (*block)(tensors[s.tensor].([]float32)[s.start+from:])
			}
			in.op.run(to, first, w.held[in.second], w.held[in.third], count)
		}
		w.held[in.to] = to
	}
}
