// Packed weights and their products' results; matmul.py describes the packing.
#pragma once

#include <variant>

#include "simd.h"

namespace maxtext {

constexpr int kPanel = 32;
constexpr int kStrips = kPanel / (2 * kLanes);

// A strip is one vector from each half of a panel's row.
template <class W>
INLINE void LoadStrip(const W* row, int strip, Floats& low, Floats& high) {
  low = Load(row + strip * kLanes);
  high = Load(row + strip * kLanes + kPanel / 2);
}
INLINE void LoadStrip(const uint32_t* row, int strip, Floats& low, Floats& high) {
  const Words pairs = Read<Words>(row + strip * kLanes);
  low = (Floats)(pairs << 16);
  high = (Floats)(pairs & 0xffff0000u);
}

template <class W>
constexpr int kRowLength = std::is_same_v<W, uint32_t> ? kPanel / 2 : kPanel;

enum class Int4s : uint32_t {};  // Eight rows of a column.
enum class Fp4s : uint32_t {};

using Scales = std::variant<const float*, const uint16_t*, const Half*>;

// Codes have scales, and perhaps zero points, for each column and every `group_size` rows.
template <class C, bool kHasZeros = false>
struct Coded {
  const C* codes;
  Scales scales;
  const int8_t* zeros;
  int64_t group_size;
};

// A word holds two rows of a column, or four. The latter have a scale for each column.
struct Bf16Pairs {
  const uint32_t* words;
};
struct Int8Quads {
  const uint32_t* words;
  Scales scales;
};

// A word holds two rows of a column as int16s, with a scale for each column.
struct ShortPairs {
  const uint32_t* words;
  const float* scales;
};

// Integers for inputs in 8 bits, which are rounded in blocks.
template <int kBits, bool kHasZeros = false>
struct ByteCodes {
  const uint32_t* words;
  Scales scales;
  const int8_t* zeros;
  int64_t group_size;
};

// One of the matrices that the same rows are multiplied by, and its result.
struct Product {
  std::variant<const uint32_t*, const Half*, const float*, Coded<int8_t>, Coded<int8_t, true>,
               Coded<Fp8>, Coded<Int4s>, Coded<Int4s, true>, Coded<Fp4s>, Bf16Pairs, Int8Quads,
               ByteCodes<8>, ByteCodes<4>, ByteCodes<4, true>, ShortPairs>
      weights;
  int64_t width;
  float* out;
  bool is_gate = false;  // Its result is to be its SiLU, times the next product's.
  int64_t panels() const { return CeilDiv(width, kPanel); }
};

INLINE void WriteColumns(const Product& product, int64_t row, int64_t column, Floats sums) {
  WriteUpTo(product.out + row * product.width + column, sums, product.width - column);
}

// Writes one row of a strip of panel p.
INLINE void Finish(const Product& product, int64_t p, int strip, int64_t row, Floats low,
                   Floats high) {
  WriteColumns(product, row, p * kPanel + strip * kLanes, low);
  WriteColumns(product, row, p * kPanel + kPanel / 2 + strip * kLanes, high);
}

// The address may lie past the weights' end.
template <int kLocality>
INLINE void Prefetch(const void* base, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

// A few rows wait on memory. Intel's cores, and Zen up to 3, read faster the more distant streams
// they read. Zen 4 does best with one, fetched far ahead and marked as read once.
#if defined(__AVX512F__) && defined(__SSE4A__)
constexpr bool kOneStream = true;
#else
constexpr bool kOneStream = false;
#endif

}  // namespace maxtext
