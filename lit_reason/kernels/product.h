// Matrix products in float32, whose right side may be stored in 16 bits.
#pragma once
#include "dots.h"
#include "integers.h"
#include "panels.h"

constexpr long TILE_ROWS = 6;  // twelve sums, a panel's two vectors and one entry fit AVX2's sixteen registers
constexpr long BLOCK_DEPTH = 768, BLOCK_WIDTH = 64;  // of the right side: a block stays in the second-level cache
constexpr long OWN_ROWS = 48;  // with this many each, threads share out the rows and all lay out the whole right side

inline bool in_integers = false;

// ROWS rows of `out` from `top` on, a panel at a time. By value, `scale` would take registers that the sums need.
template <int ROWS>
void multiply_rows(const Matrix& out, const Matrix& left, long top, const float* panel, const float& scale, bool add,
                   Ahead& ahead) {
  const long row_stride = left.row_stride, step = left.column_stride, out_stride = out.row_stride, pace = ahead.pace;
  for (long column = 0; column < out.columns; column += PANEL) {
    Vector sums[2 * ROWS];
    UNROLLED for (Vector& sum : sums) sum = Vector{};
    const float* entries = left[top];
    const char* wanted = ahead.place;
#pragma GCC unroll 4
    for (const float* end = panel + left.columns * PANEL; panel != end; panel += PANEL, entries += step) {
      __builtin_prefetch(wanted += pace, 0, 2);
      Vector first = load(panel), second = load(panel + LANES);
      UNROLLED for (int row = 0; row < ROWS; row++) {
        sums[2 * row] += entries[row * row_stride] * first;
        sums[2 * row + 1] += entries[row * row_stride] * second;
      }
    }
    ahead.place = wanted;
    const long columns = out.columns - column;
    const float factor = scale;
    float* corner = out[top] + column;
    auto place = [=](int i) { return corner + i / 2 * out_stride + i % 2 * LANES; };
    if (columns < PANEL) {
      float edge[ROWS][PANEL];
      UNROLLED for (int i = 0; i < 2 * ROWS; i++) store(edge[i / 2] + i % 2 * LANES, sums[i]);
      for (int row = 0; row < ROWS; row++, corner += out_stride)
        for (long i = 0; i < columns; i++) corner[i] = edge[row][i] * factor + (add ? corner[i] : 0);
    } else if (add) {
      UNROLLED for (int i = 0; i < 2 * ROWS; i++) store(place(i), sums[i] * factor + load(place(i)));
    } else {
      UNROLLED for (int i = 0; i < 2 * ROWS; i++) store(place(i), sums[i] * factor);
    }
  }
}

template <Type TYPE>
void multiply_as(Matrix out, Matrix left, Matrix right, float scale, bool add) {
  static constexpr decltype(&multiply_rows<1>) by_height[TILE_ROWS] = {
      multiply_rows<1>, multiply_rows<2>, multiply_rows<3>, multiply_rows<4>, multiply_rows<5>, multiply_rows<6>};
  if (in_integers && suits_integers(left, right)) {
    for (long row = 0; row < out.rows && !add; row++) std::fill_n(out[row], out.columns, 0);
    return add_integer_product<TYPE>(out, left, right, scale);
  }
  static thread_local Room room;
  float* panels = room.matrix(BLOCK_DEPTH, BLOCK_WIDTH)[0];
  const long done = multiply_by_dots<TYPE>(out, left, right, scale, add);
  out = out.columns_from(done, out.columns), right = right.columns_from(done, right.columns);
  if (!out.columns) return;
  const long depth = divide_up(right.rows, 8 * divide_up(right.rows, BLOCK_DEPTH)) * 8;
  // `right` is read in the order in which it is stored: a strip of rows, or of columns, at a time.
  const bool by_rows = right.column_stride == 1;
  const Matrix stored = by_rows ? right : right.transposed();
  const long width = by_rows ? BLOCK_WIDTH : BLOCK_WIDTH / 2;
  const long strip = by_rows ? depth : width, stretch = by_rows ? width : depth;
  const long pace = divide_up(PANEL * right.entry_bytes(), divide_up(out.rows, TILE_ROWS));
  for (long first = 0; first < stored.rows; first += strip) {
    Ahead ahead = {stored.at(first + strip, 0), stored.row_stride == stored.columns ? pace : 0};
    if (first + strip >= stored.rows || !ahead.pace) ahead = {left.data, 0};
    for (long along = 0; along < stored.columns; along += stretch) {
      const long row = by_rows ? first : along, column = by_rows ? along : first;
      lay_out<TYPE>(right.rows_from(row, depth).columns_from(column, width), panels);
      const Matrix out_part = out.columns_from(column, width), left_part = left.columns_from(row, depth);
      // Tiles are of even height, because one of few rows would wait on its own sums.
      for (long top = 0, tiles = divide_up(out.rows, TILE_ROWS), height; tiles; top += height, tiles--) {
        height = divide_up(out.rows - top, tiles);
        by_height[height - 1](out_part, left_part, top, panels, scale, add || row, ahead);
      }
    }
  }
}

// out = scale * left @ right, or with `add` out += that. On one thread, and no side may be empty.
inline void multiply_alone(Matrix out, Matrix left, Matrix right, float scale, bool add) {
  static constexpr std::array by_type = {multiply_as<FLOAT32>, multiply_as<BFLOAT16>, multiply_as<FLOAT16>};
  by_type[right.type](out, left, right, scale, add);
}

// The calling thread's share of a product. Shares depend on the shape of `out` alone, so threads need not wait for
// each other between two products into the same matrix.
inline void multiply_share(Matrix out, Matrix left, Matrix right, float scale, bool add) {
  const long threads = omp_get_num_threads(), thread = omp_get_thread_num(), panels = divide_up(out.columns, PANEL);
  if (out.rows >= OWN_ROWS * threads || panels < std::min(threads, divide_up(out.rows, TILE_ROWS))) {
    const long first = out.rows * thread / threads, count = out.rows * (thread + 1) / threads - first;
    if (count) multiply_alone(out.rows_from(first, count), left.rows_from(first, count), right, scale, add);
  } else {
    const long first = panels * thread / threads * PANEL, count = panels * (thread + 1) / threads * PANEL - first;
    if (count) multiply_alone(out.columns_from(first, count), left, right.columns_from(first, count), scale, add);
  }
}
