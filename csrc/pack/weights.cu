// Packs a matrix's codes and scales in one pass, byte for byte as a path's `pack` does. They may have any strides.
//
// A block takes 32 rows of one K block, and each thread one chunk of sixteen codes. The whole grid shares the scales.
#include "common/packed_matrix.cuh"

constexpr int THREADS = 256, CHUNKS = BLOCK_K / 16, ROWS = THREADS / CHUNKS;
constexpr u8 EXPONENT_OF_ONE = 127;

// The strides count bytes.
struct Strided {
  const u8* values;
  i64 down, across;
  int rows, columns;

  INLINE const u8* at(int row, int column) const { return values + row * down + column * across; }

  // Four bytes of a row, with `filler` in place of those outside it.
  INLINE u32 word(int row, int first, u8 filler) const {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= u32(u32(first + i) < u32(columns) ? *at(row, first + i) : filler) << 8 * i;
    return word;
  }
};

struct Arguments {
  PackedMatrix matrix;
  Strided codes, scales;
  u8* packed_codes;
  u32* packed_scales;
  int scale_words;  // packed, with all padding
  int block_rows;   // that share a scale in `scales`
  int exponents;    // the scales are E8M0 bytes, of which a K block's four make a word
};

INLINE uint4 load_chunk(const Strided& codes, int row, int first) {
  const u8* from = codes.at(row, first);
  const bool is_vector = codes.across == 1 && first >= 0 && first + 16 <= codes.columns && u64(from) % 16 == 0;
  if (is_vector) return __ldcs(reinterpret_cast<const uint4*>(from));
  auto word = [&](int i) { return codes.word(row, first + 4 * i, 0); };
  return {word(0), word(1), word(2), word(3)};
}

// Neighbouring lanes read neighbouring bytes, in a transposed view too.
INLINE void pack_chunk(const Arguments& arguments) {
  const PackedMatrix& matrix = arguments.matrix;
  const bool by_rows = arguments.codes.across == 1;
  const int k_blocks = ceil_div(matrix.end, BLOCK_K), k_block = blockIdx.x % k_blocks;
  const int row = blockIdx.x / k_blocks * ROWS + (by_rows ? threadIdx.x / CHUNKS : threadIdx.x % ROWS);
  const int column = 16 * (by_rows ? threadIdx.x % CHUNKS : threadIdx.x / ROWS);
  const bool is_whole = k_block < matrix.whole_k_blocks;
  if (row >= matrix.n || (!is_whole && column >= matrix.tail_bytes)) return;
  const u32 place = is_whole ? swizzle(row * BLOCK_K + column) : row * matrix.tail_bytes + column;
  const int offset = matrix.end - arguments.codes.columns;
  *reinterpret_cast<uint4*>(arguments.packed_codes + i64(k_block) * matrix.n * BLOCK_K + place) =
      load_chunk(arguments.codes, row, k_block * BLOCK_K + column - offset);
}

INLINE void pack_scale(const Arguments& arguments, u32 index) {
  const ScalePlaces& places = arguments.matrix.scales;
  const Strided& scales = arguments.scales;
  const int k_block = places.stride ? index / places.stride : 0, start = k_block * places.stride;
  const int row = (index - start) << places.row_bits, scale_row = row / arguments.block_rows;
  u32 word = 0;
  if (scale_row < scales.rows) {
    word = arguments.exponents ? scales.word(scale_row, 4 * k_block, EXPONENT_OF_ONE)
                               : *reinterpret_cast<const u32*>(scales.at(scale_row, k_block));
  }
  arguments.packed_scales[start + places.of(row)] = word;
}

extern "C" __global__ __launch_bounds__(THREADS, 8) void pack_weights(const __grid_constant__ Arguments arguments) {
  pack_chunk(arguments);
#pragma unroll 1
  for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < arguments.scale_words; index += gridDim.x * THREADS) {
    pack_scale(arguments, index);
  }
}
