// Grouped products by the tiles of word_tiles.h. A row's result does not depend on its batch.
#pragma once

#include <optional>
#include <vector>

#include "blocks.h"
#include "word_tiles.h"

namespace maxtext {

#ifdef MAXTEXT_VNNI

// A block's rows, cut into terms, in tiles of one height. The last tile may not be full.
template <class Form>
struct TermBlock {
  RowBlock block;
  int64_t steps;
  Line* lines;
  typename Form::RowInfo* infos;

  int64_t tiles() const { return CeilDiv(block.rows, Form::MostRows()); }
  int each() const { return CeilDiv(block.rows, tiles()); }
  int64_t tile_lines() const { return steps * kTerms * each(); }

  void Cut(const float* x, int64_t first, int64_t end) const {
    const int rows = each();
    for (int64_t row = first; row < end; ++row) {
      const float* from = x + (block.first + row) * steps * Form::kStepDepth;
      infos[row] = Form::Cut(from, steps, rows, row % rows, lines + row / rows * tile_lines());
    }
  }

  // Tiles from `tile` on, times strips from `strip` on that lie `apart`.
  template <int kTiles, int kWide>
  void Tiles(const Product& product, int64_t tile, int64_t strip, int64_t apart, int64_t ahead,
             int64_t fetched) const {
    const auto& weights = std::get<typename Form::Weights>(product.weights);
    const int64_t base = block.group * product.panels() * 2, length = steps * kStepLines;
    const Line* from = reinterpret_cast<const Line*>(weights.words) + (base + strip) * length;
    const int rows = each();
    const auto each_result = [&](auto visit) {
      for (int t = 0; t < kTiles; ++t) {
        const int64_t start = (tile + t) * rows;
        for (int r = 0; r < rows && start + r < block.rows; ++r) {
          UNROLL for (int s = 0; s < kWide; ++s) {
            visit(t * kWide + s, r, start + r, strip + s * apart);
          }
        }
      }
    };
    each_result([&](int, int, int64_t row, int64_t at) {
      Prefetch<2>(product.out, 4 * ((block.first + row) * product.width + at * kLanes));
    });
    TileSums sums;
    const Line* inputs = lines + tile * tile_lines();
    Form::template Sum<kTiles, kWide>({inputs, rows, steps, from, apart * length, ahead, fetched},
                                        sums);
    each_result([&](int index, int r, int64_t row, int64_t at) {
      const Floats total = Form::Total(sums[index], r, infos[row], weights, base + at);
      WriteColumns(product, block.first + row, at * kLanes, total);
    });
  }

  // One tile waits on memory, and reads four distant strips at once. Several take a panel in turn,
  // and each fetches its share of the next.
  void Multiply(const Product& product, int64_t first, int64_t end) const {
    if (first >= end) return;
    const bool amx = Form::UsesAmx(each());
#ifdef MAXTEXT_AMX
    std::optional<AmxMode> mode;
    if (amx) mode.emplace(Form::Height(each()));
#endif
    const int64_t count = tiles();
    if (count == 1) {
      const int64_t apart = (end - first) / 2, ahead = 2 * kStepLines;
      for (int64_t i = 0; i < apart; ++i) {
        Tiles<1, 4>(product, 0, 2 * first + i, apart, ahead, kStepLines);
      }
      if ((end - first) % 2) Tiles<1, 2>(product, 0, 2 * end - 2, 1, ahead, kStepLines);
      return;
    }
    const int64_t together = amx ? 2 : 1, share = CeilDiv(kStepLines, CeilDiv(count, together));
    for (int64_t strip = 2 * first; strip < 2 * end; strip += 2) {
      int64_t ahead = 2 * steps * kStepLines;
      for (int64_t tile = 0; tile < count; tile += together, ahead += steps * share) {
        if (amx && tile + 1 < count) {
          Tiles<2, 2>(product, tile, strip, 1, ahead, share);
        } else {
          Tiles<1, 2>(product, tile, strip, 1, ahead, share);
        }
      }
    }
  }
};

template <class Form>
void WordMatmul(const float* x, const std::vector<Product>& products, const Groups& groups,
                int64_t depth) {
  if (products.empty()) return;
  const int64_t steps = depth / Form::kStepDepth, pair = 2 * Form::MostRows();
  const int64_t cache = HasAmx() ? 1 << 20 : 256 << 10;
  const int64_t most = std::max<int64_t>(2, cache / (steps * kTerms * kLine * pair)) * pair;
  const std::vector<RowBlock> row_blocks = groups.Blocks(most);
  if (row_blocks.empty()) return;

  std::vector<TermBlock<Form>> blocks;
  size_t size = 0;
  for (const RowBlock& block : row_blocks) {
    blocks.push_back({block, steps, nullptr, nullptr});
    size += blocks.back().tiles() * blocks.back().tile_lines();
  }
  static thread_local std::vector<Line> scratch;
  scratch.resize(std::max(scratch.size(), size));
  std::vector<typename Form::RowInfo> infos(groups.Live());
  Line* lines = scratch.data();
  for (TermBlock<Form>& block : blocks) {
    block.lines = lines;
    block.infos = infos.data() + block.block.first;
    lines += block.tiles() * block.tile_lines();
  }

  Pool& pool = Pool::Get();
  const int64_t count = blocks.size(), ways = std::min<int64_t>(pool.threads(), blocks[0].tiles());
  pool.For(count * ways, [&](int64_t task) {
    const int64_t rows = blocks[task / ways].block.rows, way = task % ways;
    blocks[task / ways].Cut(x, rows * way / ways, rows * (way + 1) / ways);
  });
  const int64_t each = groups.Live() > kRows ? 8 : 1;
  ForPanels(row_blocks, products, each, [&](int64_t block, auto&&... part) {
    blocks[block].Multiply(part...);
  });
}

#endif

}  // namespace maxtext
