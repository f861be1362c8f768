package fused

import "slices"

// instruction is a value in a loop, with the registers of its result and its operands.
type instruction struct {
	*value
	to, first, second, third int
	// into is the store whose tensor takes the result at once, as its own entries have been read for the last time.
	into *value
}

// loop is the operations that share tensors of one length. It stores last, so a block is read before it is written over.
type loop struct {
	count int
	// scalars have a register each, and so have the sums.
	scalars, body, sums []instruction
	registers           int
}

func (v *value) operands() (operands []*value) {
	for _, operand := range []*value{v.a, v.b, v.c} {
		if operand != nil && !slices.Contains(operands, operand) {
			operands = append(operands, operand)
		}
	}
	return operands
}

// mergeProducts takes a product into the one sum or difference that uses it, as a kernel's time is that of its writes.
func mergeProducts(values []*value) []*value {
	users, isMerged := map[*value]int{}, map[*value]bool{}
	for _, v := range values {
		users[v.a]++
		users[v.b]++
	}
	isProduct := func(v *value) bool { return v.op == multiply && v.count > 1 && users[v] == 1 }
	for _, v := range values {
		if v.op == add && isProduct(v.a) {
			v.a, v.b = v.b, v.a
		}
		if merged := map[op]op{add: addProduct, subtract: subtractProduct}[v.op]; merged != 0 && isProduct(v.b) {
			isMerged[v.b] = true
			v.op, v.a, v.b, v.c = merged, v.b.a, v.b.b, v.a
		}
	}
	return slices.DeleteFunc(values, func(v *value) bool { return isMerged[v] })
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
		for _, other := range append(v.operands(), storeOver(v)) {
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
	lastUse, lastRead, storeOf := map[*value]int{}, map[int]int{}, map[*value]*value{}
	for i, v := range values {
		for _, operand := range v.operands() {
			if lastUse[operand] = i; operand.op == load {
				lastRead[operand.tensor] = i
			}
			if v.op == store {
				storeOf[operand] = v
			}
		}
	}
	l, registerOf := &loop{count: values[0].count}, map[*value]int{}
	fresh := func() int { l.registers++; return l.registers - 1 }
	// Registers are used again, so that they stay in the fastest cache.
	var free []int
	for i, v := range values {
		for _, operand := range v.operands() {
			if _, ok := registerOf[operand]; !ok {
				registerOf[operand] = fresh()
				l.scalars = append(l.scalars, instruction{value: operand, to: registerOf[operand]})
			} else if operand.count > 1 && lastUse[operand] == i {
				free = append(free, registerOf[operand])
			}
		}
		in := instruction{value: v, first: registerOf[v.a], second: registerOf[v.b], third: registerOf[v.c]}
		if s := storeOf[v]; s != nil && lastRead[s.tensor] <= i {
			in.into = s
		}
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
