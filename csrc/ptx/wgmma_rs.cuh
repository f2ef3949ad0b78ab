// Hopper's warpgroup MMA with `a` (64 rows of 32 bytes) in registers. `d` and `b` are as in wgmma.cuh.
//
// A lane's a[h + 2j] is four bytes of row lane / 4 + 8h of the warp's 16, from byte 16j + 4 (lane % 4).
#pragma once
#include "ptx/wgmma.cuh"

// The sums have the same operand numbers as in wgmma.cuh, and those of `a` follow them.
// clang-format off
#define WGMMA_RS(N, A, KIND, CONSTRAINT, FLAGS)                                                                  \
  asm volatile("{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %2, 0; mov.b64 b, {%1, " DESCRIPTOR_HIGH "};\n"  \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND " {" SLOTS_##N "}, {" A "}, b, add" FLAGS "; }"       \
               : "=r"(unused), "+r"(b), "+r"(add), SUMS_##N(CONSTRAINT)                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

#define DEFINE_WGMMA_RS(N, A)                                                                 \
  template <class T>                                                                          \
  INLINE void wgmma(Width<N>, Sum<T>* d, const u32 (&a)[4], u32 b, int add) {                 \
    u32 unused;                                                                               \
    if constexpr (same<T, bf16>) { WGMMA_RS(N, A, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0"); }  \
    if constexpr (same<T, f16>) { WGMMA_RS(N, A, "k16.f32.f16.f16", "+f", ", 1, 1, 0"); }     \
    if constexpr (same<T, e4m3>) { WGMMA_RS(N, A, "k32.f32.e4m3.e4m3", "+f", ", 1, 1"); }     \
    if constexpr (same<T, s8>) { WGMMA_RS(N, A, "k32.s32.s8.s8", "+r", ""); }                 \
  }

DEFINE_WGMMA_RS(16, "%11, %12, %13, %14") DEFINE_WGMMA_RS(32, "%19, %20, %21, %22")
DEFINE_WGMMA_RS(48, "%27, %28, %29, %30") DEFINE_WGMMA_RS(64, "%35, %36, %37, %38")
DEFINE_WGMMA_RS(80, "%43, %44, %45, %46") DEFINE_WGMMA_RS(96, "%51, %52, %53, %54")
DEFINE_WGMMA_RS(112, "%59, %60, %61, %62") DEFINE_WGMMA_RS(128, "%67, %68, %69, %70")
DEFINE_WGMMA_RS(144, "%75, %76, %77, %78") DEFINE_WGMMA_RS(160, "%83, %84, %85, %86")
DEFINE_WGMMA_RS(176, "%91, %92, %93, %94") DEFINE_WGMMA_RS(192, "%99, %100, %101, %102")
DEFINE_WGMMA_RS(208, "%107, %108, %109, %110")
    // clang-format on
