// How tcgen05's instructions are told about their operands. The tests compare all of this with CUTLASS.
#pragma once
#include "common/types.cuh"

// Tensor memory is 128 lanes by 512 columns of words.
constexpr int TENSOR_LANES = 128, TENSOR_COLUMNS = 512;
constexpr u32 tensor_place(u32 lane, u32 column) { return lane << 16 | column; }

// A matrix in shared memory whose rows come in eights.
constexpr u64 describe_matrix(u32 address, u64 row_bytes, u64 swizzle) {
  constexpr u64 CHUNK_STEP = 1, VERSION = 1;
  return (address & 0x3ffff) >> 4 | CHUNK_STEP << 16 | 8 * row_bytes / 16 << 32 | VERSION << 46 | swizzle << 61;
}

// The matrix that starts this many chunks of 16 bytes later. No carry leaves the low word.
constexpr u64 moved(u64 matrix, u32 chunks) { return matrix >> 32 << 32 | u32(matrix) + chunks; }

// Swizzled rows of 128 codes, aligned to 1024 bytes.
constexpr u64 describe_codes(u32 address) { return describe_matrix(address, BLOCK_K, 2); }

// The exponents of 128 rows for one K block: 32 plain rows of four words.
constexpr u64 describe_exponents(u32 address) { return describe_matrix(address, 16, 0); }

// Where a row's word lies among those. The tensor cores look for it in lane row % 32, column row / 32.
constexpr u32 exponent_place(u32 row) { return row / 128 * 128 + row % 32 * 4 + row % 128 / 32; }

// Operand types of zero mean E4M3, and transposition bits of zero mean that K runs along rows.
constexpr u32 describe_shape(u32 columns) { return columns / 8 << 17 | TENSOR_LANES / 16 << 24; }

constexpr u32 describe_mma(u32 columns) {
  constexpr u32 FP32_SUMS = 1 << 4;
  return describe_shape(columns) | FP32_SUMS;
}

constexpr u32 describe_integer_mma(u32 columns) {
  constexpr u32 INT32_SUMS = 2 << 4, SIGNED_A = 1 << 7, SIGNED_B = 1 << 10;
  return describe_shape(columns) | INT32_SUMS | SIGNED_A | SIGNED_B;
}

// Both operands take their scales from this `byte` of each row's word.
constexpr u32 describe_scaled_mma(u32 columns, u32 byte) {
  constexpr u32 E8M0_SCALES = 1 << 23;
  return describe_shape(columns) | E8M0_SCALES | byte << 4 | byte << 29;
}
