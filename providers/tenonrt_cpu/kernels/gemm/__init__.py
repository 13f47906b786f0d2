"""GEMM, `C[m, n] += A[m, k] * B[k, n]`, which also computes convolutions as an implicit GEMM.

The terms are those of BLIS: a microkernel computes an `mr` × `nr` tile of C over `kc` terms, from a packed panel of B.

- `scheduler` selects the operand types, the packing and the generator.
- `microkernel_family` is the interface for a multiply instruction: its tile, its packing and its generator. `families`
  has the one for each instruction.
- `tiled` has the loops around a microkernel: threading, cache blocking and the epilogue.
- `microkernel` has the float microkernel, which is also the int8 microkernel for VNNI and SDOT.
- `int8_pmaddubsw` has the int8 microkernel for x86 without VNNI.
- `int8_smmla` and `amx` have the microkernels for Arm's i8mm and Intel's AMX.
- `float16_weights` and `int8_weights` widen weights to float32 and to int16 as they are used.
- `on_demand_rows` computes A inside the GEMM's step, and `split_k` divides a narrow GEMM's k among threads.
- `block_quantized` schedules GEMMs with block-quantized weights. `block_gemm` has their loops, `block_quantized_float`
  and `block_quantized_int8` their microkernels, and `block_weights` and `block_activations` their operands' layouts.
"""
