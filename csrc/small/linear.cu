// A small 16-bit linear layer, such as a router, and the residual sum and RMS norm before it.
//
// Its time is that of one trip to L2 and of the bytes that one SM takes in. So the tiles are tiny, to spread over all
// SMs, and each warp loads its share of K straight into the fragments of an MMA. A tile has 8 / S tokens and 16 / S
// weight rows. The MMA's spare rows and columns take S slices of K, so that every lane has something to load:
//
//                    token 0   token 1       For S = 4. The products of different slices are never read.
//           slice    0 1 2 3   0 1 2 3
//    row 0      0    x . . .   x . . .       The warps add their sums through shared memory, in a fixed order.
//               1    . x . .   . x . .
//               2    . . x .   . . x .
//               3    . . . x   . . . x
//    rows 1 to 3     ...
//
// With a norm, a tile multiplies the sum times the gains, and divides by the root mean square at the end. The sum and
// the normed values are written by further blocks, one for each token, which run beside the tiles.
//
// Macros: those of small/norm.cuh; OUTPUT; NORMS; DEPTH, the steps along K that a thread has in flight.
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "small/norm.cuh"

static_assert(!NORMS || same<INPUT, bf16>, "values that are not yet divided would overflow FP16");
static_assert(WARPS >= 4, "a thread for each of a tile's results");

struct Arguments {
  Stream stream;        // without NORMS, only its tokens
  const INPUT* weight;  // [n][k]
  const INPUT* bias;    // or null
  OUTPUT* out;          // [m][n]
  int n;
  int slice_bits;     // S is 2 to this power
  int across, tiles;  // how many tiles cover the weight rows, and how many there are in all
};

// A thread's eight columns of one token and two weight rows.
struct Step {
  NormInputs inputs;
  u32 weights[2][4];

  INLINE void load(const Stream& stream, i64 token_start, const INPUT* const (&rows)[2], int column) {
    if constexpr (NORMS) {
      inputs.load(stream, token_start, column);
    } else {
      load_within(inputs.token, stream.tokens + token_start, column, stream.k);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) load_within(weights[h], rows[h], column, stream.k);
  }

  // The order of the columns within an MMA is free, since both operands have the same.
  INLINE void multiply(const Stream& stream, bool exists, float (&sums)[4], float& squares) const {
    auto weighted = [&](int i) { return inputs.sum(i) * inputs.gain(stream, i); };
    auto pair = [&](int i) {
      const u32 both = NORMS ? narrow_pair<INPUT>(weighted(2 * i), weighted(2 * i + 1)) : inputs.token[i];
      return both & (exists ? ~0u : 0);
    };
    if constexpr (NORMS) squares += exists ? inputs.squares() : 0.0f;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      mma<INPUT>(sums, {weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]}, {pair(i), pair(i + 1)});
    }
  }
};

// Tokens and rows past the end repeat the last ones, and their results are not stored.
INLINE void multiply_tile(const Arguments& arguments, int first_token, int first_row) {
  __shared__ alignas(8) float partial_sums[WARPS][16][8];
  __shared__ alignas(4) float partial_squares[WARPS][8];
  const Stream& stream = arguments.stream;
  const int bits = arguments.slice_bits, slices = 1 << bits, warp = warp_index();
  const int g = lane_index() / 4, t = lane_index() % 4, token = min(first_token + (g >> bits), stream.m - 1);
  auto row_at = [&](int i) { return arguments.weight + i64(min(first_row + (i >> bits), arguments.n - 1)) * stream.k; };
  const INPUT* const rows[2] = {row_at(g), row_at(g + 8)};
  const int stride = THREADS << bits, start = 32 * warp << bits, own = 32 * (g & (slices - 1)) + 8 * t;

  // At the end, 16 threads take each token: one for each row of the MMA.
  const int mma_row = threadIdx.x % 16, slice = mma_row & (slices - 1), mma_column = (threadIdx.x / 16 << bits) + slice;
  const int out_token = first_token + threadIdx.x / 16, out_row = first_row + (mma_row >> bits);
  const bool stores = slice == 0 && mma_column < 8 && out_token < stream.m && out_row < arguments.n;

  Step steps[DEPTH];
  const i64 token_start = i64(token) * stream.k;
  auto load = [&](Step& step, int first) {
    if (first < stream.k) step.load(stream, token_start, rows, first + own);
  };
  wait_for_previous_kernel();
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) load(steps[i], start + i * stride);
  const INPUT bias = stores && arguments.bias ? arguments.bias[out_row] : INPUT{};
  float sums[4] = {}, squares = 0.0f;
#pragma unroll 1
  for (int first = start; first < stream.k; first += DEPTH * stride) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (first + i * stride >= stream.k) break;
      steps[i].multiply(stream, first + i * stride + own < stream.k, sums, squares);
      load(steps[i], first + (DEPTH + i) * stride);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) partial_sums[warp][g + i / 2 * 8][2 * t + i % 2] = sums[i];
  if constexpr (NORMS) {
    squares = sum_across_lanes<4>(squares);
    if (t == 0) partial_squares[warp][g] = squares;
  }
  __syncthreads();
  if (2 * warp << bits >= 8) return;
  float total = 0.0f;
  squares = 0.0f;
#pragma unroll
  for (int each = 0; each < WARPS; ++each) {
    total += partial_sums[each][mma_row][mma_column % 8];
    if constexpr (NORMS) squares += partial_squares[each][mma_column % 8];
  }
  total = sum_across_lanes<8>(total, slices);
  if constexpr (NORMS) total *= inverse_rms(sum_across_lanes<8>(squares, slices), stream.k, stream.epsilon);
  if (stores) arguments.out[i64(out_token) * arguments.n + out_row] = narrow<OUTPUT>(total + widen(bias));
}

// A block takes at most half an SM, so that it can start beside the kernel before it.
extern "C" __global__ __launch_bounds__(THREADS, 2) void small_linear(const __grid_constant__ Arguments arguments) {
  const Stream& stream = arguments.stream;
  const int block = blockIdx.x, rows = 16 >> arguments.slice_bits, first_row = block % arguments.across * rows;
  if (NORMS && block >= arguments.tiles) {
    wait_for_previous_kernel();
    release_next_kernel();
    return add_and_norm(stream, block - arguments.tiles);
  }
  if (block < arguments.across && threadIdx.x < min(rows, arguments.n - first_row))
    bulk_prefetch(arguments.weight + i64(first_row + threadIdx.x) * stream.k, 2 * stream.k);
  if (NORMS && block == 0 && threadIdx.x == 32) bulk_prefetch(stream.gains, 2 * stream.k);
  if (arguments.bias && threadIdx.x == 64) prefetch_line(arguments.bias + first_row);
  multiply_tile(arguments, block / arguments.across * (rows / 2), first_row);
}
