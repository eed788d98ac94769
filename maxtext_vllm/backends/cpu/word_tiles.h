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
constexpr int kLine = 64;                       // Bytes in a tile's row, and in the cache's.
constexpr int kStepWords = kLine / 4 * kPanel;  // A step is the weights for a line of inputs.

struct alignas(kLine) Line {
  int8_t bytes[kLine];
};

// Fetches `lines` more of the weights in each quarter of a step. More at once would stall the loads.
struct Prefetcher {
  const void* base;
  int64_t at, lines;
  INLINE void Quarters(int count) {
    for (int64_t i = 0; i < count * lines; ++i, at += kLine) Prefetch<2>(base, at);
  }
};

// The inputs of up to two tiles are [steps, terms, height] lines each. Their sums are these.
struct alignas(kLine) TileSums {
  int32_t rows[2][16][kPanel];
};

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

template <bool kBf16, int kTiles>
void AmxTiles(const Line* x, int height, int64_t steps, const uint32_t* weights, Prefetcher& ahead,
              TileSums& sums) {
  constexpr int kInTurn = kBf16 ? kTerms : 1;
  const int64_t second = steps * kInTurn * height;
#define MULTIPLY(sum, a, b) \
  if constexpr (kBf16) _tile_dpbf16ps(sum, a, b); else _tile_dpbsud(sum, a, b)
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = 0; step < steps; ++step, weights += kStepWords) {
    _tile_loadd(6, weights, 4 * kPanel);
    ahead.Quarters(kBf16 ? 1 : 2);
    _tile_loadd(7, weights + kPanel / 2, 4 * kPanel);
    UNROLL for (int term = 0; term < kInTurn; ++term, x += height) {
      _tile_loadd(4, x, kLine);
      MULTIPLY(0, 4, 6);
      MULTIPLY(1, 4, 7);
      ahead.Quarters(kBf16 ? 1 : 2);
      if constexpr (kTiles == 2) {
        _tile_loadd(5, x + second, kLine);
        MULTIPLY(2, 5, 6);
        MULTIPLY(3, 5, 7);
      }
    }
  }
#undef MULTIPLY
  _tile_stored(0, sums.rows[0][0], 4 * kPanel);
  _tile_stored(1, sums.rows[0][0] + kPanel / 2, 4 * kPanel);
  if constexpr (kTiles == 2) {
    _tile_stored(2, sums.rows[1][0], 4 * kPanel);
    _tile_stored(3, sums.rows[1][0] + kPanel / 2, 4 * kPanel);
  }
  asm volatile("" : : "r"(&sums) : "memory");
}

// A row's terms are multiplied in turn, into one sum.
struct Bf16Terms {
  using Weights = Bf16Pairs;
  static constexpr int kStepDepth = kLine / 2;
  struct RowInfo {};
  static int MostRows() { return 16; }
  static int Height(int rows) { return rows; }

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

  static Floats Total(const int32_t (*sums)[kPanel], int row, int column, RowInfo, const Weights&,
                      int64_t) {
    return Read<Floats>(sums[row] + column);
  }
};
#endif

template <int kHeight>
void VnniTile(const Line* x, int64_t steps, const uint32_t* weights, Prefetcher& ahead,
              int32_t (*sums)[kPanel]) {
  __m512i low[kHeight] = {}, high[kHeight] = {};
  // With the intrinsic, GCC 12 copies every sum to another register and back.
  const auto add = [](__m512i& sum, __m512i codes, __m512i digits) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(digits));
  };
  for (int64_t step = 0; step < steps; ++step, x += kHeight) {
    for (int k = 0; k < kLine; k += 4, weights += kPanel) {
      if (k % (kLine / 4) == 0) ahead.Quarters(1);
      const __m512i a = Read<__m512i>(weights), b = Read<__m512i>(weights + kPanel / 2);
      UNROLL for (int r = 0; r < kHeight; ++r) {
        const __m512i digits = _mm512_set1_epi32(Read<int32_t>(x[r].bytes + k));
        add(low[r], a, digits);
        add(high[r], b, digits);
      }
    }
  }
  UNROLL for (int r = 0; r < kHeight; ++r) {
    _mm512_store_si512(sums[r], low[r]);
    _mm512_store_si512(sums[r] + kPanel / 2, high[r]);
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

  static Floats Total(const int32_t (*sums)[kPanel], int row, int column, const RowInfo& info,
                      const Weights& weights, int64_t panel) {
    Floats total = {};
    UNROLL for (int term = kTerms - 1; term >= 0; --term) {
      const Ints sum = Read<Ints>(sums[row * kTerms + term] + column) - info.excess[term];
      total = total * 256.0f + __builtin_convertvector(sum, Floats);
    }
    return total * info.unit * LoadScales(weights.scales, panel * kPanel + column);
  }
};
#endif

}  // namespace maxtext
