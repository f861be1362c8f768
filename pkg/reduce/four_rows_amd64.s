//go:build goexperiment.simd

#include "textflag.h"

// ROW adds four values of a row to the sums in Y8, and their squares to the row's norm.
#define ROW(offset, row, weight, norm) \
	VCVTPS2PD   offset(row)(AX*4), Y9; \
	VFMADD231PD Y9, Y9, norm;          \
	VFMADD231PD Y9, weight, Y8

#define COLUMNS(offset) \
	VMOVUPD (2*offset)(DI)(AX*8), Y8; \
	ROW(offset, R8, Y4, Y0);          \
	ROW(offset, R9, Y5, Y1);          \
	ROW(offset, R10, Y6, Y2);         \
	ROW(offset, R11, Y7, Y3);         \
	VMOVUPD Y8, (2*offset)(DI)(AX*8)

// func addFourRows32(sum *float64, rows *[4][]float32, width int, weights, norms *[4]float64)
TEXT ·addFourRows32(SB), NOSPLIT, $0-40
	MOVQ sum+0(FP), DI
	MOVQ rows+8(FP), SI
	MOVQ width+16(FP), CX
	MOVQ weights+24(FP), DX
	MOVQ 0(SI), R8
	MOVQ 24(SI), R9
	MOVQ 48(SI), R10
	MOVQ 72(SI), R11

	VXORPD       Y0, Y0, Y0
	VXORPD       Y1, Y1, Y1
	VXORPD       Y2, Y2, Y2
	VXORPD       Y3, Y3, Y3
	VBROADCASTSD 0(DX), Y4
	VBROADCASTSD 8(DX), Y5
	VBROADCASTSD 16(DX), Y6
	VBROADCASTSD 24(DX), Y7

	XORQ  AX, AX
	TESTQ $4, CX
	JZ    check
	COLUMNS(0)
	MOVQ  $4, AX
	JMP   check

	PCALIGN $32

eight:
	COLUMNS(0)
	COLUMNS(16)
	ADDQ $8, AX

check:
	CMPQ AX, CX
	JLT  eight

	// Each norm is (lane 0 + lane 1) + (lane 2 + lane 3).
	VHADDPD    Y1, Y0, Y0
	VHADDPD    Y3, Y2, Y2
	VPERM2F128 $0x20, Y2, Y0, Y1
	VPERM2F128 $0x31, Y2, Y0, Y3
	VADDPD     Y3, Y1, Y1
	MOVQ       norms+32(FP), DX
	VMOVUPD    Y1, (DX)
	VZEROUPPER
	RET
