// Hopper's warpgroup MMA on 16-bit values, with `a` (64 x 16) in registers. `d` and `b` are as in wgmma.cuh.
//
// A lane's a[h + 2j] is two values of row lane / 4 + 8h of the warp's 16, from column 8j + 2 (lane % 4).
#pragma once
#include "ptx/wgmma.cuh"

// The sums have the same operand numbers as in wgmma.cuh, and those of `a` follow them.
// clang-format off
#define WGMMA_RS(N, A, TYPES)                                                                                          \
  asm volatile("{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %2, 0; mov.b64 b, {%1, " DESCRIPTOR_HIGH "};\n"        \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPES " {" SLOTS_##N "}, {" A "}, b, add, 1, 1, 0; }" \
               : "=r"(unused), "+r"(b), "+r"(add), SUMS_##N("+f")                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

#define DEFINE_WGMMA_RS(N, A)                                                                           \
  template <class T>                                                                                    \
  INLINE void wgmma(Width<N>, float* d, const u32 (&a)[4], u32 b, int add) {                            \
    u32 unused;                                                                                         \
    if constexpr (same<T, bf16>) { WGMMA_RS(N, A, "bf16.bf16"); } else { WGMMA_RS(N, A, "f16.f16"); }   \
  }

DEFINE_WGMMA_RS(16, "%11, %12, %13, %14") DEFINE_WGMMA_RS(32, "%19, %20, %21, %22")
DEFINE_WGMMA_RS(48, "%27, %28, %29, %30") DEFINE_WGMMA_RS(64, "%35, %36, %37, %38")
DEFINE_WGMMA_RS(80, "%43, %44, %45, %46") DEFINE_WGMMA_RS(96, "%51, %52, %53, %54")
DEFINE_WGMMA_RS(112, "%59, %60, %61, %62") DEFINE_WGMMA_RS(128, "%67, %68, %69, %70")
DEFINE_WGMMA_RS(144, "%75, %76, %77, %78") DEFINE_WGMMA_RS(160, "%83, %84, %85, %86")
DEFINE_WGMMA_RS(176, "%91, %92, %93, %94") DEFINE_WGMMA_RS(192, "%99, %100, %101, %102")
DEFINE_WGMMA_RS(208, "%107, %108, %109, %110")
    // clang-format on
