package tensorboard

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/bits"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// Field numbers and constants of TensorFlow's event.proto, summary.proto and tensor.proto.
const (
	eventWallTime, eventStep, eventFileVersion, eventSummary, eventSessionLog = 1, 2, 3, 5, 7

	sessionLogStatus, statusStart                     = 1, 1
	summaryValue                                      = 1
	valueTag, valueSimple, valueTensor, valueMetadata = 1, 2, 8, 9
	metadataPluginData, pluginDataName                = 1, 1
	tensorType, tensorString, typeString              = 1, 8, 7
)

// encoder builds the records of an event file. Its other buffers are reused from one event to the next.
type encoder struct {
	records               []byte
	event, summary, value []byte
}

// begin writes the file's head. Its start mark makes TensorBoard drop the steps that a resumed run is about to repeat.
func (e *encoder) begin(time float64, firstStep int64) {
	e.record(time, 0, eventFileVersion, []byte("brain.Event:2"))
	e.record(time, firstStep, eventSessionLog, appendVarint(nil, sessionLogStatus, statusStart))
}

// values writes one event for each step's values.
func (e *encoder) values(values []value) {
	for i := range values {
		v := &values[i]
		e.summary = appendBytes(e.summary, summaryValue, e.encodeValue(v))
		if i+1 == len(values) || values[i+1].step != v.step {
			e.record(v.time, v.step, eventSummary, e.summary)
			e.summary = e.summary[:0]
		}
	}
}

func (e *encoder) encodeValue(v *value) []byte {
	name := strings.ToValidUTF8(v.name, "?")
	b := protowire.AppendTag(e.value[:0], valueTag, protowire.BytesType)
	b = append(append(protowire.AppendVarint(b, uint64(len(v.group)+len(name))), v.group...), name...)
	if v.text == "" {
		b = protowire.AppendFixed32(protowire.AppendTag(b, valueSimple, protowire.Fixed32Type), math.Float32bits(float32(v.number)))
	} else {
		// TensorBoard renders text as Markdown, in which an indented block stays as it is.
		text := "    " + indentLines(strings.ToValidUTF8(v.text, "?"))
		b = appendBytes(b, valueTensor, appendBytes(appendVarint(nil, tensorType, typeString), tensorString, []byte(text)))
		b = appendBytes(b, valueMetadata, appendBytes(nil, metadataPluginData, appendBytes(nil, pluginDataName, []byte("text"))))
	}
	e.value = b
	return b
}

var indentLines = strings.NewReplacer("\r\n", "\n    ", "\n", "\n    ", "\r", "\n    ").Replace

// record appends an event as a TFRecord: its length and then itself, each followed by a checksum.
func (e *encoder) record(time float64, step int64, field protowire.Number, content []byte) {
	e.event = protowire.AppendFixed64(protowire.AppendTag(e.event[:0], eventWallTime, protowire.Fixed64Type), math.Float64bits(time))
	e.event = appendBytes(appendVarint(e.event, eventStep, uint64(step)), field, content)

	start := len(e.records)
	e.records = binary.LittleEndian.AppendUint64(e.records, uint64(len(e.event)))
	e.records = binary.LittleEndian.AppendUint32(e.records, maskedChecksum(e.records[start:]))
	e.records = binary.LittleEndian.AppendUint32(append(e.records, e.event...), maskedChecksum(e.event))
}

func maskedChecksum(data []byte) uint32 {
	return bits.RotateLeft32(crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)), -15) + 0xa282ead8
}

func appendBytes(b []byte, field protowire.Number, content []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(b, field, protowire.BytesType), content)
}

func appendVarint(b []byte, field protowire.Number, n uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), n)
}
