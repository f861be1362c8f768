package run

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/metric"

	"github.com/estune/estune/pkg/sampler"
)

// A checkpoint is a ZIP file without compression: a manifest in JSON, and each variable's little-endian values.
const (
	checkpointFormat = 1
	manifestEntry    = "manifest.json"
	variablesEntry   = "variables"
)

// checkpoint is all of a run. The one written before the first step has no variables.
type checkpoint struct {
	Format       int           `json:"format"`
	Settings     Settings      `json:"settings"`
	DataChecksum string        `json:"data_checksum"`
	Position     position      `json:"position"`
	Sampler      sampler.State `json:"sampler"`
	// LogBytes is the size of the log, all of which is on the disk.
	LogBytes int64 `json:"log_bytes"`
	// Trainer holds the state of the chain and its plugins.
	Trainer json.RawMessage `json:"trainer,omitempty"`
	// Variables hold the weights, the optimizer's state and the model's random state.
	Variables []variable `json:"variables"`
}

type variable struct {
	Path       string `json:"path"`
	DType      string `json:"dtype"`
	Dimensions []int  `json:"dimensions"`
	Trainable  bool   `json:"trainable"`

	value *tensors.Tensor
}

// variablesOf shares the store's tensors. It leaves out variables that no graph has given a value yet, and gomlx's
// metrics, which a run does not read and whose names are new in every process.
func variablesOf(store *model.Store) (variables []variable) {
	for v := range store.IterVariables() {
		if v.HasValue() && !strings.HasPrefix(v.Path(), "/"+metric.Scope+"/") {
			value := v.MustValue()
			variables = append(variables, variable{v.Path(), value.DType().String(), value.Shape().Dimensions, v.Trainable, value})
		}
	}
	return variables
}

func (c *checkpoint) fill(store *model.Store) error {
	for _, saved := range c.Variables {
		v, err := store.CreateVariable(saved.Path, saved.value)
		if err != nil {
			return err
		}
		v.SetTrainable(saved.Trainable)
	}
	return nil
}

func (c *checkpoint) encode(w io.Writer) error {
	archive := zip.NewWriter(w)
	add := func(name string, content []byte) error {
		entry, err := archive.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store})
		if err == nil {
			_, err = entry.Write(content)
		}
		return err
	}
	manifest, err := json.Marshal(c)
	if err == nil {
		err = add(manifestEntry, manifest)
	}
	for _, v := range c.Variables {
		if err != nil {
			return err
		}
		readErr := v.value.ConstBytes(func(values []byte) { err = add(variablesEntry+v.Path, values) })
		err = errors.Join(readErr, err)
	}
	if err != nil {
		return err
	}
	return archive.Close()
}

var errLaterFormat = errors.New("use a later estune")

func decodeCheckpoint(r io.ReaderAt, size int64) (*checkpoint, error) {
	archive, err := zip.NewReader(r, size)
	if err != nil {
		return nil, err
	}
	// Nothing is compressed, so the entries cannot hold more than the file does.
	left := size
	read := func(name string) ([]byte, error) {
		entry, err := archive.Open(name)
		if err != nil {
			return nil, fmt.Errorf("entry %s: %v", name, err) //nolint:errorlint // a missing entry is not a missing file
		}
		defer entry.Close()
		content, err := io.ReadAll(io.LimitReader(entry, left+1))
		if left -= int64(len(content)); left < 0 {
			return nil, errors.New("its entries are larger than the file")
		}
		return content, err
	}
	manifest, err := read(manifestEntry)
	if err != nil {
		return nil, err
	}
	var c checkpoint
	err = json.Unmarshal(manifest, &c)
	switch {
	case c.Format > checkpointFormat:
		return nil, fmt.Errorf("it has format %d, and this release reads up to format %d; %w", c.Format, checkpointFormat, errLaterFormat)
	case err != nil:
		return nil, err
	case c.Format < 1 || c.LogBytes < 0 || c.Settings.Steps < 1:
		return nil, errors.New("its manifest is incomplete")
	}
	for i := range c.Variables {
		v := &c.Variables[i]
		values, err := read(variablesEntry + v.Path)
		if err == nil {
			err = v.decode(values)
		}
		if err != nil {
			return nil, fmt.Errorf("variable %s: %w", v.Path, err)
		}
	}
	// Both lengths are kept, of which the user gave one at most.
	given := c.Settings
	given.Epochs = 0
	return &c, given.Validate()
}

func (v *variable) decode(values []byte) error {
	dtype, err := dtypes.DTypeString(v.DType)
	if err != nil || !dtype.IsFloat() && !dtype.IsInt() || !dtype.IsSupported() || dtype.IsPacked() {
		return fmt.Errorf("its type %q is unknown", v.DType)
	}
	size := float64(dtype.Size())
	for _, dim := range v.Dimensions {
		size *= float64(max(dim, 0))
	}
	if size == 0 || size != float64(len(values)) {
		return fmt.Errorf("its %d bytes do not fit its shape %v", len(values), v.Dimensions)
	}
	v.value = tensors.FromShape(shapes.Make(dtype, v.Dimensions...))
	return v.value.MutableBytes(func(flat []byte) { copy(flat, values) })
}

func readCheckpoint(path string) (*checkpoint, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	c, err := decodeCheckpoint(file, info.Size())
	switch {
	case errors.Is(err, errLaterFormat):
		return nil, fmt.Errorf("%s: %w", path, err)
	case err != nil:
		return nil, fmt.Errorf("%s is %w: %w", path, errDamaged, err)
	}
	return c, nil
}

var errDamaged = errors.New("damaged or cut off")

// loadCheckpoint returns the folder's latest checkpoint that is whole, or nil if it never had one.
func (f *Folder) loadCheckpoint(warn func(string)) (*checkpoint, error) {
	latest, err := readCheckpoint(f.File(checkpointFile))
	damaged := errors.Is(err, errDamaged)
	if !damaged && !errors.Is(err, fs.ErrNotExist) {
		return latest, err
	}
	previous, previousErr := readCheckpoint(f.File(previousFile))
	switch missing := errors.Is(previousErr, fs.ErrNotExist); {
	case missing && damaged:
		return nil, err
	case missing:
		return nil, nil
	case previousErr != nil:
		return nil, errors.Join(err, previousErr)
	case damaged:
		warn(fmt.Sprintf("%v; going on from %s", err, previousFile))
		// The next save must not put it in the place of the good one.
		return previous, os.Rename(f.File(checkpointFile), f.File(checkpointFile+".damaged"))
	}
	return previous, nil
}

func (f *Folder) saveCheckpoint(c *checkpoint) error {
	c.Format = checkpointFormat
	return f.replace(checkpointFile, previousFile, c.encode)
}
