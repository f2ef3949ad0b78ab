// Number formats and tensor cores. Sums keep all of FP32's bits, where FP8 tensor cores keep about 14.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "threads.h"

namespace sim {
namespace {

struct Format {
  int exponent_bits, fraction_bits;
  u32 largest;  // the bits of infinity, or of the number that E4M3 saturates to

  int lowest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  u32 sign() const { return 1u << (exponent_bits + fraction_bits); }
};
constexpr Format FORMATS[] = {{4, 3, 0x7e}, {}, {8, 7, 0x7f80}, {5, 10, 0x7c00}};

float decode(Type type, u32 bits) {
  if (type == S8) return static_cast<signed char>(bits);
  const Format& format = FORMATS[type];
  const u32 size = bits & (format.sign() - 1), one = 1 << format.fraction_bits, field = size / one;
  const int exponent = format.lowest_exponent() + std::max(field, 1u) - 1 - format.fraction_bits;
  const float value = size > format.largest ? NAN : std::ldexp(float(size % one + (field ? one : 0)), exponent);
  return (bits & format.sign() ? -1 : 1) * (size == format.largest && type != E4M3 ? INFINITY : value);
}

const auto VALUES = [] {
  static float values[4][65536];
  for (u32 i = 0; i < 4 * 65536; ++i) values[i >> 16][i & 0xffff] = decode(Type(i >> 16), i & 0xffff);
  return values;
}();

void add(Type type, void* d, int i, float sum, bool keep) {
  if (type == S8) {
    static_cast<int*>(d)[i] = (keep ? static_cast<int*>(d)[i] : 0) + int(sum);
  } else {
    static_cast<float*>(d)[i] = (keep ? static_cast<float*>(d)[i] : 0) + sum;
  }
}

}  // namespace

float widen(Type type, u32 bits) { return VALUES[type][bits & 0xffff]; }

u32 narrow(Type type, double value) {
  const Format& format = FORMATS[type];
  if (std::isnan(value)) return format.sign() - 1;
  const double size = std::min(std::abs(value), 0x1p130);
  const int exponent = size ? std::max(std::ilogb(size), format.lowest_exponent()) : format.lowest_exponent();
  const u32 steps = std::nearbyint(std::ldexp(size, format.fraction_bits - exponent));
  const u32 bits = ((exponent - format.lowest_exponent()) << format.fraction_bits) + steps;
  return std::min(bits, format.largest) | (std::signbit(value) ? format.sign() : 0);
}

u32 permute(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> (selectors & 7) * 8 & 0xff;
    result |= (selectors & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

u32 fma_pair(Type type, u32 a, u32 b, u32 c) {
  auto half = [&](int shift) {
    return narrow(type, double(widen(type, a >> shift)) * widen(type, b >> shift) + widen(type, c >> shift)) << shift;
  };
  return half(0) | half(16);
}

u32 larger_magnitudes(u32 a, u32 b) {
  auto half = [&](u32 magnitude) { return std::max(a & magnitude, b & magnitude); };
  return half(0x7fff) | half(0x7fff0000) | ((a ^ b) & 0x80008000);
}

void load_matrices(u32* words, u32 address) {
  const Slot* rows = exchange(shared(address, 16, 16), 16);
  for (u32 i = 0, lane = threadIdx.x % 32; i < 4; ++i) words[i] = rows[8 * i + lane / 4].words[lane % 4];
}

void store_matrices(const u32* words, u32 address) {
  const Slot* lanes = exchange(words, 16);
  u32* row = reinterpret_cast<u32*>(shared(address, 16, 16));
  for (u32 i = 0, lane = threadIdx.x % 32; i < 4; ++i) row[i] = lanes[lane % 8 * 4 + i].words[lane / 8];
  exchange(nullptr, 0);
}

void store_transposed(const u32* words, u32 address) {
  const Slot* lanes = exchange(words, 16);
  u16* row = reinterpret_cast<u16*>(shared(address, 16, 16));
  for (u32 i = 0, lane = threadIdx.x % 32; i < 8; ++i) row[i] = lanes[4 * i + lane % 8 / 2].words[lane / 8] >> lane % 2 * 16;
  exchange(nullptr, 0);
}

// A lane's six words hold two runs of K for each of row g of a, row g + 8 of a, and row g of b. The first lane that
// goes on multiplies for the whole warp, and leaves each lane's four sums in that lane's slot.
void mma(Type type, void* d, const u32* a, const u32* b) {
  enum { MULTIPLIED = 6, SUMS = 8 };
  const u32 words[8] = {a[0], a[2], a[1], a[3], b[0], b[1]}, lane = threadIdx.x % 32;
  Slot* lanes = const_cast<Slot*>(exchange(words, sizeof words));
  if (!lanes[0].words[MULTIPLIED]) {
    using Column = float __attribute__((vector_size(32)));
    Column upper[32], lower[32];  // of a, by K
    float rows[8][32];            // of b
    const auto widen_all = [&](auto code) {
      constexpr int COUNT = 8 / sizeof code;
      for (int from = 0; from < 32; ++from) {
        decltype(code) codes[3][COUNT];
        std::memcpy(codes, lanes[from].words, sizeof codes);
        for (int j = 0, g = from / 4, k = from % 4 * COUNT; j < COUNT; ++j, ++k) {
          upper[k][g] = VALUES[type][codes[0][j]], lower[k][g] = VALUES[type][codes[1][j]];
          rows[g][k] = VALUES[type][codes[2][j]];
        }
      }
      return 4 * COUNT;
    };
    const int depth = type == E4M3 || type == S8 ? widen_all(u8()) : widen_all(u16());
    Column sums[8][2] = {};
    for (int k = 0; k < depth; ++k) {
      for (int n = 0; n < 8; ++n) sums[n][0] += upper[k] * rows[n][k], sums[n][1] += lower[k] * rows[n][k];
    }
    for (int to = 0; to < 32; ++to) {
      for (int i = 0; i < 4; ++i) lanes[to].values[SUMS + i] = sums[to % 4 * 2 + i % 2][i / 2][to / 4];
    }
    lanes[0].words[MULTIPLIED] = true;
  }
  for (int i = 0; i < 4; ++i) add(type, d, i, lanes[lane].values[SUMS + i], true);
}

namespace {

using Row = std::array<float, 32>;  // the values of 32 bytes, and then zeros

Row row_of(Type type, const u8* first_half, const u8* second_half) {
  Row values = {};
  const int size = type == E4M3 || type == S8 ? 1 : 2;
  for (int byte = 0; byte < 32; byte += size) {
    const u8* at = (byte < 16 ? first_half : second_half) + byte % 16;
    values[byte / size] = VALUES[type][size == 1 ? at[0] : at[0] | at[1] << 8];
  }
  return values;
}

// A descriptor here is the low word of one for swizzled rows of 128 bytes.
Row described_row(Type type, u32 descriptor, u32 row, u32 rank) {
  auto chunk = [&](u32 plain) { return shared(in_block(plain ^ (plain >> 3 & 0x70), rank), 16, 16); };
  const u32 start = (descriptor & 0x3fff) * 16 + row * 128;
  return row_of(type, chunk(start), chunk(start + 16));
}

// `row_of_a(half, rank)` gives this thread's two rows. Nothing in shared memory is read before the wait.
template <class RowOfA>
void start_wgmma(Type type, int columns, void* d, RowOfA row_of_a, u32 b, bool keep) {
  defer([=, lane = threadIdx.x % 32, rank = address_of(block_shared) >> 24] {
    const Row of_a[] = {row_of_a(0, rank), row_of_a(1, rank)};
    for (int i = 0; i < columns / 4; ++i) {
      const Row of_b = described_row(type, b, i / 2 * 8 + lane % 4 * 2 + i % 2, rank);
      float sums[2] = {};
      for (int k = 0; k < 32; ++k) sums[0] += of_a[0][k] * of_b[k], sums[1] += of_a[1][k] * of_b[k];
      for (int half = 0; half < 2; ++half) add(type, d, i / 2 * 4 + 2 * half + i % 2, sums[half], keep);
    }
  });
}

}  // namespace

void wgmma(Type type, int columns, void* d, u32 a, u32 b, bool keep) {
  const u32 row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  start_wgmma(type, columns, d, [=](int half, u32 rank) { return described_row(type, a, row + 8 * half, rank); }, b, keep);
}

void wgmma_rs(Type type, int columns, void* d, const u32* a, u32 b, bool keep) {
  const Slot* quad = exchange(a, 16) + threadIdx.x % 32 / 4 * 4;
  u32 chunks[4][4];
  for (int i = 0; i < 16; ++i) chunks[i / 4][i % 4] = quad[i % 4].words[i / 4];
  auto own_row = [=](int half, u32) { return row_of(type, (const u8*)chunks[half], (const u8*)chunks[2 + half]); };
  start_wgmma(type, columns, d, own_row, b, keep);
}

}  // namespace sim
