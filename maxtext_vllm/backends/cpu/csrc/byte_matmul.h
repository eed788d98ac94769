// Products of integer weights with inputs that are rounded to 8 bits, 32 numbers to a scale.
//
// A block's sum is exact, and blocks join the total in order. So a row's result does not depend on
// its batch, nor on the processor's instructions.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "blocks.h"
#include "coded_tiles.h"

namespace maxtext {

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) || \
    defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasByteDots = true;
#else
constexpr bool kHasByteDots = false;
#endif

// Adds to each lane the product of its four unsigned bytes with four signed ones.
INLINE void AddDot(Ints& sums, Words codes, Ints inputs) {
  // With the intrinsic, GCC 12 copies every sum to another register and back.
#if defined(__AVX512VNNI__)
  Ints total = sums;
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(inputs));
  sums = total;
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  Ints total = sums;
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(codes), "x"(inputs));
  sums = total;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  sums = vusdotq_s32(sums, (uint8x16_t)codes, (int8x16_t)inputs);
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (Ints)(codes >> shift & 255) * ((Ints)((Words)inputs << (24 - shift)) >> 24);
  }
#endif
}

constexpr int kBlock = 32;
constexpr int kByteRows = kRows / 2;  // Each has integer sums, and a total in floats.

// One row's block. `starts` take away what the 128 or the 8 in each code adds.
struct RoundedBlock {
  int8_t bytes[kBlock];
  float unit, sum;
  int32_t starts[2];
  static constexpr int kSize = kBlock;

  void Round(const float* x) {
    const uint32_t peak = PeakBits<kBlock>(x);
    unit = peak < 0x7f800000u ? Read<float>(&peak) / 127 : NAN;
    Words totals = {};
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the last bits.
      const Words whole = (Words)(Load(x + k) / (unit > 0 ? unit : 1) + 12582912.0f) - 0x4b400000u;
      const Bytes narrow = __builtin_convertvector(whole, Bytes);
      std::memcpy(bytes + k, &narrow, sizeof narrow);
      totals += whole;
    }
    const uint32_t total = Fold(totals, [](auto a, auto b) { return a + b; });
    sum = static_cast<int32_t>(total);
    starts[0] = -128 * total;
    starts[1] = -8 * total;
  }
};

// x[blocks, R] times one strip of N panels, from p and `apart` from each other. Meanwhile it fetches
// what lies `ahead` bytes on, at 1 / `tiles` of the rate that it reads.
template <int R, int N, int kBits, bool kHasZeros>
void ByteTile(const RoundedBlock* x, int64_t depth, const ByteCodes<kBits, kHasZeros>& weights,
              const Product& product, int64_t group, int64_t row, int64_t p, int64_t apart,
              int strip, int64_t ahead, int64_t tiles) {
  constexpr int kHalves = 8 / kBits, kWords = kBlock / 4, kVectors = 2 * N;
  constexpr int kLocality = N > 1 ? 3 : kOneStream && R == 1 ? 0 : 2;
  const int64_t length = depth / (4 * kHalves) * kPanel, scale_rows = depth / weights.group_size;
  const int64_t first = group * product.panels() + p;
  const auto column = [&](int v) { return v % 2 * kPanel / 2 + strip * kLanes; };
  const uint32_t* from = weights.words + first * length;
  const uint32_t* const start = from;
  const int lines = CeilDiv(kWords * kPanel * 4 / 64, tiles * kStrips);
  Floats totals[R][kVectors] = {};
  const auto add_blocks = [&](auto kByGroup) __attribute__((always_inline)) {
    int64_t scale_row = 0, left = weights.group_size;
    const auto place = [&](int v) {
      return ((first + v / 2 * apart) * scale_rows + scale_row) * kPanel + column(v);
    };
    for (int64_t k = 0; k < depth; k += kHalves * kBlock, from += kWords * kPanel) {
      UNROLL for (int half = 0; half < kHalves; ++half, x += R) {
        // The upper four bits are left where they are, and so count 16 times too much.
        const bool lower = kHalves == 2 && half == 0;
        Ints sums[R][kVectors];
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Ints{} + x[r].starts[lower];
        }
        UNROLL for (int word = 0; word < kWords; ++word) {
          UNROLL for (int i = 0; i < 2 / kHalves; ++i) {
            const int line = (half * kWords + word) * 2 / kHalves + i;
            if (N == 1 && line >= lines) continue;
            UNROLL for (int n = 0; n < N; ++n) {
              Prefetch<kLocality>(start + n * apart * length, ahead + 64 * line);
            }
          }
          Words codes[kVectors];
          UNROLL for (int v = 0; v < kVectors; ++v) {
            codes[v] = Read<Words>(from + v / 2 * apart * length + word * kPanel + column(v));
            if (kHalves == 2) codes[v] &= lower ? 0x0f0f0f0fu : 0xf0f0f0f0u;
          }
          UNROLL for (int r = 0; r < R; ++r) {
            const Ints inputs = Ints{} + Read<int32_t>(x[r].bytes + 4 * word);
            UNROLL for (int v = 0; v < kVectors; ++v) AddDot(sums[r][v], codes[v], inputs);
          }
          asm volatile("" ::: "memory");  // Or the words take the sums' registers.
        }
        const float size = kHalves == 2 && half == 1 ? 16 : 1;
        UNROLL for (int v = 0; v < kVectors; ++v) {
          Floats scales = {}, zeros = {};
          if constexpr (kByGroup) scales = LoadScales(weights.scales, place(v)) * (1 / size);
          if constexpr (kHasZeros) zeros = Load(weights.zeros + place(v)) * -size;
          UNROLL for (int r = 0; r < R; ++r) {
            Floats sum = __builtin_convertvector(sums[r][v], Floats);
            if constexpr (kHasZeros) AddProduct(sum, zeros, x[r].sum);
            if constexpr (kByGroup) {
              AddProduct(totals[r][v], sum, scales * x[r].unit);
            } else {
              AddProduct(totals[r][v], sum, x[r].unit);
            }
          }
        }
        if (kByGroup && !(left -= kBlock)) left = weights.group_size, ++scale_row;
      }
      ahead += 64 * lines;
    }
    if constexpr (!kByGroup) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scales = LoadScales(weights.scales, place(v));
        UNROLL for (int r = 0; r < R; ++r) totals[r][v] *= scales;
      }
    }
  };
  if constexpr (kBits == 8 && !kHasZeros) {
    scale_rows == 1 ? add_blocks(std::false_type{}) : add_blocks(std::true_type{});
  } else {
    add_blocks(std::true_type{});
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < kVectors; v += 2) {
      Finish(product, p + v / 2 * apart, strip, row + r, totals[r][v], totals[r][v + 1]);
    }
  }
}

using ByteRows = RoundedRows<RoundedBlock, kByteRows>;

// One row waits on memory, and reads distant panels at once. Several tiles take a panel in turn,
// and each fetches its share of the next.
template <int kBits, bool kHasZeros>
void MultiplyBytes(ByteRows& inputs, const ByteCodes<kBits, kHasZeros>& weights,
                   const Product& product, int64_t first, int64_t end) {
  const RowBlock rows = inputs.rows;
  const int64_t depth = inputs.depth;
  if constexpr (!kOneStream && kStrips == 1) {
    const auto in_streams = [&](auto N) {
      const int64_t apart = rows.rows == 1 ? std::max<int64_t>(end - first, 0) / N : 0;
      for (int64_t p = first; p < first + apart; ++p) {
        ByteTile<1, N>(inputs.at(0), depth, weights, product, rows.group, rows.first, p, apart, 0,
                       1024, 1);
      }
      first += N * apart;
    };
    in_streams(std::integral_constant<int, kBits == 8 ? 12 : 6>{});
    in_streams(std::integral_constant<int, 3>{});
  }
  const int64_t bytes = depth * kPanel * kBits / 8, count = inputs.tiles();
  for (int64_t p = first; p < end; ++p) {
    for (int64_t part = 0; part < count * kStrips; ++part) {
      const int64_t tile = part / kStrips, parts = count * kStrips;
      const int64_t ahead = parts == 1 ? 4096 : bytes + bytes * part / parts;
      WithRows<kByteRows>(inputs.start(tile + 1) - inputs.start(tile), [&](auto R) {
        ByteTile<R, 1>(inputs.at(tile), depth, weights, product, rows.group,
                       rows.first + inputs.start(tile), p, 0, part % kStrips, ahead, count);
      });
    }
  }
}

template <class Weights>
constexpr bool kTakesBytes = false;
template <int kBits, bool kHasZeros>
constexpr bool kTakesBytes<ByteCodes<kBits, kHasZeros>> = true;

inline void ByteMatmul(const float* x, const std::vector<Product>& products, const Groups& groups,
                       int64_t depth) {
  if (products.empty()) return;
  const std::vector<RowBlock> blocks = ByteRows::Blocks(groups, depth);
  if (blocks.empty()) return;
  const int64_t call = NextCall();
  const int64_t each = groups.Live() > kByteRows ? 8 : kOneStream ? 2 : 1;
  ForPanels(blocks, products, each, [&](int64_t block, const Product& product, auto... panels) {
    ByteRows& inputs = ByteRows::OfThisThread(call, blocks[block], x, depth);
    const auto multiply = [&](const auto& weights) {
      if constexpr (kTakesBytes<std::decay_t<decltype(weights)>>) {
        MultiplyBytes(inputs, weights, product, panels...);
      }
    };
    std::visit(multiply, product.weights);
  });
}

}  // namespace maxtext
