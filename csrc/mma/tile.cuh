// The sizes of the mma.sync product's tile, and where things lie in shared memory.
#pragma once
#include "mma/problem.cuh"

constexpr bool FUSED = !WIDENED && !SCALED_INPUT;
constexpr bool OWN_TOKEN_SCALES = (FUSED || SCALED_INPUT) && TOKEN_SCALE_ROWS == 1;  // each token has its own
constexpr bool MX_TOKENS = MX && !WIDENED;
using Token = Choose<WIDENED, INPUT, CODE>;  // as shared memory holds it
constexpr int TOKEN_BYTES = GROUP * sizeof(Token);

constexpr int RUN = 2 * ROW_TILES;  // neighbouring weight rows, and so output columns, that one lane holds
constexpr int WARP_ROWS = 8 * RUN, WARP_TOKENS = 8 * TOKEN_TILES;
constexpr int ROWS = ROW_WARPS * WARP_ROWS, TOKENS = TOKEN_WARPS * WARP_TOKENS;
constexpr int CREW_WARPS = ROW_WARPS * TOKEN_WARPS, CREW = 32 * CREW_WARPS, THREADS = SPLITS * CREW;
constexpr int SCALE_RUN = least(WARP_ROWS, SCALE_ROWS), WEIGHT_SCALES = ROWS / SCALE_RUN;
constexpr int TOKEN_RUN = least(WARP_TOKENS, TOKEN_SCALE_ROWS), TOKEN_SCALES = TOKENS / TOKEN_RUN;
static_assert(TOKEN_SCALE_ROWS % TOKEN_RUN == 0);
static_assert((RUN & (RUN - 1)) == 0 && (CREW & (CREW - 1)) == 0, "places are worked out by XOR");
static_assert(SCALE_ROWS == 1 || (SCALE_ROWS == GROUP && !MX));

// Tokens that the kernel quantizes are written just before their use, and need no ring.
constexpr int TOKEN_STAGES = FUSED ? 1 : STAGES;
static_assert(!FUSED || EAGER, "only the second meeting frees the tokens' one stage");

struct alignas(128) Ring {
  u8 weights[STAGES][ROWS * GROUP];
  u8 tokens[TOKEN_STAGES][TOKENS * TOKEN_BYTES];
  float token_scales[TOKEN_STAGES][TOKENS];
  u32 weight_scales[STAGES][WEIGHT_SCALES];
};

using Totals = float[2 * TOKEN_TILES][RUN];  // a lane's: tokens 8j + 2 (lane % 4) + e at [2j + e]

union Shared {
  Ring rings[SPLITS];
  float2 parts[SPLITS][SPLITS > 1 ? 2 * TOKEN_TILES * ROW_TILES : 1][CREW];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Where byte `column` of a weight row lies in its stage. The eight rows of one ldmatrix are RUN apart.
constexpr u32 weight_place(u32 row, u32 column) { return row * GROUP + (column ^ row / RUN % 8 * 16); }

// The same for a token. Lanes read four values each, and the tokens that are read together fall in different banks.
constexpr u32 token_place(u32 row, u32 column) { return row * TOKEN_BYTES + (column ^ row * 16 * sizeof(Token) % 128); }

// ptxas would rather work a value out again in every turn than give it a register, but it cannot repeat a shuffle.
INLINE u32 kept(u32 value) { return __shfl_sync(~0u, value, lane_index()); }

// The value, as if it could have changed since it was last looked at.
INLINE int opaque(int value) {
  asm volatile("mov.b32 %0, %0;" : "+r"(value));
  return value;
}

// A thread's place in the product.
struct Work {
  int split;                   // which crew
  u32 thread;                  // within the crew
  int first_row, first_token;  // of the tile
  int warp_row, warp_token;    // within the tile

  INLINE explicit Work(const Problem& problem) {
    split = SPLITS == 1 ? 0 : warp_index() / CREW_WARPS;
    thread = threadIdx.x % CREW;
    warp_row = thread / 32 % ROW_WARPS * WARP_ROWS;
    warp_token = thread / 32 / ROW_WARPS * WARP_TOKENS;

    // Taking a whole band of tokens before the next weights keeps what is in use at one time within L2.
    first_token = ((blockIdx.y << problem.band_bits) + blockIdx.x % (1u << problem.band_bits)) * TOKENS;
    first_row = (blockIdx.x >> problem.band_bits) * ROWS;
  }
};
