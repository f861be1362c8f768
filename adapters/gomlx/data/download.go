package data

import (
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/schollz/progressbar/v3"
)

// remoteFile is a file that may be downloaded. It is kept only if its SHA-256 is right.
type remoteFile struct {
	url, sha256 string
	// sumExpanded takes the sum over a gzip file's content, which stays the same when a mirror compresses it again.
	sumExpanded bool
}

const (
	fashionAddress   = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
	maxDownloadBytes = 512 << 20
	downloadPatience = time.Minute // without a byte
)

var (
	cifarDownload = remoteFile{
		url:    "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
		sha256: "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
	}
	fashionDownloads = []remoteFile{
		{fashionAddress + trainImagesFile + ".gz", "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888", true},
		{fashionAddress + trainLabelsFile + ".gz", "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9", true},
		{fashionAddress + testImagesFile + ".gz", "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b", true},
		{fashionAddress + testLabelsFile + ".gz", "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34", true},
	}
)

// fetch returns the file's path in folder, after downloading it if it is not there.
func (f remoteFile) fetch(ctx context.Context, folder string, progress io.Writer) (string, error) {
	target := filepath.Join(folder, path.Base(f.url))
	if _, err := os.Stat(target); err == nil {
		return target, nil
	}
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return "", err
	}
	partial, err := os.CreateTemp(folder, ".download-*")
	if err != nil {
		return "", err
	}
	defer os.Remove(partial.Name())
	if err = f.download(ctx, partial, progress); err == nil {
		err = f.verify(partial)
	}
	if err = errors.Join(err, partial.Sync(), partial.Close()); err != nil {
		return "", fmt.Errorf("downloading %s: %w; you can also put the file at %s yourself", f.url, err, target)
	}
	return target, os.Rename(partial.Name(), target)
}

func (f remoteFile) download(ctx context.Context, to, progress io.Writer) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := watchdog{time.AfterFunc(downloadPatience, func() { cancel(fmt.Errorf("no data for %v", downloadPatience)) })}
	defer stalled.Stop()

	request, err := http.NewRequestWithContext(ctx, http.MethodGet, f.url, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept-Encoding", "identity") // or a .gz file may arrive expanded
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %s", response.Status)
	}
	bar := progressbar.NewOptions64(response.ContentLength, progressbar.OptionSetWriter(progress), progressbar.OptionShowBytes(true),
		progressbar.OptionSetDescription("downloading "+path.Base(f.url)), progressbar.OptionThrottle(time.Second/4))
	_, err = io.Copy(io.MultiWriter(to, bar, stalled), limit(response.Body, maxDownloadBytes))
	_ = bar.Exit()
	fmt.Fprintln(progress)
	return err
}

// watchdog is a timer that each write winds up again.
type watchdog struct{ *time.Timer }

func (w watchdog) Write(p []byte) (int, error) {
	w.Reset(downloadPatience)
	return len(p), nil
}

func (f remoteFile) verify(file io.ReadSeeker) error {
	_, err := file.Seek(0, io.SeekStart)
	var content io.Reader = file
	if err == nil && f.sumExpanded {
		content, err = gzip.NewReader(file)
	}
	if err != nil {
		return err
	}
	sum := sha256.New()
	if _, err := io.Copy(sum, limit(content, maxDownloadBytes)); err != nil {
		return err
	}
	if found := hex.EncodeToString(sum.Sum(nil)); found != f.sha256 {
		return fmt.Errorf("its SHA-256 is %s, and should be %s", found, f.sha256)
	}
	return nil
}
