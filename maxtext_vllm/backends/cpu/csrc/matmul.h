// Grouped products of float32 rows with packed weights; matmul.py describes the packing.
//
// Every output is summed in float32 in the order of the depth axis, however many rows there are,
// so a row's result does not depend on what it is batched with.
#pragma once

#include <algorithm>
#include <variant>
#include <vector>

#include "blocks.h"
#include "byte_matmul.h"
#include "coded_tiles.h"
#include "panels.h"
#include "short_matmul.h"
#include "word_matmul.h"

namespace maxtext {

// Codes wait on arithmetic instead, and one row's two sums would not keep it busy.
template <int R, class Weights>
constexpr int kStreams = !std::is_pointer_v<Weights> ? (R * kStrips == 1 ? 2 : 1)
                         : kOneStream                ? 1
                                                     : kRows / (R * kStrips);

// x[depth, R] times N panels, from p and `apart` from each other.
template <int R, int N, class W>
void StreamTile(const float* x, int64_t depth, const W* weights, const Product& product,
                int64_t group, int64_t row, int64_t p, int64_t apart) {
  const int64_t length = depth * kRowLength<W>;
  const W* panel = weights + (group * product.panels() + p) * length;
  Floats low[N][R][kStrips] = {}, high[N][R][kStrips] = {};
  for (int64_t k = 0; k < depth; ++k) {
    UNROLL for (int n = 0; n < N; ++n) {
      const W* from = panel + n * apart * length + k * kRowLength<W>;
      Prefetch<kOneStream ? 0 : 3>(from, kOneStream ? 4096 : std::max(2048 / (N + 1), 384));
      UNROLL for (int s = 0; s < kStrips; ++s) {
        Floats a, b;
        LoadStrip(from, s, a, b);
        UNROLL for (int r = 0; r < R; ++r) {
          AddProduct(low[n][r][s], a, x[k * R + r]);
          AddProduct(high[n][r][s], b, x[k * R + r]);
        }
      }
    }
  }
  UNROLL for (int n = 0; n < N; ++n) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int s = 0; s < kStrips; ++s) {
        Finish(product, p + n * apart, s, row + r, low[n][r][s], high[n][r][s]);
      }
    }
  }
}

// x[depth, R] times panel p, a strip at a time. Meanwhile it fetches its share of the next panel.
template <int R, class W>
void PanelTile(const float* x, int64_t depth, const W* weights, const Product& product,
               int64_t group, int64_t row, int64_t p, int64_t tile, int64_t tiles) {
  constexpr int kUnroll = 4;
  const int64_t length = depth * kRowLength<W>, bytes = length * sizeof(W);
  const W* panel = weights + (group * product.panels() + p) * length;
  const int64_t stride = kUnroll * kRowLength<W> * sizeof(W) / (tiles * kStrips);
  int64_t ahead = bytes + bytes * tile / tiles;
  for (int strip = 0; strip < kStrips; ++strip) {
    Floats low[R] = {}, high[R] = {};
    const auto add = [&](int64_t k) __attribute__((always_inline)) {
      Floats a, b;
      LoadStrip(panel + k * kRowLength<W>, strip, a, b);
      UNROLL for (int r = 0; r < R; ++r) {
        AddInPlace(low[r], a, x[k * R + r]);
        AddInPlace(high[r], b, x[k * R + r]);
      }
    };
    int64_t k = 0;
    for (; k + kUnroll <= depth; k += kUnroll, ahead += stride) {
      Prefetch<2>(panel, ahead);
      Prefetch<2>(panel, ahead + stride / 2);
      UNROLL for (int i = 0; i < kUnroll; ++i) add(k + i);
    }
    for (; k < depth; ++k) add(k);
    UNROLL for (int r = 0; r < R; ++r) Finish(product, p, strip, row + r, low[r], high[r]);
  }
}

template <class Weights>
constexpr bool kIsInt4 =
    std::is_same_v<Weights, Coded<Int4s>> || std::is_same_v<Weights, Coded<Int4s, true>>;

// A block's rows in tiles, each [depth, its rows]; and the same as InputsForInt4s makes them.
//
// Each thread makes its own. That is quicker than to write cache lines that other cores hold, and
// to wait for those cores.
struct Inputs {
  std::vector<float> numbers;
  int64_t call = -1, depth = 0;
  RowBlock block = {};

  template <bool kForInt4s>
  float* tile(int64_t row) {
    const int64_t index = row - block.first;
    if constexpr (!kForInt4s) return numbers.data() + index * depth;
    return numbers.data() + block.rows * depth + index * (depth / 8 * 9);
  }

  // They are kept while a thread's tasks are of one call and one block.
  static Inputs& OfThisThread(int64_t call, const RowBlock& block, const float* x, int64_t depth,
                              bool has_int4s) {
    static thread_local Inputs own;
    if (own.call == call && own.block.first == block.first) return own;
    own.call = call;
    own.depth = depth;
    own.block = block;
    const size_t size = block.rows * (depth + has_int4s * depth / 8 * 9);
    own.numbers.resize(std::max(own.numbers.size(), size));
    for (int64_t tile = 0; tile < block.tiles(); ++tile) {
      const int64_t start = block.start(tile);
      WithRows(block.start(tile + 1) - start, [&](auto R) {
        float* const to = own.tile<false>(start);
        Transpose<R>(x + start * depth, depth, to);
        if (has_int4s) InputsForInt4s<R>(to, depth, own.tile<true>(start));
      });
    }
    return own;
  }
};

// The block's rows times panels [first, end).
template <class Weights>
void Multiply(Inputs& inputs, const Weights& weights, const Product& product, int64_t first,
              int64_t end) {
  const RowBlock block = inputs.block;
  const int64_t depth = inputs.depth;
  const auto tile_at = [&](int64_t row) { return inputs.tile<kIsInt4<Weights>>(row); };
  if (block.rows * kStrips <= kRows) {
    return WithRows<kRows / kStrips>(block.rows, [&](auto R) {
      while (first < end) {
        const int64_t streams = CeilDiv(end - first, CeilDiv(end - first, kStreams<R, Weights>));
        const int64_t apart = (end - first) / streams;
        WithRows<kStreams<R, Weights>>(streams, [&](auto N) {
          for (int64_t p = first; p < first + apart; ++p) {
            StreamTile<R, N>(tile_at(block.first), depth, weights, product, block.group,
                             block.first, p, apart);
          }
        });
        first += streams * apart;
      }
    });
  }
  for (int64_t p = first; p < end; ++p) {
    for (int64_t tile = 0; tile < block.tiles(); ++tile) {
      const int64_t row = block.start(tile);
      WithRows(block.start(tile + 1) - row, [&](auto R) {
        PanelTile<R>(tile_at(row), depth, weights, product, block.group, row, p, tile,
                     block.tiles());
      });
    }
  }
}

inline void FloatMatmul(const float* x, const std::vector<Product>& products, const Groups& groups,
                        int64_t depth) {
  if (products.empty()) return;
  const int64_t most = std::max<int64_t>(4, (256 << 10) / (4 * depth * kRows)) * kRows;
  const std::vector<RowBlock> blocks = groups.Blocks(most);
  if (blocks.empty()) return;
  const int64_t live = groups.Live();

  const int64_t call = NextCall();
  const bool has_int4s = std::any_of(products.begin(), products.end(), [](const Product& product) {
    return std::visit([](auto weights) { return kIsInt4<decltype(weights)>; }, product.weights);
  });

  const int64_t each = live > kRows ? 8 : kOneStream ? 4 : 1;  // Several streams need a long part.
  ForPanels(blocks, products, each, [&](int64_t block, const Product& product, auto... panels) {
    Inputs& inputs = Inputs::OfThisThread(call, blocks[block], x, depth, has_int4s);
    const auto multiply = [&](const auto& weights) {
      using Weights = std::decay_t<decltype(weights)>;
      if constexpr (!std::is_same_v<Weights, Bf16Pairs> && !std::is_same_v<Weights, Int8Quads> &&
                    !kTakesBytes<Weights> && !std::is_same_v<Weights, ShortPairs>) {
        Multiply(inputs, weights, product, panels...);
      }
    };
    std::visit(multiply, product.weights);
  });
}

// Each out[rows, width]: every group's rows of x times its own weights; then zeros.
inline void GroupedMatmul(const float* x, const std::vector<Product>& products,
                          const Groups& groups, int64_t depth) {
  std::vector<Product> pairs, quads, shorts, bytes, others;
  for (const Product& product : products) {
    float* const out = product.out;
    std::fill(out + groups.Live() * product.width, out + groups.rows * product.width, 0.0f);
    const bool takes_bytes =
        std::visit([](auto weights) { return kTakesBytes<decltype(weights)>; }, product.weights);
    (std::holds_alternative<Bf16Pairs>(product.weights)    ? pairs
     : std::holds_alternative<Int8Quads>(product.weights)  ? quads
     : std::holds_alternative<ShortPairs>(product.weights) ? shorts
     : takes_bytes                                         ? bytes
                                                           : others)
        .push_back(product);
  }
#ifdef MAXTEXT_AMX
  WordMatmul<Bf16Terms>(x, pairs, groups, depth);
#endif
#ifdef MAXTEXT_VNNI
  WordMatmul<Int8Digits>(x, quads, groups, depth);
#endif
  ShortMatmul(x, shorts, groups, depth);
  ByteMatmul(x, bytes, groups, depth);
  FloatMatmul(x, others, groups, depth);
}

}  // namespace maxtext
