// The kernels as XLA foreign functions.
#include <optional>

#include "attention.h"
#include "fused.h"
#include "lora.h"
#include "matmul.h"
#include "recurrence.h"
#include "sparse_attention.h"
#include "tree_attention.h"
#include "xla/ffi/api/ffi.h"

namespace maxtext {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Any = ffi::AnyBuffer;

using Weights = decltype(Product::weights);

// One matrix's part of an array that has `total` panels, from the panel `first` on.
struct Part : Any {
  int64_t first, total;
};

template <class T>
const T* Data(const Part& part) {
  const int64_t offset = part.size_bytes() / part.total * part.first;
  return reinterpret_cast<const T*>(static_cast<const char*>(part.untyped_data()) + offset);
}

Scales ScalesOf(const Part& scales) {
  if (scales.element_type() == ffi::U16) return Data<uint16_t>(scales);
  if (scales.element_type() == ffi::S16) return Data<Half>(scales);
  return Data<float>(scales);
}

template <class C, bool kHasZeros = false>
Weights WithScales(const Part& codes, const Part& scales, const Part& zeros, int64_t depth) {
  return Coded<C, kHasZeros>{Data<C>(codes), ScalesOf(scales), Data<int8_t>(zeros),
                             depth / scales.dimensions()[2]};
}

enum Code {
  kFloats, kInt8, kFp8, kInt4, kFp4, kBf16Pairs, kInt8Quads, kShortPairs, kInt8Bytes, kInt4Bytes
};

std::optional<Weights> WeightsOf(int code, Part panels, Part scales, Part zeros, int64_t depth) {
  const ffi::DataType type = panels.element_type();
  if (code == kFloats) {
    if (type == ffi::U32) return Data<uint32_t>(panels);
    if (type == ffi::S16) return Data<Half>(panels);
    if (type == ffi::F32) return Data<float>(panels);
    return std::nullopt;
  }
  if (code == kBf16Pairs) {
    if (!HasAmx() || depth % 32) return std::nullopt;
    return Bf16Pairs{Data<uint32_t>(panels)};
  }
  if (code == kInt8Quads) {
    if (!kHasVnni || depth % 64) return std::nullopt;
    return Int8Quads{Data<uint32_t>(panels), ScalesOf(scales)};
  }
  if (scales.dimensions().size() != 4) return std::nullopt;
  if (code == kShortPairs) {
    if (depth % kShortBlock || scales.element_type() != ffi::F32) return std::nullopt;
    return ShortPairs{Data<uint32_t>(panels), Data<float>(scales)};
  }
  if (code == kInt8Bytes || code == kInt4Bytes) {
    if (depth % (2 * kBlock) || depth % (scales.dimensions()[2] * kBlock)) return std::nullopt;
    const auto with = [&](auto weights) {
      return weights = {Data<uint32_t>(panels), ScalesOf(scales), Data<int8_t>(zeros),
                        depth / scales.dimensions()[2]};
    };
    if (!zeros.element_count()) {
      return code == kInt8Bytes ? Weights(with(ByteCodes<8>{})) : with(ByteCodes<4>{});
    }
    if (code == kInt8Bytes || zeros.element_count() != scales.element_count()) return std::nullopt;
    return with(ByteCodes<4, true>{});
  }
  const int64_t step = type == ffi::U32 ? 8 : 1;
  if (depth % (scales.dimensions()[2] * step)) return std::nullopt;
  if (zeros.element_count() == 0) {
    if (code == kInt8 && type == ffi::S8) return WithScales<int8_t>(panels, scales, zeros, depth);
    if (code == kFp8 && type == ffi::U8) return WithScales<Fp8>(panels, scales, zeros, depth);
    if (code == kInt4 && step == 8) return WithScales<Int4s>(panels, scales, zeros, depth);
    if (code == kFp4 && step == 8) return WithScales<Fp4s>(panels, scales, zeros, depth);
  } else if (zeros.element_count() == scales.element_count()) {
    if (code == kInt8 && type == ffi::S8) {
      return WithScales<int8_t, true>(panels, scales, zeros, depth);
    }
    if (code == kInt4 && step == 8) return WithScales<Int4s, true>(panels, scales, zeros, depth);
  }
  return std::nullopt;
}

// Each result has a code, a place, and three operands: packed weights, scales and zero points.
ffi::Error Matmul(F32 x, S32 sizes, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int32_t> codes, ffi::Span<const int32_t> places, bool gated) {
  const int64_t rows = x.dimensions()[0], depth = x.dimensions()[1];
  std::vector<Product> products;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto operand = [&](int n) {
      return Part{*operands.get<Any>(3 * i + n), places[2 * i], places[2 * i + 1]};
    };
    const auto weights = WeightsOf(codes[i], operand(0), operand(1), operand(2), depth);
    if (!weights) return ffi::Error::InvalidArgument("the weights are not packed for their code");
    const F32 out = **results.get<F32>(i);
    products.push_back({*weights, out.dimensions()[1], out.typed_data()});
  }
  if (gated) {
    if (products.size() != 2 || codes[0] != codes[1] || products[0].width != products[1].width) {
      return ffi::Error::InvalidArgument("a gate needs one partner, of its own size and code");
    }
    products[0].is_gate = true;
  }
  const Groups groups{sizes.typed_data(), static_cast<int64_t>(sizes.element_count()), rows};
  GroupedMatmul(x.typed_data(), products, groups, depth);
  return ffi::Error::Success();
}

// Each result has four operands: the product that it is aliased to, A, B and the ranks.
ffi::Error Lora(F32 x, S32 slots, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<LoraStack> stacks;
  int64_t num_slots = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    const F32 a = *operands.get<F32>(4 * i + 1), b = *operands.get<F32>(4 * i + 2);
    const S32 ranks = *operands.get<S32>(4 * i + 3);
    const F32 out = **results.get<F32>(i);
    if (a.dimensions()[2] != x.dimensions()[1] || b.dimensions()[2] != out.dimensions()[1]) {
      return ffi::Error::InvalidArgument("the adapters are not of this matrix");
    }
    num_slots = a.dimensions()[0];
    stacks.push_back({a.typed_data(), b.typed_data(), ranks.typed_data(), out.typed_data(),
                      a.dimensions()[1], a.dimensions()[2], b.dimensions()[2]});
  }
  AddLora(x.typed_data(), slots.typed_data(), x.dimensions()[0], num_slots, stacks);
  return ffi::Error::Success();
}

// The pool's three arrays are aliased to the last three results, and are changed through those.
ffi::Error Attention(F32 q, F32 k, F32 v, F32 new_scales, F32 sinks, S32 starts, S32 lengths,
                     S32 table, S32 last_visible, Any, Any, F32, ffi::Result<F32> out,
                     ffi::Result<Any> keys, ffi::Result<Any> values, ffi::Result<F32> scales,
                     int64_t window, int64_t chunk, float scale, float soft_cap) {
  const auto run = [&](auto element) {
    using C = decltype(element);
    const PagedAttention<C> attention{
        q.typed_data(), k.typed_data(), v.typed_data(), new_scales.typed_data(), sinks.typed_data(),
        static_cast<C*>(keys->untyped_data()), static_cast<C*>(values->untyped_data()),
        scales->typed_data(), starts.typed_data(), lengths.typed_data(), table.typed_data(),
        out->typed_data(), q.dimensions()[0], table.dimensions()[0], table.dimensions()[1],
        q.dimensions()[1], k.dimensions()[1], q.dimensions()[2], values->dimensions()[3],
        values->dimensions()[2], window, chunk, scale, soft_cap, k.element_count() > 0,
        last_visible.element_count() ? last_visible.typed_data() : nullptr};
    if (!attention.InBounds(keys->dimensions()[0])) {
      return ffi::Error::InvalidArgument("the batch points outside its tokens or the KV pool");
    }
    attention.Run();
    return ffi::Error::Success();
  };
  if (keys->element_type() == ffi::U16) return run(uint16_t{});
  if (keys->element_type() == ffi::F32) return run(float{});
  if (keys->element_type() == ffi::S8) return run(int8_t{});
  if (keys->element_type() == ffi::U8) return run(Fp8{});
  return ffi::Error::InvalidArgument("KV pages must be uint16, float32 or bytes");
}

ffi::Error PositionHeads(F32 q, F32 k, F32 v, F32 query_scale, F32 key_scale, F32 frequencies,
                         S32 starts, S32 lengths, S32 table, F32, F32, ffi::Result<F32> out,
                         ffi::Result<F32> keys, ffi::Result<F32> values, float epsilon,
                         float offset, float amplitude, bool interleaved) {
  const int64_t dim = k.dimensions()[2];
  const PagedAttention<float> attention{
      q.typed_data(), k.typed_data(), v.typed_data(), nullptr, nullptr, keys->typed_data(),
      values->typed_data(), nullptr, starts.typed_data(), lengths.typed_data(), table.typed_data(),
      out->typed_data(), q.dimensions()[0], table.dimensions()[0], table.dimensions()[1],
      q.dimensions()[1], k.dimensions()[1], dim, values->dimensions()[3], values->dimensions()[2]};
  if (!attention.InBounds(keys->dimensions()[0])) {
    return ffi::Error::InvalidArgument("the batch points outside its tokens or the KV pool");
  }
  const auto norm = [&](F32 scale) {
    return RmsNorm{scale.element_count() ? scale.typed_data() : nullptr, dim, epsilon, offset};
  };
  Heads{attention, norm(query_scale), norm(key_scale), frequencies.typed_data(),
        frequencies.dimensions()[0], q.dimensions()[2], amplitude, interleaved}
      .Run();
  return ffi::Error::Success();
}

ffi::Error ResidualNorm(F32 x, F32 update, F32 scale, ffi::Result<F32> total,
                        ffi::Result<F32> normed, float epsilon, float offset) {
  AddAndNorm({scale.typed_data(), x.dimensions()[1], epsilon, offset}, x.typed_data(),
             update.typed_data(), x.dimensions()[0], total->typed_data(), normed->typed_data());
  return ffi::Error::Success();
}

// The two arrays that hold the states are aliased to the last two results.
ffi::Error Recurrence(F32 qkv, F32 beta, F32 decay, F32 taps, S32 starts, S32 sources, S32 targets,
                      Any, Any, ffi::Result<F32> out, ffi::Result<Any> first,
                      ffi::Result<Any> second, int64_t key_heads, int64_t key_dim) {
  const int64_t pages = first->dimensions()[0];
  const auto span = [&](Any& array) {
    return Span{static_cast<char*>(array.untyped_data()), int64_t(array.size_bytes()) / pages};
  };
  const DeltaRule rule{
      qkv.typed_data(), beta.typed_data(), decay.typed_data(), taps.typed_data(),
      starts.typed_data(), sources.typed_data(), targets.typed_data(),
      {span(*first), span(*second)}, out->typed_data(), qkv.dimensions()[0],
      sources.dimensions()[0], key_heads, out->dimensions()[1] / key_heads, key_dim,
      out->dimensions()[2], taps.dimensions()[0], decay.dimensions()[2] > 1};
  if (!rule.InBounds(pages)) {
    return ffi::Error::InvalidArgument("the batch points outside its tokens or the KV pool");
  }
  rule.Run();
  return ffi::Error::Success();
}

// Calls `run` with the lines of a sparse layer's cache, which says whether all was in bounds.
template <class Run>
ffi::Error OverLines(Any lines, Run run) {
  const void* data = lines.untyped_data();
  const bool narrow = lines.element_type() == ffi::U16;
  if (!narrow && lines.element_type() != ffi::F32) {
    return ffi::Error::InvalidArgument("the lines must be uint16 or float32");
  }
  if (narrow ? run(static_cast<const uint16_t*>(data)) : run(static_cast<const float*>(data))) {
    return ffi::Error::Success();
  }
  return ffi::Error::InvalidArgument("the batch points outside its tokens or the KV pool");
}

ffi::Error ChooseKeys(F32 q, F32 weights, Any lines, S32 table, S32 sequences, S32 counts,
                      ffi::Result<S32> out, ffi::Span<const int32_t> region) {
  return OverLines(lines, [&](auto* data) {
    const TopKeys<std::decay_t<decltype(*data)>> top{
        q.typed_data(), weights.typed_data(), data, table.typed_data(), sequences.typed_data(),
        counts.typed_data(), out->typed_data(), q.dimensions()[0], q.dimensions()[1],
        q.dimensions()[2], out->dimensions()[1], table.dimensions()[1], lines.dimensions()[1],
        region[0], region[1], region[2], region[3], region[4]};
    return top.InBounds(table.dimensions()[0], lines.dimensions()[0]) && (top.Run(), true);
  });
}

ffi::Error AttendToLists(F32 q, Any lines, S32 addresses, ffi::Result<F32> out,
                         ffi::Result<F32> log_totals, int64_t kv_heads, int64_t value_start,
                         float scale) {
  return OverLines(lines, [&](auto* data) {
    const SparseAttention<std::decay_t<decltype(*data)>> attention{
        q.typed_data(), data, addresses.typed_data(), out->typed_data(), log_totals->typed_data(),
        q.dimensions()[0], out->dimensions()[1], addresses.dimensions()[1], q.dimensions()[1],
        kv_heads, q.dimensions()[2], out->dimensions()[3], value_start, lines.dimensions()[1],
        scale};
    return attention.InBounds(lines.dimensions()[0]) && (attention.Run(), true);
  });
}

std::optional<TreeAttention> TreeAttentionOf(S32 ends, S32 positions, S32 oldest, F32 q, F32 k,
                                             F32 v, float scale, float soft_cap) {
  const auto shape = q.dimensions();
  if ((shape[1] | shape[3] | v.dimensions()[3]) % TreeAttention::kTile) return std::nullopt;
  return TreeAttention{ends.typed_data(), positions.typed_data(), oldest.typed_data(),
                       q.typed_data(), k.typed_data(), v.typed_data(), shape[0], shape[1], shape[2],
                       k.dimensions()[2], shape[3], v.dimensions()[3], scale, soft_cap};
}

ffi::Error TreeForward(S32 ends, S32 positions, S32 oldest, F32 q, F32 k, F32 v,
                       ffi::Result<F32> out, ffi::Result<F32> log_total, float scale,
                       float soft_cap) {
  const auto attention = TreeAttentionOf(ends, positions, oldest, q, k, v, scale, soft_cap);
  if (!attention) return ffi::Error::InvalidArgument("the arrays are not whole tiles");
  attention->Forward(out->typed_data(), log_total->typed_data());
  return ffi::Error::Success();
}

ffi::Error TreeBackward(S32 ends, S32 positions, S32 oldest, F32 q, F32 k, F32 v, F32 cotangent,
                        F32 log_total, F32 overlap, ffi::Result<F32> dq, ffi::Result<F32> dk,
                        ffi::Result<F32> dv, float scale, float soft_cap) {
  const auto attention = TreeAttentionOf(ends, positions, oldest, q, k, v, scale, soft_cap);
  if (!attention) return ffi::Error::InvalidArgument("the arrays are not whole tiles");
  attention->Backward(cotangent.typed_data(), log_total.typed_data(), overlap.typed_data(),
                      dq->typed_data(), dk->typed_data(), dv->typed_data());
  return ffi::Error::Success();
}

// Leaves its result as it was allocated. `jax.lax.empty` would fill it, and so commit its memory.
ffi::Error Reserve(ffi::Result<Any>) { return ffi::Error::Success(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxtext_reserve, Reserve, ffi::Ffi::Bind().Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_matmul, Matmul,
    ffi::Ffi::Bind().Arg<F32>().Arg<S32>().RemainingArgs().RemainingRets()
        .Attr<ffi::Span<const int32_t>>("codes").Attr<ffi::Span<const int32_t>>("places")
        .Attr<bool>("gated"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_lora, Lora, ffi::Ffi::Bind().Arg<F32>().Arg<S32>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_attention, Attention,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<Any>().Arg<Any>().Arg<F32>()
        .Ret<F32>().Ret<Any>().Ret<Any>().Ret<F32>()
        .Attr<int64_t>("window").Attr<int64_t>("chunk")
        .Attr<float>("scale").Attr<float>("soft_cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_heads, PositionHeads,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>()
        .Ret<F32>().Ret<F32>().Ret<F32>()
        .Attr<float>("epsilon").Attr<float>("offset")
        .Attr<float>("amplitude").Attr<bool>("interleaved"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_add_and_norm, ResidualNorm,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>()
        .Attr<float>("epsilon").Attr<float>("offset"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_recurrence, Recurrence,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<Any>().Arg<Any>()
        .Ret<F32>().Ret<Any>().Ret<Any>()
        .Attr<int64_t>("key_heads").Attr<int64_t>("key_dim"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_top_keys, ChooseKeys,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Ret<S32>()
        .Attr<ffi::Span<const int32_t>>("region"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_sparse_attention, AttendToLists,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<Any>().Arg<S32>().Ret<F32>().Ret<F32>()
        .Attr<int64_t>("kv_heads").Attr<int64_t>("value_start").Attr<float>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_tree_attention, TreeForward,
    ffi::Ffi::Bind()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Ret<F32>().Ret<F32>()
        .Attr<float>("scale").Attr<float>("soft_cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_tree_attention_backward, TreeBackward,
    ffi::Ffi::Bind()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<F32>().Arg<F32>().Arg<F32>()
        .Ret<F32>().Ret<F32>().Ret<F32>()
        .Attr<float>("scale").Attr<float>("soft_cap"));

extern "C" void maxtext_start_threads(int threads) { Pool::Get().Start(threads); }
extern "C" int maxtext_has_amx() { return HasAmx(); }
extern "C" int maxtext_has_vnni() { return kHasVnni; }
extern "C" int maxtext_has_short_dots() { return kHasShortDots; }
extern "C" int maxtext_has_byte_dots() { return kHasByteDots; }

}  // namespace maxtext
