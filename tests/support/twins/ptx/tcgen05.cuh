// The software twin of csrc/ptx/tcgen05.cuh, for sm_90. Tensor memory is global memory, full of NaN when allocated.
//
// Everything happens as late as the real instructions allow, so that a missing wait shows. MMAs and copies read
// their operands only when a barrier is to be told of them, and a load gives NaN until it is waited for.
// What the hardware would refuse, traps.
#pragma once
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "twin_layouts.cuh"

namespace twin {

constexpr int QUEUE = 16;

struct Job {
  bool is_copy, add;
  u32 d, a_scales, b_scales;
  Matrix a, b;
  Instruction instruction;
};

// One block's tensor memory.
struct Slot {
  u32 words[128][512];
  int claims;
  u32 columns, queued;
  Job jobs[QUEUE];
};

#ifdef __CUDACC_RTC__
// All kernels share one pool, whose address tests/support/twins/__init__.py writes over this mark as it loads each.
constexpr int SLOTS = 320;
static_assert(sizeof(Slot) <= 260 * 1024);
__device__ volatile u64 pool_address = 0x7e57ab1e5107500;
INLINE Slot* pool() { return reinterpret_cast<Slot*>(pool_address); }
#else
constexpr int SLOTS = SPLITS;  // the simulator runs one cluster at a time
Slot slots[SLOTS];
INLINE Slot* pool() { return slots; }
#endif

INLINE void require(bool condition) {
  if (!condition) __trap();
}

INLINE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

// The last word of the block's shared memory is padding.
INLINE int& own_index() { return *reinterpret_cast<int*>(shared_memory() + SHARED_BYTES - 4); }
INLINE Slot& own_slot() { return pool()[own_index()]; }

INLINE int claim_slot() {
  for (int tries = 0;; ++tries) {
    const int index = (blockIdx.x + tries) % SLOTS;
    if (atomicAdd(&pool()[index].claims, 1) == 0) return index;
    atomicAdd(&pool()[index].claims, -1);
    require(tries < 1000 * SLOTS);  // some block has not freed its own
  }
}

INLINE void fence() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

INLINE u32& word_at(Slot& slot, u32 address) {
  require(address >> 16 < 128 && (address & 0xffff) < slot.columns);
  return slot.words[address >> 16][address & 0xffff];
}

INLINE u32 read(Matrix matrix, u32 row, u32 byte) {
  const u32 first = shared_address(shared_memory()) & 0x3ffff;  // a descriptor has no room for the block's rank
  return *reinterpret_cast<const u32*>(shared_memory() + (matrix.address(row, byte) - first));
}

__device__ __noinline__ void queue(const Job& job) {
  Slot& slot = own_slot();
  require(job.a.valid() && job.d >> 16 == 0 && (job.is_copy || (job.b.valid() && job.instruction.valid())));
  if (lane_index() == 0) {
    require(slot.queued < QUEUE);
    slot.jobs[slot.queued++] = job;
  }
  __syncwarp();
}

INLINE void copy(Slot& slot, const Job& job) {
  for (int i = 0; i < 16; ++i) {
    word_at(slot, job.d + ((i / 4 * 32 + lane_index()) << 16) + i % 4) = read(job.a, lane_index(), i % 4 * 4);
  }
}

template <class Code, class Sum>
INLINE void multiply(Slot& slot, const Job& job) {
  const int lane = lane_index();
  for (u32 top = 0; top < 128; top += 16) {
    u32 a[4], b[2];
    for (int i = 0; i < 4; ++i) a[i] = read(job.a, top + a_row(lane, i), a_byte(lane, i));
    for (u32 left = 0; left < job.instruction.columns(); left += 8) {
      for (int i = 0; i < 2; ++i) b[i] = read(job.b, left + b_row(lane), b_byte(lane, i));
      Sum sums[4] = {};
      mma<Code>(sums, a, b);
      for (int i = 0; i < 4; ++i) {
        const u32 row = top + sum_row(lane, i), column = left + sum_column(lane, i);
        if (job.instruction.kind == SCALED) {
          const u32 of_a = word_at(slot, job.a_scales + scale_offset(row, row / 32));
          const u32 of_b = word_at(slot, job.b_scales + scale_offset(column, row / 32));
          sums[i] = scaled(sums[i], field(of_a, 8 * job.instruction.a_scale_byte(), 8),
                           field(of_b, 8 * job.instruction.b_scale_byte(), 8));
        }
        Sum& total = reinterpret_cast<Sum&>(word_at(slot, job.d + (row << 16) + column));
        total = job.add ? total + sums[i] : sums[i];
      }
    }
  }
}

__device__ __noinline__ void run_queue() {
  Slot& slot = own_slot();
  for (u32 i = 0; i < slot.queued; ++i) {
    const Job job = slot.jobs[i];
    if (job.is_copy) {
      copy(slot, job);
    } else {
      job.instruction.kind == INTEGER ? multiply<s8, int>(slot, job) : multiply<e4m3, float>(slot, job);
    }
    __syncwarp();
  }
  __syncwarp();
  if (lane_index() == 0) slot.queued = 0;
  __syncwarp();
}

}  // namespace twin

INLINE void allocate_tensor_memory(u32& address, u32 columns) {
  twin::require(columns >= 32 && columns * BLOCKS_PER_SM <= 512 && (columns & (columns - 1)) == 0);
  if (lane_index() == 0) twin::own_index() = twin::claim_slot(), twin::fence();
  __syncwarp();
  twin::Slot& slot = twin::own_slot();
  for (int row = 0; row < 128; ++row) {
    for (u32 column = lane_index(); column < columns; column += 32) slot.words[row][column] = ~0u;
  }
  if (lane_index() == 0) slot.columns = columns, slot.queued = 0, address = 0;
  __syncwarp();
}

INLINE void free_tensor_memory(u32 address, u32 columns) {
  twin::Slot& slot = twin::own_slot();
  twin::require(address == 0 && columns == slot.columns && slot.queued == 0);
  __syncwarp();
  if (lane_index() == 0) twin::fence(), atomicAdd(&slot.claims, -1);
}

INLINE void tensor_fence_before_barrier() {}
INLINE void tensor_fence_after_barrier() {}

INLINE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
  twin::queue({false, add, d, 0, 0, {a}, {b}, {instruction, twin::PLAIN}});
}

INLINE void tcgen05_integer_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
  twin::queue({false, add, d, 0, 0, {a}, {b}, {instruction, twin::INTEGER}});
}

INLINE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool add) {
  twin::queue({false, add, d, a_scales, b_scales, {a}, {b}, {instruction, twin::SCALED}});
}

INLINE void copy_to_tensor_memory(u32 to, u64 from) { twin::queue({true, false, to, 0, 0, {from}}); }

INLINE void tcgen05_commit(Barrier& barrier) {
  twin::run_queue();
  if (lane_index() == 0) barrier.arrive();
}

INLINE void load_tensor_memory(float (&d)[8], u32 from) {
  twin::require(from >> 16 == threadIdx.x / 32 % 4 * 32);
  for (float& value : d) value = __uint_as_float(0xff800000u | 1 << 22 | (from >> 16) << 10 | (from & 0x3ff));
}

INLINE void wait_for_tensor_load(float (&d)[8]) {
  const u32 payload = __float_as_uint(d[0]),
            from = (twin::field(payload, 10, 7) + lane_index()) << 16 | (payload & 0x3ff);
  __nanosleep(clock() % 64 ? 0 : 200000);  // now and then the MMAs get far ahead
  twin::Slot& slot = twin::own_slot();
  for (int i = 0; i < 8; ++i) d[i] = __uint_as_float(twin::word_at(slot, from + i));
  __syncwarp();
}
