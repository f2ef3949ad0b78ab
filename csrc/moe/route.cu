// Sorts the slots by expert, and lists the grouped GEMMs' tiles of tokens. It is a counting sort.
//
// Every block counts all the slots, which is cheap, and then gives positions to its own share of them. So the blocks
// need not communicate. The order within a group depends on timing, but no result does: each row of a GEMM is computed
// alone, and combine.cu adds a token's slots in the router's order.
//
// Macros: those of moe/top_k.cuh, to choose the experts first. There is then one block, with a warp for each token.
#include "moe/top_k.cuh"
#include "ptx/grid.cuh"

struct Arguments {
  Routing routing;
  Sorting sorting;
  int* ends;  // for each expert, the position at which the next one's slots start; null if nothing needs it
  int block_m;
  int scatters;  // scatter.cu follows, and reads the tokens early
};

// Calls `visit(slot, expert)` for this thread's slots in a range, with several loads in flight.
template <int AT_ONCE, class Visit>
INLINE void for_each_slot(const Routing& routing, int first, int end, Visit visit) {
  for (first += threadIdx.x; first < end; first += AT_ONCE * blockDim.x) {
    int experts[AT_ONCE];
    routing.experts_of(experts, [&](int i) { return min(first + i * int(blockDim.x), end - 1); });
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * int(blockDim.x) < end) visit(first + i * blockDim.x, experts[i]);
    }
  }
}

INLINE int2 inclusive_warp_scan(int2 value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int x = __shfl_up_sync(~0u, value.x, step), y = __shfl_up_sync(~0u, value.y, step);
    if (lane_index() >= step) value.x += x, value.y += y;
  }
  return value;
}

// The sum of `value` over the block's threads before this one.
INLINE int2 exclusive_block_scan(int2 value, int2* warp_sums) {
  const int warp = threadIdx.x / 32;
  const int2 within = inclusive_warp_scan(value);
  if (lane_index() == 31) warp_sums[warp] = within;
  __syncthreads();
  const int2 before = inclusive_warp_scan(lane_index() < warp ? warp_sums[lane_index()] : int2{0, 0});
  return {__shfl_sync(~0u, before.x, 31) + within.x - value.x, __shfl_sync(~0u, before.y, 31) + within.y - value.y};
}

constexpr int MOST_THREADS = CHOOSES ? 512 : 1024;

extern "C" __global__ __launch_bounds__(MOST_THREADS, 1) void moe_route(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) u8 memory[];
  Routing routing = arguments.routing;
  const Sorting& sorting = arguments.sorting;
  int2* warp_sums = reinterpret_cast<int2*>(memory);
  int* earlier = reinterpret_cast<int*>(warp_sums + 32);  // for each expert, its slots in the earlier blocks' shares
  int* later = earlier + routing.experts;                 // and its other slots
  const int share = ceil_div(routing.slots, gridDim.x), first = blockIdx.x * share;

  for (int i = threadIdx.x; i < 2 * routing.experts; i += blockDim.x) earlier[i] = 0;
  if constexpr (CHOOSES) prefetch_correction(routing);
  __syncthreads();
  wait_for_previous_kernel();
  arguments.scatters ? pass_on_to_next_kernel() : release_next_kernel();
  if constexpr (CHOOSES) {
    const int token = warp_index();
    routing.ids = later + routing.experts;  // no later kernel reads them
    if (token * routing.top_k < routing.slots)
      choose_experts<LOGITS_PER_LANE>(routing, token, routing.top_k).store(routing, token);
    __syncthreads();
  }
  auto count = [&](int slot, int expert) {
    if (expert >= 0) atomicAdd(earlier + (slot < first ? 0 : routing.experts) + expert, 1);
  };
  if (routing.slots <= 2 * blockDim.x) {
    for_each_slot<2>(routing, 0, routing.slots, count);
  } else {
    for_each_slot<8>(routing, 0, routing.slots, count);
  }
  __syncthreads();

  // Each thread takes a run of experts. `x` counts positions, and `y` tiles.
  const int run = ceil_div(routing.experts, blockDim.x), own_first = threadIdx.x * run;
  const int own_end = min(own_first + run, routing.experts);
  auto size_of = [&](int slots) {
    return int2{ceil_div(slots, GROUP_ALIGNMENT) * GROUP_ALIGNMENT, ceil_div(slots, arguments.block_m)};
  };
  int2 own = {0, 0};
  for (int expert = own_first; expert < own_end; ++expert) {
    const int2 size = size_of(earlier[expert] + later[expert]);
    own.x += size.x, own.y += size.y;
  }
  int2 start = exclusive_block_scan(own, warp_sums);
  for (int expert = own_first; expert < own_end; ++expert) {
    const Group group = {expert, start.y, start.x, earlier[expert] + later[expert]};
    const int2 size = size_of(group.slots);
    for (int i = blockIdx.x; i < size.y; i += gridDim.x) sorting.groups[start.y + i] = group;
    earlier[expert] += start.x;  // from here on, the expert's next free position
    start.x += size.x, start.y += size.y;
    if (arguments.ends && blockIdx.x == 0) arguments.ends[expert] = start.x;
  }
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) *sorting.token_tiles = start.y;
  __syncthreads();

  for_each_slot<2>(routing, first, min(first + share, routing.slots), [&](int slot, int expert) {
    const int position = expert < 0 ? -1 : atomicAdd(earlier + expert, 1);
    sorting.position_of[slot] = position;
    if (position >= 0) sorting.token_of[position] = slot / routing.top_k;
  });
}
