// A layer's small steps, several to a pass over memory: the residual with its norm, and the norms
// and RoPE of queries and keys with the write to the KV cache.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "attention.h"

namespace maxtext {

// Few, so that threads share a decode step's first writes to new pages, each of which faults.
constexpr int64_t kTokensInTask = 8;

// Calls body(token) for each of `count` tokens, in parallel.
template <class Body>
void ForTokens(int64_t count, Body body) {
  Pool::Get().For(CeilDiv(count, kTokensInTask), [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kTokensInTask);
    for (int64_t token = task * kTokensInTask; token < end; ++token) body(token);
  });
}

struct RmsNorm {
  const float* scale;
  int64_t size;
  float epsilon, offset;

  void Apply(const float* x, float* out) const {
    Floats squares = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats part = LoadUpTo(x + i, size - i);
      AddProduct(squares, part, part);
    }
    const float factor = 1 / std::sqrt(Sum(squares) / size + epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats gains = LoadUpTo(scale + i, size - i) + offset;
      WriteUpTo(out + i, LoadUpTo(x + i, size - i) * factor * gains, size - i);
    }
  }
};

inline void AddAndNorm(const RmsNorm& norm, const float* x, const float* update, int64_t tokens,
                       float* total, float* normed) {
  ForTokens(tokens, [&](int64_t token) {
    const int64_t first = token * norm.size, end = first + norm.size;
    for (int64_t i = first; i < end; i += kLanes) {
      WriteUpTo(total + i, LoadUpTo(x + i, end - i) + LoadUpTo(update + i, end - i), end - i);
    }
    norm.Apply(total + first, normed + first);
  });
}

// To about 1e-7, for angles up to 2^22. The C library's, one at a time, would take longer than the
// rest of RoPE.
INLINE void CosAndSin(Floats angles, Floats& cos, Floats& sin) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  const Doubles wide = __builtin_convertvector(angles, Doubles);
  const Ints quarters = __builtin_convertvector(wide * 0.6366197723675814 + 0.5, Ints);
  const Doubles rest = wide - __builtin_convertvector(quarters, Doubles) * 1.5707963267948966;
  const Floats r = __builtin_convertvector(rest, Floats), r2 = r * r;
  const Floats odd = r + r * r2 * (((r2 / 362880 - 1.0f / 5040) * r2 + 1.0f / 120) * r2 - 1.0f / 6);
  const Floats even = 1 + r2 * (((r2 / 40320 - 1.0f / 720) * r2 + 1.0f / 24) * r2 - 0.5f);
  const Ints swaps = (quarters & 1) != 0;
  sin = (Floats)((Words)(swaps ? even : odd) ^ (Words)quarters >> 1 << 31);
  cos = (Floats)((Words)(swaps ? odd : even) ^ (Words)(quarters + 1) >> 1 << 31);
}

// `attention.out` gets the queries. Theirs lie `query_columns` apart. A norm with no scale is absent.
struct Heads {
  PagedAttention<float> attention;
  RmsNorm query_norm, key_norm;
  const float* frequencies;
  int64_t pairs, query_columns;
  float amplitude;
  bool interleaved;

  void Turn(const RmsNorm& norm, const float* from, const float* cos, const float* sin,
            float* x) const {
    if (norm.scale) {
      norm.Apply(from, x);
    } else {
      std::copy_n(from, attention.dim, x);
    }
    for (int64_t i = 0; interleaved && i < pairs; ++i) {
      const float a = x[2 * i], b = x[2 * i + 1];
      x[2 * i] = a * cos[i] - b * sin[i];
      x[2 * i + 1] = b * cos[i] + a * sin[i];
    }
    for (int64_t i = 0; !interleaved && i < pairs; i += kLanes) {
      const Floats a = LoadUpTo(x + i, pairs - i), b = LoadUpTo(x + pairs + i, pairs - i);
      WriteUpTo(x + i, a * Load(cos + i) - b * Load(sin + i), pairs - i);
      WriteUpTo(x + pairs + i, b * Load(cos + i) + a * Load(sin + i), pairs - i);
    }
  }

  void Run() const {
    const auto& on = attention;
    const int64_t real = on.starts[on.sequences], dim = on.dim;
    std::fill(on.out + real * on.heads * dim, on.out + on.tokens * on.heads * dim, 0.0f);
    ForTokens(real, [&](int64_t token) {
      const int64_t seq = std::upper_bound(on.starts, on.starts + on.sequences, token) - on.starts - 1;
      const int64_t position = on.Position(seq, token), room = dim + kLanes;
      static thread_local std::vector<float> scratch;
      scratch.resize(std::max<size_t>(scratch.size(), 3 * room));
      float *const cos = scratch.data(), *const sin = cos + room, *const key = sin + room;
      for (int64_t i = 0; i < pairs; i += kLanes) {
        Floats c, s;
        CosAndSin(LoadUpTo(frequencies + i, pairs - i) * float(position), c, s);
        Write(cos + i, c * amplitude);
        Write(sin + i, s * amplitude);
      }
      for (int64_t row = token * on.heads; row < (token + 1) * on.heads; ++row) {
        Turn(query_norm, on.q + row * query_columns, cos, sin, on.out + row * dim);
      }
      for (int64_t head = 0; head < on.kv_heads; ++head) {
        const int64_t from = (token * on.kv_heads + head) * dim;
        Turn(key_norm, on.k + from, cos, sin, key);
        float *const keys = on.Key(seq, head, position), *const values = on.Value(seq, head, position);
        for (int64_t d = 0; d < dim; ++d) {  // As paged.py's `quarantine` does.
          const bool finite = std::isfinite(key[d]) && std::isfinite(on.v[from + d]);
          keys[d * on.page_size] = finite ? key[d] : NAN;
          values[d] = finite ? on.v[from + d] : 0;
        }
      }
    });
  }
};

}  // namespace maxtext
