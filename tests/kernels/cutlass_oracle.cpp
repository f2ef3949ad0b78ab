// Holds the kernels' encodings, and the twins' reading of them, against CUTLASS's headers. Runs on the host.
// Prints a line for each disagreement, and last the places of the swizzled scales of a 300 x 640 matrix.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm120.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

namespace ours {
extern uint3 threadIdx, gridDim;
int __shfl_sync(unsigned, int, int);
size_t __cvta_generic_to_shared(const void*);
float __uint_as_float(unsigned);
#include "sm100/descriptors.cuh"
#include "twin_layouts.cuh"
}  // namespace ours

using namespace cute;
namespace twin = ours::twin;
using Code = float_e4m3_t;
using Exponent = float_ue8m0_t;
constexpr auto K_MAJOR = UMMA::Major::K;

#define EXPECT(ours, theirs)              \
  if (uint64_t(ours) != uint64_t(theirs)) \
  std::printf("differs: %s is %#lx, not %#lx\n", #ours, uint64_t(ours), uint64_t(theirs))

alignas(1024) Code memory[256 * 128];

template <int N>
void check_instructions() {
  const uint32_t plain(UMMA::make_instr_desc<Code, Code, float, 128, N, K_MAJOR, K_MAJOR>());
  EXPECT(ours::describe_mma(N), plain);
  EXPECT((twin::Instruction{plain, twin::PLAIN}.valid()), true);
  EXPECT((twin::Instruction{plain, twin::PLAIN}.columns()), N);
  EXPECT((twin::Instruction{plain, twin::SCALED}.valid()), false);
  const uint32_t other_type(UMMA::make_instr_desc<float_e5m2_t, Code, float, 128, N, K_MAJOR, K_MAJOR>());
  EXPECT((twin::Instruction{other_type, twin::PLAIN}.valid()), false);
  const uint32_t integer(UMMA::make_instr_desc<int8_t, int8_t, int32_t, 128, N, K_MAJOR, K_MAJOR>());
  const uint32_t no_signs(UMMA::make_instr_desc<uint8_t, int8_t, int32_t, 128, N, K_MAJOR, K_MAJOR>());
  EXPECT(ours::describe_integer_mma(N), integer);
  EXPECT((twin::Instruction{integer, twin::INTEGER}.valid()), true);
  EXPECT((twin::Instruction{integer, twin::PLAIN}.valid()), false);
  EXPECT((twin::Instruction{plain, twin::INTEGER}.valid()), false);
  EXPECT((twin::Instruction{no_signs, twin::INTEGER}.valid()), false);
  // These assert that the instructions have such a shape.
  static_assert(sizeof(SM100_MMA_S8_SS<int8_t, int8_t, int32_t, 128, N, K_MAJOR, K_MAJOR>));
  static_assert(sizeof(SM100_MMA_MXF8F6F4_SS<Code, Code, float, Exponent, 128, N, K_MAJOR, K_MAJOR>));
  for (uint32_t byte = 0; byte < 4; ++byte) {
    auto scaled = UMMA::make_instr_desc_block_scaled<Code, Code, float, Exponent, 128, N, K_MAJOR, K_MAJOR>();
    scaled.a_sf_id_ = scaled.b_sf_id_ = byte;
    EXPECT(ours::describe_scaled_mma(N, byte), uint32_t(scaled));
    scaled.b_sf_id_ = 3 - byte;
    const twin::Instruction read{scaled, twin::SCALED};
    EXPECT(read.valid(), true);
    EXPECT(read.a_scale_byte(), byte);
    EXPECT(read.b_scale_byte(), 3 - byte);
  }
}

// On the host CUTLASS takes every address in shared memory for 0.
void check_codes() {
  const auto tile =
      make_tensor(make_smem_ptr(memory), tile_to_shape(UMMA::Layout_K_SW128_Atom<Code>{}, Shape<_256, _128>{}));
  auto descriptor = UMMA::make_umma_desc<K_MAJOR>(local_tile(tile, Shape<_256, _32>{}, make_coord(0, 0)));
  EXPECT(ours::describe_codes(0), descriptor);
  descriptor.start_address_ = 0x38400 >> 4;
  EXPECT(ours::describe_codes(0x38400), descriptor);
  for (int step = 0; step < 4; ++step) {
    const twin::Matrix matrix{ours::moved(ours::describe_codes(0), 2 * step)};
    EXPECT(matrix.valid(), true);
    for (int i = 0; i < 256 * 32; ++i) {
      const int row = i / 32, column = 32 * step + i % 32;
      EXPECT(matrix.address(row, i % 32), &tile(row, column) - memory);
      EXPECT(ours::swizzle(row * 128 + column), &tile(row, column) - memory);
    }
  }
}

// From a row's place in shared memory, through the copy, to where the MMA looks for it. Any width is laid out in
// whole copies of 128 rows.
template <int N>
void check_exponents() {
  constexpr int COPIES = (N + 127) / 128;
  using Mma = SM100_MMA_MXF8F6F4_SS<Code, Code, float, Exponent, 128, N, K_MAJOR, K_MAJOR>;
  using Tiled = decltype(make_tiled_mma(Mma{}));
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<32>;
  const auto layout = Config::deduce_smem_layoutSFB(Tiled{}, Shape<_128, Int<N>, _128>{});
  const auto stored = make_tensor(make_smem_ptr(reinterpret_cast<Exponent*>(memory)), layout);
  const auto wanted = make_tensor<typename Tiled::FrgTypeSFB>(shape(layout));
  const auto of_a = make_tensor<typename Tiled::FrgTypeSFA>(
      shape(Config::deduce_smem_layoutSFA(Tiled{}, Shape<_128, Int<N>, _128>{})));
  auto word = [](const auto& tensor, int place, int step) {  // and in the top two bits, the byte
    return uint32_t(raw_pointer_cast(tensor.data() + tensor.layout()(make_coord(place, 0), 0, step)));
  };
  for (int i = 0; i < N * 4; ++i) {
    const int row = i / 4, step = i % 4;
    EXPECT(4 * ours::exponent_place(row) + step, layout(make_coord(row, 0), 0, step));
    for (int quarter = 0; quarter < 4; ++quarter) {
      EXPECT(twin::scale_offset(row, quarter) | step << 30, word(wanted, row + 128 * COPIES * quarter, step));
      if (row < 128) EXPECT(twin::scale_offset(row, quarter) | step << 30, word(of_a, row + 128 * quarter, step));
    }
  }

  using Copy = SM100_UTCCP_4x32dp128bit_1cta;
  const auto to = make_tensor(wanted.data(), filter_zeros(wanted.layout()));
  const auto copy = make_utccp_copy(Copy{}, to).get_slice(0);
  const auto sources =
      get_utccp_smem_desc_tensor<Copy>(copy.partition_S(make_tensor(stored.data(), filter_zeros(layout))));
  const auto targets = copy.partition_D(to);
  EXPECT(size(targets) / (4 * 512), COPIES);
  for (int part = 0; part < COPIES; ++part) {
    const twin::Matrix from{sources(0, part, 0, 0)};
    EXPECT(ours::moved(ours::describe_exponents(0), 32 * part), from.word);
    EXPECT(4 * part, raw_pointer_cast(targets.data() + targets.layout()(0, part, 0, 0)));
    for (int i = 0; i < 512; ++i) EXPECT(from.address(i / 16, i % 16), 512 * part + i);
  }
}

void check_sums() {
  const auto tiled = make_tiled_mma(SM100_MMA_MXF8F6F4_SS<Code, Code, float, Exponent, 128, 256, K_MAJOR, K_MAJOR>{});
  const auto sums = tiled.make_fragment_C(partition_shape_C(tiled, Shape<_128, _256>{}));
  for (int i = 0; i < 128 * 256; ++i)
    EXPECT(ours::tensor_place(i % 128, i / 128), sums.layout()(make_coord(i % 128, i / 128), 0, 0));
  using Load = Copy_Traits<SM100_TMEM_LOAD_32dp32b8x>;
  for (int i = 0; i < 32 * 8; ++i) {  // in bits
    EXPECT(32 * ours::tensor_place(i / 8, i % 8),
           typename Load::ValID{}(typename Load::DstLayout{}(i / 8, i % 8 * 32)));
  }
}

void check_fragments() {
  using Traits = MMA_Traits<SM120::BLOCKSCALED::SM120_16x8x32_TN_VS<Code, Code, float, Exponent, 32>>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 16; ++i) {
      EXPECT(twin::a_row(lane, i / 4) + 16 * (twin::a_byte(lane, i / 4) + i % 4), Traits::ALayout{}(lane, i));
      if (i < 8) EXPECT(twin::b_row(lane) + 8 * (twin::b_byte(lane, i / 4) + i % 4), Traits::BLayout{}(lane, i));
      if (i < 4) EXPECT(twin::sum_row(lane, i) + 16 * twin::sum_column(lane, i), Traits::CLayout{}(lane, i));
    }
  }
  for (int row = 0; row < 16; ++row) {
    EXPECT(row, Traits::SFALayout{}(twin::lane_of_a_scale(row), 0));
    if (row < 8) EXPECT(row, Traits::SFBLayout{}(twin::lane_of_b_scale(row), 0));
  }
}

int main() {
  for_each(make_seq<16>{}, [](auto i) { check_instructions<16 * (i + 1)>(); });
  check_exponents<16>(), check_exponents<128>(), check_exponents<160>(), check_exponents<256>();
  check_codes(), check_sums(), check_fragments();
  const auto scales = cutlass::detail::Sm1xxBlockScaledConfig<32>::tile_atom_to_shape_SFA(make_shape(300, 1, 640, 1));
  std::printf("\n");
  for (int i = 0; i < 300 * 20; ++i) std::printf("%d ", int(scales(i / 20, i % 20 * 32, 0)));
}
