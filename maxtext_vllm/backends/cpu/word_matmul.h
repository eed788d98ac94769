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

  void Sum(int64_t tile, int count, const uint32_t* panel, Prefetcher& ahead,
           TileSums& sums) const {
    const Line* x = lines + tile * tile_lines();
#ifdef MAXTEXT_AMX
    if (HasAmx()) {
      constexpr bool kBf16 = std::is_same_v<Form, Bf16Terms>;
      const auto sum = count == 2 ? AmxTiles<kBf16, 2> : AmxTiles<kBf16, 1>;
      return sum(x, Form::Height(each()), steps, panel, ahead, sums);
    }
#endif
    WithRows<kRows / kTerms>(each(), [&](auto R) {
      VnniTile<kTerms * R>(x, steps, panel, ahead, sums.rows[0]);
    });
  }

  // With one pass over each panel, the weights are fetched a little ahead; else, a panel ahead.
  void Multiply(const Product& product, int64_t first, int64_t end) const {
    if (first >= end) return;
    const auto& weights = std::get<typename Form::Weights>(product.weights);
    const int rows = each(), together = HasAmx() ? 2 : 1;
    const int64_t length = steps * kStepWords, count = tiles(), passes = CeilDiv(count, together);
#ifdef MAXTEXT_AMX
    std::optional<AmxMode> mode;
    if (HasAmx()) mode.emplace(Form::Height(rows));
#endif
    TileSums sums;
    for (int64_t p = first; p < end; ++p) {
      const int64_t index = block.group * product.panels() + p;
      const uint32_t* panel = weights.words + index * length;
      Prefetcher ahead{panel, passes > 1 ? 4 * length : 4096, CeilDiv(kStepWords / kLine, passes)};
      for (int64_t tile = 0; tile < count; tile += together) {
        for (int64_t r = tile * rows; r < std::min(block.rows, (tile + together) * rows); ++r) {
          const float* out = product.out + (block.first + r) * product.width + p * kPanel;
          Prefetch<2>(out, 0);
          Prefetch<2>(out, kLine);
        }
        Sum(tile, std::min<int64_t>(together, count - tile), panel, ahead, sums);
        for (int t = 0; t < together; ++t) {
          const int64_t start = (tile + t) * rows;
          for (int r = 0; r < rows && start + r < block.rows; ++r) {
            const auto total = [&](int column) {
              return Form::Total(sums.rows[t], r, column, infos[start + r], weights, index);
            };
            Finish(product, p, 0, block.first + start + r, total(0), total(kPanel / 2));
          }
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
  ForPanels(count, products, groups.Live() > kRows ? 8 : 1, [&](int64_t block, auto&&... part) {
    blocks[block].Multiply(part...);
  });
}

#endif

}  // namespace maxtext
