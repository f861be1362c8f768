package data

import (
	"compress/gzip"
	"embed"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
)

//go:generate go run sample/generate.go /usr/share/datasets/fashion-mnist sample

//go:embed sample/*-ubyte.gz
var fashionSample embed.FS

// The files of Fashion-MNIST, and of every set in MNIST's layout. Each may have ".gz" after its name.
const (
	trainImagesFile = "train-images-idx3-ubyte"
	trainLabelsFile = "train-labels-idx1-ubyte"
	testImagesFile  = "t10k-images-idx3-ubyte"
	testLabelsFile  = "t10k-labels-idx1-ubyte"
)

// FashionSample returns the embedded part of Fashion-MNIST: 4,000 training and 1,000 test pictures, balanced by class.
func FashionSample() (*Set, error) {
	folder, err := fs.Sub(fashionSample, "sample")
	if err != nil {
		return nil, err
	}
	return readIDXSet("the Fashion-MNIST sample", folder)
}

func readIDXSet(name string, folder fs.FS) (*Set, error) {
	training, err := readIDXSplit(folder, trainImagesFile, trainLabelsFile)
	if err != nil {
		return nil, err
	}
	test, err := readIDXSplit(folder, testImagesFile, testLabelsFile)
	if err != nil {
		return nil, err
	}
	if test.Height != training.Height || test.Width != training.Width {
		return nil, errors.New("the training and test pictures differ in size")
	}
	return newImageSet(name, training, test, 1+int(max(slices.Max(training.Labels), slices.Max(test.Labels)))), nil
}

func readIDXSplit(folder fs.FS, imagesFile, labelsFile string) (*Images, error) {
	dims, pixels, err := readIDXFile(folder, imagesFile, 3)
	if err != nil {
		return nil, err
	}
	_, labels, err := readIDXFile(folder, labelsFile, 1)
	if err != nil {
		return nil, err
	}
	if len(labels) != dims[0] {
		return nil, fmt.Errorf("%s has %d pictures, but %s has %d labels", imagesFile, dims[0], labelsFile, len(labels))
	}
	images := &Images{Height: dims[1], Width: dims[2], Channels: 1, pixels: pixels, Labels: make([]int32, len(labels))}
	for i, label := range labels {
		images.Labels[i] = int32(label)
	}
	return images, nil
}

func readIDXFile(folder fs.FS, name string, rank int) (dims []int, values []byte, err error) {
	compressed := exists(folder, name+".gz")
	if compressed {
		name += ".gz"
	}
	file, err := folder.Open(name)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	var reader io.Reader = file
	if compressed {
		if reader, err = expand(file); err != nil {
			return nil, nil, readFailure(name, err)
		}
	}
	if dims, values, err = parseIDX(reader, rank); err != nil {
		return nil, nil, readFailure(name, err)
	}
	return dims, values, nil
}

func exists(folder fs.FS, name string) bool {
	_, err := fs.Stat(folder, name)
	return err == nil
}

// expand reads a gzip file within the limits on expansion.
func expand(file fs.File) (io.Reader, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	reader, err := gzip.NewReader(file)
	if err != nil {
		return nil, err
	}
	return limit(reader, expansionLimit(info.Size())), nil
}

// parseIDX reads an array of bytes: a magic number and each dimension as big-endian uint32, then the values.
func parseIDX(r io.Reader, rank int) (dims []int, values []byte, err error) {
	const unsignedBytes = 0x800
	header := make([]uint32, 1+rank)
	if err := binary.Read(r, binary.BigEndian, header); err != nil {
		return nil, nil, err
	}
	if header[0] != unsignedBytes+uint32(rank) {
		return nil, nil, fmt.Errorf("it is not an IDX file of bytes with %d dimensions", rank)
	}
	size := int64(1)
	for axis, dim := range header[1:] {
		if dim == 0 {
			return nil, nil, errors.New("it is empty")
		}
		if size *= int64(dim); size > maxImageBytes || axis > 0 && dim > maxImageSide {
			return nil, nil, fmt.Errorf("its size %v is %w of %d bytes and %d pixels a side", header[1:], errTooLarge, int64(maxImageBytes), maxImageSide)
		}
		dims = append(dims, int(dim))
	}
	// Memory grows with what is really there, and reading to the end checks gzip's checksum.
	values, err = io.ReadAll(io.LimitReader(r, size+1))
	switch {
	case err != nil:
		return nil, nil, err
	case int64(len(values)) < size:
		return nil, nil, io.ErrUnexpectedEOF
	case int64(len(values)) > size:
		return nil, nil, errors.New("it is longer than its header says")
	}
	return dims, values, nil
}
