// Package sampler draws batches in four ways, each with the weights that make the batch's gradient unbiased.
//
// A draw takes time in proportion to the batch, not to the data set. Draw k follows from the seed and k, so the saved
// state is a few counters.
package sampler

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// Kind is a way to draw batches.
type Kind string

const (
	// Normal goes through shuffled epochs. A batch that reaches the end of one is filled from the next.
	Normal Kind = "normal"
	// Replacement draws each member of the batch afresh, sample i with probability qᵢ.
	Replacement Kind = "replacement"
	// Independent takes each sample i with its own probability pᵢ. Batches vary in size and may be empty.
	Independent Kind = "independent"
	// TauNice draws a uniform subset of the batch's size.
	TauNice Kind = "tau-nice"
)

// Kinds lists the kinds.
func Kinds() []Kind { return []Kind{Normal, Replacement, Independent, TauNice} }

// State is where a Sampler stands. It can be saved as JSON.
type State struct {
	Kind       Kind   `json:"kind"`
	Population int    `json:"population"`
	Seed       uint64 `json:"seed"`
	BatchSize  int    `json:"batch_size"`
	// Draws counts the batches so far, and Samples adds up their BatchSize.
	Draws   int64 `json:"draws"`
	Samples int64 `json:"samples"`
}

// Sampler draws batches from the samples 0 to n−1. It is not safe for concurrent use.
type Sampler struct {
	state  State
	scheme scheme
	random *stream
}

// scheme appends the indices and weights of the batch that comes after state.
type scheme interface {
	draw(b *Batch, state State, random *rand.Rand)
}

// New returns a sampler that favours no sample. For Independent, batchSize is the expected size.
func New(kind Kind, n, batchSize int, seed uint64) (*Sampler, error) {
	if n < 1 {
		return nil, errors.New("there are no samples to draw from")
	}
	var s scheme
	switch kind {
	case Normal:
		s = &epochs{deck: newDeck(n), random: newStream(), dealt: -1}
	case Replacement:
		s = uniformReplacement{}
	case Independent:
		s = uniformIndependent{}
	case TauNice:
		s = &subsets{deck: newDeck(n)}
	default:
		return nil, fmt.Errorf("unknown sampler %q; the samplers are %v", string(kind), Kinds())
	}
	return newSampler(kind, s, n, batchSize, seed)
}

// NewImportance returns a Replacement sampler that draws sample i with a probability in proportion to q[i].
func NewImportance(q []float64, batchSize int, seed uint64) (*Sampler, error) {
	total, err := sumOfPositive("q", q, math.MaxFloat64)
	if err != nil {
		return nil, err
	}
	return newSampler(Replacement, newAliasTable(q, total), len(q), batchSize, seed)
}

// NewIndependent returns an Independent sampler that takes sample i with probability p[i]. Its batch size starts as
// their rounded sum, and another batch size scales them all in proportion, up to 1.
func NewIndependent(p []float64, seed uint64) (*Sampler, error) {
	total, err := sumOfPositive("p", p, 1)
	if err != nil {
		return nil, err
	}
	batchSize := max(1, int(math.Round(total)))
	return newSampler(Independent, newBands(slices.Clone(p), batchSize), len(p), batchSize, seed)
}

func sumOfPositive(name string, values []float64, most float64) (total float64, err error) {
	for i, x := range values {
		if !(x > 0) {
			return 0, fmt.Errorf("%s[%d] is %g; it must be above 0, or the gradient would be biased", name, i, x)
		}
		if total += x; x > most || math.IsInf(total, 0) {
			return 0, fmt.Errorf("%s[%d] is %g, which is too large", name, i, x)
		}
	}
	if len(values) == 0 {
		return 0, fmt.Errorf("%s is empty", name)
	}
	return total, nil
}

func newSampler(kind Kind, scheme scheme, n, batchSize int, seed uint64) (*Sampler, error) {
	s := &Sampler{state: State{Kind: kind, Population: n, Seed: seed}, scheme: scheme, random: newStream()}
	if err := s.SetBatchSize(batchSize); err != nil {
		return nil, err
	}
	return s, nil
}

// SetBatchSize sets the size of the coming batches. TauNice and Independent refuse more than the data set has.
func (s *Sampler) SetBatchSize(size int) error {
	most := chain.MaxBatchSize
	if s.state.Kind == TauNice || s.state.Kind == Independent {
		most = min(most, s.state.Population)
	}
	if size < 1 || size > most {
		return fmt.Errorf("the batch size is %d; for the %s sampler on %d samples it must be between 1 and %d",
			size, s.state.Kind, s.state.Population, most)
	}
	s.state.BatchSize = size
	return nil
}

// Draw overwrites b with the next batch, and reuses its memory.
func (s *Sampler) Draw(b *Batch) {
	*b = Batch{
		Indices: b.Indices[:0], Weights: b.Weights[:0], Views: b.Views[:0],
		Size: s.state.BatchSize, kind: s.state.Kind, population: s.state.Population,
	}
	s.random.restart(s.state.Seed, forDraw, s.state.Draws)
	s.scheme.draw(b, s.state, s.random.Rand)
	for range b.Indices {
		b.Views = append(b.Views, s.random.Uint64())
	}
	s.state.Draws++
	s.state.Samples += int64(b.Size)
}

// State returns where the sampler stands. It costs nothing.
func (s *Sampler) State() State { return s.state }

// Restore goes back, or on, to a State of a sampler that was built in the same way.
func (s *Sampler) Restore(state State) error {
	if state.Kind != s.state.Kind || state.Population != s.state.Population {
		return fmt.Errorf("the saved sampler is %s on %d samples, and this one %s on %d",
			state.Kind, state.Population, s.state.Kind, s.state.Population)
	}
	if state.Draws < 0 || state.Samples < 0 {
		return errors.New("the saved sampler is damaged: a count is negative")
	}
	if err := s.SetBatchSize(state.BatchSize); err != nil {
		return err
	}
	s.state = state
	return nil
}

// stream is a random generator that can jump to the start of any numbered sequence.
type stream struct {
	*rand.Rand
	source *rand.ChaCha8
}

// The purposes of a stream, which keep their sequences apart.
const (
	forDraw = iota
	forEpoch
)

func newStream() *stream {
	source := rand.NewChaCha8([32]byte{})
	return &stream{Rand: rand.New(source), source: source}
}

func (s *stream) restart(seed, purpose uint64, number int64) {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[0:], seed)
	binary.LittleEndian.PutUint64(key[8:], purpose)
	binary.LittleEndian.PutUint64(key[16:], uint64(number))
	s.source.Seed(key)
}
