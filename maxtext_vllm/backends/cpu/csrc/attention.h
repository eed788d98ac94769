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
  const int32_t* last_visible;  // Null if each token sees up to its own position.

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
      for (int64_t token = starts[seq]; last_visible && token < starts[seq + 1]; ++token) {
        const int64_t least = token > starts[seq] ? last_visible[token - 1] : 0;
        if (last_visible[token] < std::max(least, Position(seq, token))) return false;
        if (last_visible[token] >= lengths[seq]) return false;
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

  // A tile's scores are [positions / kRun, kRows, kRun], so its rows lie at fixed distances.
  static constexpr int64_t kRun = 16;
  static int64_t Place(int64_t index) { return (index & -kRun) * kRows + (index & (kRun - 1)); }

  // Turns a row's [from, to) into unnormalised weights and the rest into zeros; gives their total.
  float Softmax(float* row, int64_t width, int64_t from, int64_t to, float sink) const {
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    if (soft_cap) {
      for (int64_t i = from; i < to; ++i) row[Place(i)] = soft_cap * std::tanh(row[Place(i)] / soft_cap);
    }
    Ints lanes;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    Floats peaks = sink - Floats{}, sums = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats next = Load(row + Place(i));
      if (i < from || i + kLanes > to) {
        next = (lanes >= int32_t(from - i)) & (lanes < int32_t(to - i)) ? next : kNever;
        Write(row + Place(i), next);
      }
      peaks = next > peaks ? next : peaks;
    }
    const float peak = Fold(peaks, [](auto a, auto b) { return a > b ? a : b; });
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats weights = Exp(Load(row + Place(i)) - peak);
      Write(row + Place(i), weights);
      sums += weights;
    }
    return Sum(sums) + (sink == kNever ? 0 : std::exp(sink - peak));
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
    int64_t begin;
  };

  template <int R>
  void Score(int64_t seq, int64_t head, int64_t from, int64_t end, const Rows& rows) const {
    for (int64_t at = from; at < end; at += 2 * kLanes) {
      const int64_t beside = at + kLanes < end ? at + kLanes : at;
      const C *left = Key(seq, head, at), *right = Key(seq, head, beside);
      const C* next = Key(seq, head, std::min(at + 2 * kLanes, end - 1));
      const C* after = Key(seq, head, std::min(at + 3 * kLanes, end - 1));
      // A few rows wait on memory, which serves more streams faster. So the values come now too.
      const C *values = Value(seq, head, at), *more = Value(seq, head, beside);
      Floats a[R] = {}, b[R] = {};
      for (int64_t d = 0; d < dim; ++d) {
        __builtin_prefetch(next + d * page_size, 0, 2);
        if (kLanes == 16) __builtin_prefetch(after + d * page_size, 0, 2);
        if constexpr (2 * R <= kRows) {
          __builtin_prefetch(values + d * kLanes, 0, 2);
          __builtin_prefetch(more + d * kLanes, 0, 2);
        }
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
        Write(rows.scores + r * kRun + Place(at - rows.begin), a[r]);
        Write(rows.scores + r * kRun + Place(at - rows.begin + kLanes), b[r]);
      }
    }
  }

  // V vectors of mixed, from column `first`, += the weights times the values. Only written slots are
  // read: a zero weight would not cancel a NaN that the page's last owner left behind.
  template <int R, int V>
  __attribute__((noinline)) void MixStrip(int64_t seq, int64_t head, int64_t from, int64_t end,
                                          const Rows& rows, int64_t first) const {
    const int64_t size = padded_dim;
    float* const mixed = rows.mixed + first;
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Load(mixed + r * size + v * kLanes);
    }
    const C* next = Value(seq, head, from) + first;
    for (int64_t at = from, stop; at < end; at = stop) {
      stop = std::min(end, (at | (kRun - 1)) + 1);
      const C* slot = next;
      next = Value(seq, head, stop < end ? stop : at) + first;
      const float* weights = rows.scores + Place(at - rows.begin);
      for (int64_t t = 0; t < stop - at; ++t, slot += size) {
        UNROLL for (int d = 0; d < V * kLanes; d += 16) __builtin_prefetch(next + t * size + d, 0, 3);
        if constexpr (R < V) {
          UNROLL for (int v = 0; v < V; ++v) {
            const Floats x = Load(slot + v * kLanes);
            UNROLL for (int r = 0; r < R; ++r) AddInPlace(sums[r][v], x, weights[r * kRun + t]);
          }
        } else {
          UNROLL for (int r = 0; r < R; ++r) {
            const float w = weights[r * kRun + t];
            UNROLL for (int v = 0; v < V; ++v) AddInPlace(sums[r][v], Load(slot + v * kLanes), w);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) Write(mixed + r * size + v * kLanes, sums[r][v]);
    }
  }

  template <int R>
  void Mix(int64_t seq, int64_t head, int64_t from, int64_t end, const Rows& rows) const {
    if (from >= end) return;
    for (int64_t at = from, stop; kScaled && at < end; at = stop) {
      stop = std::min(end, (at | (kRun - 1)) + 1);
      const float* factors = Scale(seq, head, at) + page_size;
      float* weights = rows.scores + Place(at - rows.begin);
      for (int r = 0; r < R; ++r) {
        for (int64_t t = 0; t < stop - at; ++t) weights[r * kRun + t] *= factors[t];
      }
    }
    int64_t d = 0;
    const auto strips = [&](auto V) {
      for (; d + V * kLanes <= padded_dim; d += V * kLanes) {
        MixStrip<R, V>(seq, head, from, end, rows, d);
      }
    };
    if constexpr (2 * R <= kRows) strips(Constant<4>{});
    strips(Constant<2>{});
    strips(Constant<1>{});
  }

  void Attend(const Tile& tile, int64_t head) const {
    const int64_t each = tile.rows / tile.together;
    int64_t position[kRows], stop[kRows], row[kRows], end = 0;
    for (int r = 0; r < tile.rows; ++r) {
      const int64_t seq = tile.seq + r / each, index = tile.first_row + r % each;
      const int64_t token = starts[seq] + index / group();
      position[r] = Position(seq, token);
      row[r] = token * heads + head * group() + index % group();
      stop[r] = (last_visible ? last_visible[token] : position[r]) + 1;
      end = std::max(end, stop[r]);
    }
    const int64_t oldest = Oldest(position[0]), begin = oldest & -2 * kRun;
    const int64_t width = CeilDiv(end - begin, 2 * kRun) * (2 * kRun);

    static thread_local std::vector<Floats> scratch;
    const size_t vectors = kRows * (width + 2 * padded_dim) / kLanes;
    scratch.resize(std::max(scratch.size(), vectors));
    float* const scores = reinterpret_cast<float*>(scratch.data());
    float *const mixed = scores + kRows * width, *const query = mixed + kRows * padded_dim;
    for (int r = 0; r < tile.rows; ++r) {
      for (int64_t d = 0; d < dim; ++d) query[d * kRows + r] = q[row[r] * dim + d] * scale;
    }

    // All the rows over the shared positions, then each sequence's over its own.
    const auto over_positions = [&](int64_t from, auto work) {
      const auto part = [&](int64_t r, int count, int64_t first, int64_t last) {
        const Rows rows{query + r, scores + r * kRun, mixed + r * padded_dim, begin};
        WithRows(count, [&](auto R) { work(R, tile.seq + r / each, first, last, rows); });
      };
      if (tile.shared) part(0, tile.rows, from, tile.shared);
      for (int64_t r = 0; r < tile.rows; r += each) {
        part(r, each, std::max(from, tile.shared), stop[r + each - 1]);
      }
    };
    over_positions(begin, [&](auto R, int64_t seq, auto... rest) { Score<R>(seq, head, rest...); });
    float total[kRows];
    for (int r = 0; r < tile.rows; ++r) {
      total[r] = Softmax(scores + r * kRun, width, Oldest(position[r]) - begin,
                         stop[r] - begin, sinks[row[r] % heads]);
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
