// The indexer's choice of keys, and attention over each query's own list; see backends/sparse.py.
//
// No two queries need share a key, but many heads share each. So a vector's lanes are heads, and a
// cached number is broadcast from where it lies.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace maxtext {

// Up to two vectors of heads, each with a query. The lanes past `count` have zeros.
struct HeadLanes {
  static constexpr int64_t kMost = 2 * kLanes;
  int64_t count, vectors;

  HeadLanes(int64_t heads, int64_t first)
      : count(std::min(kMost, heads - first)), vectors(CeilDiv(count, kLanes)) {}

  int64_t pitch() const { return vectors * kLanes; }

  // from[count, depth] times `scale` becomes to[depth, pitch].
  void Spread(const float* from, int64_t depth, float scale, float* to) const {
    std::fill_n(to, depth * pitch(), 0.0f);
    for (int64_t head = 0; head < count; ++head) {
      for (int64_t d = 0; d < depth; ++d) to[d * pitch() + head] = from[head * depth + d] * scale;
    }
  }

  // out[row] += the sum over `depth` of factors(row)(k) * lanes[k], for so many rows.
  template <class Factors>
  void AddProducts(int64_t rows, int64_t depth, const float* lanes, Factors factors,
                   float* out) const {
    constexpr int kTile = kRows < 8 ? 4 : 8;
    const auto tile = [&](auto tile_rows, auto tile_vectors, int64_t first) {
      constexpr int R = tile_rows, V = tile_vectors;  // GCC unrolls only to a plain constant.
      const auto factor = factors(tile_rows, first);
      Floats sums[R][V];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Load(out + ((first + r) * V + v) * kLanes);
      }
      for (int64_t k = 0; k < depth; ++k) {
        UNROLL for (int v = 0; v < V; ++v) {
          const Floats x = Load(lanes + (k * V + v) * kLanes);
          UNROLL for (int r = 0; r < R; ++r) AddProduct(sums[r][v], x, factor(r, k));
        }
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) Write(out + ((first + r) * V + v) * kLanes, sums[r][v]);
      }
    };
    WithRows<2>(vectors, [&](auto V) {
      int64_t row = 0;
      for (; row + kTile <= rows; row += kTile) tile(Constant<kTile>{}, V, row);
      for (; row < rows; ++row) tile(Constant<1>{}, V, row);
    });
  }

  // out[key] = the product of each key with the spread queries.
  void Score(const float* const* keys, int64_t count, int64_t dim, const float* queries,
             float* out) const {
    std::fill_n(out, count * pitch(), 0.0f);
    const auto factors = [&](auto R, int64_t first) {
      std::array<const float*, R> own;
      std::copy_n(keys + first, R(), own.begin());
      return [own](int r, int64_t d) { return own[r][d]; };
    };
    AddProducts(count, dim, queries, factors, out);
  }
};

// A run of cached vectors as floats: where they lie, or else widened.
template <class C>
struct KeyRun {
  static constexpr int64_t kMost = 32;
  const float* keys[kMost];
  std::vector<float> widened;

  static void Prefetch(const C* from, int64_t size) {
    for (int64_t d = 0; d < size; d += 64 / sizeof(C)) __builtin_prefetch(from + d, 0, 2);
  }

  // `at(i)` is where a vector starts. Those after this run, up to `end`, are asked for too.
  template <class At>
  int64_t Take(int64_t first, int64_t end, int64_t size, At at) {
    const int64_t count = std::min(kMost, end - first);
    for (int64_t i = 0; i < count; ++i) {
      if (first + kMost + i < end) Prefetch(at(first + kMost + i), size);
      const C* from = at(first + i);
      if constexpr (std::is_same_v<C, float>) {
        keys[i] = from;
      } else {
        widened.resize(kMost * size);
        float* to = widened.data() + i * size;
        int64_t d = 0;
        for (; d + kLanes <= size; d += kLanes) Write(to + d, Load(from + d));
        for (; d < size; ++d) {
          const uint32_t bits = uint32_t{from[d]} << 16;
          to[d] = Read<float>(&bits);
        }
        keys[i] = to;
      }
    }
    return count;
  }
};

template <class C>
struct TopKeys {
  static constexpr int64_t kWave = 64, kPart = 1024;  // Of tokens, and of one token's keys.
  const float *q, *weights;
  const C* lines;
  const int32_t *table, *sequences, *counts;
  int32_t* out;
  int64_t tokens, heads, dim, top_k, table_width, line;
  int64_t first, span, stride, page_size, page_lines;  // The keys' `Region`.

  bool InBounds(int64_t table_rows, int64_t num_lines) const {
    for (int64_t token = 0; token < tokens; ++token) {
      if (counts[token] <= top_k) continue;
      const int64_t used = CeilDiv(counts[token] * stride, page_size), seq = sequences[token];
      if (seq < 0 || seq >= table_rows || used > table_width) return false;
      if (token + 1 < tokens && sequences[token + 1] == seq && counts[token + 1] >= counts[token]) {
        continue;
      }
      const auto outside = [&](int32_t page) { return page < 0 || page >= num_lines / page_lines; };
      if (std::any_of(table + seq * table_width, table + seq * table_width + used, outside)) {
        return false;
      }
    }
    return true;
  }

  const C* Key(int64_t token, int64_t index) const {
    const uint32_t last = (index + 1) * stride - 1, size = page_size;
    const int64_t page = table[sequences[token] * table_width + last / size];
    return lines + (page * page_lines + first + last % size / uint32_t(stride) * span) * line;
  }

  void Score(int64_t token, int64_t from, int64_t end, float* scores) const {
    static thread_local KeyRun<C> run;
    static thread_local std::vector<float> queries;
    const int64_t most = HeadLanes::kMost, padded = CeilDiv(heads, most) * most;
    queries.resize(padded * (dim + 1));
    float* const own_weights = queries.data() + padded * dim;
    for (int64_t head = 0; head < heads; head += most) {
      const HeadLanes lanes(heads, head);
      lanes.Spread(q + (token * heads + head) * dim, dim, 1, &queries[head * dim]);
      lanes.Spread(weights + token * heads + head, 1, 1, own_weights + head);
    }
    const C* own[kPart];
    for (int64_t i = from; i < end; ++i) own[i - from] = Key(token, i);
    for (int64_t at = from; at < end; at += run.kMost) {
      const int64_t count = run.Take(at, end, dim, [&](int64_t i) { return own[i - from]; });
      Floats sums[KeyRun<C>::kMost] = {};
      float products[KeyRun<C>::kMost * HeadLanes::kMost];
      for (int64_t head = 0; head < heads; head += most) {
        const HeadLanes lanes(heads, head);
        lanes.Score(run.keys, count, dim, &queries[head * dim], products);
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t lane = 0; lane < lanes.pitch(); lane += kLanes) {
            const Floats product = Load(products + i * lanes.pitch() + lane);
            AddProduct(sums[i], product < 0 ? 0 : product, Load(own_weights + head + lane));
          }
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        const float score = Sum(sums[i]);
        scores[at + i] = std::isnan(score) ? std::numeric_limits<float>::infinity() : score;
      }
    }
  }

  // Writes the best keys in the order in which they lie. Of equal ones, the earlier are taken.
  void Choose(int64_t token, const float* scores) const {
    const int64_t count = counts[token];
    int32_t* chosen = out + token * top_k;
    if (count <= top_k) {
      std::iota(chosen, chosen + count, 0);
      std::fill(chosen + count, chosen + top_k, -1);
      return;
    }
    static thread_local std::vector<float> ranked;
    ranked.assign(scores, scores + count);
    std::nth_element(ranked.begin(), ranked.begin() + top_k - 1, ranked.end(), std::greater{});
    const float least = ranked[top_k - 1];
    int64_t ties = std::count(ranked.begin(), ranked.begin() + top_k, least);
    for (int64_t i = 0; i < count; ++i) {
      if (scores[i] > least || (scores[i] == least && ties-- > 0)) *chosen++ = i;
    }
  }

  void Run() const {
    static thread_local std::vector<float> all_scores;
    for (int64_t start = 0; start < tokens; start += kWave) {
      const int64_t wave = std::min(kWave, tokens - start);
      const int64_t longest = *std::max_element(counts + start, counts + start + wave);
      const int64_t parts = longest > top_k ? CeilDiv(longest, kPart) : 0;
      all_scores.resize(std::max<size_t>(all_scores.size(), wave * longest));
      float* const scores = all_scores.data();
      // Part by part, so that the keys that a wave's tokens share stay in the cache.
      Pool::Get().For(wave * parts, [&](int64_t i) {
        const int64_t token = start + i % wave, from = i / wave * kPart, count = counts[token];
        if (count > top_k && from < count) {
          Score(token, from, std::min(count, from + kPart), scores + i % wave * longest);
        }
      });
      Pool::Get().For(wave, [&](int64_t i) { Choose(start + i, scores + i * longest); });
    }
  }
};

// Gives each split of a query's keys an output of its own, and the logarithm of its denominator.
template <class C>
struct SparseAttention {
  const float* q;
  const C* lines;
  const int32_t* addresses;
  float *out, *log_totals;
  int64_t tokens, splits, keys, heads, kv_heads, dim, value_dim, value_start, line;
  float scale;

  int64_t group() const { return heads / kv_heads; }
  int64_t width() const { return value_start + kv_heads * dim; }

  bool InBounds(int64_t num_lines) const {
    const int32_t last = num_lines - CeilDiv(width(), line);
    return std::all_of(addresses, addresses + tokens * keys, [&](int32_t a) { return a <= last; });
  }

  void Attend(int64_t token, int64_t split, int64_t kv_head, int64_t first_head) const {
    static thread_local KeyRun<C> key_run, value_run;
    static thread_local std::vector<const C*> own;
    static thread_local std::vector<float> scratch;
    own.clear();
    for (int64_t i = split * keys / splits; i < (split + 1) * keys / splits; ++i) {
      const int64_t address = addresses[token * keys + i];
      if (address >= 0) own.push_back(lines + address * line + kv_head * dim);
    }
    const HeadLanes lanes(group(), first_head);
    const int64_t pitch = lanes.pitch(), head = kv_head * group() + first_head, end = own.size();
    const int64_t row = (token * splits + split) * heads + head;
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    if (!end) {
      std::fill_n(out + row * value_dim, lanes.count * value_dim, 0.0f);
      std::fill_n(log_totals + row, lanes.count, kNever);
      return;
    }
    scratch.assign((dim + value_dim + KeyRun<C>::kMost) * pitch, 0.0f);
    float *queries = scratch.data(), *mixed = queries + dim * pitch;
    float* scores = mixed + value_dim * pitch;
    lanes.Spread(q + (token * heads + head) * dim, dim, scale, queries);
    Floats peaks[2] = {kNever - Floats{}, kNever - Floats{}}, totals[2] = {};
    for (int64_t at = 0; at < end; at += key_run.kMost) {
      const int64_t count = key_run.Take(at, end, dim, [&](int64_t i) { return own[i]; });
      lanes.Score(key_run.keys, count, dim, queries, scores);
      for (int v = 0; v < lanes.vectors; ++v) {
        Weigh(scores + v * kLanes, count, pitch, peaks[v], totals[v], mixed + v * kLanes);
      }
      const auto value = [&](int64_t i) { return own[i] + value_start; };
      if (value_start) value_run.Take(at, end, value_dim, value);
      const float* const* values = (value_start ? value_run : key_run).keys;
      const auto factors = [&](auto, int64_t first) {
        return [=](int r, int64_t key) { return values[key][first + r]; };
      };
      lanes.AddProducts(value_dim, count, scores, factors, mixed);
    }
    for (int64_t h = 0; h < lanes.count; ++h) {
      const float total = totals[h / kLanes][h % kLanes];
      log_totals[row + h] = peaks[h / kLanes][h % kLanes] + std::log(total);
      float* to = out + (row + h) * value_dim;
      for (int64_t d = 0; d < value_dim; ++d) to[d] = mixed[d * pitch + h] / total;
    }
  }

  // One step of a running softmax, for one vector of heads. The scores become weights.
  void Weigh(float* scores, int64_t count, int64_t pitch, Floats& peak, Floats& total,
             float* mixed) const {
    const Floats old = peak;
    for (int64_t i = 0; i < count; ++i) {
      const Floats score = Load(scores + i * pitch);
      peak = score > peak ? score : peak;
    }
    if (Fold(peak != old, [](auto a, auto b) { return a | b; })) {
      const Floats decay = Exp(old - peak);
      total *= decay;
      for (float* at = mixed; at < mixed + value_dim * pitch; at += pitch) Write(at, Load(at) * decay);
    }
    for (int64_t i = 0; i < count; ++i) {
      const Floats weights = Exp(Load(scores + i * pitch) - peak);
      Write(scores + i * pitch, weights);
      total += weights;
    }
  }

  void Run() const {
    const int64_t blocks = CeilDiv(group(), HeadLanes::kMost), each = kv_heads * blocks;
    Pool::Get().For(tokens * splits * each, [&](int64_t i) {
      Attend(i / each / splits, i / each % splits, i % each / blocks, i % blocks * HeadLanes::kMost);
    });
  }
};

}  // namespace maxtext
