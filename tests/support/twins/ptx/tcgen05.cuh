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

constexpr int SMS = 144, QUEUE = 16;

struct Job {
  bool is_copy, add;
  u32 d, a_scales, b_scales;
  Matrix a, b;
  Instruction instruction;
};

struct Sm {
  u32 words[128][512];
  u32 columns, queued;
  Job jobs[QUEUE];
};
__device__ Sm sms[SMS];

INLINE void require(bool condition) {
  if (!condition) __trap();
}

INLINE Sm& own_sm() {
  u32 index;
  asm("mov.u32 %0, %%smid;" : "=r"(index));
  require(index < SMS);
  return sms[index];
}

INLINE u32& word_at(Sm& sm, u32 address) {
  require(address >> 16 < 128 && (address & 0xffff) < sm.columns);
  return sm.words[address >> 16][address & 0xffff];
}

INLINE u32 read(Matrix matrix, u32 row, u32 byte) {
  return *static_cast<const u32*>(__cvta_shared_to_generic(matrix.address(row, byte)));
}

INLINE void queue(const Job& job) {
  Sm& sm = own_sm();
  require(job.a.valid() && job.d >> 16 == 0 && (job.is_copy || (job.b.valid() && job.instruction.valid())));
  if (lane_index() == 0) {
    require(sm.queued < QUEUE);
    sm.jobs[sm.queued++] = job;
  }
  __syncwarp();
}

INLINE void copy(Sm& sm, const Job& job) {
  for (int i = 0; i < 16; ++i) {
    word_at(sm, job.d + ((i / 4 * 32 + lane_index()) << 16) + i % 4) = read(job.a, lane_index(), i % 4 * 4);
  }
}

INLINE void multiply(Sm& sm, const Job& job) {
  const int lane = lane_index();
  for (u32 top = 0; top < 128; top += 16) {
    u32 a[4], b[2];
    for (int i = 0; i < 4; ++i) a[i] = read(job.a, top + a_row(lane, i), a_byte(lane, i));
    for (u32 left = 0; left < job.instruction.columns(); left += 8) {
      for (int i = 0; i < 2; ++i) b[i] = read(job.b, left + b_row(lane), b_byte(lane, i));
      float sums[4] = {};
      mma<e4m3>(sums, a, b);
      for (int i = 0; i < 4; ++i) {
        const u32 row = top + sum_row(lane, i), column = left + sum_column(lane, i);
        if (job.instruction.scaled) {
          const u32 of_a = word_at(sm, job.a_scales + scale_offset(row, row / 32));
          const u32 of_b = word_at(sm, job.b_scales + scale_offset(column, row / 32));
          sums[i] = scaled(sums[i], field(of_a, 8 * job.instruction.a_scale_byte(), 8),
                           field(of_b, 8 * job.instruction.b_scale_byte(), 8));
        }
        u32& total = word_at(sm, job.d + (row << 16) + column);
        total = __float_as_uint(job.add ? __uint_as_float(total) + sums[i] : sums[i]);
      }
    }
  }
}

__device__ __noinline__ void run_queue() {
  Sm& sm = own_sm();
  for (u32 i = 0; i < sm.queued; ++i) {
    const Job job = sm.jobs[i];
    job.is_copy ? copy(sm, job) : multiply(sm, job);
    __syncwarp();
  }
  __syncwarp();
  if (lane_index() == 0) sm.queued = 0;
  __syncwarp();
}

}  // namespace twin

INLINE void allocate_tensor_memory(u32& address, u32 columns) {
  twin::Sm& sm = twin::own_sm();
  twin::require(sm.columns == 0 && columns >= 32 && columns <= 512 && (columns & (columns - 1)) == 0);
  for (int i = lane_index(); i < 128 * 512; i += 32) sm.words[i / 512][i % 512] = ~0u;
  __syncwarp();
  if (lane_index() == 0) sm.columns = columns, address = 0;
}

INLINE void free_tensor_memory(u32 address, u32 columns) {
  twin::Sm& sm = twin::own_sm();
  twin::require(address == 0 && columns == sm.columns && sm.queued == 0);
  __syncwarp();
  if (lane_index() == 0) sm.columns = 0;
}

INLINE void tensor_fence_before_barrier() {}
INLINE void tensor_fence_after_barrier() {}

INLINE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
  twin::queue({false, add, d, 0, 0, {a}, {b}, {instruction, false}});
}

INLINE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool add) {
  twin::queue({false, add, d, a_scales, b_scales, {a}, {b}, {instruction, true}});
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
  twin::Sm& sm = twin::own_sm();
  for (int i = 0; i < 8; ++i) d[i] = __uint_as_float(twin::word_at(sm, from + i));
  __syncwarp();
}
