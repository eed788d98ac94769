// Grouped products of float32 rows with packed weights; matmul.py describes the packing.
//
// Every output is one float32 sum in the order of the depth axis, however many rows there are,
// so a row's result does not depend on what it is batched with.
#pragma once

#include <algorithm>
#include <variant>
#include <vector>

#include "pool.h"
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

// Memory to pull towards the cache while a tile computes. It may lie past the weights' end.
struct Prefetch {
  uintptr_t address, stride;
};

// out[R, columns] = x[depth, R]^T panel[depth, kPanel], times each column's scale if of bytes.
template <int R, class W>
void PanelTile(const float* x, const W* panel, const float* scales, int64_t depth, Prefetch ahead,
               float* out, int64_t out_stride, int columns) {
  constexpr int S = R * kStrips < kRows ? kStrips : 1;
  float edge[R * kPanel];
  float* to = columns == kPanel ? out : edge;
  const int64_t stride = columns == kPanel ? out_stride : kPanel;
  ahead.stride /= kStrips / S;
  for (int first = 0; first < kStrips; first += S) {
    Floats low[R][S] = {}, high[R][S] = {};
    for (int64_t k = 0; k < depth; ++k, ahead.address += ahead.stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      UNROLL for (int s = 0; s < S; ++s) {
        Floats a, b;
        LoadStrip(panel + k * kRowLength<W>, first + s, a, b);
        UNROLL for (int r = 0; r < R; ++r) {
          low[r][s] += a * x[k * R + r];
          high[r][s] += b * x[k * R + r];
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int s = 0; s < S; ++s) {
        if constexpr (std::is_same_v<W, int8_t>) {
          Floats a, b;
          LoadStrip(scales, first + s, a, b);
          low[r][s] *= a;
          high[r][s] *= b;
        }
        Write(to + r * stride + (first + s) * kLanes, low[r][s]);
        Write(to + r * stride + (first + s) * kLanes + kPanel / 2, high[r][s]);
      }
    }
  }
  if (to == edge) {
    for (int r = 0; r < R; ++r) std::copy_n(edge + r * kPanel, columns, out + r * out_stride);
  }
}

// Rows of one group that fit the second-level cache together, cut evenly into register tiles.
struct RowBlock {
  int64_t group, first, rows;
  int64_t tiles() const { return CeilDiv(rows, kRows); }
  int64_t start(int64_t tile) const { return first + rows * tile / tiles(); }
};

// One of the matrices that the same rows are multiplied by, and its result.
struct Product {
  std::variant<const uint32_t*, const float*, const int8_t*> weights;
  const float* scales;
  int64_t width;
  float* out;
  int64_t panels() const { return CeilDiv(width, kPanel); }
};

template <class W>
void BlockTimesPanel(const RowBlock& block, const float* tiled, int64_t depth, const W* weights,
                     const Product& product, int64_t p) {
  constexpr uintptr_t kRowBytes = kRowLength<W> * sizeof(W);
  const int64_t index = block.group * product.panels() + p, tiles = block.tiles();
  const W* panel = weights + index * depth * kRowLength<W>;
  const float* scales = product.scales ? product.scales + index * kPanel : nullptr;
  const int columns = std::min<int64_t>(kPanel, product.width - p * kPanel);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    // A lone tile reads just ahead of itself. Several share the fetching of the next panel.
    const uintptr_t skip = tiles == 1 ? 4096 : depth * kRowBytes * (tiles + tile) / tiles;
    const Prefetch ahead{reinterpret_cast<uintptr_t>(panel) + skip, kRowBytes / tiles};
    const int64_t start = block.start(tile);
    WithRows(block.start(tile + 1) - start, [&](auto R) {
      PanelTile<R>(tiled + start * depth, panel, scales, depth, ahead,
                   product.out + start * product.width + p * kPanel, product.width, columns);
    });
  }
}

// Each out[rows, width]: the first sizes[0] rows of x times weights[0], and so on; then zeros.
inline void GroupedMatmul(const float* x, const std::vector<Product>& products,
                          const int32_t* sizes, int64_t groups, int64_t rows, int64_t depth) {
  Pool& pool = Pool::Get();
  const int64_t most = std::max<int64_t>(4, (256 << 10) / (4 * depth * kRows)) * kRows;
  std::vector<RowBlock> blocks;
  int64_t live = 0, panels = 0;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t size = std::clamp<int64_t>(sizes[group], 0, rows - live);
    for (int64_t n = CeilDiv(size, most), i = 0; i < n; ++i) {
      blocks.push_back({group, live + size * i / n, size * (i + 1) / n - size * i / n});
    }
    live += size;
  }
  for (const Product& product : products) {
    std::fill(product.out + live * product.width, product.out + rows * product.width, 0.0f);
    panels += product.panels();
  }
  if (blocks.empty()) return;
  const int64_t count = blocks.size();

  static thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), live * depth));
  float* tiled = scratch.data();
  pool.For(count, [&](int64_t index) {
    const RowBlock& block = blocks[index];
    for (int64_t tile = 0; tile < block.tiles(); ++tile) {
      const int64_t start = block.start(tile);
      WithRows(block.start(tile + 1) - start, [&](auto R) {
        const float* __restrict from = x + start * depth;
        float* __restrict to = tiled + start * depth;
        for (int64_t k = 0; k < depth; ++k) {
          for (int r = 0; r < R; ++r) to[k * R + r] = from[r * depth + k];
        }
      });
    }
  });

  const int64_t parts = std::min(panels, CeilDiv(pool.threads() * (live > kRows ? 8 : 3), count));
  pool.For(count * parts, [&](int64_t task) {
    const int64_t part = task % parts;
    int64_t first = panels * part / parts, end = panels * (part + 1) / parts;
    for (const Product& product : products) {
      for (int64_t p = std::max<int64_t>(first, 0); p < std::min(end, product.panels()); ++p) {
        const auto multiply = [&](const auto* weights) {
          BlockTimesPanel(blocks[task / parts], tiled, depth, weights, product, p);
        };
        std::visit(multiply, product.weights);
      }
      first -= product.panels();
      end -= product.panels();
    }
  });
}

}  // namespace maxtext
