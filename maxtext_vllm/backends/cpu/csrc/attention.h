// Paged attention that writes and reads the pages in place; attention.py describes their layout.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace maxtext {

template <class C>
struct PagedAttention {
  static constexpr bool kScaled = sizeof(C) == 1;
  const float *q, *k, *v, *new_scales, *sinks;
  C *keys, *values;
  float* scales;
  const int32_t *starts, *lengths, *table;
  float* out;
  int64_t tokens, sequences, table_width, heads, kv_heads, dim, padded_dim, page_size;
  int64_t window, chunk;
  float scale, soft_cap;
  bool writes;

  int64_t group() const { return heads / kv_heads; }
  int64_t Position(int64_t seq, int64_t token) const {
    return lengths[seq] - (starts[seq + 1] - token);
  }
  int64_t Page(int64_t seq, int64_t head, int64_t position) const {
    return table[seq * table_width + position / page_size] * kv_heads + head;
  }
  C* Key(int64_t seq, int64_t head, int64_t position) const {
    return keys + Page(seq, head, position) * dim * page_size + position % page_size;
  }
  C* Value(int64_t seq, int64_t head, int64_t position) const {
    return values + (Page(seq, head, position) * page_size + position % page_size) * padded_dim;
  }
  // A key's scale. Its value's lies a page further on.
  float* Scale(int64_t seq, int64_t head, int64_t position) const {
    return scales + Page(seq, head, position) * 2 * page_size + position % page_size;
  }
  int64_t Oldest(int64_t position) const {
    if (chunk) return position - position % chunk;
    return window ? std::max<int64_t>(0, position - window + 1) : 0;
  }

  // Whether every index stays inside its array.
  bool InBounds(int64_t pages) const {
    if (starts[0] != 0) return false;
    for (int64_t seq = 0; seq < sequences; ++seq) {
      const int64_t count = starts[seq + 1] - starts[seq], used = CeilDiv(lengths[seq], page_size);
      if (count < 0 || starts[seq + 1] > tokens || count > lengths[seq] || used > table_width) {
        return false;
      }
      const int32_t* row = table + seq * table_width;
      if (std::any_of(row, row + used, [&](int32_t p) { return p < 0 || p >= pages; })) return false;
    }
    return true;
  }

  void WriteHead(int64_t seq, int64_t head) const {
    for (int64_t token = starts[seq]; token < starts[seq + 1]; ++token) {
      const int64_t position = Position(seq, token), from = (token * kv_heads + head) * dim;
      C *key = Key(seq, head, position), *value = Value(seq, head, position);
      for (int64_t d = 0; d < dim; ++d) Store(key + d * page_size, k[from + d]);
      for (int64_t d = 0; d < dim; ++d) Store(value + d, v[from + d]);
      if constexpr (kScaled) {
        Scale(seq, head, position)[0] = new_scales[from / dim * 2];
        Scale(seq, head, position)[page_size] = new_scales[from / dim * 2 + 1];
      }
    }
  }

  // Turns row[from, to) into unnormalised weights and the rest into zeros; gives their total.
  float Softmax(float* row, int64_t width, int64_t from, int64_t to, float sink) const {
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    if (soft_cap) {
      for (int64_t i = from; i < to; ++i) row[i] = soft_cap * std::tanh(row[i] / soft_cap);
    }
    std::fill(row, row + from, kNever);
    std::fill(row + to, row + width, kNever);
    Floats peaks = Load(row), sums = {};
    for (int64_t i = kLanes; i < width; i += kLanes) {
      const Floats next = Load(row + i);
      peaks = next > peaks ? next : peaks;
    }
    float peak = sink;
    for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats weights = Exp(Load(row + i) - peak);
      Write(row + i, weights);
      sums += weights;
    }
    float total = std::exp(sink - peak);
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    return total;
  }

  // Rows that read one KV head. A sequence's rows count its tokens, then the head's queries.
  // With `together` above 1, they are the rows of that many sequences in turn, one token each,
  // whose first `shared` positions lie in the same pages: samples of one prompt.
  struct Tile {
    int64_t seq, first_row, rows, together, shared;
  };

  // A tile's numbers. `scores` starts at position `begin`.
  struct Rows {
    float *query, *scores, *mixed;
    int64_t begin, width;
  };

  template <int R>
  void Score(int64_t seq, int64_t head, int64_t from, int64_t end, const Rows& rows) const {
    for (int64_t at = from; at < end; at += 2 * kLanes) {
      const int64_t beside = at + kLanes < end ? at + kLanes : at;
      const C *left = Key(seq, head, at), *right = Key(seq, head, beside);
      const C* next = Key(seq, head, std::min(at + 2 * kLanes, end - 1));
      const C* after = Key(seq, head, std::min(at + 3 * kLanes, end - 1));
      Floats a[R] = {}, b[R] = {};
      for (int64_t d = 0; d < dim; ++d) {
        __builtin_prefetch(next + d * page_size, 0, 2);
        if (kLanes == 16) __builtin_prefetch(after + d * page_size, 0, 2);
        const Floats x = Load(left + d * page_size), y = Load(right + d * page_size);
        UNROLL for (int r = 0; r < R; ++r) {
          AddInPlace(a[r], x, rows.query[d * kRows + r]);
          AddInPlace(b[r], y, rows.query[d * kRows + r]);
        }
      }
      UNROLL for (int r = 0; r < R; ++r) {
        if constexpr (kScaled) {
          a[r] *= Load(Scale(seq, head, at));
          b[r] *= Load(Scale(seq, head, beside));
        }
        Write(rows.scores + r * rows.width + at - rows.begin, a[r]);
        Write(rows.scores + r * rows.width + at - rows.begin + kLanes, b[r]);
      }
    }
  }

  // V vectors of mixed[R, size] += weights[R, count] times page[count, size], while it fetches the
  // same part of `next`. Inlined, GCC would keep its sums in memory.
  template <int R, int V>
  __attribute__((noinline)) static void MixStrip(const C* page, const C* next, int64_t count,
                                                 int64_t size, const float* weights, int64_t width,
                                                 float* mixed) {
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Load(mixed + r * size + v * kLanes);
    }
    for (int64_t t = 0; t < count; ++t, page += size, next += size) {
      UNROLL for (int d = 0; d < V * kLanes; d += 16) __builtin_prefetch(next + d, 0, 2);
      if constexpr (R < V) {
        UNROLL for (int v = 0; v < V; ++v) {
          const Floats x = Load(page + v * kLanes);
          UNROLL for (int r = 0; r < R; ++r) AddInPlace(sums[r][v], x, weights[r * width + t]);
        }
      } else {
        UNROLL for (int r = 0; r < R; ++r) {
          const float w = weights[r * width + t];
          UNROLL for (int v = 0; v < V; ++v) AddInPlace(sums[r][v], Load(page + v * kLanes), w);
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) Write(mixed + r * size + v * kLanes, sums[r][v]);
    }
  }

  // Page by page, so that each is fetched once. Only written slots are read: a zero weight
  // would not cancel a NaN that the page's last owner left behind.
  template <int R>
  void Mix(int64_t seq, int64_t head, int64_t from, int64_t end, const Rows& rows) const {
    for (int64_t at = from, stop; at < end; at = stop) {
      stop = std::min(end, (at / page_size + 1) * page_size);
      const C *page = Value(seq, head, at), *next = Value(seq, head, stop < end ? stop : at);
      float* weights = rows.scores + (at - rows.begin);
      if constexpr (kScaled) {
        const float* factors = Scale(seq, head, at) + page_size;
        for (int r = 0; r < R; ++r) {
          for (int64_t t = 0; t < stop - at; ++t) weights[r * rows.width + t] *= factors[t];
        }
      }
      int64_t d = 0;
      const auto strips = [&](auto V) {
        for (; d + V * kLanes <= padded_dim; d += V * kLanes) {
          MixStrip<R, V>(page + d, next + d, stop - at, padded_dim, weights, rows.width,
                         rows.mixed + d);
        }
      };
      if constexpr (2 * R <= kRows) strips(std::integral_constant<int, 4>{});
      strips(std::integral_constant<int, 2>{});
      strips(std::integral_constant<int, 1>{});
    }
  }

  void Attend(const Tile& tile, int64_t head) const {
    const int64_t each = tile.rows / tile.together;
    int64_t position[kRows], row[kRows], end = 0;
    for (int r = 0; r < tile.rows; ++r) {
      const int64_t seq = tile.seq + r / each, index = tile.first_row + r % each;
      const int64_t token = starts[seq] + index / group();
      position[r] = Position(seq, token);
      row[r] = token * heads + head * group() + index % group();
      end = std::max(end, position[r] + 1);
    }
    const int64_t oldest = Oldest(position[0]), begin = oldest / (2 * kLanes) * (2 * kLanes);
    const int64_t width = CeilDiv(end - begin, 2 * kLanes) * (2 * kLanes);

    static thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), kRows * (dim + width + padded_dim)));
    float *query = scratch.data(), *scores = query + kRows * dim, *mixed = scores + kRows * width;
    for (int r = 0; r < tile.rows; ++r) {
      for (int64_t d = 0; d < dim; ++d) query[d * kRows + r] = q[row[r] * dim + d] * scale;
    }

    // All the rows over the shared positions, then each sequence's over its own.
    const auto over_positions = [&](int64_t from, auto work) {
      const auto part = [&](int64_t r, int count, int64_t first, int64_t last) {
        const Rows rows{query + r, scores + r * width, mixed + r * padded_dim, begin, width};
        WithRows(count, [&](auto R) { work(R, tile.seq + r / each, first, last, rows); });
      };
      if (tile.shared) part(0, tile.rows, from, tile.shared);
      for (int64_t r = 0; r < tile.rows; r += each) {
        part(r, each, std::max(from, tile.shared), position[r + each - 1] + 1);
      }
    };
    over_positions(begin, [&](auto R, int64_t seq, auto... rest) { Score<R>(seq, head, rest...); });
    float total[kRows];
    for (int r = 0; r < tile.rows; ++r) {
      total[r] = Softmax(scores + r * width, width, Oldest(position[r]) - begin,
                         position[r] + 1 - begin, sinks[row[r] % heads]);
    }
    std::fill_n(mixed, tile.rows * padded_dim, 0.0f);
    over_positions(oldest, [&](auto R, int64_t seq, auto... rest) { Mix<R>(seq, head, rest...); });
    for (int r = 0; r < tile.rows; ++r) {
      const float share = 1.0f / total[r];
      float* sums = mixed + r * padded_dim;
      for (int64_t d = 0; d < padded_dim; d += kLanes) Write(sums + d, Load(sums + d) * share);
      std::copy_n(sums, dim, out + row[r] * dim);
    }
  }

  // How many positions two one-token sequences read from the same pages, in whole vector pairs.
  int64_t Shared(int64_t a, int64_t b) const {
    if (window || chunk) return 0;
    if (starts[a + 1] - starts[a] != 1 || starts[b + 1] - starts[b] != 1) return 0;
    const int32_t *ours = table + a * table_width, *theirs = table + b * table_width;
    const int64_t full = std::min(lengths[a], lengths[b]) / page_size;
    const int64_t pages = std::mismatch(ours, ours + full, theirs).first - ours;
    return pages * page_size / (2 * kLanes) * (2 * kLanes);
  }

  void Run() const {
    std::vector<Tile> tiles;
    int64_t used = 0;
    for (int64_t seq = 0; seq < sequences; ++seq) {
      const int64_t rows = (starts[seq + 1] - starts[seq]) * group();
      if (!rows) continue;
      used = seq + 1;
      Tile* last = tiles.empty() ? nullptr : &tiles.back();
      const bool fits = last && last->seq + last->together == seq && !last->first_row &&
                        last->rows + rows <= kRows;
      if (const int64_t shared = fits ? Shared(last->seq, seq) : 0) {
        last->shared = last->together++ > 1 ? std::min(last->shared, shared) : shared;
        last->rows += rows;
        continue;
      }
      for (int64_t row = 0; row < rows; row += kRows) {
        tiles.push_back({seq, row, std::min<int64_t>(kRows, rows - row), 1, 0});
      }
    }
    std::fill(out + starts[sequences] * heads * dim, out + tokens * heads * dim, 0.0f);
    // All writes come first: a sequence may read a prefix that another fills in this same step.
    const int64_t written = writes ? used * kv_heads : 0;
    Pool::Get().For(written, [&](int64_t i) { WriteHead(i / kv_heads, i % kv_heads); });
    // Head by head, so that the pages that tiles share stay in the cache.
    const int64_t count = tiles.size();
    Pool::Get().For(count * kv_heads, [&](int64_t i) { Attend(tiles[i % count], i / count); });
  }
};

}  // namespace maxtext
