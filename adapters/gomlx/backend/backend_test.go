package backend

import (
	"strings"
	"testing"
)

func TestDefaultIsGo(t *testing.T) {
	t.Setenv("GOMLX_BACKEND", "")
	backend, err := Open()
	if err != nil {
		t.Fatal(err)
	}
	defer backend.Finalize()
	if backend.String() != "go" {
		t.Errorf("opened %q", backend.Name())
	}
}

func TestUnknownBackendIsAnError(t *testing.T) {
	t.Setenv("GOMLX_BACKEND", "abacus:fast")
	if _, err := Open(); err == nil || !strings.Contains(err.Error(), "abacus:fast names no backend") {
		t.Errorf("got %v", err)
	}
}
