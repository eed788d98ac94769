// How a grouped product is shared out: blocks of rows, times runs of panels.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "panels.h"
#include "pool.h"

namespace maxtext {

// Rows of one group that fit the second-level cache together, cut evenly into register tiles.
struct RowBlock {
  int64_t group, first, rows;
  int64_t tiles() const { return CeilDiv(rows, kRows); }
  int64_t start(int64_t tile) const { return first + rows * tile / tiles(); }
};

// Of `rows` rows, the first sizes[0] are the first group's, and so on. Any others are padding.
struct Groups {
  const int32_t* sizes;
  int64_t count, rows;

  std::vector<RowBlock> Blocks(int64_t most_rows) const {
    std::vector<RowBlock> blocks;
    for (int64_t group = 0, live = 0; group < count; ++group) {
      const int64_t size = std::clamp<int64_t>(sizes[group], 0, rows - live);
      for (int64_t n = CeilDiv(size, most_rows), i = 0; i < n; ++i) {
        blocks.push_back({group, live + size * i / n, size * (i + 1) / n - size * i / n});
      }
      live += size;
    }
    return blocks;
  }

  int64_t Live() const {
    int64_t live = 0;
    for (int64_t group = 0; group < count; ++group) live += std::max(sizes[group], 0);
    return std::min(live, rows);
  }
};

// Numbers the calls, so that a thread can tell whether the inputs that it has prepared are this one's.
inline int64_t NextCall() {
  static std::atomic<int64_t> calls{0};
  return calls++;
}

// A block of rows, rounded, in tiles that are each [blocks, its rows]. Each thread makes its own.
template <class Rounded, int kTileRows>
struct RoundedRows {
  std::vector<Rounded> blocks;
  int64_t call = -1, depth = 0;
  RowBlock rows = {};

  int64_t tiles() const { return CeilDiv(rows.rows, kTileRows); }
  int64_t start(int64_t tile) const { return rows.rows * tile / tiles(); }
  Rounded* at(int64_t tile) { return blocks.data() + start(tile) * (depth / Rounded::kSize); }

  static std::vector<RowBlock> Blocks(const Groups& groups, int64_t depth) {
    const int64_t tile_bytes = depth / Rounded::kSize * sizeof(Rounded) * kTileRows;
    return groups.Blocks(std::max<int64_t>(4, (256 << 10) / tile_bytes) * kTileRows);
  }

  static RoundedRows& OfThisThread(int64_t call, const RowBlock& rows, const float* x,
                                   int64_t depth) {
    static thread_local RoundedRows own;
    if (own.call == call && own.rows.first == rows.first) return own;
    own.call = call;
    own.depth = depth;
    own.rows = rows;
    const int64_t across = depth / Rounded::kSize;
    own.blocks.resize(std::max<size_t>(own.blocks.size(), rows.rows * across));
    for (int64_t tile = 0; tile < own.tiles(); ++tile) {
      const int64_t count = own.start(tile + 1) - own.start(tile);
      const float* from = x + (rows.first + own.start(tile)) * depth;
      Rounded* const to = own.at(tile);
      for (int64_t r = 0; r < count; ++r) {
        for (int64_t k = 0; k < across; ++k, from += Rounded::kSize) to[k * count + r].Round(from);
      }
    }
    return own;
  }
};

inline void Gate(const RowBlock& block, const Product& gate, const Product& up, int64_t first,
                 int64_t end) {
  for (int64_t row = block.first; row < block.first + block.rows; ++row) {
    const int64_t stop = row * gate.width + std::min(end * kPanel, gate.width);
    for (int64_t i = row * gate.width + first * kPanel; i < stop; i += kLanes) {
      const Floats x = LoadUpTo(gate.out + i, stop - i), small = Exp(x < 0 ? x : -x);
      const Floats silu = x * (x < 0 ? small : 1) / (1 + small);
      WriteUpTo(gate.out + i, silu * LoadUpTo(up.out + i, stop - i), stop - i);
    }
  }
}

// Calls multiply(block, product, first panel, end), in about `each` tasks for each thread. One task
// has the same panels of a gate and of its partner, and joins them while they are in the cache.
template <class Multiply>
void ForPanels(const std::vector<RowBlock>& blocks, const std::vector<Product>& products,
               int64_t each, Multiply multiply) {
  const bool gated = products[0].is_gate;
  int64_t panels = 0;
  for (const Product& product : products) panels += product.panels();
  if (gated) panels /= 2;
  const int64_t parts = std::min(panels, CeilDiv(Pool::Get().threads() * each, blocks.size()));
  Pool::Get().For(blocks.size() * parts, [&](int64_t task) {
    const int64_t part = task % parts;
    int64_t first = panels * part / parts, end = panels * (part + 1) / parts;
    for (const Product& product : products) {
      multiply(task / parts, product, std::max<int64_t>(first, 0), std::min(end, product.panels()));
      if (gated) continue;
      first -= product.panels();
      end -= product.panels();
    }
    if (gated) Gate(blocks[task / parts], products[0], products[1], first, end);
  });
}

}  // namespace maxtext
