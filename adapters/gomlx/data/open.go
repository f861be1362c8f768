package data

import (
	"bytes"
	"compress/gzip"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The names that Open knows. FashionMNIST and CIFAR100 are downloaded on first use; the samples are embedded.
const (
	SampleImages = "fashion-mnist-sample"
	SampleText   = "text-sample"
	FashionMNIST = "fashion-mnist"
	CIFAR100     = "cifar-100"
)

var names = []string{SampleImages, SampleText, FashionMNIST, CIFAR100}

// IsName reports whether Open takes source as a name and not as a path.
func IsName(source string) bool { return slices.Contains(names, source) }

// installedFashion is where Debian's package dataset-fashion-mnist puts the data.
const installedFashion = "/usr/share/datasets/fashion-mnist"

//go:embed sample/text.txt.gz
var textSample []byte

// TextSample returns the embedded text, the start of Newton's Opticks.
func TextSample() (*Set, error) {
	text, err := gzip.NewReader(bytes.NewReader(textSample))
	if err != nil {
		return nil, err
	}
	return readText("the text sample", text)
}

// Open reads a data set by its name or its path. Only a name can start a download, which shows its progress on
// progress and goes into the user's cache folder.
func Open(ctx context.Context, source string, progress io.Writer) (*Set, error) {
	name, path := filepath.Base(source), source
	switch source {
	case SampleImages:
		return FashionSample()
	case SampleText:
		return TextSample()
	case FashionMNIST:
		name, path = "Fashion-MNIST", installedFashion
		if !hasIDX(os.DirFS(path)) {
			file, err := fetchAll(ctx, source, progress, fashionDownloads...)
			if err != nil {
				return nil, err
			}
			path = filepath.Dir(file)
		}
	case CIFAR100:
		file, err := fetchAll(ctx, source, progress, cifarDownload)
		if err != nil {
			return nil, err
		}
		name, path = "CIFAR-100", file
	}
	set, err := readPath(name, path)
	if err != nil {
		return nil, fmt.Errorf("reading the data %s: %w", path, err)
	}
	return set, nil
}

// fetchAll puts files into one folder of the cache, and returns the path of the last.
func fetchAll(ctx context.Context, folder string, progress io.Writer, files ...remoteFile) (path string, err error) {
	cache, err := os.UserCacheDir()
	for _, file := range files {
		if err != nil {
			break
		}
		path, err = file.fetch(ctx, filepath.Join(cache, "estune", folder), progress)
	}
	return path, err
}

func readPath(name, path string) (*Set, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no such file or folder, and the data sets with a name are %s", strings.Join(names, ", "))
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return readFolder(name, os.DirFS(path))
	case slices.Contains([]string{".gz", ".tgz"}, strings.ToLower(filepath.Ext(path))):
		expanded, err := expand(file)
		if err != nil {
			return nil, readFailure("the archive", err)
		}
		return readCIFARArchive(name, expanded)
	case info.Size() > maxTextBytes:
		return nil, fmt.Errorf("its %d bytes are %w of %d for a text", info.Size(), errTooLarge, maxTextBytes)
	}
	return readText(name, file)
}

func hasIDX(folder fs.FS) bool {
	return exists(folder, trainImagesFile) || exists(folder, trainImagesFile+".gz")
}

func readFolder(name string, folder fs.FS) (*Set, error) {
	switch {
	case exists(folder, cifarTrainFile):
		return readCIFARFolder(name, folder)
	case hasIDX(folder):
		return readIDXSet(name, folder)
	case exists(folder, "train"):
		return readClassFolders(name, folder)
	case exists(folder, cifarFolder+"/"+cifarTrainFile):
		inner, err := fs.Sub(folder, cifarFolder)
		if err != nil {
			return nil, err
		}
		return readCIFARFolder(name, inner)
	}
	return nil, fmt.Errorf("the folder has no %s (CIFAR-100), no %s (Fashion-MNIST) and no train/CLASS/ folders of pictures",
		cifarTrainFile, trainImagesFile)
}
