// The kernels as XLA foreign functions.
#include "attention.h"
#include "matmul.h"
#include "recurrence.h"
#include "xla/ffi/api/ffi.h"

namespace maxtext {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Any = ffi::AnyBuffer;

// Each result has two operands: packed weights, and their scales if they are bytes.
ffi::Error Matmul(F32 x, S32 sizes, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const int64_t rows = x.dimensions()[0], depth = x.dimensions()[1];
  std::vector<Product> products;
  for (size_t i = 0; i < results.size(); ++i) {
    const Any weights = *operands.get<Any>(2 * i);
    const F32 scales = *operands.get<F32>(2 * i + 1), out = **results.get<F32>(i);
    Product product{{}, nullptr, out.dimensions()[1], out.typed_data()};
    if (weights.element_type() == ffi::U32) {
      product.weights = weights.typed_data<uint32_t>();
    } else if (weights.element_type() == ffi::F32) {
      product.weights = weights.typed_data<float>();
    } else if (weights.element_type() == ffi::S8 &&
               scales.element_count() * depth == weights.element_count()) {
      product.weights = weights.typed_data<int8_t>();
      product.scales = scales.typed_data();
    } else {
      return ffi::Error::InvalidArgument("weights must be uint32, float32, or int8 with scales");
    }
    products.push_back(product);
  }
  GroupedMatmul(x.typed_data(), products, sizes.typed_data(), sizes.element_count(), rows, depth);
  return ffi::Error::Success();
}

// The pool's three arrays are aliased to the last three results, and are changed through those.
ffi::Error Attention(F32 q, F32 k, F32 v, F32 new_scales, F32 sinks, S32 starts, S32 lengths,
                     S32 table, Any, Any, F32, ffi::Result<F32> out, ffi::Result<Any> keys,
                     ffi::Result<Any> values, ffi::Result<F32> scales, int64_t window,
                     int64_t chunk, float scale, float soft_cap) {
  const auto run = [&](auto element) {
    using C = decltype(element);
    const PagedAttention<C> attention{
        q.typed_data(), k.typed_data(), v.typed_data(), new_scales.typed_data(), sinks.typed_data(),
        static_cast<C*>(keys->untyped_data()), static_cast<C*>(values->untyped_data()),
        scales->typed_data(), starts.typed_data(), lengths.typed_data(), table.typed_data(),
        out->typed_data(), q.dimensions()[0], table.dimensions()[0], table.dimensions()[1],
        q.dimensions()[1], k.dimensions()[1], q.dimensions()[2], values->dimensions()[3],
        values->dimensions()[2], window, chunk, scale, soft_cap, k.element_count() > 0};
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

// Likewise for the two arrays that hold the states.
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
      out->dimensions()[2], taps.dimensions()[0]};
  if (!rule.InBounds(pages)) {
    return ffi::Error::InvalidArgument("the batch points outside its tokens or the KV pool");
  }
  rule.Run();
  return ffi::Error::Success();
}

// Leaves its result as it was allocated. `jax.lax.empty` would fill it, and so commit its memory.
ffi::Error Reserve(ffi::Result<Any>) { return ffi::Error::Success(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxtext_reserve, Reserve, ffi::Ffi::Bind().Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxtext_matmul, Matmul,
                              ffi::Ffi::Bind().Arg<F32>().Arg<S32>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_attention, Attention,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<Any>().Arg<Any>().Arg<F32>()
        .Ret<F32>().Ret<Any>().Ret<Any>().Ret<F32>()
        .Attr<int64_t>("window").Attr<int64_t>("chunk")
        .Attr<float>("scale").Attr<float>("soft_cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxtext_recurrence, Recurrence,
    ffi::Ffi::Bind()
        .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<Any>().Arg<Any>()
        .Ret<F32>().Ret<Any>().Ret<Any>()
        .Attr<int64_t>("key_heads").Attr<int64_t>("key_dim"));

extern "C" void maxtext_start_threads(int threads) { Pool::Get().Start(threads); }

}  // namespace maxtext
