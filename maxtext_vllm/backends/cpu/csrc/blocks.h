// How a grouped product is shared out: blocks of rows, times runs of panels.
#pragma once

#include <algorithm>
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

// Calls multiply(block, product, first panel, end), in about `each` tasks for each thread.
template <class Multiply>
void ForPanels(int64_t blocks, const std::vector<Product>& products, int64_t each,
               Multiply multiply) {
  int64_t panels = 0;
  for (const Product& product : products) panels += product.panels();
  const int64_t parts = std::min(panels, CeilDiv(Pool::Get().threads() * each, blocks));
  Pool::Get().For(blocks * parts, [&](int64_t task) {
    const int64_t part = task % parts;
    int64_t first = panels * part / parts, end = panels * (part + 1) / parts;
    for (const Product& product : products) {
      multiply(task / parts, product, std::max<int64_t>(first, 0), std::min(end, product.panels()));
      first -= product.panels();
      end -= product.panels();
    }
  });
}

}  // namespace maxtext
