// Tiles of a product with quantized weights, which are decoded in registers.
//
// Each group of rows is summed with the codes' bare numbers, and then scaled.
#pragma once

#include "panels.h"

namespace maxtext {

template <class C>
constexpr int kRowsInCode = sizeof(C) == 4 ? 8 : 1;

// The numbers of the four bits of each word that start at `shift`.
INLINE Floats Nibbles(Int4s, Words words, int shift) {
  return __builtin_convertvector((Ints)(words << (28 - shift)) >> 28, Floats);
}
INLINE Floats Nibbles(Fp4s, Words words, int shift) {
  const Words bits = words >> shift, size = bits & 7;
  const Words normal = (size << 22) + (126u << 23);
  return (Floats)((size < 2 ? (Words)(size == 1) & (126u << 23) : normal) | (bits & 8) << 28);
}

// Row i of those that a vector of codes holds.
template <class C>
INLINE Floats Numbers(const C* from, int i) {
  if constexpr (kRowsInCode<C> == 1) {
    return Load(from);
  } else {
#if defined(__AVX512F__)
    const Floats table = Nibbles(C{}, Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, 0);
    return (Floats)_mm512_permutexvar_ps((__m512i)(Read<Words>(from) >> 4 * i), (__m512)table);
#else
    return Nibbles(C{}, Read<Words>(from), 4 * i);
#endif
  }
}

// x[depth, R] times N panels, from p and `apart` from each other, a strip at a time.
template <int R, int N, class C, bool kHasZeros>
void StreamTile(const float* x, int64_t depth, const Coded<C, kHasZeros>& weights,
                const Product& product, int64_t group, int64_t row, int64_t p, int64_t apart) {
  constexpr int kStep = kRowsInCode<C>;
  const int64_t length = depth / kStep * kPanel, scale_rows = depth / weights.group_size;
  const int64_t first = group * product.panels() + p;
  for (int strip = 0; strip < kStrips; ++strip) {
    Floats total[N][R][2] = {};
    const C* from = weights.codes + first * length + strip * kLanes;
    const float* inputs = x;
    for (int64_t g = 0; g < scale_rows; ++g) {
      const auto place = [&](int n) { return ((first + n * apart) * scale_rows + g) * kPanel; };
      Floats sums[N][R][2] = {}, zeros[N][2];
      if constexpr (kHasZeros) {
        UNROLL for (int n = 0; n < N; ++n) {
          LoadStrip(weights.zeros + place(n), strip, zeros[n][0], zeros[n][1]);
        }
      }
      for (int64_t k = 0; k < weights.group_size; k += kStep, from += kPanel, inputs += kStep * R) {
        UNROLL for (int n = 0; n < N; ++n) {
          Prefetch<3>(from + n * apart * length, 2048);
          if constexpr (kStep > 1) Prefetch<3>(from + n * apart * length, 2048 + 64);
        }
        UNROLL for (int i = 0; i < kStep; ++i) {
          UNROLL for (int n = 0; n < N; ++n) {
            UNROLL for (int half = 0; half < 2; ++half) {
              Floats numbers = Numbers(from + n * apart * length + half * kPanel / 2, i);
              if constexpr (kHasZeros) numbers -= zeros[n][half];
              UNROLL for (int r = 0; r < R; ++r) sums[n][r][half] += numbers * inputs[i * R + r];
            }
          }
        }
      }
      UNROLL for (int n = 0; n < N; ++n) {
        Floats low, high;
        if (const auto floats = std::get_if<const float*>(&weights.scales)) {
          LoadStrip(*floats + place(n), strip, low, high);
        } else if (const auto halves = std::get_if<const Half*>(&weights.scales)) {
          LoadStrip(*halves + place(n), strip, low, high);
        } else {
          LoadStrip(*std::get_if<const uint16_t*>(&weights.scales) + place(n), strip, low, high);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          total[n][r][0] += sums[n][r][0] * low;
          total[n][r][1] += sums[n][r][1] * high;
        }
      }
    }
    for (int n = 0; n < N; ++n) {
      for (int r = 0; r < R; ++r) {
        Finish(product, p + n * apart, strip, row + r, total[n][r][0], total[n][r][1]);
      }
    }
  }
}

// A panel of codes is small enough to stay in the cache from one tile of rows to the next.
template <int R, class C, bool kHasZeros>
void PanelTile(const float* x, int64_t depth, const Coded<C, kHasZeros>& weights,
               const Product& product, int64_t group, int64_t row, int64_t p, int64_t, int64_t) {
  StreamTile<R, 1>(x, depth, weights, product, group, row, p, 0);
}

}  // namespace maxtext
