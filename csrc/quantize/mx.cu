// Quantizes a matrix to MXFP8 along its rows, along its columns, or both from one read.
//
//             64 columns   64 columns
//           +------------+------------+     A block takes 128 x 128 values and a warp 32 x 64. A lane holds a square
//   32 rows |   warp 0   |   warp 1   |     of 8 x 8 in registers, so a run of 32 in either direction spans four
//           +------------+------------+     lanes, and transposing the codes costs nothing.
//           :  four times this tall   :
//
// Codes go straight to global memory, unless GATHERED. Scales are single bytes, so they gather in shared memory behind
// the block's one barrier, and leave as words.
//
// Macros: INPUT; BY_ROWS, BY_COLUMNS; ROUND_UP; SWIZZLED; ALIGNED, if every line can be read and written in vectors;
// STREAMING, to have L2 give up values and codes first.
#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "quantize/exponent.cuh"
#include "quantize/load_eight.cuh"

constexpr int TILE = 128, RUN = 32, RUNS = TILE / RUN, WORDS = 2 * sizeof(INPUT);

// With two results to write, DRAM does better if the columns' codes leave as whole lines, by way of shared memory.
constexpr bool GATHERED = BY_ROWS && BY_COLUMNS && ALIGNED;

// Where in that tile eight codes lie. Lanes that write at once hold lines eight apart.
INLINE u32 gathered_place(u32 line, u32 first) { return line % TILE * TILE + (first % TILE ^ line / 8 % 8 * 16); }

// One direction's result: `lines` runs of `length` codes. For columns that is the transpose of the input.
struct Result {
  u8* codes;
  u8* scales;  // [lines][runs], or in swizzled tiles of 128 lines by 4 runs
  int lines, length;
};

struct Arguments {
  const INPUT* values;
  i64 stride;
  Result rows, columns;
};

// Encodes this lane's eight values of each of eight lines. The lanes that share a run are LANE_STEP apart.
template <int LANE_STEP, class Value>
INLINE void encode(const Result& result, u8 (&scales)[TILE][RUNS], u8* tile, int first_line, int first, Value value) {
  u8* to = result.codes + i64(first_line) * result.length + first;
#pragma unroll
  for (int i = 0; i < 8; ++i, to += result.length) {
    float v[8], maximum = 0.0f;
#pragma unroll
    for (int j = 0; j < 8; ++j) v[j] = value(i, j), maximum = max_or_nan(maximum, fabsf(v[j]));
    maximum = max_or_nan(maximum, __shfl_xor_sync(~0u, maximum, LANE_STEP));
    maximum = max_or_nan(maximum, __shfl_xor_sync(~0u, maximum, 2 * LANE_STEP));
    const u32 exponent = exponent_of<ROUND_UP>(maximum);
    const uint2 codes = narrow_eight<e4m3>(v, inverse_of(exponent));

    if (first % RUN == 0) scales[u32(first_line) % TILE + i][first % TILE / RUN] = exponent;
    if (GATHERED && LANE_STEP > 1) {
      *reinterpret_cast<uint2*>(tile + gathered_place(first_line, first) + i * TILE) = codes;
      continue;
    }
    if (i >= result.lines - first_line || first >= result.length) continue;
    if constexpr (ALIGNED && STREAMING) {
      __stcs(reinterpret_cast<uint2*>(to), codes);
    } else if constexpr (ALIGNED) {
      *reinterpret_cast<uint2*>(to) = codes;
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (first + j < result.length) to[j] = (j < 4 ? codes.x : codes.y) >> j % 4 * 8;
      }
    }
  }
}

INLINE void store_gathered(const Result& result, const u8* tile, int line_tile, int run_tile) {
  const int first = run_tile * TILE + threadIdx.x % 16 * 8;
#pragma unroll
  for (int i = 0; i < TILE; i += 16) {
    const int line = line_tile * TILE + i + threadIdx.x / 16;
    const uint2 codes = *reinterpret_cast<const uint2*>(tile + gathered_place(line, first));
    if (line < result.lines && first < result.length) {
      __stcs(reinterpret_cast<uint2*>(result.codes + i64(line) * result.length + first), codes);
    }
  }
}

// 128 threads store a tile's scales. Beyond the matrix they are zero, as the swizzled order wants its padding.
INLINE void store_scales(const Result& result, const u8 (&scales)[TILE][RUNS], int line_tile, int run_tile) {
  const int thread = threadIdx.x % TILE, runs = ceil_div(result.length, RUN);
  const int own = SWIZZLED ? thread % 4 * 32 + thread / 4 : thread, line = line_tile * TILE + own;
  const u32 four = *reinterpret_cast<const u32*>(scales[own]);
  if constexpr (SWIZZLED) {
    reinterpret_cast<u32*>(result.scales)[(i64(line_tile) * ceil_div(runs, RUNS) + run_tile) * TILE + thread] = four;
  } else if (line < result.lines) {
    u8* to = result.scales + i64(line) * runs + run_tile * RUNS;
    if (runs % RUNS == 0) {
      *reinterpret_cast<u32*>(to) = four;
    } else {
      for (int i = 0; i < min(RUNS, runs - run_tile * RUNS); ++i) to[i] = four >> 8 * i;
    }
  }
}

// A block loads, works and stores in turn, so it takes four of them to keep an SM's loads in flight.
constexpr int BLOCKS_PER_SM = sizeof(INPUT) == 2 && ALIGNED ? 4 : 2;

extern "C" __global__ __launch_bounds__(256,
                                        BLOCKS_PER_SM) void quantize_mx(const __grid_constant__ Arguments arguments) {
  __shared__ alignas(4) u8 scales[2][TILE][RUNS];
  __shared__ alignas(16) u8 tile[GATHERED ? TILE * TILE : 16];
  const int height = arguments.rows.lines, width = arguments.rows.length, warp = threadIdx.x / 32, lane = lane_index();
  const u32 across = ceil_div(width, TILE), tile_row = blockIdx.x / across, tile_column = blockIdx.x % across;
  const u32 row = tile_row * TILE + warp / 2 * 32 + lane / 8 * 8;
  const u32 column = tile_column * TILE + warp % 2 * 64 + lane % 8 * 8;
  wait_for_previous_kernel();
  release_next_kernel();

  u32 words[8][WORDS] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const INPUT* line = arguments.values + (row + i) * arguments.stride;
    if (row + i < height) load_eight<ALIGNED, STREAMING>(words[i], line, column, width);
  }
  auto along = [&](int i, int j) { return widen_element<INPUT>(words[i], j); };
  auto down = [&](int i, int j) { return widen_element<INPUT>(words[j], i); };
  if constexpr (BY_ROWS) encode<1>(arguments.rows, scales[0], tile, row, column, along);
  // Unless the words seem to change, the compiler keeps all 64 widened values for the second direction.
#pragma unroll
  for (int i = 0; BY_ROWS && i < 8 * WORDS; ++i) words[i / WORDS][i % WORDS] ^= hidden_zero();
  if constexpr (BY_COLUMNS) encode<8>(arguments.columns, scales[1], tile, column, row, down);

  __syncthreads();
  if constexpr (GATHERED) store_gathered(arguments.columns, tile, tile_column, tile_row);
  if (BY_ROWS && warp < 4) store_scales(arguments.rows, scales[0], tile_row, tile_column);
  if (BY_COLUMNS && warp >= 4) store_scales(arguments.columns, scales[1], tile_column, tile_row);
}
