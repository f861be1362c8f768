package data

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"image"
	"image/color"
	"image/png"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gomlx/gomlx/core/tensors"
	"golang.org/x/text/encoding/unicode"
)

type files map[string][]byte

func (f files) write(t *testing.T) string {
	root := t.TempDir()
	for name, content := range f {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, content, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func (f files) tar() []byte {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	for _, name := range slices.Sorted(maps.Keys(f)) {
		_ = archive.WriteHeader(&tar.Header{Name: name, Size: int64(len(f[name])), Mode: 0o644})
		_, _ = archive.Write(f[name])
	}
	archive.Close()
	return out.Bytes()
}

func zipped(content []byte) []byte {
	var out bytes.Buffer
	zipper := gzip.NewWriter(&out)
	_, _ = zipper.Write(content)
	zipper.Close()
	return out.Bytes()
}

// records returns n random CIFAR-100 records, whose labels count up from 0.
func records(n int) []byte {
	content := make([]byte, n*cifarRecord)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(content)
	for i := range n {
		content[i*cifarRecord+1] = byte(i)
	}
	return content
}

func picture(side int, record []byte) []byte {
	img := image.NewRGBA(image.Rect(0, 0, side, side))
	for p := range side * side {
		img.Set(p%side, p/side, color.RGBA{record[2+p], record[2+cifarPlane+p], record[2+2*cifarPlane+p], 255})
	}
	var out bytes.Buffer
	_ = png.Encode(&out, img)
	return out.Bytes()
}

func mustOpen(t *testing.T, source string) *Set {
	t.Helper()
	set, err := Open(t.Context(), source, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func TestFashionSampleIsBalancedAndNormalised(t *testing.T) {
	set := mustOpen(t, SampleImages)
	images := set.Train.(*Images)
	var counts [10]int
	for _, label := range images.Labels {
		counts[label]++
	}
	if set.Classes != 10 || set.Test.Len() != 1000 || slices.Min(counts[:]) != 400 || slices.Max(counts[:]) != 400 {
		t.Errorf("%d classes, %d test pictures, counts %v", set.Classes, set.Test.Len(), counts)
	}
	var mean, square float64
	inputs := images.Inputs()
	for _, x := range inputs {
		mean, square = mean+float64(x)/float64(len(inputs)), square+float64(x*x)/float64(len(inputs))
	}
	if math.Abs(mean) > 1e-5 || math.Abs(square-1) > 1e-5 {
		t.Errorf("mean %g, mean square %g", mean, square)
	}
}

func TestEveryLayoutOfCIFARGivesTheSamePictures(t *testing.T) {
	splits := map[string][]byte{"train": records(4), "test": records(3)}
	binary, folders := files{}, files{"train/.DS_Store": {1}, "train/0/Thumbs.db": {1}, "train/.ipynb_checkpoints/x": {1}}
	for split, content := range splits {
		binary[cifarFolder+"/"+split+".bin"] = content
		for i := range len(content) / cifarRecord {
			folders[split+"/"+strconv.Itoa(i)+"/a.PNG"] = picture(cifarSide, content[i*cifarRecord:])
		}
	}
	want := mustOpen(t, folders.write(t))
	for _, source := range []string{
		filepath.Join(files{"c.tar.gz": zipped(binary.tar())}.write(t), "c.tar.gz"),
		binary.write(t),
		filepath.Join(binary.write(t), cifarFolder),
	} {
		got := mustOpen(t, source)
		if got.Train.Checksum() != want.Train.Checksum() || got.Test.Checksum() != want.Test.Checksum() {
			t.Errorf("%s differs from the class folders", source)
		}
		if !got.Train.(*Images).Augmented || got.Test.(*Images).Augmented {
			t.Errorf("%s: only the training split is augmented", source)
		}
	}
}

func TestViewsAreEveryCropAndFlip(t *testing.T) {
	images := mustOpen(t, files{"train.bin": records(2), "test.bin": records(1)}.write(t)).Train.(*Images)
	plain := images.Inputs()[images.Size():]
	seen := map[crop]bool{}
	for view := range uint64(2 * 9 * 9) {
		c := cropOf(view)
		seen[c] = max(c.down, -c.down, c.right, -c.right) <= cropMargin
		for i, got := range tensors.MustCopyFlatData[float32](images.Batch([]int{1}, []uint64{view}).Inputs[0]) {
			y, x, want := i/3/cifarSide, i/3%cifarSide, float32(0)
			if c.flip {
				x = cifarSide - 1 - x
			}
			if y, x = y+c.down, x+c.right; min(y, x) >= 0 && max(y, x) < cifarSide {
				want = plain[(y*cifarSide+x)*3+i%3]
			}
			if got != want {
				t.Fatalf("%+v: value %d is %g, want %g", c, i, got, want)
			}
		}
	}
	if len(seen) != 2*9*9 || slices.Contains(slices.Collect(maps.Values(seen)), false) {
		t.Errorf("the views are %v", seen)
	}
}

func TestTextAsPeopleSaveIt(t *testing.T) {
	clean := strings.Repeat("A café,\nand a line.\n", 60)
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	read := func(text string) *Set {
		return mustOpen(t, filepath.Join(files{"t.txt": []byte(text)}.write(t), "t.txt"))
	}
	want := read(clean)
	for name, text := range map[string]string{
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":           strings.ReplaceAll(clean, "\n", "\r"),
		"decomposed":   strings.ReplaceAll(clean, "é", "e\u0301"),
		"blank lines":  clean + "\n \n",
		"UTF-16":       utf16,
	} {
		if got := read(text); got.Classes != want.Classes || got.Train.Checksum() != want.Train.Checksum() {
			t.Errorf("%s reads differently", name)
		}
	}
}

func TestTextLabelsAreTheNextCharacters(t *testing.T) {
	text := &Text{Tokens: []int32{0, 1, 2, 3, 4, 5, 6, 7}, Context: 3}
	batch := text.Batch([]int{0, text.Len() - 1}, []uint64{2, 2})
	inputs, labels := tensors.MustCopyFlatData[int32](batch.Inputs[0]), tensors.MustCopyFlatData[int32](batch.Labels[0])
	if !slices.Equal(inputs, []int32{2, 3, 4, 4, 5, 6}) || !slices.Equal(labels, []int32{3, 4, 5, 5, 6, 7}) {
		t.Errorf("inputs %v, labels %v", inputs, labels)
	}
}

func TestBadDataNamesItsCause(t *testing.T) {
	archive := zipped(files{"train.bin": records(4), "test.bin": records(2)}.tar())
	damaged := slices.Clone(archive)
	damaged[len(damaged)/2]++
	small, idxHeader := picture(8, records(1)), []byte{0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 2, 0, 0, 0, 2}
	for _, c := range []struct {
		source string
		files  files
		want   string
	}{
		{"absent", nil, "no such file or folder"},
		{".", files{"notes.txt": nil}, "the folder has no train.bin"},
		{"c.tgz", files{"c.tgz": archive[:len(archive)/2]}, "cut off"},
		{"c.tgz", files{"c.tgz": archive[:len(archive)-4]}, "cut off"},
		{"c.tgz", files{"c.tgz": nil}, "cut off"},
		{"c.tgz", files{"c.tgz": damaged}, "checksum"},
		{"c.tgz", files{"c.tgz": zipped(files{"cifar-100-python/train": {1}}.tar())}, "binary version"},
		{"c.tgz", files{"c.tgz": zipped(files{"zeros": make([]byte, 16<<20)}.tar())}, "expands past the limit"},
		{".", files{"train.bin": records(2)[:5000], "test.bin": records(1)}, "train.bin: it is cut off"},
		{".", files{"train.bin": records(101), "test.bin": records(1)}, "record 101 has the label 100"},
		{".", files{trainImagesFile: append(idxHeader, 1, 2, 3)}, "cut off"},
		{".", files{trainImagesFile: append(idxHeader[:4:4], bytes.Repeat([]byte{0x7f}, 12)...)}, "past the limit"},
		{".", files{"train/a/1.png": small, "train/b/1.png": picture(9, records(1))}, "train/b/1.png is 9×9"},
		{".", files{"train/a/1.png": small, "train/b/1.png": small[:len(small)/2]}, "train/b/1.png: png: invalid format"},
		{".", files{"train/a/1.png": small, "train/b/1.png": small, "test/c/1.png": small}, `class "c"`},
		{"t.txt", files{"t.txt": []byte("short")}, "needs at least"},
		{"t.txt", files{"t.txt": bytes.Repeat([]byte("caf\xe9 "), 200)}, "save a text as UTF-8"},
	} {
		_, err := Open(t.Context(), filepath.Join(c.files.write(t), c.source), io.Discard)
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestAnArchiveWritesNothing(t *testing.T) {
	archive := files{"../outside": {1}, "../train.bin": records(2), "test.bin": records(1)}
	root := files{"inner/c.tar.gz": zipped(archive.tar())}.write(t)
	t.Chdir(filepath.Join(root, "inner"))
	mustOpen(t, "c.tar.gz")
	above, _ := os.ReadDir("..")
	beside, _ := os.ReadDir(".")
	if len(above) != 1 || len(beside) != 1 {
		t.Errorf("found %v and %v", above, beside)
	}
}

// useAll fails or panics if a set that was accepted cannot be trained on.
func useAll(t *testing.T, set *Set) {
	for _, split := range []Samples{set.Train, set.Test} {
		batch := split.Batch([]int{0, split.Len() - 1}, []uint64{7, math.MaxUint64})
		if labels := tensors.MustCopyFlatData[int32](batch.Labels[0]); int(slices.Max(labels)) >= set.Classes {
			t.Errorf("labels %v of %d classes", labels, set.Classes)
		}
	}
}

func FuzzArchive(f *testing.F) {
	f.Add(files{"train.bin": records(1), "test.bin": records(1)}.tar())
	f.Fuzz(func(t *testing.T, content []byte) {
		if set, err := readCIFARArchive("", bytes.NewReader(content)); err == nil {
			useAll(t, set)
		}
	})
}

func FuzzText(f *testing.F) {
	f.Add(bytes.Repeat([]byte("é a\r\n"), 170))
	f.Fuzz(func(t *testing.T, content []byte) {
		if set, err := readText("", bytes.NewReader(content)); err == nil {
			useAll(t, set)
		}
	})
}

func FuzzIDX(f *testing.F) {
	f.Add([]byte{0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 2, 5, 6})
	f.Fuzz(func(t *testing.T, content []byte) {
		if dims, values, err := parseIDX(bytes.NewReader(content), 3); err == nil && dims[0]*dims[1]*dims[2] != len(values) {
			t.Errorf("%d values for %v", len(values), dims)
		}
	})
}

func BenchmarkAugmentedBatch(b *testing.B) {
	images, _ := parseCIFAR(bytes.NewReader(records(100)), 100*cifarRecord)
	samples := newImageSet("", images, images, cifarClasses).Train
	images.Augmented = true
	indices, views := make([]int, 128), make([]uint64, 128)
	for j := range indices {
		indices[j], views[j] = j%100, uint64(j)
	}
	for b.Loop() {
		_ = samples.Batch(indices, views).Finalize()
	}
}
