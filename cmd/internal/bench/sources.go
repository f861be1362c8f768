package bench

import (
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/adapters/gomlx/data"
)

const (
	// imageSide is that of a Fashion-MNIST picture after 2×2 averaging, which keeps a whole sweep to seconds.
	imageSide = 14
	// maxImages and maxPassages bound a training set, whose whole loss is measured after every run.
	maxImages   = 20480
	maxPassages = 32768
	// alphabet counts a text's tokens. Rarer characters share the last.
	alphabet = 65
)

// sources is the real data behind the tasks.
type sources struct {
	train, test *data.Images
	text        *data.Text
	testText    *data.Text
}

func newSources(images, text *data.Set) (*sources, error) {
	var s sources
	var isImages, isText bool
	s.train, isImages = images.Train.(*data.Images)
	if !isImages || s.train.Size() != 4*imageSide*imageSide || images.Classes > 10 {
		return nil, fmt.Errorf("the image tasks need 28×28 grey pictures in at most 10 classes, which %s does not have", images.Name)
	}
	s.text, isText = text.Train.(*data.Text)
	if !isText || len(text.Test.(*data.Text).Tokens) < 4*sequenceLength {
		return nil, fmt.Errorf("the language tasks need a text of some length, which %s is not", text.Name)
	}
	s.test, s.testText = images.Test.(*data.Images), text.Test.(*data.Text)
	return &s, nil
}

// shrink averages each picture over 2×2 squares.
func shrink(images *data.Images) *examples {
	e := newExamples([]int{imageSide, imageSide, 1}, []int{1})
	count := min(images.Len(), maxImages)
	e.Inputs = make([]float32, count*imageSide*imageSide)
	for i, pixel := range images.Inputs()[:count*images.Size()] {
		row, column := i/(2*imageSide), i%(2*imageSide)
		e.Inputs[row/2*imageSide+column/2] += pixel / 4
	}
	for _, label := range images.Labels[:count] {
		e.Targets = append(e.Targets, float32(label))
	}
	return e
}

func clothes(s *sources) (*problem, error) {
	return &problem{Train: shrink(s.train), Test: shrink(s.test)}, nil
}

func mirroredClothes(s *sources) (*problem, error) {
	mirrored := shrink(s.train)
	for row := range slices.Chunk(mirrored.Inputs, imageSide) {
		slices.Reverse(row)
	}
	return &problem{Train: mirrored}, nil
}

// clothesReconstruction asks for each pixel's brightness. Its floor is the pixels' own entropy.
func clothesReconstruction(s *sources) (*problem, error) {
	e := shrink(s.train)
	e.TargetDims, e.Targets = []int{imageSide * imageSide}, make([]float32, len(e.Inputs))
	darkest, brightest := slices.Min(e.Inputs), slices.Max(e.Inputs)
	p := &problem{Train: e}
	for i, pixel := range e.Inputs {
		e.Targets[i] = (pixel - darkest) / (brightest - darkest)
		if q := float64(e.Targets[i]); q > 0 && q < 1 {
			p.Floor -= (q*math.Log(q) + (1-q)*math.Log(1-q)) / float64(len(e.Inputs))
		}
	}
	return p, nil
}

const (
	sequenceLength = 24
	windowLength   = 6
)

// passages cuts up to count evenly spread passages of a text. A passage's targets are the last of the characters
// that follow each of its own.
func passages(tokens []int32, count, length, targets int) *examples {
	e := newExamples([]int{length}, []int{targets})
	for start := 0; start+length < len(tokens) && e.count() < count; start += max(targets, len(tokens)/count) {
		passage := make([]float64, length+1)
		for i, token := range tokens[start:][:length+1] {
			passage[i] = float64(min(token, alphabet-1))
		}
		e.add(passage[:length], passage[length+1-targets:])
	}
	return e
}

func textSequences(s *sources) (*problem, error) {
	return &problem{
		Train: passages(s.text.Tokens, maxPassages/8, sequenceLength, sequenceLength),
		Test:  passages(s.testText.Tokens, maxPassages/32, sequenceLength, sequenceLength),
	}, nil
}

// textWindows predicts a character from those before it, in the first (0) or second (1) half of the text.
func textWindows(half int) func(*sources) (*problem, error) {
	return func(s *sources) (*problem, error) {
		size := len(s.text.Tokens) / 2
		return &problem{
			Train: passages(s.text.Tokens[half*size:][:size], maxPassages, windowLength, 1),
			Test:  passages(s.testText.Tokens, maxPassages/2, windowLength, 1),
		}, nil
	}
}
