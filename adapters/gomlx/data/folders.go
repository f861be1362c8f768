package data

import (
	"bytes"
	"fmt"
	"image"
	"image/draw"
	_ "image/jpeg" // registers the decoder
	_ "image/png"  // registers the decoder
	"io"
	"io/fs"
	"path"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

// readClassFolders reads train/CLASS/* and test/CLASS/* (or val/CLASS/*). Classes are numbered in the order of their names.
func readClassFolders(name string, root fs.FS) (*Set, error) {
	classes, err := subfolders(root, "train")
	if err != nil {
		return nil, err
	}
	if len(classes) < 2 {
		return nil, fmt.Errorf("train has %d class folders, and needs at least 2", len(classes))
	}
	testFolder := "test"
	if !exists(root, testFolder) && exists(root, "val") {
		testFolder = "val"
	}
	training, err := readPictures(root, "train", classes, image.Point{})
	if err != nil {
		return nil, err
	}
	test, err := readPictures(root, testFolder, classes, image.Pt(training.Width, training.Height))
	if err != nil {
		return nil, err
	}
	training.Augmented = true
	return newImageSet(name, training, test, len(classes)), nil
}

func subfolders(root fs.FS, folder string) ([]string, error) {
	entries, err := fs.ReadDir(root, folder)
	var names []string
	for _, entry := range entries {
		// Stat follows a link to a folder.
		if info, err := fs.Stat(root, path.Join(folder, entry.Name())); err == nil && info.IsDir() && !hidden(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// hidden is true for what file managers, archivers and notebooks leave behind.
func hidden(name string) bool {
	return strings.HasPrefix(name, ".") || slices.Contains([]string{"__MACOSX", "Thumbs.db", "desktop.ini"}, name)
}

func listPictures(root fs.FS, split string, classes []string) (files []string, labels []int32, err error) {
	folders, err := subfolders(root, split)
	if err != nil {
		return nil, nil, err
	}
	for _, class := range folders {
		label, known := slices.BinarySearch(classes, class)
		if !known {
			return nil, nil, fmt.Errorf("%s has the class %q, which train lacks", split, class)
		}
		entries, err := fs.ReadDir(root, path.Join(split, class))
		if err != nil {
			return nil, nil, err
		}
		for _, entry := range entries {
			if !hidden(entry.Name()) {
				files, labels = append(files, path.Join(split, class, entry.Name())), append(labels, int32(label))
			}
		}
	}
	if len(files) == 0 {
		return nil, nil, fmt.Errorf("%s has no pictures in class folders", split)
	}
	return files, labels, nil
}

// readPictures reads one split. Its pictures must all have the given size, or the first one's if that is zero.
func readPictures(root fs.FS, split string, classes []string, size image.Point) (*Images, error) {
	files, labels, err := listPictures(root, split, classes)
	if err != nil {
		return nil, err
	}
	if size == (image.Point{}) {
		first, err := readPicture(root, files[0])
		if err != nil {
			return nil, err
		}
		size = first.Rect.Size()
	}
	images := &Images{Height: size.Y, Width: size.X, Channels: 3, Labels: labels}
	if total := int64(len(files)) * int64(images.Size()); total > maxImageBytes {
		return nil, fmt.Errorf("%s has %d bytes of pixels, %w of %d", split, total, errTooLarge, int64(maxImageBytes))
	}
	images.pixels = make([]byte, len(files)*images.Size())

	var group errgroup.Group
	workers := runtime.GOMAXPROCS(0)
	for worker := range workers {
		group.Go(func() error {
			for i := worker; i < len(files); i += workers {
				picture, err := readPicture(root, files[i])
				if err != nil {
					return err
				}
				if found := picture.Rect.Size(); found != size {
					return fmt.Errorf("%s is %d×%d, but the first picture is %d×%d; resize them to one size", files[i], found.X, found.Y, size.X, size.Y)
				}
				for p := range size.X * size.Y {
					copy(images.pixels[i*images.Size()+3*p:], picture.Pix[4*p:][:3])
				}
			}
			return nil
		})
	}
	return images, group.Wait()
}

func readPicture(root fs.FS, name string) (*image.RGBA, error) {
	file, err := root.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	encoded, err := io.ReadAll(limit(file, maxFileBytes))
	if err != nil {
		return nil, readFailure(name, err)
	}
	config, _, err := image.DecodeConfig(bytes.NewReader(encoded))
	if err != nil {
		return nil, fmt.Errorf("%s is not a PNG or JPEG picture: %w", name, err)
	}
	if config.Width > maxImageSide || config.Height > maxImageSide {
		return nil, fmt.Errorf("%s is %d×%d, %w of %d pixels a side", name, config.Width, config.Height, errTooLarge, maxImageSide)
	}
	decoded, _, err := image.Decode(bytes.NewReader(encoded))
	if err != nil {
		return nil, readFailure(name, err)
	}
	picture := image.NewRGBA(image.Rect(0, 0, config.Width, config.Height))
	draw.Draw(picture, picture.Rect, decoded, decoded.Bounds().Min, draw.Src)
	return picture, nil
}
