package run

import (
	"archive/zip"
	"bytes"
	"context"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/sampler"
)

func TestAnInterruptedRunEndsAsAnUnbrokenOne(t *testing.T) {
	pictures := tinyData(t, 1)
	for _, s := range []Settings{
		{Model: mlp, Width: 8, Data: pictures, Optimizer: sgd, Sampler: sampler.Independent, Steps: 300},
		{Model: cnn, Width: 2, Data: pictures, Optimizer: adamw, Sampler: sampler.Replacement, Steps: 300},
		{Model: resnet18, Width: 1, Data: pictures, Optimizer: momentum, Steps: 40},
	} {
		s.Batch = 4
		unbroken, broken := t.TempDir(), t.TempDir()
		mustTrain(t, Options{Settings: s, Out: unbroken})
		interruptAt(t, 0, Options{Settings: s, Out: broken})
		// Late steps fall inside a batch that has grown.
		for _, step := range []int{1, s.Steps / 3, s.Steps - 6, s.Steps - 5, s.Steps} {
			interruptAt(t, step, Options{Out: broken, Resume: true})
		}
		for range 2 {
			mustTrain(t, Options{Settings: s, Out: broken, Resume: true})
			wantSameEnd(t, broken, unbroken)
		}
	}
}

func snapshot(t *testing.T, folder string) (all string) {
	entries, err := os.ReadDir(folder)
	check(t, err)
	for _, entry := range entries {
		all += entry.Name() + readFile(t, folder, entry.Name())
	}
	return all
}

func TestARefusedStartDestroysNothing(t *testing.T) {
	s, out := tinySettings(t), t.TempDir()
	interruptAt(t, 20, Options{Settings: s, Out: out})
	before := snapshot(t, out)
	for want, o := range map[string]Options{
		"already holds a run":           {Settings: s},
		"started with --batch 4":        {Resume: true, Settings: Settings{Batch: 8}},
		"started with --seed 1":         {Resume: true, Settings: Settings{Seed: new(int64(0))}},
		"started without --fixed-batch": {Resume: true, Settings: Settings{FixedBatch: true}},
		"not the data":                  {Resume: true, Settings: Settings{Data: tinyData(t, 2)}},
	} {
		o.Out = out
		_, err := Train(t.Context(), o)
		wantError(t, err, want)
	}
	if snapshot(t, out) != before {
		t.Error("the folder has changed")
	}
	// The same data may have moved.
	mustTrain(t, Options{Out: out, Resume: true, Settings: Settings{Data: tinyData(t, 1)}})
}

func TestALogWithoutACheckpointIsKept(t *testing.T) {
	out := t.TempDir()
	check(t, os.WriteFile(filepath.Join(out, LogFile), []byte("precious\n"), 0o644))
	_, err := Train(t.Context(), Options{Settings: tinySettings(t), Out: out, Resume: true})
	wantError(t, err, "no checkpoint")
	if readFile(t, out, LogFile) != "precious\n" {
		t.Error("the log has changed")
	}
}

func TestASecondRunInTheFolderIsRefused(t *testing.T) {
	s, out, unbroken := tinySettings(t), t.TempDir(), t.TempDir()
	mustTrain(t, Options{Settings: s, Out: out, Observe: func(ctx context.Context, m Moment) error {
		if m.Step == 10 || m.Step == 11 {
			_, err := Train(ctx, Options{Settings: s, Out: out, Resume: m.Step == 10})
			wantError(t, err, "another run is writing")
		}
		return nil
	}})
	mustTrain(t, Options{Settings: s, Out: unbroken})
	wantSameEnd(t, out, unbroken)
}

func TestDefaultFoldersNeverCollideAndTheLatestIsResumed(t *testing.T) {
	t.Chdir(t.TempDir())
	s := tinySettings(t)
	first := mustTrain(t, Options{Settings: s})
	interruptAt(t, 20, Options{Settings: s})
	second := mustTrain(t, Options{Resume: true})
	if first.Folder != filepath.Join("runs", "001") || second.Folder != filepath.Join("runs", "002") {
		t.Errorf("the folders are %s and %s", first.Folder, second.Folder)
	}
	wantSameEnd(t, second.Folder, first.Folder)
}

func TestThePreviousCheckpointSurvivesADamagedOne(t *testing.T) {
	s, unbroken := tinySettings(t), t.TempDir()
	mustTrain(t, Options{Settings: s, Out: unbroken})
	for _, damage := range []func(string) string{
		func(content string) string { return content[:len(content)/2] },
		func(content string) string { return strings.Replace(content, `"step":30`, `"step":31`, 1) },
	} {
		out := t.TempDir()
		interruptAt(t, 20, Options{Settings: s, Out: out})
		interruptAt(t, 30, Options{Out: out, Resume: true})
		check(t, os.WriteFile(filepath.Join(out, checkpointFile), []byte(damage(readFile(t, out, checkpointFile))), 0o644))
		var progress bytes.Buffer
		mustTrain(t, Options{Out: out, Resume: true, Progress: &progress})
		if said := progress.String(); !strings.Contains(said, "damaged or cut off") || !strings.Contains(said, "from step 20") {
			t.Errorf("the progress is %q", said)
		}
		wantSameEnd(t, out, unbroken)
		if _, err := readCheckpoint(filepath.Join(out, previousFile)); err != nil {
			t.Error(err)
		}
	}
}

func TestALaterFormatIsRefused(t *testing.T) {
	out := t.TempDir()
	interruptAt(t, 5, Options{Settings: tinySettings(t), Out: out})
	var later bytes.Buffer
	check(t, (&checkpoint{Format: checkpointFormat + 1}).encode(&later))
	check(t, os.WriteFile(filepath.Join(out, checkpointFile), later.Bytes(), 0o644))
	_, err := Train(t.Context(), Options{Out: out, Resume: true})
	wantError(t, err, "format 2", "later estune")
}

func TestALogThatLostItsEndDoesNotLoseTheRun(t *testing.T) {
	out := t.TempDir()
	interruptAt(t, 30, Options{Settings: tinySettings(t), Out: out})
	check(t, os.Truncate(filepath.Join(out, LogFile), 3000))
	var progress bytes.Buffer
	mustTrain(t, Options{Out: out, Resume: true, Progress: &progress})
	for _, err := range runlog.NewReader(strings.NewReader(readFile(t, out, LogFile))).All() {
		check(t, err)
	}
	if !strings.Contains(progress.String(), "will lack some steps") {
		t.Errorf("the progress is %q", progress.String())
	}
}

var update = flag.Bool("update", false, "write the fixture of TestFormat1StillResumes again")

const fixture = "testdata/format1"

func TestFormat1StillResumes(t *testing.T) {
	const steps, batch = 30, 8
	if *update {
		out := filepath.Join(t.TempDir(), "fixture")
		interruptAt(t, 15, Options{Settings: Settings{Model: cnn, Width: 1, Batch: batch, Steps: steps}, Out: out})
		check(t, os.MkdirAll(fixture, 0o755))
		for _, name := range []string{checkpointFile, LogFile} {
			check(t, os.WriteFile(filepath.Join(fixture, name), []byte(readFile(t, out, name)), 0o644))
		}
	}
	out := t.TempDir()
	check(t, os.CopyFS(out, os.DirFS(fixture)))
	summary := mustTrain(t, Options{Out: out, Resume: true})
	eachStep(t, summary, func(*runlog.Step) {})
	if summary.Samples != steps*batch || !summary.TrainLoss.IsKnown() || !strings.HasPrefix(readFile(t, out, LogFile), readFile(t, fixture, LogFile)) {
		t.Errorf("the run ends with %+v", summary)
	}
}

// FuzzCheckpoint varies the manifest inside a sound archive, as checksums would stop nearly any other change.
func FuzzCheckpoint(f *testing.F) {
	f.Add(`{"format":1,"settings":{"steps":1},"variables":[{"path":"/w","dtype":"Float32","dimensions":[2,1]}]}`, make([]byte, 8))
	f.Fuzz(func(t *testing.T, manifest string, values []byte) {
		var file bytes.Buffer
		archive := zip.NewWriter(&file)
		for name, content := range map[string][]byte{manifestEntry: []byte(manifest), variablesEntry + "/w": values} {
			entry, _ := archive.CreateHeader(&zip.FileHeader{Name: name})
			_, _ = entry.Write(content)
		}
		check(t, archive.Close())
		if saved, err := decodeCheckpoint(bytes.NewReader(file.Bytes()), int64(file.Len())); err == nil {
			for _, v := range saved.Variables {
				if v.value.ByteSize() != int64(len(values)) {
					t.Errorf("%d bytes gave the shape %v", len(values), v.value.Shape())
				}
			}
		}
	})
}
