// Products of many rows in 16-bit integers, which x86 multiplies up to twice as fast as floats.
//
// Inputs are rounded in blocks. A block's sum is at most the product of the two blocks' norms, so
// scales that bound the norms keep it within 32 bits. Blocks join the total in order, so a row's
// result does not depend on its batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "blocks.h"
#include "integer_dots.h"

namespace maxtext {

constexpr int kShortBlock = 64;

// One row's block. matmul.py keeps the norm of a block of weights below 2^15.
struct ShortBlock {
  int16_t shorts[kShortBlock];
  float unit;
  static constexpr int kSize = kShortBlock;

  void Round(const float* x) {
    const uint32_t bits = PeakBits<kShortBlock>(x);
    const float peak = std::max(Read<float>(&bits), 0x1p-100f), inverse = 1 / peak;
    Floats squares = {};
    UNROLL for (int k = 0; k < kShortBlock; k += kLanes) {
      const Floats share = Load(x + k) * inverse;
      AddProduct(squares, share, share);
    }
    const float largest = std::min(32767.0f, 65000 / std::sqrt(std::max(Sum(squares), 1.0f)));
    const bool is_finite = bits < 0x7e000000u;  // Past that, the inverse is no normal number.
    unit = is_finite ? peak / largest : NAN;
    UNROLL for (int k = 0; k < kShortBlock; k += kLanes) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the last bits.
      Floats whole = Floats{} + 12582912.0f;
      if (is_finite) AddProduct(whole, Load(x + k) * inverse, largest);
      const Halves narrow = __builtin_convertvector((Words)whole, Halves);
      std::memcpy(shorts + k, &narrow, sizeof narrow);
    }
  }
};

// x[blocks, R] times one strip of panel p. Meanwhile it fetches its share of the next panel.
template <int R>
void ShortTile(const ShortBlock* x, int64_t depth, const ShortPairs& weights,
               const Product& product, int64_t group, int64_t row, int64_t p, int strip,
               int64_t part, int64_t parts) {
  const int64_t panel = group * product.panels() + p, length = depth / 2 * kPanel;
  const uint32_t* const start = weights.words + panel * length;
  const uint32_t* from = start + strip * kLanes;
  const int64_t lines = CeilDiv(kShortBlock * kPanel * 2 / 64, parts);
  int64_t ahead = 4 * (length + length * part / parts);
  Floats totals[R][2] = {};
  for (int64_t k = 0; k < depth; k += kShortBlock, x += R) {
    for (int64_t line = 0; line < lines; ++line, ahead += 64) Prefetch<2>(start, ahead);
    Ints sums[R][2];
    UNROLL for (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = Ints{};
    _Pragma("GCC unroll 4") for (int pair = 0; pair < kShortBlock; pair += 2, from += kPanel) {
      const Ints low = Read<Ints>(from), high = Read<Ints>(from + kPanel / 2);
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints inputs = Ints{} + Read<int32_t>(x[r].shorts + pair);
        AddPairs(sums[r][0], low, inputs);
        AddPairs(sums[r][1], high, inputs);
      }
    }
    KeepInMemory(totals);  // Or the totals take the sums' registers.
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        AddProduct(totals[r][v], __builtin_convertvector(sums[r][v], Floats), x[r].unit);
      }
    }
  }
  Floats low, high;
  LoadStrip(weights.scales + panel * kPanel, strip, low, high);
  UNROLL for (int r = 0; r < R; ++r) {
    Finish(product, p, strip, row + r, totals[r][0] * low, totals[r][1] * high);
  }
}

inline void ShortMatmul(const float* x, const std::vector<Product>& products, const Groups& groups,
                        int64_t depth) {
  if (products.empty()) return;
  const std::vector<RowBlock> blocks = RoundedRows<ShortBlock, kRows>::Blocks(groups, depth);
  if (blocks.empty()) return;
  const int64_t call = NextCall();
  ForPanels(blocks, products, 8, [&](int64_t block, const Product& product, int64_t first,
                                     int64_t end) {
    auto& inputs = RoundedRows<ShortBlock, kRows>::OfThisThread(call, blocks[block], x, depth);
    const int64_t parts = inputs.tiles() * kStrips;
    for (int64_t p = first; p < end; ++p) {
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t tile = part / kStrips, row = inputs.start(tile);
        WithRows(inputs.start(tile + 1) - row, [&](auto R) {
          ShortTile<R>(inputs.at(tile), depth, std::get<ShortPairs>(product.weights), product,
                       inputs.rows.group, inputs.rows.first + row, p, part % kStrips, part, parts);
        });
      }
    }
  });
}

}  // namespace maxtext
