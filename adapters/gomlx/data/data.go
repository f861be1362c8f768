// Package data reads the built-in data sets into memory and turns samples into gomlx batches.
package data

import "github.com/gomlx/gomlx/ml/train"

// Set is a data set with its two splits, which are both *Images or both *Text.
type Set struct {
	// Name describes the set to a person.
	Name        string
	Train, Test Samples
	// Classes counts the labels of images, or the distinct characters of a text.
	Classes int
}

// Samples is one split of a data set. It is safe for concurrent use.
type Samples interface {
	Len() int
	// Batch gathers samples into one input and one label tensor, as loss.SparseCategoricalCrossEntropyLogits takes
	// them. views holds one random number for each sample, which picks its augmentation; nil means none.
	Batch(indices []int, views []uint64) train.Batch
	// Checksum tells one content from another.
	Checksum() uint32
}
