package pipecmd_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/estune/estune/adapters/pipe"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/pipecmd"
)

const childRole = "ESTUNE_PIPE_BENCH_CHILD"

func TestMain(m *testing.M) {
	switch role := os.Getenv(childRole); role {
	case "":
		os.Exit(m.Run())
	case "empty":
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			os.Stdout.WriteString("{}\n")
		}
	default:
		cmd := pipecmd.New()
		cmd.SetArgs([]string{fmt.Sprint("--terse=", role == "terse")})
		if err := cmd.Execute(); err != nil {
			panic(err)
		}
	}
}

// typicalLines are steps as an adapter writes them, with a probe in every fiftieth.
func typicalLines() (lines [][]byte) {
	for k := range 1000 {
		x, probe := 1+1/float64(k+3), ""
		if k%50 == 0 {
			probe = fmt.Sprintf(`,"probe":{"curvature":%g,"step_norm_sq":%g,"cross":%g,"difference_sq":%g}`, x, x/3, x/7, x)
		}
		lines = append(lines, fmt.Appendf(nil, `{"batch_size":128,"loss":%g,"grad_norm_sq":%g,"own_step_size":0.001,"budget":1280000000%s}`+"\n", x, x/3, probe))
	}
	return lines
}

// startChild returns a function that times one call to the test binary in the given role.
func startChild(b *testing.B, role string) func([]byte) time.Duration {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), childRole+"="+role)
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _, _ = in.Close(), cmd.Wait() })
	replies := bufio.NewReader(out)
	return func(line []byte) time.Duration {
		start := time.Now()
		_, _ = in.Write(line)
		reply, err := replies.ReadSlice('\n')
		elapsed := time.Since(start)
		if err != nil || strings.HasPrefix(string(reply), `{"error"`) {
			b.Fatalf("%s %v", reply, err)
		}
		return elapsed
	}
}

// BenchmarkRoundTrip compares the median step through a child process with an empty call to one.
func BenchmarkRoundTrip(b *testing.B) {
	roles, lines := []string{"empty", "terse", "full"}, typicalLines()
	calls, times := map[string]func([]byte) time.Duration{}, map[string][]time.Duration{}
	for _, role := range roles {
		calls[role] = startChild(b, role)
	}
	for b.Loop() {
		for _, role := range roles {
			for _, line := range lines {
				if role == "empty" {
					line = []byte("{}\n")
				}
				times[role] = append(times[role], calls[role](line))
			}
		}
	}
	median := func(role string) float64 {
		return float64(slices.Sorted(slices.Values(times[role]))[len(times[role])/2])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median("empty"), "empty-ns")
	b.ReportMetric(median("terse")/median("empty"), "terse/empty")
	b.ReportMetric(median("full")/median("empty"), "full/empty")
}

// BenchmarkServe is the server's own time for a thousand steps.
func BenchmarkServe(b *testing.B) {
	c, err := recipe.New(recipe.Options{})
	if err != nil {
		b.Fatal(err)
	}
	server, text := pipe.NewServer(c, pipe.Options{Terse: true}), string(slices.Concat(typicalLines()...))
	b.ReportAllocs()
	for b.Loop() {
		if err := server.Serve(strings.NewReader(text), io.Discard); err != nil {
			b.Fatal(err)
		}
	}
}
