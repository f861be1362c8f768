package data

import (
	"encoding/binary"
	"hash/crc32"
	"math"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
)

// cropMargin is how many pixels a random crop may move each way.
const cropMargin = 4

// Images are labelled pictures. Each channel is normalised by the training split's mean and deviation.
type Images struct {
	Height, Width, Channels int
	Labels                  []int32
	// Augmented says that a view crops and flips the picture.
	Augmented bool

	pixels []byte         // picture, row, column, channel
	levels [][256]float32 // the normalised value of each channel's bytes
}

// Len counts the pictures.
func (m *Images) Len() int { return len(m.Labels) }

// Size counts the values of one picture.
func (m *Images) Size() int { return m.Height * m.Width * m.Channels }

// Inputs returns all the normalised pictures, one after the other, with channels last.
func (m *Images) Inputs() []float32 {
	inputs := make([]float32, len(m.pixels))
	for i := range m.Len() {
		m.draw(inputs[i*m.Size():][:m.Size()], i, crop{})
	}
	return inputs
}

// Batch returns float32 inputs [batch, height, width, channels] and int32 labels [batch, 1].
func (m *Images) Batch(indices []int, views []uint64) train.Batch {
	inputs := tensors.FromShape(shapes.Make(dtypes.Float32, len(indices), m.Height, m.Width, m.Channels))
	labels := make([]int32, len(indices))
	tensors.MustMutableFlatData(inputs, func(flat []float32) {
		for j, i := range indices {
			var c crop
			if m.Augmented && views != nil {
				c = cropOf(views[j])
			}
			m.draw(flat[j*m.Size():][:m.Size()], i, c)
			labels[j] = m.Labels[i]
		}
	})
	return train.Batch{
		Inputs: []*tensors.Tensor{inputs},
		Labels: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(labels, len(indices), 1)},
	}
}

// Checksum covers the pixels and the labels.
func (m *Images) Checksum() uint32 { return checksum(crc32.ChecksumIEEE(m.pixels), m.Labels) }

func checksum(sum uint32, numbers []int32) uint32 {
	encoded, _ := binary.Append(nil, binary.LittleEndian, numbers) // cannot fail for int32
	return crc32.Update(sum, crc32.IEEETable, encoded)
}

// crop shows the picture's pixel (y+down, x+right) at (y, x), and then mirrors the result if flip is set.
type crop struct {
	down, right int
	flip        bool
}

func cropOf(view uint64) crop {
	const shifts = 2*cropMargin + 1
	return crop{down: int(view/2%shifts) - cropMargin, right: int(view/2/shifts%shifts) - cropMargin, flip: view%2 == 1}
}

// draw writes picture i into dst. What a crop moves in from outside is 0, the mean colour.
func (m *Images) draw(dst []float32, i int, c crop) {
	picture, stride := m.pixels[i*len(dst):][:len(dst)], m.Width*m.Channels
	if levels := &m.levels[0]; m.Channels == 1 && c == (crop{}) {
		for k, level := range picture {
			dst[k] = levels[level]
		}
		return
	}
	clear(dst)
	left, right := max(0, -c.right), min(m.Width, m.Width-c.right)
	if left >= right {
		return
	}
	start, step := left*m.Channels, m.Channels
	if c.flip {
		start, step = (m.Width-1-left)*m.Channels, -m.Channels
	}
	for y := max(0, -c.down); y < min(m.Height, m.Height-c.down); y++ {
		from := picture[(y+c.down)*stride:][(left+c.right)*m.Channels : (right+c.right)*m.Channels]
		to := dst[y*stride:][:stride]
		for channel := range m.levels {
			levels := &m.levels[channel]
			for f, t := channel, start+channel; f < len(from); f, t = f+m.Channels, t+step {
				to[t] = levels[from[f]]
			}
		}
	}
}

// newImageSet normalises both splits by the statistics of the training pictures.
func newImageSet(name string, training, test *Images, classes int) *Set {
	counts := make([][256]int, training.Channels)
	for channel := range counts {
		count := &counts[channel]
		for i := channel; i < len(training.pixels); i += training.Channels {
			count[training.pixels[i]]++
		}
	}
	levels, total := make([][256]float32, len(counts)), float64(len(training.pixels)/len(counts))
	for channel, count := range counts {
		var mean, square float64
		for level, n := range count {
			mean += float64(level*n) / total
			square += float64(level*level) * float64(n) / total
		}
		deviation := math.Sqrt(max(square-mean*mean, 1)) // a channel of one colour stays finite
		for level := range count {
			levels[channel][level] = float32((float64(level) - mean) / deviation)
		}
	}
	training.levels, test.levels = levels, levels
	return &Set{Name: name, Train: training, Test: test, Classes: classes}
}
