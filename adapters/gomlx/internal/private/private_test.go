package private

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/support/exceptions"
)

func goBackend(t *testing.T, config string) compute.Backend {
	t.Helper()
	on, err := gobackend.New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(on.Finalize)
	return on
}

// want fails with the message of a panic, which names the field.
func want[T any](t *testing.T, name string, read func() T, value T) {
	t.Helper()
	var got T
	if err := exceptions.TryCatch[error](func() { got = read() }); err != nil {
		t.Error(err)
	} else if !reflect.DeepEqual(got, value) {
		t.Errorf("%s reads as %+v, want %+v", name, got, value)
	}
}

func TestAMovedFieldIsNamed(t *testing.T) {
	for message, read := range map[string]func(){
		"*optimizer.SGDConfig has no field gone":                   func() { at[bool](optimizer.StochasticGradientDescent(), "gone") },
		"useDecay of *optimizer.SGDConfig is a bool and not a int": func() { at[int](optimizer.StochasticGradientDescent(), "useDecay") },
	} {
		if err := exceptions.TryCatch[error](read); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("got the error %v, want one with %q", err, message)
		}
	}
}

func TestOptimizerSettings(t *testing.T) {
	for _, decays := range []bool{false, true} {
		want(t, "useDecay", func() bool { return Decays(optimizer.StochasticGradientDescent().WithDecay(decays)) }, decays)
	}
	for config, settings := range map[*optimizer.AdamConfig]*Adam{
		optimizer.Adam().Adamax(): {Scope: "S", Beta1: 0.1, Beta2: 0.2, Epsilon: 0.3, Adamax: true},
		optimizer.RMSProp():       {Scope: "S", Beta1: 0.1, Beta2: 0.2, Epsilon: 0.3, RMSProp: true},
	} {
		want(t, "Adam's config", func() *Adam { return AdamOf(config.Betas(0.1, 0.2).Epsilon(0.3).Scope("S").Done()) }, settings)
	}
	want(t, "Adam without its backoff", func() int { return AdamOf(WithoutBackoff(optimizer.Adam().WithBackoffSteps(3).Done())).Backoff }, 0)
	want(t, "SGD, as Adam,", func() *Adam { return AdamOf(optimizer.StochasticGradientDescent()) }, nil)
}

func TestTheBackendStaysBusyAndKeepsItsWayOfRunningOperations(t *testing.T) {
	for config, like := range map[string]string{"": "ops_parallel", "ops_sequential": "ops_sequential"} {
		on := goBackend(t, config)
		want(t, "NumLiveExecutions", func() int32 { KeepArena(on); return at[atomic.Int32](on, "NumLiveExecutions").Load() }, 1)
		want(t, "whether OpsExecutionType is "+like, func() bool {
			return field(on, "OpsExecutionType").Int() == field(goBackend(t, like), "OpsExecutionType").Int()
		}, true)
	}
}

// The tests of persample read every setting that it uses, and so name any that has moved.
func TestNodeSettings(t *testing.T) {
	g := graph.NewGraph(goBackend(t, ""), "settings")
	x := graph.Parameter(g, "x", shapes.Make(dtypes.Float32, 2, 3, 4))
	want(t, "Permutation", func() []int { return Setting[[]int](graph.TransposeAllAxes(x, 2, 0, 1), "Permutation") }, []int{2, 0, 1})
	want(t, "the operand X", func() bool { return HasOperand(graph.Neg(x), "X") }, true)
}

func TestNoOtherPackageUsesReflection(t *testing.T) {
	var checked int
	err := filepath.WalkDir("../..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") || filepath.Base(filepath.Dir(path)) == "private" {
			return err
		}
		var file *ast.File
		if file, err = parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly); err != nil {
			return err
		}
		checked++
		for _, imported := range file.Imports {
			if name := imported.Path.Value; name == `"reflect"` || name == `"unsafe"` {
				t.Errorf("%s imports %s", path, name)
			}
		}
		return nil
	})
	if err != nil || checked == 0 {
		t.Errorf("%d files were checked: %v", checked, err)
	}
}
