package remote

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

// leaves calls visit for each exported field that holds one value. A field of a new kind fails the test.
func leaves(t *testing.T, path string, v reflect.Value, visit func(path string, set func(n int))) {
	switch target := v.Addr().Interface().(type) {
	case *chain.Value:
		visit(path, func(n int) { *target = chain.Known(float64(n - 1)) }) // Known zero comes first.
		return
	case *chain.Raw: // The chain clears it.
		return
	case *chain.Board:
		visit(path, func(n int) {
			target.Put(chain.Reading{Signal: gradDigest, Label: "text"})
			target.Put(chain.Reading{Signal: stepCount, Number: chain.Known(float64(n - 1))})
		})
		return
	case *[]chain.Signal:
		visit(path, func(n int) { *target = []chain.Signal{chain.NewNumber(fmt.Sprint("n", n)), gradDigest} })
		return
	case *[][]float64:
		visit(path, func(n int) { *target = [][]float64{{float64(n), 0.1}, {-2}} })
		return
	}
	switch {
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				leaves(t, path+"."+field.Name, value, visit)
			}
		}
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		leaves(t, path, v.Index(0), visit)
	case v.Kind() == reflect.Bool:
		visit(path, func(int) { v.SetBool(true) })
	case v.Kind() == reflect.String:
		visit(path, func(n int) { v.SetString(fmt.Sprint("text ", n)) })
	case v.CanFloat():
		visit(path, func(n int) { v.SetFloat(float64(n) / 3) })
	case v.CanInt():
		visit(path, func(n int) { v.SetInt(int64(n)) })
	case v.CanUint():
		visit(path, func(n int) { v.SetUint(uint64(n)) })
	default:
		t.Fatalf("%s is a %s, which the wire and this test must learn", path, v.Type())
	}
}

// survives sets each field of a T alone, and then all together, and expects each to come back from the wire.
func survives[T any](t *testing.T, cross func(*T) *T) {
	var paths []string
	leaves(t, "", reflect.ValueOf(new(T)).Elem(), func(path string, _ func(int)) { paths = append(paths, path) })
	for _, only := range append(paths, "all") {
		sent, n := new(T), 0
		leaves(t, "", reflect.ValueOf(sent).Elem(), func(path string, set func(int)) {
			if only == path || only == "all" {
				n++
				set(n)
			}
		})
		if got := cross(sent); !reflect.DeepEqual(got, sent) {
			t.Errorf("the wire changes %T%s; add it to plugin.proto\n got %+v\nwant %+v", *sent, only, got, sent)
		}
	}
}

func transmit[M proto.Message](m M) M {
	received := m.ProtoReflect().New().Interface()
	if err := proto.Unmarshal(must(proto.Marshal(m)), received); err != nil {
		panic(err)
	}
	return received.(M)
}

func TestWireCarriesEveryField(t *testing.T) {
	survives(t, func(in *chain.Input) *chain.Input {
		request := must((&gradEncoder{}).encode(in.Observation.SampleGrads, nil))
		request.Input = encodeInput(in, &chain.Spec{Role: chain.Sink})
		request = transmit(request)
		var grads gradDecoder
		grads.add(request)
		got := decodeInput(request.Input)
		got.Observation.SampleGrads = must(grads.take())
		return got
	})
	survives(t, func(out *chain.Output) *chain.Output {
		out.Set(stepCount, 0)
		out.SetValue(stepCount, chain.Value{})
		out.SetLabel(gradDigest, "text")
		out.SetLabel(gradDigest, "")
		got := &chain.Output{}
		decodeOutput(transmit(encodeOutput(out)), got)
		return got
	})
	survives(t, func(spec *chain.Spec) *chain.Spec { return mirror[*chain.Spec](transmit(mirror[*protocol.Spec](spec))) })
}

func TestProtocolNamesEveryMeasurement(t *testing.T) {
	for bit, name := range (^chain.Measure(0)).Names() {
		if got := protocol.Measure_value["MEASURE_"+strings.ToUpper(name)]; got != 1<<bit {
			t.Errorf("plugin.proto gives %q the value %d; want %d", name, got, 1<<bit)
		}
	}
}

func TestSignalsAreThoseDeclaredAndKnownAtEachStep(t *testing.T) {
	spec := &chain.Spec{Role: chain.Monitor, Uses: []chain.Signal{stepCount, gradDigest}}
	number, label := chain.Reading{Signal: stepCount, Number: chain.Known(2)}, chain.Reading{Signal: gradDigest, Label: "a"}
	for _, want := range [][]chain.Reading{{label}, {number, label}, {label, number}, {number}, nil} {
		var in chain.Input
		in.Signals.Put(chain.Reading{Signal: chain.NewNumber("undeclared"), Number: chain.Known(1)})
		for _, r := range want {
			in.Signals.Put(r)
		}
		if got := slices.Collect(decodeInput(transmit(encodeInput(&in, spec))).Signals.All()); !slices.Equal(got, want) {
			t.Errorf("got %v; want %v", got, want)
		}
	}
}
