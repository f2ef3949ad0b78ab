// Where the twins believe that the hardware finds things. It shares no code with the kernels' encoders, and
// tests/kernels/cutlass_oracle.cpp holds both against CUTLASS.
#pragma once
#include "common/types.cuh"

namespace twin {

// mma.sync's fragments: the place of sum i of a lane, and of the first of the four bytes in its word i of a or b.
constexpr int sum_row(int lane, int i) { return lane / 4 + i / 2 * 8; }
constexpr int sum_column(int lane, int i) { return lane % 4 * 2 + i % 2; }
constexpr int a_row(int lane, int i) { return lane / 4 + i % 2 * 8; }
constexpr int a_byte(int lane, int i) { return lane % 4 * 4 + i / 2 * 16; }
constexpr int b_row(int lane) { return lane / 4; }
constexpr int b_byte(int lane, int i) { return lane % 4 * 4 + i * 16; }
constexpr int lane_of_a_scale(int row) { return row % 8 * 4 + row / 8; }
constexpr int lane_of_b_scale(int row) { return row * 4; }

constexpr u32 field(u64 word, int first, int bits) { return word >> first & ((1u << bits) - 1); }

// A descriptor of a matrix in shared memory, with K along its rows.
struct Matrix {
  u64 word;

  constexpr bool swizzled() const { return field(word, 61, 3) == 2; }
  constexpr bool valid() const { return field(word, 46, 15) == 1 && (swizzled() || field(word, 61, 3) == 0); }

  constexpr u32 address(u32 row, u32 byte) const {
    const u32 eight_rows = 16 * (field(word, 0, 14) + row / 8 * field(word, 32, 14));
    if (!swizzled()) return eight_rows + row % 8 * 16 + byte / 16 * 16 * field(word, 16, 14) + byte % 16;
    const u32 plain = eight_rows + row % 8 * 128 + byte;
    return plain ^ field(plain, 7, 3) << 4;
  }
};

enum Kind { PLAIN, SCALED, INTEGER };

// A descriptor of a MMA. Only dense operands of E4M3 or signed INT8, and 128 rows, are valid here.
struct Instruction {
  u32 word;
  Kind kind;

  constexpr u32 columns() const { return 8 * field(word, 17, 6); }
  constexpr u32 a_scale_byte() const { return field(word, 29, 2); }
  constexpr u32 b_scale_byte() const { return field(word, 4, 2); }

  constexpr bool valid() const {
    const u32 sums = kind == INTEGER ? 2 : 1, codes = kind == INTEGER;
    const bool formats = kind == SCALED
                             ? field(word, 23, 1) == 1 && field(word, 31, 1) == 0
                             : field(word, 4, 2) == sums && field(word, 23, 1) == 0 && field(word, 29, 3) == 0;
    const bool operands = field(word, 7, 3) == codes && field(word, 10, 3) == codes && field(word, 13, 4) == 0;
    return formats && operands && field(word, 0, 4) == 0 && field(word, 6, 1) == 0 && 16 * field(word, 24, 5) == 128 &&
           columns() % 16 == 0 && columns() > 0 && columns() <= 256;
  }
};

// Where, from the start of an operand's scales, the tensor core of one quarter of the lanes finds a row's word.
constexpr u32 scale_offset(u32 row, u32 quarter) { return (quarter * 32 + row % 32) << 16 | row / 32; }

INLINE float scaled(float sum, u32 a_exponent, u32 b_exponent) {
  return a_exponent == 255 || b_exponent == 255 ? __uint_as_float(~0u)
                                                : ldexpf(sum, int(a_exponent + b_exponent) - 254);
}

}  // namespace twin
