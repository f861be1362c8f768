//go:build ignore

// Command generate writes the embedded sample: the first pictures of each class of Fashion-MNIST, in its own layout.
//
//	go run generate.go FASHION_MNIST_FOLDER OUTPUT_FOLDER
package main

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"io"
	"log"
	"os"
	"path/filepath"
)

const side, classes = 28, 10

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: go run generate.go FASHION_MNIST_FOLDER OUTPUT_FOLDER")
	}
	for split, perClass := range map[string]int{"train": 400, "t10k": 100} {
		imagesFile, labelsFile := split+"-images-idx3-ubyte.gz", split+"-labels-idx1-ubyte.gz"
		allImages := read(imagesFile)[16:]
		var images, labels []byte
		var taken [classes]int
		for i, label := range read(labelsFile)[8:] {
			if taken[label]++; taken[label] <= perClass {
				images, labels = append(images, allImages[i*side*side:][:side*side]...), append(labels, label)
			}
		}
		write(imagesFile, images, 0x803, uint32(len(labels)), side, side)
		write(labelsFile, labels, 0x801, uint32(len(labels)))
	}
}

func read(name string) []byte {
	return must(io.ReadAll(must(gzip.NewReader(bytes.NewReader(must(os.ReadFile(filepath.Join(os.Args[1], name))))))))
}

func write(name string, values []byte, header ...uint32) {
	var file bytes.Buffer
	zipper := must(gzip.NewWriterLevel(&file, gzip.BestCompression))
	must(zipper.Write(append(must(binary.Append(nil, binary.BigEndian, header)), values...)))
	check(zipper.Close())
	check(os.WriteFile(filepath.Join(os.Args[2], name), file.Bytes(), 0o644))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
