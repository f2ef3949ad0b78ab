// TMA, the tensor memory accelerator: asynchronous copies between global and shared memory, either of a run of bytes
// (bulk) or of a box of a tensor that a TensorMap describes. Also prefetches into L2.
#pragma once
#include "ptx/mbarrier.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The L2 policy for data that is read once, or for data that is read again.
INLINE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

// With TO_CLUSTER the bytes land, and are counted, at the same addresses in each block whose bit is set in `ranks`.
template <bool TO_CLUSTER>
INLINE void bulk_load(void* to, const void* from, u32 bytes, Barrier& barrier, u64 policy, u16 ranks) {
  if constexpr (TO_CLUSTER) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4, %5;"
        :
        : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "h"(ranks), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;"
        :
        : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
  }
}

// What lies outside the tensor arrives as zeros, and is counted like the rest of the box.
template <bool TO_CLUSTER>
INLINE void tma_load_2d(void* to, const TensorMap& map, int column, int row, Barrier& barrier, u16 ranks) {
  if constexpr (TO_CLUSTER) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(ranks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
  }
}

// The same, from one matrix of a stack.
template <bool TO_CLUSTER>
INLINE void tma_load_3d(void* to, const TensorMap& map, int column, int row, int matrix, Barrier& barrier, u16 ranks) {
  if constexpr (TO_CLUSTER) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&barrier)),
          "h"(ranks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&barrier))
        : "memory");
  }
}

// What lies outside the tensor is not written.
INLINE void tma_store_2d(const TensorMap& map, int column, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :
               : "l"(&map), "r"(column), "r"(row), "r"(from)
               : "memory");
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" : : : "memory"); }

// Waits until all but this thread's latest PENDING commits have finished reading shared memory.
template <int PENDING>
INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

// L2 is where all writes meet, so a prefetch can never make a later read stale.
INLINE void bulk_prefetch(const void* from, u32 bytes) {
  if constexpr (__CUDA_ARCH__ >= 900)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(from), "r"(bytes));
}

INLINE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

INLINE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map)); }
