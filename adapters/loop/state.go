package loop

import (
	"bytes"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/estune/estune/pkg/reduce"
)

// Saved state is the magic text, a byte with the format, a gob, and the CRC-32 of all those.
const (
	stateMagic  = "estune loop state\n"
	stateFormat = 1
)

type saved[T reduce.Float] struct {
	// Type names T, as gob would round float64 weights to float32 without a word.
	Type  string
	Chain []byte
	Kept  kept[T]
	Batch reduce.Totals
}

func typeName[T reduce.Float]() string { return fmt.Sprintf("%T", T(0)) }

// Save returns all the Tuner's state, with an unfinished batch if there is one. Store it in one file with the weights
// and the optimizer's state, once the update of the latest Step has been made.
func (t *Tuner[T]) Save() ([]byte, error) {
	if t.addErr != nil {
		return nil, t.addErr
	}
	chainState, err := t.chain.Save()
	if err != nil {
		return nil, err
	}
	data := bytes.NewBuffer(append([]byte(stateMagic), stateFormat))
	if err := gob.NewEncoder(data).Encode(saved[T]{typeName[T](), chainState, t.kept, t.batch.Totals()}); err != nil {
		return nil, err
	}
	return binary.LittleEndian.AppendUint32(data.Bytes(), crc32.ChecksumIEEE(data.Bytes())), nil
}

// Restore loads what Save returned, into a Tuner with the same Options. After an error the state is as it was.
func (t *Tuner[T]) Restore(data []byte) error {
	s, err := decode[T](data)
	if err != nil {
		return err
	}
	var batch reduce.Batch[T]
	if err := batch.Restore(s.Batch); err != nil {
		return fmt.Errorf("the saved state is damaged: %w", err)
	}
	if err := t.chain.Restore(s.Chain); err != nil {
		return err
	}
	t.startBatch()
	t.kept = s.Kept
	return t.batch.Restore(s.Batch)
}

func decode[T reduce.Float](data []byte) (s saved[T], err error) {
	const header = len(stateMagic) + 1
	end := len(data) - crc32.Size
	switch n := min(len(data), len(stateMagic)); {
	case string(data[:n]) != stateMagic[:n]:
		return s, errors.New("this is not the saved state of a loop's Tuner")
	case end >= header && data[header-1] != stateFormat:
		return s, fmt.Errorf("the saved state has format %d, and this release reads format %d", data[header-1], stateFormat)
	case end < header || crc32.ChecksumIEEE(data[:end]) != binary.LittleEndian.Uint32(data[end:]):
		return s, errors.New("the saved state is damaged or cut off")
	}
	if err := gob.NewDecoder(bytes.NewReader(data[header:end])).Decode(&s); err != nil {
		return s, fmt.Errorf("the saved state is damaged: %w", err)
	}
	if s.Type != typeName[T]() {
		return s, fmt.Errorf("the state was saved for %s weights, and these are %s", s.Type, typeName[T]())
	}
	return s, nil
}
