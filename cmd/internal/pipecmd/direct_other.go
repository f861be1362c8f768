//go:build !linux

package pipecmd

import "io"

func directly(in io.Reader, out io.Writer) (io.Reader, io.Writer) { return in, out }
