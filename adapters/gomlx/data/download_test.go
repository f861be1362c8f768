package data

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
)

// serveCIFAR points the name cifar-100 at a local server, and the cache at an empty folder.
func serveCIFAR(t *testing.T, expected []byte, handler http.HandlerFunc) (cache string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	official := cifarDownload
	t.Cleanup(func() { cifarDownload = official })
	cifarDownload = remoteFile{url: server.URL + "/c.tar.gz", sha256: fmt.Sprintf("%x", sha256.Sum256(expected))}
	for _, variable := range []string{"XDG_CACHE_HOME", "HOME", "LocalAppData"} {
		t.Setenv(variable, t.TempDir())
	}
	cache, _ = os.UserCacheDir()
	return filepath.Join(cache, "estune", CIFAR100)
}

func TestDownloadsOnceAndOnlyByName(t *testing.T) {
	archive := zipped(files{"train.bin": records(3), "test.bin": records(1)}.tar())
	var requests atomic.Int32
	serveCIFAR(t, archive, func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		_, _ = w.Write(archive)
	})
	if _, err := Open(t.Context(), "./"+CIFAR100, io.Discard); err == nil || requests.Load() != 0 {
		t.Errorf("a missing path gave %v after %d requests", err, requests.Load())
	}
	var progress bytes.Buffer
	for range 2 {
		if set, err := Open(t.Context(), CIFAR100, &progress); err != nil || set.Train.Len() != 3 {
			t.Fatal(set, err)
		}
	}
	if requests.Load() != 1 || !strings.Contains(progress.String(), "downloading c.tar.gz") {
		t.Errorf("%d requests, progress %q", requests.Load(), progress.String())
	}
}

func TestAFailedDownloadLeavesNothing(t *testing.T) {
	archive := zipped(records(1))
	for want, handler := range map[string]http.HandlerFunc{
		"SHA-256": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive[1:]) },
		"404":     http.NotFound,
		"unexpected EOF": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", strconv.Itoa(len(archive)))
			_, _ = w.Write(archive[:100])
		},
	} {
		cache := serveCIFAR(t, archive, handler)
		if _, err := Open(t.Context(), CIFAR100, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if left, _ := os.ReadDir(cache); len(left) > 0 {
			t.Errorf("%s left %v", want, left)
		}
	}
}

func TestTheSumOfExpandedContentIgnoresCompression(t *testing.T) {
	file := remoteFile{sha256: fmt.Sprintf("%x", sha256.Sum256([]byte("content"))), sumExpanded: true}
	if err := file.verify(bytes.NewReader(zipped([]byte("content")))); err != nil {
		t.Error(err)
	}
	if err := file.verify(bytes.NewReader(zipped([]byte("another")))); err == nil {
		t.Error("other content passed")
	}
}
