// Tiles of a product with quantized weights, which are decoded in registers.
//
// Each group of rows is summed with the codes' bare numbers, and then scaled.
#pragma once

#include "panels.h"

namespace maxtext {

template <class C>
constexpr int kRowsInCode = sizeof(C) == 4 ? 8 : 1;

// Zen 3 multiplies subnormal floats at full speed. So there an Int4s' masked bits are read as a
// float 2^149 times too small, which saves converting them. Larger inputs keep the sums in range.
#if defined(__znver3__) && !defined(__AVX512F__)
constexpr int kMaskedRows = 6;
constexpr float kInt4InputScale = 0x1p80f, kInt4SumScale = 0x1p-69f;
INLINE Floats FromMasked(Words bits) { return (Floats)bits; }

// XLA sets its threads to take subnormals for 0.
struct Int4Mode {
  const unsigned before = _mm_getcsr();
  Int4Mode() { Set(before & ~(_MM_DENORMALS_ZERO_MASK | _MM_FLUSH_ZERO_MASK)); }
  ~Int4Mode() { Set(before); }
  static void Set(unsigned mode) { asm volatile("vldmxcsr %0" : : "m"(mode) : "memory"); }
};
#else
constexpr int kMaskedRows = 7;
constexpr float kInt4InputScale = 1, kInt4SumScale = 1;
INLINE Floats FromMasked(Words bits) { return __builtin_convertvector((Ints)bits, Floats); }
struct Int4Mode {};
#endif

// A mask alone leaves row i of a word of Int4s as 16^i times its number plus 8. So these take their
// inputs in blocks of nine: eight that are divided to match, and the eight's sum.
template <class C>
constexpr int kInputsInCode = std::is_same_v<C, Int4s> ? 9 : kRowsInCode<C>;

// From x[depth, R].
template <int R>
void InputsForInt4s(const float* __restrict x, int64_t depth, float* __restrict to) {
  for (int64_t k = 0; k < depth; k += 8, x += 8 * R, to += 9 * R) {
    for (int r = 0; r < R; ++r) {
      float sum = 0;
      UNROLL for (int i = 0; i < 8; ++i) {
        to[i * R + r] = x[i * R + r] * (kInt4InputScale / (1 << 4 * (i % kMaskedRows)));
        sum += x[i * R + r];
      }
      to[8 * R + r] = sum * kInt4SumScale;
    }
  }
}

// Row i of those that a vector of codes holds.
template <class C>
INLINE Floats Numbers(const C* from, int) {
  return Load(from);
}
INLINE Floats Numbers(const Int4s* from, int i) {
  const Words words = Read<Words>(from) >> (i < kMaskedRows ? 0 : 4 * kMaskedRows);
  return FromMasked(words & 15u << 4 * (i % kMaskedRows));
}
INLINE Floats Numbers(const Fp4s* from, int i) {
  const Words bits = Read<Words>(from) >> 4 * i;
#if defined(__AVX512F__)
  const Floats table = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
  return (Floats)_mm512_permutexvar_ps((__m512i)bits, (__m512)table);
#elif defined(__AVX2__)
  const Floats table = {0, .5, 1, 1.5, 2, 3, 4, 6};
  return (Floats)((Words)_mm256_permutevar8x32_ps((__m256)table, (__m256i)bits) | (bits & 8) << 28);
#elif defined(__aarch64__)  // The upper two bytes of each float. An index out of range gives 0.
  const uint16x8_t sizes = {0, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0};
  const uint8x16x2_t table = {{(uint8x16_t)sizes, (uint8x16_t)(sizes | 0x8000)}};
  return (Floats)vqtbl2q_u8(table, (uint8x16_t)((bits & 15) * 0x02020000u + 0x0100ffffu));
#else
  const Words size = bits & 7, normal = (size << 22) + (126u << 23);
  return (Floats)((size < 2 ? (Words)(size == 1) & (126u << 23) : normal) | (bits & 8) << 28);
#endif
}

INLINE Floats LoadScales(const Scales& scales, int64_t place) {
  if (const auto floats = std::get_if<const float*>(&scales)) return Load(*floats + place);
  if (const auto halves = std::get_if<const Half*>(&scales)) return Load(*halves + place);
  return Load(*std::get_if<const uint16_t*>(&scales) + place);
}

// x[depth, R] times S strips, from `strip` on, of N panels, from p and `apart` from each other.
template <int R, int N, int S, class C, bool kHasZeros>
void CodedTile(const float* x, int64_t depth, const Coded<C, kHasZeros>& weights,
               const Product& product, int64_t group, int64_t row, int64_t p, int64_t apart,
               int strip) {
  constexpr bool kBiased = std::is_same_v<C, Int4s>;
  constexpr float kUnscale = kBiased ? 1 / kInt4SumScale : 1;
  [[maybe_unused]] const std::conditional_t<kBiased, Int4Mode, std::monostate> mode{};
  constexpr int kStep = kRowsInCode<C>, kVectors = 2 * S * N;
  const int64_t length = depth / kStep * kPanel, scale_rows = depth / weights.group_size;
  const int64_t first = group * product.panels() + p;
  const auto panel = [&](int v) { return v / (2 * S) * apart; };
  const auto column = [&](int v) { return v % 2 * kPanel / 2 + (strip + v / 2 % S) * kLanes; };
  const C* from = weights.codes + first * length;
  Floats total[R][kVectors] = {};
  for (int64_t g = 0; g < scale_rows; ++g) {
    const auto place = [&](int v) {
      return ((first + panel(v)) * scale_rows + g) * kPanel + column(v);
    };
    Floats sums[R][kVectors] = {}, zeros[kVectors] = {};
    float input_sums[R] = {};
    if constexpr (kHasZeros) {
      UNROLL for (int v = 0; v < kVectors; ++v) zeros[v] = Load(weights.zeros + place(v));
    }
    for (int64_t k = 0; k < weights.group_size; k += kStep) {
      UNROLL for (int n = 0; n < N; ++n) {
        Prefetch<3>(from + n * apart * length, 2048);
        if constexpr (kStep > 1) Prefetch<3>(from + n * apart * length, 2048 + 64);
      }
      UNROLL for (int i = 0; i < kStep; ++i) {
        UNROLL for (int v = 0; v < kVectors; v += 2) {
          Floats low = Numbers(from + panel(v) * length + column(v), i);
          Floats high = Numbers(from + panel(v) * length + column(v + 1), i);
          if constexpr (kHasZeros && !kBiased) {
            low -= zeros[v];
            high -= zeros[v + 1];
          }
          UNROLL for (int r = 0; r < R; ++r) {
            AddProduct(sums[r][v], low, x[i * R + r]);
            AddProduct(sums[r][v + 1], high, x[i * R + r]);
          }
        }
        // Or the compiler keeps words and masks in registers, and the sums in memory.
        if constexpr (R > 1) asm volatile("" ::: "memory");
      }
      if constexpr (kBiased) {
        UNROLL for (int r = 0; r < R; ++r) input_sums[r] += x[kStep * R + r];
      }
      from += kPanel;
      x += kInputsInCode<C> * R;
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scales = LoadScales(weights.scales, place(v));
      UNROLL for (int r = 0; r < R; ++r) {
        if constexpr (kBiased) AddProduct(sums[r][v], -8 - zeros[v], input_sums[r]);
        AddProduct(total[r][v], sums[r][v], scales);
      }
    }
  }
  for (int r = 0; r < R; ++r) {
    for (int v = 0; v < kVectors; v += 2) {
      Finish(product, p + panel(v), strip + v / 2 % S, row + r, total[r][v] * kUnscale,
             total[r][v + 1] * kUnscale);
    }
  }
}

template <int R, int N, class C, bool kHasZeros>
void StreamTile(const float* x, int64_t depth, const Coded<C, kHasZeros>& weights,
                const Product& product, int64_t group, int64_t row, int64_t p, int64_t apart) {
  CodedTile<R, N, kStrips>(x, depth, weights, product, group, row, p, apart, 0);
}

// A panel of codes is small enough to stay in the cache from one tile of rows to the next.
template <int R, class C, bool kHasZeros>
void PanelTile(const float* x, int64_t depth, const Coded<C, kHasZeros>& weights,
               const Product& product, int64_t group, int64_t row, int64_t p, int64_t, int64_t) {
  for (int strip = 0; strip < kStrips; ++strip) {
    CodedTile<R, 1, 1>(x, depth, weights, product, group, row, p, 0, strip);
  }
}

}  // namespace maxtext
