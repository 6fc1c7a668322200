// Products whose sides are rounded to 16-bit integers, of which AVX2 multiplies twice as many as of float32.
// Each stretch of a row is scaled to the same Euclidean length, so no entry and no sum of products can overflow.
#pragma once
#include "panels.h"

constexpr float INTEGER_LENGTH = 32000;
constexpr long INTEGER_STEP = 16;      // entries in a vector
constexpr long INTEGER_DEPTH = 2048;   // the longest stretch. Its rounding is about a third of bf16's
constexpr long INTEGER_BLOCK = 96;     // rows that stay in the second-level cache
constexpr long INTEGER_FEWEST = 8;     // with fewer rows, rounding the weights takes longer than it saves
constexpr long INTEGER_ROWS = 2, INTEGER_COLUMNS = 5;  // of a tile

typedef int Sums __attribute__((vector_size(32)));

template <long COUNT>
struct Rounded {
  __m256i entries[COUNT][INTEGER_DEPTH / INTEGER_STEP + 2];  // the gap keeps rows apart in the cache
  float units[COUNT];
};

// Sixteen entries: those at even places, and those at odd ones.
struct Halves {
  __m256 even, odd;
};

template <Type TYPE>
inline Halves even_and_odd(const char* from) {
  if (TYPE == BFLOAT16) {
    const __m256i bits = _mm256_loadu_si256((const __m256i*)from);
    return {__m256(_mm256_slli_epi32(bits, 16)), __m256(bits & _mm256_set1_epi32(0xffff0000))};
  }
  const __m256 low = widen_eight<TYPE>(from), high = widen_eight<TYPE>(from + (TYPE == FLOAT32 ? 32 : 16));
  auto in_order = [](__m256 mixed) { return __m256(_mm256_permute4x64_pd(__m256d(mixed), 0xd8)); };
  return {in_order(_mm256_shuffle_ps(low, high, 0x88)), in_order(_mm256_shuffle_ps(low, high, 0xdd))};
}

// Gives what the integer 1 stands for.
template <Type TYPE>
float round_stretch(const char* from, long steps, __m256i* to) {
  constexpr long bytes = INTEGER_STEP * (TYPE == FLOAT32 ? 4 : 2);
  __m256 squares[4] = {};
  for (long step = 0; step < steps; step += 2)
    UNROLLED for (int i : {0, 1}) {
      const auto [even, odd] = even_and_odd<TYPE>(from + (step + i) * bytes);
      squares[2 * i] += even * even;
      squares[2 * i + 1] += odd * odd;
    }
  const __m256 lanes = squares[0] + squares[1] + squares[2] + squares[3];
  float total = 0;
  for (int lane = 0; lane < 8; lane++) total += lanes[lane];
  const float unit = __builtin_sqrtf(total) / INTEGER_LENGTH, factor = unit ? 1 / unit : 0;
  const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  for (long step = 0; step < steps; step++) {
    const auto [even, odd] = even_and_odd<TYPE>(from + step * bytes);
    const __m256i high = _mm256_slli_epi32(__m256i(odd * factor + rounder), 16);
    to[step] = _mm256_blend_epi16(__m256i(even * factor + rounder), high, 0xaa);
  }
  return unit;
}

inline __m256 five_totals(const Sums* sums) {
  auto in_pairs = [](auto one, auto other) { return _mm256_hadd_epi32(__m256i(one), __m256i(other)); };
  const __m256i four = in_pairs(in_pairs(sums[0], sums[1]), in_pairs(sums[2], sums[3]));
  const __m256i half = in_pairs(sums[4], sums[4]), fifth = in_pairs(half, half);
  const __m256i low = _mm256_permute2x128_si256(four, fifth, 0x20), high = _mm256_permute2x128_si256(four, fifth, 0x31);
  return _mm256_cvtepi32_ps(_mm256_add_epi32(low, high));
}

// Adds the products of two rows from `top` on to `out`, which may be smaller than the tile.
inline void integer_tile(const Matrix& out, const Rounded<INTEGER_BLOCK>& left, long top,
                         const Rounded<INTEGER_COLUMNS>& right, long steps, Ahead ahead) {
  Sums sums[INTEGER_ROWS * INTEGER_COLUMNS];
  UNROLLED for (Sums& sum : sums) sum = Sums{};
#pragma GCC unroll 2
  for (long step = 0; step < steps; step++) {
    __builtin_prefetch(ahead.place += ahead.pace, 0, 2);
    const __m256i upper = left.entries[top][step], lower = left.entries[top + 1][step];
    UNROLLED for (int i = 0; i < INTEGER_COLUMNS; i++) {
      __m256i column = right.entries[i][step];
      asm("" : "+x"(column));  // or it would be loaded once for each row
      sums[i] += Sums(_mm256_madd_epi16(upper, column));
      sums[INTEGER_COLUMNS + i] += Sums(_mm256_madd_epi16(lower, column));
    }
  }
  const __m256 products[] = {five_totals(sums), five_totals(sums + INTEGER_COLUMNS)};
  for (long row = top; row < std::min(top + INTEGER_ROWS, out.rows); row++)
    for (long i = 0; i < out.columns; i++) out[row][i] += products[row - top][i] * left.units[row] * right.units[i];
}

inline bool suits_integers(const Matrix& left, const Matrix& right) {
  const bool dense = left.column_stride == 1 && right.row_stride == 1;
  return dense && right.type != FLOAT32 && left.rows >= INTEGER_FEWEST && left.columns % (2 * INTEGER_STEP) == 0;
}

// out += scale * left @ right
template <Type TYPE>
void add_integer_product(const Matrix& out, const Matrix& left, const Matrix& right, float scale) {
  static thread_local std::vector<Rounded<INTEGER_BLOCK>> room(1);
  Rounded<INTEGER_BLOCK>& rows = room[0];
  Rounded<INTEGER_COLUMNS> columns = {};
  const long pairs = left.columns / (2 * INTEGER_STEP);
  const long depth = divide_up(pairs, divide_up(left.columns, INTEGER_DEPTH)) * 2 * INTEGER_STEP;
  const long height = divide_up(out.rows, divide_up(out.rows, INTEGER_BLOCK));
  for (long first_row = 0; first_row < out.rows; first_row += height)
    for (long start = 0; start < left.columns; start += depth) {
      const Matrix block = out.rows_from(first_row, height);
      const long steps = std::min(depth, left.columns - start) / INTEGER_STEP;
      for (long row = 0; row < block.rows; row++)
        rows.units[row] = scale * round_stretch<FLOAT32>(left.at(first_row + row, start), steps, rows.entries[row]);
      for (long first = 0; first < out.columns; first += INTEGER_COLUMNS) {
        const Matrix part = block.columns_from(first, INTEGER_COLUMNS);
        for (long i = 0; i < part.columns; i++)
          columns.units[i] = round_stretch<TYPE>(right.at(start, first + i), steps, columns.entries[i]);
        // Each of the first tiles asks for one of the next columns.
        for (long top = 0, next = 0; top < block.rows; top += INTEGER_ROWS, next++) {
          Ahead ahead = {right.at(start, first + INTEGER_COLUMNS + next), next < INTEGER_COLUMNS ? 32 : 0};
          integer_tile(part, rows, top, columns, steps, ahead);
        }
      }
    }
}
