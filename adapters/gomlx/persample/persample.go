// Package persample takes each sample's gradient, or only its norm, from the graph of an unmodified gomlx model, in
// the backward pass that the batch needs anyway.
//
// It follows the batch's first axis through the graph. Wherever a weight meets the samples, a rule gives each sample's
// share of the weight's gradient from the operation's input and the gradient of its output. A weight that is used twice
// has its shares added before anything is squared.
package persample

import (
	"fmt"
	"slices"

	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/support/exceptions"

	"github.com/estune/estune/adapters/gomlx/internal/device"
)

// Split divides the gradient of a batch's loss among its n samples, as Σcᵢ + r. The term r is that of a regulariser,
// which belongs to no sample. Where the loss is a mean, the gradient of sample i's own loss is gᵢ = n·cᵢ + r.
//
// Its methods build graph nodes, and take a weight by its index. Half precision is widened to float32.
type Split struct {
	*trace
	loss    *graph.Node
	weights []*graph.Node
	shares  map[*graph.Node][]share
	// penalties are the places where a function of the weights alone is added to the loss.
	penalties []penalty
	// wanted are the nodes whose gradients the rules read, and gradients those once they are built.
	wanted    []*graph.Node
	gradients map[*graph.Node]*graph.Node
	penalised map[*graph.Node]bool
	common    []*graph.Node
}

type penalty struct {
	sum *graph.Node
	k   int
}

// New analyses the graph of a loss, and adds nothing to it. batch holds the inputs and labels, of which the first has
// the samples on its first axis. The error says why the samples have no gradients of their own, or which operation has
// no rule.
func New(loss *graph.Node, batch, weights []*graph.Node) (*Split, error) {
	s := &Split{loss: loss, weights: weights, shares: map[*graph.Node][]share{}, penalised: map[*graph.Node]bool{}}
	var err error
	if cause := exceptions.Try(func() { err = s.analyse(batch) }); cause != nil {
		err = fmt.Errorf("the graph cannot be read in this release of gomlx: %v", cause)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Split) analyse(batch []*graph.Node) (err error) {
	if dims(batch[0])[0] == 1 {
		// An axis of one cannot be followed, and need not be.
		s.trace = &trace{samples: 1}
		for k, weight := range s.weights {
			s.shares[weight] = []share{{stack: func() *graph.Node { return graph.InsertAxes(device.Precise(s.Gradient(k)), 0) }}}
		}
		return nil
	}
	if s.trace, err = newTrace(s.loss, batch, s.weights); err != nil {
		return err
	}
	for _, node := range s.nodes {
		for k, input := range node.Inputs() {
			switch {
			case !s.isShared(input):
			case s.pooled[node]:
				s.penalties, s.wanted = append(s.penalties, penalty{node, k}), append(s.wanted, node)
				s.markPenalised(input)
			case s.isActivePart(node):
				s.wanted = append(s.wanted, node)
				if err := s.descend(s.meeting(node, k)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (s *Split) markPenalised(node *graph.Node) {
	if s.active[node] && !s.penalised[node] {
		s.penalised[node] = true
		for _, input := range node.Inputs() {
			s.markPenalised(input)
		}
	}
}

// meeting is the use of a shared input by a node that has a part for each sample.
func (s *Split) meeting(node *graph.Node, k int) use {
	at := s.places[node]
	return use{
		node: node, k: k, samples: s.samples,
		delta:   share{stack: func() *graph.Node { return s.stackOf(s.gradientOf(node), at) }},
		stackOf: func(x *graph.Node) *graph.Node { return s.stackOf(x, at) },
		operand: func(k int) *graph.Node {
			if from, apart := backward(node, k, at, s.samples); apart {
				return s.stackOf(node.Inputs()[k], from)
			}
			return stackOfOne(node.Inputs()[k])
		},
	}
}

func stackOfOne(x *graph.Node) *graph.Node { return graph.InsertAxes(device.Precise(x), 0) }

// descend takes a share down to the weights.
func (s *Split) descend(u use) error {
	pulled, ok := u.pull()
	if !ok {
		return noRule(u.node)
	}
	node := u.input()
	if len(node.Inputs()) == 0 {
		s.shares[node] = append(s.shares[node], pulled)
	}
	for k, input := range node.Inputs() {
		if s.active[input] {
			operand := func(k int) *graph.Node { return stackOfOne(node.Inputs()[k]) }
			if err := s.descend(use{node: node, k: k, delta: pulled, operand: operand}); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Split) gradientOf(node *graph.Node) *graph.Node {
	if s.gradients == nil {
		s.gradients = map[*graph.Node]*graph.Node{}
		wanted := slices.Concat(s.wanted, s.weights)
		for i, gradient := range autodiff.Gradient(s.loss, wanted...) {
			s.gradients[wanted[i]] = gradient
		}
	}
	return s.gradients[node]
}

// Gradient is the batch's gradient, as autodiff.Gradient gives it.
func (s *Split) Gradient(k int) *graph.Node { return s.gradientOf(s.weights[k]) }

// regulariser is r, or nil if it is zero.
func (s *Split) regulariser(k int) *graph.Node {
	if !s.penalised[s.weights[k]] {
		return nil
	}
	if s.common == nil {
		total := graph.ZerosLike(s.loss)
		for _, p := range s.penalties {
			term := graph.ReduceAllSum(graph.Mul(graph.StopGradient(s.gradientOf(p.sum)), p.sum.Inputs()[p.k]))
			if op(p.sum) == "Sub" && p.k == 1 {
				term = graph.Neg(term)
			}
			total = graph.Add(total, graph.ConvertDType(term, total.DType()))
		}
		s.common = autodiff.Gradient(total, s.weights...)
	}
	return device.Precise(s.common[k])
}

// share is the cᵢ of a weight.
func (s *Split) share(k int) share {
	weight := s.weights[k]
	shares := s.shares[weight]
	if len(shares) == 1 {
		return shares[0]
	}
	return share{stack: func() *graph.Node {
		sum := graph.BroadcastPrefix(graph.ZerosLike(device.Precise(weight)), s.samples)
		for _, one := range shares {
			sum = graph.Add(sum, one.stack())
		}
		return sum
	}}
}
