// Tiles of a product whose weights go several rows to a word, as AMX and VNNI multiply them.
//
// Those take no float32, so each input is cut into three terms that sum to it: bfloat16s, which
// lose nothing, or the digits of a 24-bit integer, which is scaled to the row's largest number.
#pragma once

#include <algorithm>
#include <cmath>

#include "coded_tiles.h"
#include "panels.h"

#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define MAXTEXT_VNNI
#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
#define MAXTEXT_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif
#endif

namespace maxtext {

// Linux lets a process use AMX once it has asked.
inline bool HasAmx() {
#ifdef MAXTEXT_AMX
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

#ifndef MAXTEXT_VNNI
constexpr bool kHasVnni = false;
#else
constexpr bool kHasVnni = true;

constexpr int kTerms = 3;
constexpr int kLine = 64;       // Bytes in a tile's row, and in the cache's.
constexpr int kStepLines = 16;  // Of weights, for one line of inputs.

struct alignas(kLine) Line {
  int8_t bytes[kLine];
};

// What a kernel multiplies: strips of 16 columns that lie `apart`, by tiles of inputs. A tile is
// [steps, terms, rows] lines of bfloat16s, or [steps, rows, terms] lines of digits.
struct Operands {
  const Line* inputs;
  int64_t rows, steps;
  const Line* weights;
  int64_t apart;
  int64_t ahead, fetched;  // Each step fetches this many lines of each strip, from this far on.

  INLINE const Line* Step(int strip, int64_t step) const {
    return weights + strip * apart + step * kStepLines;
  }
  INLINE void Fetch(int strip, int64_t step, int64_t line) const {
    Prefetch<2>(weights, (strip * apart + ahead + step * fetched + line) * kLine);
  }
};

// For each tile of inputs and each strip: the rows' sums, which are floats or integers.
using TileSums = Ints[4][16];

#ifdef MAXTEXT_AMX
// Registers 0 to 3 hold sums, 4 and 5 inputs, 6 and 7 weights.
struct AmxMode {
  explicit AmxMode(int height) {
    struct alignas(kLine) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    std::fill_n(config.bytes, 8, kLine);
    std::fill_n(config.rows, 6, height);
    std::fill_n(config.rows + 6, 2, 16);
    asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
  }
  ~AmxMode() { _tile_release(); }
};

// Two tiles by two strips, or one by two or four.
template <bool kBf16, int kTiles, int kWide>
void AmxTiles(const Operands of, TileSums& sums) {
  constexpr int kInTurn = kBf16 ? kTerms : 1;
  const int64_t height = of.rows * kTerms / kInTurn, second = of.steps * kTerms * of.rows;
#define MULTIPLY(left, right, inputs, from) \
  _tile_loadd(inputs, from, kLine);         \
  if constexpr (kBf16) {                    \
    _tile_dpbf16ps(left, inputs, 6);        \
    _tile_dpbf16ps(right, inputs, 7);       \
  } else {                                  \
    _tile_dpbsud(left, inputs, 6);          \
    _tile_dpbsud(right, inputs, 7);         \
  }
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = 0; step < of.steps; ++step) {
    const Line* x = of.inputs + step * kTerms * of.rows;
    // A few lines at a time, since a burst would hold up the tiles' own loads.
    const auto fetch = [&](int part) __attribute__((always_inline)) {
      constexpr int kParts = kWide / 2 * (1 + kInTurn);
      for (int64_t i = of.fetched * part / kParts; i < of.fetched * (part + 1) / kParts; ++i) {
        UNROLL for (int strip = 0; strip < kWide; ++strip) of.Fetch(strip, step, i);
      }
    };
    UNROLL for (int strip = 0; strip < kWide; strip += 2) {
      _tile_loadd(6, of.Step(strip, step), kLine);
      _tile_loadd(7, of.Step(strip + 1, step), kLine);
      fetch(strip / 2 * (1 + kInTurn));
      UNROLL for (int term = 0; term < kInTurn; ++term) {
        if (strip == 0) {
          MULTIPLY(0, 1, 4, x + term * height)
        }
        if (strip == 2 || kTiles == 2) {
          MULTIPLY(2, 3, 5, x + term * height + (kTiles - 1) * second)
        }
        fetch(strip / 2 * (1 + kInTurn) + 1 + term);
      }
    }
  }
#undef MULTIPLY
  _tile_stored(0, sums[0], kLine);
  _tile_stored(1, sums[1], kLine);
  if constexpr (kTiles * kWide == 4) {
    _tile_stored(2, sums[2], kLine);
    _tile_stored(3, sums[3], kLine);
  }
  asm volatile("" : : "r"(sums) : "memory");
}

// One row waits on memory, which vectors read faster. It is rounded as AMX rounds: in each step
// and for each term, the even rows' sum and the odd rows' are added, and then join the total.
template <int kWide>
void Bf16Row(const Operands of, TileSums& sums) {
  Floats totals[kWide] = {};
  for (int64_t step = 0; step < of.steps; ++step) {
    alignas(kLine) float x[kTerms][2][kLanes];
    UNROLL for (int term = 0; term < kTerms; ++term) {
      const Words pairs = Read<Words>(of.inputs + step * kTerms + term);
      Write(x[term][0], (Floats)(pairs << 16));
      Write(x[term][1], (Floats)(pairs & 0xffff0000u));
    }
    Floats even[kWide][kTerms] = {}, odd[kWide][kTerms] = {};
    for (int k = 0; k < kStepLines; ++k) {
      UNROLL for (int strip = 0; strip < kWide; ++strip) {
        Prefetch<2>(of.Step(strip, step) + k, 2048);
        const Words pairs = Read<Words>(of.Step(strip, step) + k);
        UNROLL for (int term = 0; term < kTerms; ++term) {
          AddProduct(even[strip][term], (Floats)(pairs << 16), x[term][0][k]);
          AddProduct(odd[strip][term], (Floats)(pairs & 0xffff0000u), x[term][1][k]);
        }
        asm volatile("" ::: "memory");  // Or the inputs take the sums' registers.
      }
    }
    UNROLL for (int strip = 0; strip < kWide; ++strip) {
      UNROLL for (int term = 0; term < kTerms; ++term) {
        totals[strip] += even[strip][term] + odd[strip][term];
      }
    }
  }
  UNROLL for (int strip = 0; strip < kWide; ++strip) sums[strip][0] = (Ints)totals[strip];
}

// A row's terms are multiplied in turn, into one sum.
struct Bf16Terms {
  using Weights = Bf16Pairs;
  static constexpr int kStepDepth = kLine / 2;
  struct RowInfo {};
  static int MostRows() { return 16; }
  static int Height(int rows) { return rows; }
  static bool UsesAmx(int rows) { return rows > 1; }

  static RowInfo Cut(const float* x, int64_t steps, int rows, int row, Line* tile) {
    alignas(kLine) static constexpr uint16_t kUpperHalves[] = {
        1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
        33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    const __m512i upper = Read<__m512i>(kUpperHalves);
    for (int64_t step = 0; step < steps; ++step, x += kStepDepth) {
      Floats a = Load(x), b = Load(x + kLanes);
      UNROLL for (int term = 0; term < kTerms; ++term, tile += rows) {
        _mm512_store_si512(tile + row, _mm512_permutex2var_epi16((__m512i)a, upper, (__m512i)b));
        a -= (Floats)((Words)a & 0xffff0000u);
        b -= (Floats)((Words)b & 0xffff0000u);
      }
    }
    return {};
  }

  template <int kTiles, int kWide>
  static void Sum(const Operands& operands, TileSums& sums) {
    if (operands.rows == 1) return Bf16Row<kWide>(operands, sums);
    AmxTiles<true, kTiles, kWide>(operands, sums);
  }

  static Floats Total(const Ints* sums, int row, RowInfo, const Weights&, int64_t) {
    return (Floats)sums[row];
  }
};
#endif

template <int kHeight, int kWide>
void VnniTile(const Operands of, int first, TileSums& sums) {
  Ints totals[kWide][kHeight] = {};
  for (int64_t step = 0; step < of.steps; ++step) {
    const Line* x = of.inputs + step * kHeight;
    for (int k = 0; k < kStepLines; ++k) {
      Ints codes[kWide];
      UNROLL for (int strip = 0; strip < kWide; ++strip) {
        if (k < of.fetched) of.Fetch(first + strip, step, k);
        codes[strip] = Read<Ints>(of.Step(first + strip, step) + k);
      }
      UNROLL for (int r = 0; r < kHeight; ++r) {
        const Ints digits = Ints{} + Read<int32_t>(x[r].bytes + 4 * k);
        UNROLL for (int strip = 0; strip < kWide; ++strip) {
          // With the intrinsic, GCC 12 copies every sum to another register and back.
          Ints total = totals[strip][r];
          asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes[strip]), "v"(digits));
          totals[strip][r] = total;
        }
      }
    }
  }
  UNROLL for (int strip = 0; strip < kWide; ++strip) {
    UNROLL for (int r = 0; r < kHeight; ++r) sums[first + strip][r] = totals[strip][r];
  }
}

// Each of a row's digits is a row of the tile, with a sum of its own.
struct Int8Digits {
  using Weights = Int8Quads;
  static constexpr int kStepDepth = kLine;
  struct RowInfo {
    float unit;
    int32_t excess[kTerms];  // What the 128 in each code adds to a digit's sum.
  };
  static int MostRows() { return HasAmx() ? 5 : kRows / kTerms; }
  static int Height(int rows) { return kTerms * rows; }
  static bool UsesAmx(int rows) { return rows > 2 && HasAmx(); }

  static RowInfo Cut(const float* x, int64_t steps, int rows, int row, Line* tile) {
    __m512i peaks = {};  // Compared as integers, so that a NaN is the largest.
    for (int64_t k = 0; k < steps * kStepDepth; k += kLanes) {
      peaks = _mm512_max_epu32(peaks, (__m512i)(Read<Words>(x + k) & 0x7fffffffu));
    }
    const uint32_t peak_bits = _mm512_reduce_max_epu32(peaks);
    constexpr float kLargest = 127 << 16;
    const float unit = std::max(Read<float>(&peak_bits), 0x1p-100f) / kLargest;
    const float scale = 1 / unit;
    Ints totals[kTerms] = {};
    for (int64_t k = 0; k < steps * kStepDepth; k += kLanes) {
      Ints rest = (Ints)_mm512_cvtps_epi32(Load(x + k) * scale);
      Line* lines = tile + (k / kLine * rows + row) * kTerms;
      UNROLL for (int term = 0; term < kTerms; ++term) {
        const Ints digit = (Ints)((Words)rest << 24) >> 24;
        const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)digit);
        std::memcpy(lines[term].bytes + k % kLine, &bytes, sizeof bytes);
        totals[term] += digit;
        rest = (rest - digit) >> 8;
      }
    }
    RowInfo info{std::isfinite(unit) ? unit : NAN, {}};
    for (int term = 0; term < kTerms; ++term) {
      info.excess[term] = 128 * _mm512_reduce_add_epi32((__m512i)totals[term]);
    }
    return info;
  }

  template <int kTiles, int kWide>
  static void Sum(const Operands& operands, TileSums& sums) {
#ifdef MAXTEXT_AMX
    if (UsesAmx(operands.rows)) return AmxTiles<false, kTiles, kWide>(operands, sums);
#endif
    WithRows<kRows / kTerms>(operands.rows, [&](auto R) {
      constexpr int kTogether = R > 2 ? 2 : kWide;
      for (int first = 0; first < kWide; first += kTogether) {
        VnniTile<kTerms * R, kTogether>(operands, first, sums);
      }
    });
  }

  static Floats Total(const Ints* sums, int row, const RowInfo& info, const Weights& weights,
                      int64_t strip) {
    Floats total = {};
    UNROLL for (int term = kTerms - 1; term >= 0; --term) {
      const Ints sum = sums[row * kTerms + term] - info.excess[term];
      total = total * 256.0f + __builtin_convertvector(sum, Floats);
    }
    return total * info.unit * LoadScales(weights.scales, strip * kLanes);
  }
};
#endif

}  // namespace maxtext
