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
#include "integer_dots.h"

namespace maxtext {

constexpr int kBlock = 32, kBlockWords = kBlock / 4;
// Each row has integer sums, and totals in floats. Where registers are few, those stay in memory.
constexpr bool kTotalsInMemory = kRows < 12;
constexpr int kByteRows = 6;

// One row's block. `starts` take away what the 128 or the 8 in each code adds.
struct RoundedBlock {
  // With kNarrowByteSums they follow again as int16s: the even ones, and then the odd ones.
  int8_t bytes[kNarrowByteSums ? 3 * kBlock : kBlock];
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
    if constexpr (kNarrowByteSums) {
      typedef int16_t Pairs __attribute__((vector_size(kBlock)));
      const Pairs both = Read<Pairs>(bytes), halves[] = {both << 8 >> 8, both >> 8};
      std::memcpy(bytes + kBlock, halves, sizeof halves);
      starts[1] &= 0xffff;  // It starts one half of a lane, whose sum then fits whatever the codes.
    }
  }
};

// Adds one word of codes to a block's sums. Vector v's lies at `from + place(v)`, and `mask` picks
// its own bits after a `shift`. One row takes each vector as it comes, which spares registers.
template <bool kInPairs, int R, int V, class Place>
INLINE void AddWord(Ints (&sums)[R][V], const RoundedBlock* x, int word, const uint32_t* from,
                    Place place, int shift, uint16_t mask) {
  Shorts codes[V];
  UNROLL for (int r = 0; r < R; ++r) {
    const Ints inputs = Ints{} + Read<int32_t>(x[r].bytes + kInPairs * kBlock + 4 * word);
    UNROLL for (int v = 0; v < V; ++v) {
      if (r == 0) codes[v] = Read<Shorts>(from + place(v)) >> shift & mask;
      if constexpr (kInPairs) {
        AddPairs(sums[r][v], (Ints)codes[v], inputs);
      } else {
        AddDot(sums[r][v], (Words)codes[v], inputs);
      }
    }
  }
  asm volatile("" ::: "memory");  // Or the words take the sums' registers.
}

// x[blocks, R] times S strips, from `strip` on, of N panels, from p and `apart` from each other.
// Meanwhile it fetches what lies `ahead` bytes on, at 1 / `parts` of the rate that it reads panels.
template <int R, int N, int S, int kBits, bool kHasZeros>
void ByteTile(const RoundedBlock* x, int64_t depth, const ByteCodes<kBits, kHasZeros>& weights,
              const Product& product, int64_t group, int64_t row, int64_t p, int64_t apart,
              int strip, int64_t ahead, int64_t parts) {
  constexpr int kHalves = 8 / kBits, kVectors = 2 * S * N, kLines = kBlockWords * kPanel * 4 / 64;
  constexpr int kLocality = N > 1 ? 3 : kOneStream && R == 1 ? 0 : 2;
  const int64_t length = depth / (4 * kHalves) * kPanel, group_size = weights.group_size;
  const int64_t first = group * product.panels() + p, scale_rows = depth / group_size;
  const int64_t stream = apart * length;
  const auto column = [](int v) { return v % 2 * kPanel / 2 + v / 2 % S * kLanes; };
  const auto vector = [=](int v) { return v / (2 * S) * stream + column(v); };
  const uint32_t *const start = weights.words + first * length, *from = start + strip * kLanes;
  const int lines = CeilDiv(kLines, parts);
  Floats totals[R][kVectors] = {};
  const auto add_blocks = [&](auto kByGroup) __attribute__((always_inline)) {
    int64_t scale_row = 0, left = group_size;
    const auto place = [&](int v) {
      return ((first + v / (2 * S) * apart) * scale_rows + scale_row) * kPanel + strip * kLanes +
             column(v);
    };
    for (int64_t k = 0; k < depth; k += kHalves * kBlock, from += kBlockWords * kPanel) {
      UNROLL for (int half = 0; half < kHalves; ++half, x += R) {
        // Where sums have room, the upper four bits stay in place, and count 16 times too much.
        const int shift = kNarrowByteSums ? 4 * half : 0, size = 1 << (4 * half - shift);
        Ints sums[R][kVectors];
        UNROLL for (int r = 0; r < R; ++r) {
          const Ints starts = Ints{} + x[r].starts[kBits == 4 && size == 1];
          UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = starts;
        }
        UNROLL for (int word = 0; word < kBlockWords; ++word) {
          UNROLL for (int i = 0; i < 2 / kHalves; ++i) {
            const int line = (half * kBlockWords + word) * 2 / kHalves + i;
            if (N == 1 && line >= lines) continue;
            UNROLL for (int n = 0; n < N; ++n) {
              Prefetch<kLocality>(start + n * stream, ahead + 64 * line);
            }
          }
          const uint32_t* const at = from + word * kPanel;
          if constexpr (kBits == 8 && kNarrowByteSums) {
            AddWord<true>(sums, x, word, at, vector, 0, 0xff);
            AddWord<true>(sums, x, kBlockWords + word, at, vector, 8, 0xffff);
          } else {
            AddWord<false>(sums, x, word, at, vector, shift, kBits == 8 ? 0xffff : 0x0f0f * size);
          }
        }
        if constexpr (kTotalsInMemory) KeepInMemory(totals);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          Floats scales = {}, zeros = {};
          if constexpr (kByGroup) scales = LoadScales(weights.scales, place(v)) * (1.0f / size);
          if constexpr (kHasZeros) zeros = Load(weights.zeros + place(v)) * float(-size);
          UNROLL for (int r = 0; r < R; ++r) {
            const Ints whole = kBits == 4 ? WholeLanes(sums[r][v]) : sums[r][v];
            Floats sum = __builtin_convertvector(whole, Floats);
            if constexpr (kHasZeros) AddProduct(sum, zeros, x[r].sum);
            if constexpr (kByGroup) {
              AddProduct(totals[r][v], sum, scales * x[r].unit);
            } else {
              AddProduct(totals[r][v], sum, x[r].unit);
            }
          }
        }
        if (kByGroup && !(left -= kBlock)) left = group_size, ++scale_row;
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
      Finish(product, p + v / (2 * S) * apart, strip + v / 2 % S, row + r, totals[r][v],
             totals[r][v + 1]);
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
  const auto in_streams = [&](auto R, auto N) {
    const int64_t apart = rows.rows == R ? std::max<int64_t>(end - first, 0) / N : 0;
    for (int64_t p = first; p < first + apart; ++p) {
      ByteTile<R, N, kStrips>(inputs.at(0), depth, weights, product, rows.group, rows.first, p,
                              apart, 0, 1024, 1);
    }
    first += N * apart;
  };
  if constexpr (!kOneStream && kStrips == 1) {
    in_streams(Constant<1>{}, Constant<kBits == 8 ? 12 : 6>{});
    in_streams(Constant<1>{}, Constant<3>{});
  } else if constexpr (kStrips == 2) {
    in_streams(Constant<1>{}, Constant<3>{});
    in_streams(Constant<1>{}, Constant<1>{});
    in_streams(Constant<2>{}, Constant<1>{});
  }
  const int64_t bytes = depth * kPanel * kBits / 8, parts = inputs.tiles() * kStrips;
  for (int64_t p = first; p < end; ++p) {
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t tile = part / kStrips;
      const int64_t ahead = parts == 1 ? 4096 : bytes + bytes * part / parts;
      WithRows<kByteRows>(inputs.start(tile + 1) - inputs.start(tile), [&](auto R) {
        ByteTile<R, 1, 1>(inputs.at(tile), depth, weights, product, rows.group,
                          rows.first + inputs.start(tile), p, 0, part % kStrips, ahead, parts);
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
