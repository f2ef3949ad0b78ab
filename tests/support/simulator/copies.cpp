// Asynchronous copies.
#include <cstring>

#include "threads.h"

namespace sim {
namespace {

struct Map {  // as the simulator's tensor_map packs it
  u8* start;
  i64 item, rows, columns, stride, box_rows, box_columns, matrices, matrix_stride;

  u32 box_bytes() const { return box_rows * box_columns * item; }

  // Visits each element of a box: where it lies in shared memory, swizzled, and in the matrix if it is inside.
  template <class Visit>
  void for_each(u32 box, int first_column, int first_row, Visit visit) const {
    const u32 row_bytes = box_columns * item;
    if (first_column * item % 16) fault("a box starts off 16 bytes");
    u8* base = shared(box, box_bytes(), 8 * row_bytes);
    for (u32 offset = 0; offset < box_bytes(); offset += item) {
      const i64 row = first_row + i64(offset / row_bytes), column = first_column + offset % row_bytes / item;
      const bool inside = row >= 0 && row < rows && column >= 0 && column < columns;
      visit(base + (offset ^ (offset >> 3 & (row_bytes - 16))),
            inside ? start + row * stride + column * item : nullptr);
    }
  }
};

void check_global(const void* address, u32 alignment) {
  if (u64(address) % alignment) fault("a misaligned copy from global memory");
}

// Calls `land` for each block that receives the bytes.
template <class Land>
void deliver(u32 to, u32 bytes, u32 barrier, u32 ranks, Land land) {
  for (u32 rank = 0; rank < 8; ++rank) {
    if (ranks ? ranks >> rank & 1 : rank == to >> 24) {
      std::memset(shared(in_block(to, rank), bytes, 16), 0xff, bytes);  // a copy may also land at once
      later([=] { land(in_block(to, rank)), count_bytes(in_block(barrier, rank), bytes); });
    }
  }
}

}  // namespace

void copy(u32 address, const void* from, int bytes, bool zeros) {
  u8* to = shared(address, bytes, bytes);
  if (!zeros) check_global(from, bytes);
  std::memset(to, 0xff, bytes);
  defer([=] { zeros ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes); });
}

void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u32 ranks) {
  check_global(from, 16);
  if (bytes % 16) fault("a bulk copy is not of whole chunks");
  deliver(to, bytes, barrier, ranks, [=](u32 place) { std::memcpy(shared(place, bytes, 16), from, bytes); });
}

void load_box(u32 to, const void* description, int column, int row, int matrix, u32 barrier, u32 ranks) {
  Map map = *static_cast<const Map*>(description);
  if (matrix < 0 ? map.matrices : matrix >= map.matrices) fault("a box of a matrix that the tensor map does not have");
  map.start += matrix * map.matrix_stride;
  deliver(to, map.box_bytes(), barrier, ranks, [=](u32 box) {
    map.for_each(box, column, row, [&](u8* place, const u8* from) {
      from ? std::memcpy(place, from, map.item) : std::memset(place, 0, map.item);
    });
  });
}

void store_box(const void* description, int column, int row, u32 box) {
  defer([=, map = *static_cast<const Map*>(description)] {
    map.for_each(box, column, row, [&](const u8* place, u8* to) {
      if (to) std::memcpy(to, place, map.item);
    });
  });
}

void send(u32 to, float4 value, u32 barrier) {
  deliver(to, 16, barrier, 0, [=](u32 place) { std::memcpy(shared(place, 16, 16), &value, 16); });
}

}  // namespace sim
