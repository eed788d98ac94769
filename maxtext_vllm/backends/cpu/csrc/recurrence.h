// The gated delta rule with its convolution, in place; recurrence.py describes the pages.
//
// A prompt goes a token at a time too. A strip of one state stays in the first-level cache for the
// whole of it, which takes fewer operations here than the chunked form's matrix products.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace maxtext {

struct Span {
  char* data;
  int64_t page_bytes;
};

struct DeltaRule {
  static constexpr int kStrip = 16;  // A state's columns are padded to a multiple of this.
  const float *qkv, *beta, *decay, *taps;
  const int32_t *starts, *sources, *targets;  // A source of -1 starts from nothing.
  Span spans[2];
  float* out;
  int64_t tokens, sequences, key_heads, group, key_dim, value_dim, width;
  bool by_row;  // Whether each row of a state has its own decay.

  int64_t own_channels() const { return 2 * key_dim + group * value_dim; }
  int64_t channels() const { return key_heads * own_channels(); }
  int64_t padded_dim() const { return CeilDiv(value_dim, kStrip) * kStrip; }
  int64_t states_size() const { return group * key_dim * padded_dim(); }
  int64_t record_bytes() const { return 4 * (states_size() + (width - 1) * own_channels()); }
  int64_t Records(int span) const { return spans[span].page_bytes / record_bytes(); }

  float* Record(int64_t page, int64_t head) const {
    const int span = head >= Records(0);
    const int64_t offset = (head - span * Records(0)) * record_bytes();
    return reinterpret_cast<float*>(spans[span].data + page * spans[span].page_bytes + offset);
  }

  bool InBounds(int64_t pages) const {
    if (starts[0] != 0 || Records(0) + Records(1) < key_heads) return false;
    for (int64_t seq = 0; seq < sequences; ++seq) {
      if (starts[seq + 1] < starts[seq] || starts[seq + 1] > tokens) return false;
      if (starts[seq + 1] == starts[seq]) continue;
      if (sources[seq] >= pages || targets[seq] < 0 || targets[seq] >= pages) return false;
    }
    return true;
  }

  // Copies one key head's queries, keys and values out of a row of all the channels.
  void Gather(const float* row, int64_t head, float* to) const {
    const int64_t keys = key_heads * key_dim, values = group * value_dim;
    std::copy_n(row + head * key_dim, key_dim, to);
    std::copy_n(row + keys + head * key_dim, key_dim, to + key_dim);
    std::copy_n(row + 2 * keys + head * values, values, to + 2 * key_dim);
  }

  static void Normalize(float* x, int64_t size, float scale) {
    float squares = 1e-6f;
    for (int64_t i = 0; i < size; ++i) squares += x[i] * x[i];
    scale /= std::sqrt(squares);
    for (int64_t i = 0; i < size; ++i) x[i] *= scale;
  }

  // Replaces each of the first `count` rows by the convolution over it and the rows after it.
  void Convolve(float* rows, int64_t stride, int64_t count, const float* own_taps) const {
    for (float* row = rows; row < rows + count * stride; row += stride) {
      for (int64_t c = 0; c < stride; c += kLanes) {
        Floats sum = {};
        for (int64_t tap = 0; tap < width; ++tap) {
          sum += Load(row + tap * stride + c) * Load(own_taps + tap * stride + c);
        }
        const Floats small = Exp(sum < 0 ? sum : -sum);
        Write(row + c, (sum < 0 ? sum * small : sum) / (1.0f + small));
      }
      Normalize(row, key_dim, 1 / std::sqrt(float(key_dim)));
      Normalize(row + key_dim, key_dim, 1);
    }
  }

  // Takes N vectors of a state's columns through a sequence's tokens.
  template <int N, bool kByRow>
  void Advance(float* state, const float* rows, int64_t stride, int64_t seq, int64_t head,
               int64_t column) const {
    const int64_t pitch = padded_dim(), real = std::min<int64_t>(N * kLanes, value_dim - column);
    for (int64_t token = starts[seq]; token < starts[seq + 1]; ++token, rows += stride) {
      const float *q = rows, *k = rows + key_dim;
      const int64_t index = token * key_heads * group + head;
      const float* kept = decay + index * (kByRow ? key_dim : 1);
      Floats known[N] = {}, change[N] = {}, result[N] = {};
      for (int64_t d = 0; d < key_dim; ++d) {
        const float key = kByRow ? k[d] * kept[d] : k[d];
        UNROLL for (int n = 0; n < N; ++n) known[n] += Load(state + d * pitch + n * kLanes) * key;
      }
      std::memcpy(change, rows + 2 * key_dim + head % group * value_dim + column, 4 * real);
      const float all = kByRow ? 1 : *kept;
      UNROLL for (int n = 0; n < N; ++n) change[n] = (change[n] - known[n] * all) * beta[index];
      for (int64_t d = 0; d < key_dim; ++d) {
        UNROLL for (int n = 0; n < N; ++n) {
          float* at = state + d * pitch + n * kLanes;
          const Floats updated = Load(at) * (kByRow ? kept[d] : all) + change[n] * k[d];
          Write(at, updated);
          result[n] += updated * q[d];
        }
      }
      std::memcpy(out + index * value_dim + column, result, 4 * real);
    }
  }

  void RunHead(int64_t seq, int64_t head) const {
    const int64_t count = starts[seq + 1] - starts[seq], older = width - 1, own = own_channels();
    if (!count) return;
    float* record = Record(targets[seq], head);
    if (sources[seq] < 0) {
      std::memset(record, 0, record_bytes());
    } else if (sources[seq] != targets[seq]) {
      std::memcpy(record, Record(sources[seq], head), record_bytes());
    }

    const int64_t stride = CeilDiv(own, kLanes) * kLanes;
    static thread_local std::vector<float> scratch;
    scratch.assign((width + older + count) * stride, 0.0f);
    float *own_taps = scratch.data(), *rows = own_taps + width * stride;
    float* recent = record + states_size();
    for (int64_t i = 0; i < width; ++i) Gather(taps + i * channels(), head, own_taps + i * stride);
    for (int64_t i = 0; i < older; ++i) std::copy_n(recent + i * own, own, rows + i * stride);
    for (int64_t i = 0; i < count; ++i) {
      Gather(qkv + (starts[seq] + i) * channels(), head, rows + (older + i) * stride);
    }
    for (int64_t i = 0; i < older; ++i) {
      std::copy_n(rows + (count + i) * stride, own, recent + i * own);
    }
    Convolve(rows, stride, count, own_taps);

    for (int64_t member = 0; member < group; ++member) {
      float* state = record + member * key_dim * padded_dim();
      for (int64_t column = 0; column < value_dim; column += 4 * kLanes) {
        WithRows<4>(std::min<int64_t>(4, CeilDiv(value_dim - column, kLanes)), [&](auto N) {
          const auto advance = by_row ? &DeltaRule::Advance<N, true> : &DeltaRule::Advance<N, false>;
          (this->*advance)(state + column, rows, stride, seq, head * group + member, column);
        });
      }
    }
  }

  void Run() const {
    const int64_t row = key_heads * group * value_dim;
    std::fill(out + starts[sequences] * row, out + tokens * row, 0.0f);
    const int64_t used = std::lower_bound(starts, starts + sequences, starts[sequences]) - starts;
    Pool::Get().For(used * key_heads, [&](int64_t i) { RunHead(i / key_heads, i % key_heads); });
  }
};

}  // namespace maxtext
