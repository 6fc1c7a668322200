// Vectors of float32, and matrices as Python describes them.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#define KERNEL extern "C" __attribute__((visibility("default")))  // all else is private to one build
#define UNROLLED _Pragma("GCC unroll 12")  // so that an array of vectors stays in registers

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int Integers __attribute__((vector_size(4 * LANES)));

enum Type : long { FLOAT32, BFLOAT16, FLOAT16 };

// Strides count entries. One of the two is 1.
struct Matrix {
  char* data;
  long rows, columns, row_stride, column_stride;
  Type type;

  long entry_bytes() const { return type == FLOAT32 ? 4 : 2; }
  char* at(long row, long column) const { return data + (row * row_stride + column * column_stride) * entry_bytes(); }
  float* operator[](long row) const { return (float*)data + row * row_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride, type}; }

  // Like Python's slices, these stop at the matrix's edge.
  Matrix rows_from(long first, long count) const {
    return {at(first, 0), std::min(count, rows - first), columns, row_stride, column_stride, type};
  }
  Matrix columns_from(long first, long count) const { return transposed().rows_from(first, count).transposed(); }
};

inline Matrix dense(const float* data, long rows, long columns) {
  return {(char*)data, rows, columns, columns, 1, FLOAT32};
}

inline long divide_up(long total, long size) { return (total + size - 1) / size; }

// Memory that a thread keeps between calls, aligned to a cache line.
class Room {
  struct alignas(64) Line {
    float entries[16];
  };
  std::vector<Line> lines;

 public:
  Matrix matrix(long rows, long columns) {
    long stride = divide_up(columns, 16);
    if (long(lines.size()) < rows * stride) lines.resize(rows * stride);
    return {(char*)lines.data(), rows, columns, 16 * stride, 1, FLOAT32};
  }
};

// Memory that will be read next. It is asked for at an even pace, while the present block is multiplied.
struct Ahead {
  const char* place;
  long pace;  // bytes for each turn of the innermost loop
};

inline Vector filled(float value) { return value - Vector{}; }

// Up to LANES entries. The lanes past `count` get `rest`.
inline Vector load(const float* from, long count = LANES, float rest = 0) {
  Vector whole;
  if (count >= LANES) return std::memcpy(&whole, from, sizeof whole), whole;
  Vector part = filled(rest);
  for (long lane = 0; lane < count; lane++) part[lane] = from[lane];
  return part;
}

inline void store(float* to, Vector vector, long count = LANES) {
  if (count >= LANES) return void(std::memcpy(to, &vector, sizeof vector));
  for (long lane = 0; lane < count; lane++) to[lane] = vector[lane];
}

inline float sum(Vector vector) {
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += vector[lane];
  return total;
}

// Calls `take(first, count)` for each vector of a row. Only the last may be short.
template <class Take>
inline void by_vectors(long length, Take take) {
  long first = 0;
  for (; first + LANES <= length; first += LANES) take(first, LANES);
  if (first < length) take(first, length - first);
}

inline float dot(const float* one, const float* other, long length) {
  Vector products = {};
  by_vectors(length, [&](long i, long count) { products += load(one + i, count) * load(other + i, count); });
  return sum(products);
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where the series to r^7 is good to float32's last bit. NaN stays NaN.
inline Vector exponential(Vector x) {
  const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vector bounded = x > 88.f ? filled(88.f) : x;
  Vector rounded = bounded * 1.44269504f + rounder, n = rounded - rounder;
  Vector r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;  // ln(2) in two parts
  Vector series = filled(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Vector{} : series * Vector((Integers(rounded) + 127) << 23);
}
