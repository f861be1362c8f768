package remote

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/estune/estune/pkg/remote/protocol"
)

const float64Size = 8

// gradEncoder cuts per-sample gradients into requests, in one chunk's memory.
type gradEncoder struct{ buffer []byte }

// encode passes each full chunk to send, and returns the last request, which has room for the input.
func (e *gradEncoder) encode(rows [][]float64, send func(*protocol.StepRequest) error) (*protocol.StepRequest, error) {
	request := &protocol.StepRequest{}
	for _, row := range rows {
		request.SampleGradLengths = append(request.SampleGradLengths, uint64(len(row)))
	}
	if len(rows) > 0 && e.buffer == nil {
		e.buffer = make([]byte, chunkSize)
	}
	used := 0
	for _, row := range rows {
		for len(row) > 0 {
			if used == chunkSize {
				request.SampleGrads = e.buffer
				if err := send(request); err != nil {
					return nil, err
				}
				request, used = &protocol.StepRequest{}, 0
			}
			n := min(len(row), (chunkSize-used)/float64Size)
			for i, x := range row[:n] {
				binary.LittleEndian.PutUint64(e.buffer[used+i*float64Size:], math.Float64bits(x))
			}
			row, used = row[n:], used+n*float64Size
		}
	}
	request.SampleGrads = e.buffer[:used]
	return request, nil
}

// gradDecoder joins the chunks of one step.
type gradDecoder struct {
	lengths []uint64
	values  []float64
}

func (d *gradDecoder) add(request *protocol.StepRequest) {
	d.lengths = append(d.lengths, request.SampleGradLengths...)
	var total uint64
	for _, n := range request.SampleGradLengths {
		total += n
	}
	d.values = slices.Grow(d.values, int(total)) // Growing chunk by chunk would double the peak memory.
	data, start := request.SampleGrads, len(d.values)
	n := len(data) / float64Size
	d.values = slices.Grow(d.values, n)[:start+n]
	for i := range n {
		d.values[start+i] = math.Float64frombits(binary.LittleEndian.Uint64(data[i*float64Size:]))
	}
}

// take returns the rows so far, which are valid until the next add.
func (d *gradDecoder) take() (rows [][]float64, err error) {
	values, lengths := d.values, d.lengths
	d.values, d.lengths = values[:0], lengths[:0]
	for _, n := range lengths {
		if n > uint64(len(values)) {
			return nil, errors.New("the per-sample gradients were cut off")
		}
		rows, values = append(rows, values[:n:n]), values[n:]
	}
	return rows, nil
}
