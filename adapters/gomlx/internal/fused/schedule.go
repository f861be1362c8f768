package fused

import "slices"

// instruction is a value in a loop, with the registers of its result and its operands.
type instruction struct {
	*value
	to, first, second int
}

// loop is the operations that share tensors of one length. It stores last, so a block is read before it is written over.
type loop struct {
	count int
	// scalars have a register each, and so have the sums.
	scalars, body, sums []instruction
	registers           int
}

// schedule shares the values among scalars and loops.
func schedule(values []*value) *Program {
	p, loopOf := &Program{}, connect(values)
	var leaders []*value
	members := map[*value][]*value{}
	for _, v := range values {
		if v.isLate {
			p.late = append(p.late, v)
		} else if v.count == 1 {
			p.early = append(p.early, v)
		}
		if leader := loopOf(v); v.count > 1 || v.op == sum {
			if members[leader] = append(members[leader], v); len(members[leader]) == 1 {
				leaders = append(leaders, leader)
			}
		}
	}
	for _, leader := range leaders {
		p.addLoop(newLoop(members[leader]))
	}
	return p
}

// connect puts each value in one loop with its operands, and a tensor's store with its load. The function that it returns
// gives the same value for all of a loop.
func connect(values []*value) (loopOf func(*value) *value) {
	joined, stores := map[*value]*value{}, map[int]*value{}
	loopOf = func(v *value) *value {
		for joined[v] != nil {
			v = joined[v]
		}
		return v
	}
	for _, v := range values {
		if v.op == store && v.count > 1 {
			stores[v.tensor] = v
		}
	}
	storeOver := func(v *value) *value {
		if v.op != load || v.count == 1 {
			return nil
		}
		return stores[v.tensor]
	}
	for _, v := range values {
		if over := storeOver(v); over != nil && over.view != v.view {
			refuse("a tensor is read at other places than it is written")
		}
		if v.op == store && storeOver(v.a) != nil && storeOver(v.a) != v {
			refuse("a tensor is both copied and written over")
		}
		for _, other := range []*value{v.a, v.b, storeOver(v)} {
			if other != nil && other.count > 1 && loopOf(v) != loopOf(other) {
				joined[loopOf(v)] = loopOf(other)
			}
		}
	}
	return loopOf
}

func newLoop(values []*value) *loop {
	stage := map[op]int{store: 1}
	slices.SortStableFunc(values, func(a, b *value) int { return stage[a.op] - stage[b.op] })
	l, registerOf, lastUse := &loop{count: values[0].count}, map[*value]int{}, map[*value]*value{}
	for _, v := range values {
		lastUse[v.a], lastUse[v.b] = v, v
	}
	fresh := func() int { l.registers++; return l.registers - 1 }
	// Registers are used again, so that they stay in the fastest cache.
	var free []int
	for _, v := range values {
		for _, operand := range slices.Compact([]*value{v.a, v.b}) {
			if _, ok := registerOf[operand]; operand != nil && !ok {
				registerOf[operand] = fresh()
				l.scalars = append(l.scalars, instruction{value: operand, to: registerOf[operand]})
			} else if operand != nil && operand.count > 1 && lastUse[operand] == v {
				free = append(free, registerOf[operand])
			}
		}
		in := instruction{value: v, first: registerOf[v.a], second: registerOf[v.b]}
		switch {
		case v.op == store:
		case v.op == sum:
			in.to = fresh()
			l.sums = append(l.sums, in)
		case len(free) == 0:
			in.to = fresh()
		default:
			in.to, free = free[len(free)-1], free[:len(free)-1]
		}
		registerOf[v], l.body = in.to, append(l.body, in)
	}
	return l
}
