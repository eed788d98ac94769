// Adds x A B to each row's products, with the adapter in that row's slot.
//
// Only the adapters in use are read, and only up to their own ranks.
#pragma once

#include <algorithm>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace maxtext {

constexpr int kLoraRows = 3, kLoraRanks = 4;

// Rows that have one adapter.
struct LoraTile {
  int64_t slot;
  int count;
  int64_t rows[kLoraRows];
};

// One matrix's adapters: `a` is [slots, capacity, depth] and `b` is [slots, capacity, width].
struct LoraStack {
  const float *a, *b;
  const int32_t* ranks;
  float* out;
  int64_t capacity, depth, width;

  template <int R>
  void Add(const float* x, const LoraTile& tile) const {
    const int64_t rank = std::clamp<int64_t>(ranks[tile.slot], 0, capacity);
    std::vector<float> low(R * (rank + kLoraRanks));  // [rank, R]
    for (int64_t r = 0; r < rank; r += kLoraRanks) Shrink<R>(x, tile, r, rank, &low[r * R]);
    int64_t column = 0;
    for (; column + 4 * kLanes <= width; column += 4 * kLanes) {
      Expand<R, 4>(low.data(), tile, rank, column);
    }
    for (; column + kLanes <= width; column += kLanes) Expand<R, 1>(low.data(), tile, rank, column);
    for (; column < width; ++column) {
      for (int i = 0; i < R; ++i) {
        Floats sum{};
        for (int64_t r = 0; r < rank; ++r) {
          AddProduct(sum, Floats{} + low[r * R + i], b[(tile.slot * capacity + r) * width + column]);
        }
        out[tile.rows[i] * width + column] += sum[0];
      }
    }
  }

  template <int R>
  void Shrink(const float* x, const LoraTile& tile, int64_t first, int64_t rank, float* low) const {
    const float* from[kLoraRanks];
    for (int j = 0; j < kLoraRanks; ++j) {
      from[j] = a + (tile.slot * capacity + std::min(first + j, rank - 1)) * depth;
    }
    Floats sums[R][kLoraRanks] = {};
    const auto add = [&](int64_t d, auto load) {
      UNROLL for (int j = 0; j < kLoraRanks; ++j) {
        const Floats weights = load(from[j] + d);
        UNROLL for (int i = 0; i < R; ++i) {
          AddProduct(sums[i][j], weights, load(x + tile.rows[i] * depth + d));
        }
      }
    };
    const int64_t whole = depth / kLanes * kLanes;
    for (int64_t d = 0; d < whole; d += kLanes) add(d, [](const float* at) { return Load(at); });
    if (whole < depth) {
      add(whole, [&](const float* at) {
        Floats rest{};
        std::memcpy(&rest, at, (depth - whole) * sizeof(float));
        return rest;
      });
    }
    UNROLL for (int j = 0; j < kLoraRanks; ++j) {
      UNROLL for (int i = 0; i < R; ++i) {
        const Floats sum = sums[i][j];
        float total = 0;
        UNROLL for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
        low[j * R + i] = total;
      }
    }
  }

  template <int R, int V>
  void Expand(const float* low, const LoraTile& tile, int64_t rank, int64_t column) const {
    Floats sums[R][V] = {};
    const float* from = b + tile.slot * capacity * width + column;
    for (int64_t r = 0; r < rank; ++r, from += width) {
      UNROLL for (int v = 0; v < V; ++v) {
        const Floats weights = Load(from + v * kLanes);
        UNROLL for (int i = 0; i < R; ++i) AddProduct(sums[i][v], weights, low[r * R + i]);
      }
    }
    UNROLL for (int i = 0; i < R; ++i) {
      UNROLL for (int v = 0; v < V; ++v) {
        float* to = out + tile.rows[i] * width + column + v * kLanes;
        Write(to, Load(to) + sums[i][v]);
      }
    }
  }
};

inline void AddLora(const float* x, const int32_t* slots, int64_t rows, int64_t num_slots,
                    const std::vector<LoraStack>& stacks) {
  std::vector<LoraTile> tiles;
  std::vector<int64_t> open(num_slots, -1);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t slot = slots[row];
    if (slot < 0 || slot >= num_slots) continue;
    if (open[slot] < 0 || tiles[open[slot]].count == kLoraRows) {
      open[slot] = tiles.size();
      tiles.push_back({slot, 0, {}});
    }
    LoraTile& tile = tiles[open[slot]];
    tile.rows[tile.count++] = row;
  }
  Pool::Get().For(tiles.size() * stacks.size(), [&](int64_t task) {
    const LoraStack& stack = stacks[task / tiles.size()];
    const LoraTile& tile = tiles[task % tiles.size()];
    if (stack.ranks[tile.slot] == 0) return;
    WithRows<kLoraRows>(tile.count, [&](auto count) { stack.Add<decltype(count)::value>(x, tile); });
  });
}

}  // namespace maxtext
