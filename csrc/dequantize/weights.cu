// Turns a packed weight, or a stack of experts, into plain matrices in one pass, bit for bit as the reference does.
//
// A block takes 32 rows of four K blocks. Eight lanes share one row's K block, as in quantize/token_fragment.cuh, so
// every load and every 16-bit store covers whole cache lines. A thread starts all its loads before it uses the first.
//
// Macros: CODE, OUTPUT, ROTATED; MX, if a scale is a word of four exponents; ALIGNED, if the rows start and end at
// multiples of eight columns, in the packed matrix and in the result.
#include "common/packed_matrix.cuh"
#include "ptx/widen.cuh"
#include "quantize/token_fragment.cuh"

constexpr int THREADS = 256, ROWS = THREADS / FRAGMENT_LANES, K_BLOCKS = 4;

struct Arguments {
  PackedMatrix matrix;
  const u8* codes;
  const u32* scales;
  const i64* row_places;  // for each row of the result, its packed row; null if they are the same
  OUTPUT* out;
  i64 code_stride, scale_stride, out_stride;  // from one expert to the next
  int rows, columns, first_column;            // of the result
};

// Chunk `chunk` of sixteen codes in each of a row's K blocks from `first` on, or zeros outside the matrix.
INLINE void load_chunks(uint4 (&to)[K_BLOCKS], const PackedMatrix& matrix, const u8* codes, u32 row, int first,
                        u32 chunk) {
  const uint4* chunks = reinterpret_cast<const uint4*>(codes);
  const u32 per_k_block = matrix.n * 8, place = first * per_k_block + row * 8 + (chunk ^ row % 8);
#pragma unroll
  for (int step = 0; step < K_BLOCKS; ++step) {
    to[step] = first + step < matrix.whole_k_blocks ? __ldcs(chunks + (place + step * per_k_block)) : uint4{};
  }
  if (!matrix.tail_bytes || first + K_BLOCKS <= matrix.whole_k_blocks) return;
  const u32 per_row = matrix.tail_bytes / 16, tail = matrix.whole_k_blocks * per_k_block + row * per_row;
#pragma unroll
  for (int step = 0; step < K_BLOCKS; ++step) {
    const u32 within = (first + step) * 8 + chunk - matrix.tail_start / 16;
    if (within < per_row) to[step] = __ldcs(chunks + (tail + within));
  }
}

// An even lane has loaded sixteen codes of the K block's first half, and its neighbour those of the second. They swap
// eight, which gives each the columns of a TokenFragment.
INLINE void widen_chunk(uint4 chunk, float (&values)[16]) {
  const bool odd = lane_index() % 2;
  const u32 x = __shfl_xor_sync(~0u, odd ? chunk.x : chunk.z, 1), y = __shfl_xor_sync(~0u, odd ? chunk.y : chunk.w, 1);
  const u32 words[4] = {odd ? x : chunk.x, odd ? y : chunk.y, odd ? chunk.z : x, odd ? chunk.w : y};
#pragma unroll
  for (int i = 0; i < 16; i += 2) {
    const u32 pair = widen_codes<CODE, bf16>(words[i / 4], i / 2 % 2);
    values[i] = widen_element<bf16>(&pair, 0), values[i + 1] = widen_element<bf16>(&pair, 1);
  }
}

// Eight values from column `first` on, without those that lie outside the row.
template <bool VECTORS>
INLINE void store_eight(OUTPUT* row, int first, int columns, const float* values) {
  if constexpr (VECTORS) {
    if (u32(first) < u32(columns)) store_vector<8>(row + first, [&](int i) { return values[i]; });
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (u32(first + i) < u32(columns)) row[first + i] = narrow<OUTPUT>(values[i]);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        4) void dequantize_weights(const __grid_constant__ Arguments arguments) {
  const PackedMatrix& matrix = arguments.matrix;
  const u32 k_blocks = ceil_div(matrix.end, BLOCK_K), across = ceil_div(k_blocks, K_BLOCKS);
  const int first_k_block = blockIdx.x % across * K_BLOCKS, lane = threadIdx.x % FRAGMENT_LANES;
  // Lanes beyond the last row take part in the shuffles, and store no column.
  const int own_row = blockIdx.x / across * ROWS + threadIdx.x / FRAGMENT_LANES;
  const int out_row = min(own_row, arguments.rows - 1), columns = own_row == out_row ? arguments.columns : 0;
  const int row = arguments.row_places ? arguments.row_places[out_row] : out_row;
  const u8* codes = arguments.codes + blockIdx.y * arguments.code_stride;
  const u32* scales = arguments.scales + blockIdx.y * arguments.scale_stride;
  OUTPUT* out = arguments.out + blockIdx.y * arguments.out_stride + i64(out_row) * arguments.columns;

  u32 scale_words[K_BLOCKS];
#pragma unroll
  for (int step = 0; step < K_BLOCKS; ++step) {
    const u32 k_block = min(u32(first_k_block + step), k_blocks - 1);
    scale_words[step] = scales[k_block * matrix.scales.stride + matrix.scales.of(row)];
  }
  const float factor = matrix.scales.factors ? __uint_as_float(scales[matrix.scales.factors + row]) : 1.0f;
  uint4 chunks[K_BLOCKS];
  load_chunks(chunks, matrix, codes, row, first_k_block, lane % 2 * 4 + lane / 2);

#pragma unroll
  for (int step = 0; step < K_BLOCKS; ++step) {
    const int start = (first_k_block + step) * BLOCK_K;
    if (step > 0 && start >= matrix.end) break;
    TokenFragment<f32> fragment;
    float values[16];
    widen_chunk(chunks[step], values);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 word = scale_words[step];
      values[i] *= MX ? widen_exponent(word, fragment.column(i / 8) / 32) : __uint_as_float(word) * factor;
    }
    if constexpr (ROTATED) {
      fragment.width = min(BLOCK_K, matrix.end - start);
      fragment.width == BLOCK_K ? fragment.rotate<true>(values) : fragment.rotate<false, ALIGNED>(values);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_eight<ALIGNED>(out, start + fragment.column(half) - arguments.first_column, columns, values + 8 * half);
    }
  }
}
