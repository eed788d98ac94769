// Attention over prefix trees, and its gradient. tree_attention.py says which keys a query sees.
//
// A tile is two vectors of one head's queries, so a softmax needs no sum across lanes. It meets
// only the keys that one of its queries may see, and reads them where they lie.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace maxtext {

struct TreeAttention {
  static constexpr int kTile = 2 * kLanes;  // It divides the length and both head sizes.
  static constexpr float kHidden = -1e30f;

  const int32_t *ends, *positions, *oldest;
  const float *q, *k, *v;
  int64_t rows, length, heads, kv_heads, dim, value_dim;
  float scale, soft_cap;

  // For each r below `count`, sums a(r, i) * b(i)[0:kTile] over i, and gives that to `put`.
  template <class A, class B, class Put>
  static INLINE void Product(int64_t count, int64_t depth, A a, B b, Put put) {
    constexpr int kMost = kRows < 8 ? kRows : 8;  // Each row also takes a register for its address.
    for (int64_t first = 0; first < count; first += kMost) {
      WithRows<kMost>(std::min<int64_t>(kMost, count - first), [&](auto rows) {
        constexpr int size = rows;  // GCC unrolls only to a plain constant.
        Floats sums[size][2] = {};
        for (int64_t i = 0; i < depth; ++i) {
          const Floats low = Load(b(i)), high = Load(b(i) + kLanes);
          UNROLL for (int r = 0; r < size; ++r) {
            const float factor = a(first + r, i);
            AddProduct(sums[r][0], low, factor);
            AddProduct(sums[r][1], high, factor);
          }
        }
        UNROLL for (int r = 0; r < size; ++r) {
          put(first + r, 0, sums[r][0]);
          put(first + r, kLanes, sums[r][1]);
        }
      });
    }
  }

  // One head of one row of an array [rows, length, count, size].
  template <class T>
  struct Head {
    T* first;
    int64_t stride, size;
    T* operator[](int64_t token) const { return first + token * stride; }
  };

  template <class T>
  Head<T> HeadOf(T* array, int64_t row, int64_t head, int64_t count, int64_t size) const {
    return {array + (row * length * count + head) * size, count * size, size};
  }

  // The queries from `first` on, of one head. A table has a row of kTile numbers for each key.
  struct Tile {
    const TreeAttention& of;
    const int64_t row, head, first;
    const Head<const float> queries = Own(of.q, of.dim), keys = Shared(of.k, of.dim),
                            values = Shared(of.v, of.value_dim);
    const std::vector<int32_t> seen = Seen();

    template <class T>
    Head<T> Own(T* array, int64_t size) const {
      return of.HeadOf(array, row, head, of.heads, size);
    }
    Head<const float> Shared(const float* array, int64_t size) const {
      return of.HeadOf(array, row, head / (of.heads / of.kv_heads), of.kv_heads, size);
    }

    std::vector<int32_t> Seen() const {
      const int64_t base = row * of.length;
      const int32_t* oldest = of.oldest + base + first;
      const int32_t least = *std::min_element(oldest, oldest + kTile);
      std::vector<int32_t> found;
      found.reserve(first + kTile);
      for (int32_t key = 0; key < first + kTile; ++key) {
        if (of.ends[base + key] > first && of.positions[base + key] >= least) found.push_back(key);
      }
      return found;
    }

    // Fills the table with each key's row of `by_key` times each query's row of `by_query`.
    void Table(Head<const float> by_key, Head<const float> by_query,
               std::vector<float>& table) const {
      thread_local std::vector<float> buffer;
      buffer.resize(by_query.size * kTile);
      table.resize(seen.size() * kTile);
      float *turned = buffer.data(), *to = table.data();
      for (int i = 0; i < kTile; ++i) {
        for (int64_t d = 0; d < by_query.size; ++d) turned[d * kTile + i] = by_query[first + i][d];
      }
      const int32_t* ids = seen.data();
      Product(
          seen.size(), by_query.size, [=](int64_t r, int64_t d) { return by_key[ids[r]][d]; },
          [=](int64_t d) { return turned + d * kTile; },
          [=](int64_t r, int lane, Floats sum) { Write(to + r * kTile + lane, sum); });
    }

    float* Scores(std::vector<float>& table) const {
      Table(keys, queries, table);
      if (of.soft_cap) {
        for (float& s : table) s = of.soft_cap / of.scale * std::tanh(s * of.scale / of.soft_cap);
      }
      const int64_t base = row * of.length;
      for (int lane = 0; lane < kTile; lane += kLanes) {
        Ints own;
        for (int i = 0; i < kLanes; ++i) own[i] = first + lane + i;
        const Ints oldest = Read<Ints>(of.oldest + base + first + lane);
        for (size_t r = 0; r < seen.size(); ++r) {
          const int32_t key = seen[r];
          const Ints visible =
              (own >= key) & (own < of.ends[base + key]) & (oldest <= of.positions[base + key]);
          float* at = &table[r * kTile + lane];
          Write(at, visible ? Load(at) * of.scale : Floats{} + kHidden);
        }
      }
      return table.data();
    }

    // Writes, for each query, the rows of `by_key` summed with its column of the table.
    void SumOverKeys(const float* table, Head<const float> by_key, Head<float> to) const {
      const int32_t* ids = seen.data();
      for (int64_t d = 0; d < to.size; d += kTile) {
        Product(
            kTile, seen.size(), [=](int64_t i, int64_t r) { return table[r * kTile + i]; },
            [=](int64_t r) { return by_key[ids[r]] + d; },
            [&](int64_t i, int lane, Floats sum) { Write(to[first + i] + d + lane, sum); });
      }
    }

    // Adds, for each key, the rows of `by_query` summed with its row of the table.
    void AddOverQueries(const float* table, Head<const float> by_query, Head<float> to) const {
      for (int64_t d = 0; d < to.size; d += kTile) {
        const float* from = by_query[first] + d;
        Product(
            seen.size(), kTile, [=](int64_t r, int64_t i) { return table[r * kTile + i]; },
            [=](int64_t i) { return from + i * by_query.stride; },
            [&](int64_t r, int lane, Floats sum) {
              float* at = to[seen[r]] + d + lane;
              Write(at, Load(at) + sum);
            });
      }
    }
  };

  void Forward(float* out, float* log_total) const {
    const int64_t tiles = length / kTile;
    Pool::Get().For(rows * heads * tiles, [&](int64_t task) {
      const Tile tile{*this, task / tiles / heads, task / tiles % heads, task % tiles * kTile};
      thread_local std::vector<float> table;
      float* scores = tile.Scores(table);
      const int64_t size = tile.seen.size() * kTile;
      for (int lane = 0; lane < kTile; lane += kLanes) {
        Floats peak = Floats{} + kHidden, total = {};
        for (int64_t i = lane; i < size; i += kTile) {
          const Floats next = Load(scores + i);
          peak = next > peak ? next : peak;
        }
        for (int64_t i = lane; i < size; i += kTile) {
          const Floats weight = Exp(Load(scores + i) - peak);
          Write(scores + i, weight);
          total += weight;
        }
        const Floats share = 1.0f / total;
        for (int64_t i = lane; i < size; i += kTile) Write(scores + i, Load(scores + i) * share);
        for (int i = 0; i < kLanes; ++i) {
          *tile.Own(log_total, 1)[tile.first + lane + i] = peak[i] + std::log(total[i]);
        }
      }
      tile.SumOverKeys(scores, tile.values, tile.Own(out, value_dim));
    });
  }

  // A task is a whole head, so that each sum has one writer and one order.
  void Backward(const float* cotangent, const float* log_total, const float* overlap, float* dq,
                float* dk, float* dv) const {
    Pool::Get().For(rows * heads, [&](int64_t task) {
      for (int64_t first = 0; first < length; first += kTile) {
        const Tile tile{*this, task / heads, task % heads, first};
        const auto to_keys = tile.Own(dk, dim), to_values = tile.Own(dv, value_dim);
        thread_local std::vector<float> first_table, second_table;
        float* weights = tile.Scores(first_table);
        tile.Table(tile.values, tile.Own(cotangent, value_dim), second_table);
        float* slopes = second_table.data();
        for (int lane = 0; lane < kTile; lane += kLanes) {
          Floats total, common;
          for (int i = 0; i < kLanes; ++i) {
            const int64_t token = first + lane + i;
            total[i] = *tile.Own(log_total, 1)[token];
            common[i] = *tile.Own(overlap, 1)[token];
            std::fill_n(to_keys[token], dim, 0.0f);  // No earlier query sees this key.
            std::fill_n(to_values[token], value_dim, 0.0f);
          }
          for (size_t i = lane; i < first_table.size(); i += kTile) {
            const Floats score = Load(weights + i), weight = Exp(score - total);
            Floats slope = weight * (Load(slopes + i) - common) * scale;
            if (soft_cap) slope -= slope * (score / soft_cap) * (score / soft_cap);
            Write(weights + i, weight);
            Write(slopes + i, slope);
          }
        }
        tile.SumOverKeys(slopes, tile.keys, tile.Own(dq, dim));
        tile.AddOverQueries(slopes, tile.queries, to_keys);
        tile.AddOverQueries(weights, tile.Own(cotangent, value_dim), to_values);
      }
    });
  }
};

}  // namespace maxtext
