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
	p, stored := &Program{}, map[int]*value{}
	for _, v := range values {
		if v.op == store && v.count > 1 {
			stored[v.tensor] = v
		}
	}
	leader := map[*value]*value{}
	find := func(v *value) *value {
		for leader[v] != nil {
			v = leader[v]
		}
		return v
	}
	join := func(v, other *value) {
		if other != nil && other.count > 1 && find(v) != find(other) {
			leader[find(v)] = find(other)
		}
	}
	for _, v := range values {
		join(v, v.a)
		join(v, v.b)
		if over := stored[v.tensor]; v.op == load && v.count > 1 && over != nil {
			if join(v, over); v.view != over.view {
				refuse("a tensor is read at other places than it is written")
			}
		}
		if v.op == store && v.a.op == load && v.count > 1 && v.a.tensor != v.tensor && stored[v.a.tensor] != nil {
			refuse("a tensor is both copied and written over")
		}
	}
	var groups [][]*value
	groupOf := map[*value]int{}
	for _, v := range values {
		if v.isLate {
			p.late = append(p.late, v)
		} else if v.count == 1 {
			p.early = append(p.early, v)
		}
		if v.count > 1 || v.op == sum {
			if _, ok := groupOf[find(v)]; !ok {
				groupOf[find(v)], groups = len(groups), append(groups, nil)
			}
			groups[groupOf[find(v)]] = append(groups[groupOf[find(v)]], v)
		}
	}
	for _, group := range groups {
		p.addLoop(newLoop(group))
	}
	return p
}

func newLoop(values []*value) *loop {
	isStore := func(v *value) bool { return v.op == store }
	values = slices.Concat(slices.DeleteFunc(slices.Clone(values), isStore), slices.DeleteFunc(values, func(v *value) bool { return !isStore(v) }))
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
