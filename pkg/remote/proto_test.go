package remote

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/settings"
)

var update = flag.Bool("update", false, "add the fields that it lacks to plugin.proto")

var protoTypes = map[reflect.Type]string{
	reflect.TypeFor[float64](): "double", reflect.TypeFor[chain.Value](): "optional double", reflect.TypeFor[bool](): "bool",
	reflect.TypeFor[int](): "int64", reflect.TypeFor[int64](): "int64", reflect.TypeFor[string](): "string",
}

// A new field takes the next number, and none that has one is moved, so older plugins read what they always did.
func TestProtoHasEveryField(t *testing.T) {
	const path = "protocol/plugin.proto"
	source := string(must(os.ReadFile(path)))
	for _, value := range []any{chain.Observation{}, chain.Probe{}, chain.Optimizer{}, chain.NoiseSample{}, chain.Decision{}} {
		goType := reflect.TypeOf(value)
		for field := range goType.Fields() {
			message := regexp.MustCompile(`message ` + goType.Name() + ` \{[^}]*`).FindString(source)
			name := settings.Name(field)
			if name == "" || field.Type == reflect.TypeFor[chain.Raw]() || strings.Contains(message, " "+name+" = ") {
				continue
			}
			line := fmt.Sprintf("  %s %s = %d;\n", protoTypes[field.Type], name, strings.Count(message, ";")+1)
			if source = strings.Replace(source, message, message+line, 1); protoTypes[field.Type] == "" {
				t.Fatalf("%s.%s is a %s; add it to %s by hand", goType, field.Name, field.Type, path)
			} else if !*update {
				t.Errorf("the message %s lacks this line, which `go generate ./pkg/remote/protocol` adds:\n%s", goType.Name(), line)
			}
		}
	}
	if *update {
		if err := os.WriteFile(path, []byte(source), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}
