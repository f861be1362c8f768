//go:build goexperiment.simd

#include "go_asm.h"
#include "textflag.h"

// func prefetch(b *block)
TEXT ·prefetch(SB), NOSPLIT, $0-8
	MOVQ b+0(FP), AX
	LEAQ const_blockBytes(AX), BX

line:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	CMPQ       AX, BX
	JB         line
	RET
