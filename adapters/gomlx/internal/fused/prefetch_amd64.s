//go:build goexperiment.simd

#include "textflag.h"

// func prefetch(entries []float32)
TEXT ·prefetch(SB), NOSPLIT, $0-24
	MOVQ entries_base+0(FP), AX
	MOVQ entries_len+8(FP), BX
	LEAQ (AX)(BX*4), BX

line:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	CMPQ       AX, BX
	JB         line
	RET
