// The activations of a layer, as every kernel that reads them is told about them.
#pragma once
#include "common/types.cuh"

// A matrix with one token in each row. A shard may start inside a K block: its column c is then column c + offset of
// the grid of K blocks, and the rest of that grid reads as zero.
template <class T>
struct Tokens {
  const T* values;
  i64 stride;
  int rows, columns, offset;

  // Another matrix of the same shape.
  INLINE Tokens at(const T* other) const { return {other, stride, rows, columns, offset}; }
};
