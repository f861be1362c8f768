package data

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
)

// A record of CIFAR-100 is a coarse and a fine label, then the red, green and blue planes, each row by row.
const (
	cifarSide    = 32
	cifarPlane   = cifarSide * cifarSide
	cifarRecord  = 2 + 3*cifarPlane
	cifarClasses = 100

	cifarTrainFile = "train.bin"
	cifarTestFile  = "test.bin"
	cifarFolder    = "cifar-100-binary"
)

func newCIFARSet(name string, splits map[string]*Images) (*Set, error) {
	for _, file := range []string{cifarTrainFile, cifarTestFile} {
		if splits[file] == nil {
			return nil, fmt.Errorf("it has no %s; CIFAR-100 is read from its binary version, not the Python or Matlab one", file)
		}
	}
	splits[cifarTrainFile].Augmented = true
	return newImageSet(name, splits[cifarTrainFile], splits[cifarTestFile], cifarClasses), nil
}

func readCIFARFolder(name string, folder fs.FS) (*Set, error) {
	splits := map[string]*Images{}
	for _, split := range []string{cifarTrainFile, cifarTestFile} {
		file, err := folder.Open(split)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		info, err := file.Stat()
		if err == nil {
			splits[split], err = parseCIFAR(file, info.Size())
		}
		if err != nil {
			return nil, readFailure(split, err)
		}
	}
	return newCIFARSet(name, splits)
}

// readCIFARArchive reads the two splits straight from an expanded tar stream, and writes nothing.
func readCIFARArchive(name string, expanded io.Reader) (*Set, error) {
	archive, splits := tar.NewReader(expanded), map[string]*Images{}
	for entries := 1; ; entries++ {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, readFailure("the archive", err)
		}
		if entries > maxArchiveEntries || header.Size > maxArchiveBytes {
			return nil, fmt.Errorf("the archive is %w of %d entries and %d bytes", errTooLarge, maxArchiveEntries, int64(maxArchiveBytes))
		}
		split := path.Base(header.Name)
		if header.Typeflag != tar.TypeReg || split != cifarTrainFile && split != cifarTestFile {
			continue
		}
		if splits[split] != nil {
			return nil, fmt.Errorf("the archive has more than one %s", split)
		}
		if splits[split], err = parseCIFAR(archive, header.Size); err != nil {
			return nil, readFailure(split+" in the archive", err)
		}
	}
	// gzip's checksum comes after the end of the tar stream.
	if _, err := io.Copy(io.Discard, expanded); err != nil {
		return nil, readFailure("the archive", err)
	}
	return newCIFARSet(name, splits)
}

func parseCIFAR(r io.Reader, size int64) (*Images, error) {
	switch {
	case size > maxImageBytes:
		return nil, fmt.Errorf("its %d bytes are %w of %d", size, errTooLarge, int64(maxImageBytes))
	case size == 0 || size%cifarRecord != 0:
		return nil, fmt.Errorf("it is cut off or not CIFAR-100: its %d bytes are no whole number of %d-byte records", size, cifarRecord)
	}
	// The stated size is trusted only as far as the real data set goes.
	const officialRecords = 50_000
	records := int(size / cifarRecord)
	images := &Images{Height: cifarSide, Width: cifarSide, Channels: 3}
	images.pixels = make([]byte, 0, min(records, officialRecords)*3*cifarPlane)
	var record [cifarRecord]byte
	for i := range records {
		if _, err := io.ReadFull(r, record[:]); err != nil {
			return nil, err
		}
		if record[1] >= cifarClasses {
			return nil, fmt.Errorf("record %d has the label %d, and CIFAR-100's end at %d", i+1, record[1], cifarClasses-1)
		}
		images.Labels = append(images.Labels, int32(record[1]))
		for p := 2; p < 2+cifarPlane; p++ {
			images.pixels = append(images.pixels, record[p], record[p+cifarPlane], record[p+2*cifarPlane])
		}
	}
	return images, nil
}
