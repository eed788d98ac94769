// Runs each CPU kernel on fixed inputs, and writes the results to stdout as float32.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "attention.h"
#include "fused.h"
#include "lora.h"
#include "matmul.h"
#include "recurrence.h"
#include "sparse_attention.h"
#include "tree_attention.h"

using namespace maxtext;

namespace {

std::mt19937 bits;

// Exact on every processor, unlike the standard distributions.
std::vector<float> Numbers(size_t count, float scale = 1, float middle = 0) {
  std::vector<float> values(count);
  for (float& value : values) value = middle + (int(bits() % 255) - 127) / 128.0f * scale;
  return values;
}

template <class T>
std::vector<T> Codes(size_t count, uint32_t keep, uint32_t set = 0) {
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>((bits() & keep) | set);
  return values;
}

void Emit(const std::vector<float>& values) {
  float peak = 0;
  for (float value : values) peak = std::max(peak, std::abs(value));
  for (float value : values) {
    const float relative = value / peak;
    std::fwrite(&relative, sizeof relative, 1, stdout);
  }
}

void Products() {
  constexpr int kDepth = 128, kWidth = 150, kSize = 2 * kDepth * 160, kGroup = 32;
  const auto floats = Numbers(kSize), x = Numbers(64 * kDepth);
  const auto pairs = Codes<uint32_t>(kSize, 0x81ff81ff, 0x3e003e00);
  const auto halves = Codes<Half>(kSize, 0xbfff);
  const auto scales = Codes<uint16_t>(kSize, 0x7f, 0x3f00);
  const auto int8s = Codes<int8_t>(kSize, 0xff), zeros = Codes<int8_t>(kSize, 3);
  const auto fp8s = Codes<Fp8>(kSize, 0xf7);
  const auto int4s = Codes<Int4s>(kSize, ~0u);
  const auto fp4s = Codes<Fp4s>(kSize, ~0u);
  const auto words = Codes<uint32_t>(kSize, ~0u);
  const auto shorts = Codes<uint32_t>(kSize, 0x0fff0fff, 0xf0000000);
  const decltype(Product::weights) formats[] = {
      floats.data(),
      pairs.data(),
      halves.data(),
      Coded<int8_t>{int8s.data(), floats.data(), nullptr, kGroup},
      Coded<int8_t, true>{int8s.data(), scales.data(), zeros.data(), kGroup},
      Coded<Fp8>{fp8s.data(), halves.data(), nullptr, kGroup},
      Coded<Int4s>{int4s.data(), scales.data(), nullptr, kGroup},
      Coded<Int4s, true>{int4s.data(), scales.data(), zeros.data(), kGroup},
      Coded<Fp4s>{fp4s.data(), scales.data(), nullptr, kGroup},
      ShortPairs{shorts.data(), floats.data()},
      ByteCodes<8>{words.data(), floats.data(), nullptr, kDepth},
      ByteCodes<8>{words.data(), scales.data(), nullptr, kGroup},
      ByteCodes<4>{words.data(), scales.data(), nullptr, kGroup},
      ByteCodes<4, true>{words.data(), scales.data(), zeros.data(), 2 * kGroup}};
  for (int32_t rows = 1; rows < 32; ++rows) {
    const int32_t sizes[] = {rows, 32 - rows};
    std::vector<float> out(33 * kWidth);
    for (const auto& weights : formats) {
      GroupedMatmul(x.data(), {{weights, kWidth, out.data()}}, {sizes, 2, 33}, kDepth);
      Emit(out);
    }

    // The same int8s, in VNNI's words where there is VNNI.
    std::vector<uint32_t> quads(kSize / 4);
    for (int i = 0; i < kSize; ++i) {
      const int strip = i / (kDepth * kPanel) * 2 + i % kPanel / 16, row = i / kPanel % kDepth;
      quads[(strip * kDepth / 4 + row / 4) * 16 + i % 16] |= uint32_t(int8s[i] + 128) << row % 4 * 8;
    }
    Product product{Coded<int8_t>{int8s.data(), scales.data(), nullptr, kDepth}, kWidth, out.data()};
    if (kHasVnni) product.weights = Int8Quads{quads.data(), scales.data()};
    GroupedMatmul(x.data(), {product}, {sizes, 2, 33}, kDepth);
    Emit(out);
  }
}

// The largest sums of integers. With no VNNI, those of 4-bit weights are held in 16 bits.
void ExtremeProducts() {
  constexpr int kDepth = 64, kRowsOfX = 7;
  const int32_t sizes[] = {kRowsOfX};
  const std::vector<float> scales(kDepth * kPanel, 1);
  std::vector<float> x(kRowsOfX * kDepth), out(kRowsOfX * kPanel);
  // A row's signs repeat every four inputs, which fill one lane.
  constexpr int kSigns[kRowsOfX] = {0b0000, 0b1111, 0b0001, 0b1110, 0b0100, 0b0011, 0b1100};
  for (size_t i = 0; i < x.size(); ++i) x[i] = kSigns[i / kDepth] >> i % 4 & 1 ? -1 : 1;
  for (const uint32_t word : {0u, ~0u, 0x0000ffffu, 0xffff0000u}) {
    const std::vector<uint32_t> words(kDepth * kPanel, word);
    const decltype(Product::weights) formats[] = {
        ByteCodes<8>{words.data(), scales.data(), nullptr, kBlock},
        ByteCodes<4>{words.data(), scales.data(), nullptr, kBlock}};
    for (const auto& weights : formats) {
      GroupedMatmul(x.data(), {{weights, kPanel, out.data()}}, {sizes, 1, kRowsOfX}, kDepth);
      Emit(out);
    }
  }
}

// A prompt, and then two samples of it that share its first pages.
template <class C>
void Attention(int64_t window, float soft_cap) {
  constexpr int kTokens = 42, kHeads = 6, kKvHeads = 2, kDim = 48, kPage = 16, kPages = 5;
  const int32_t starts[] = {0, 40, 41, 42}, lengths[] = {40, 33, 33};
  const int32_t table[] = {0, 1, 2, 0, 1, 3, 0, 1, 4};
  auto k = Numbers(kTokens * kKvHeads * kDim), v = Numbers(k.size());
  if (sizeof(C) == 1) {
    for (float& value : k) value = std::abs(value) * 96;
    for (float& value : v) value = std::abs(value) * 96;
  }
  const auto q = Numbers(kTokens * kHeads * kDim), sinks = Numbers(kHeads);
  const auto new_scales = Numbers(2 * kTokens * kKvHeads, 1 / 128.0f, 1 / 64.0f);
  std::vector<C> keys(kPages * kKvHeads * kDim * kPage), values(keys.size());
  std::vector<float> scales(kPages * kKvHeads * 2 * kPage), out(q.size());
  PagedAttention<C>{q.data(), k.data(), v.data(), new_scales.data(), sinks.data(), keys.data(),
                    values.data(), scales.data(), starts, lengths, table, out.data(), kTokens, 3, 3,
                    kHeads, kKvHeads, kDim, kDim, kPage, window, 0, 0.5f, soft_cap, true}
      .Run();
  Emit(out);
}

void Fused() {
  constexpr int kTokens = 20, kDim = 48, kWidth = 45;
  const auto x = Numbers(kTokens * kDim), y = Numbers(x.size()), scale = Numbers(kDim);
  std::vector<float> out(x.size()), other(out), keys(2 * kDim * 16), values(keys);
  const RmsNorm norm{scale.data(), kDim, 1e-3f, 1};
  AddAndNorm(norm, x.data(), y.data(), kTokens, other.data(), out.data());
  Emit(out);

  const int32_t starts[] = {0, kTokens}, lengths[] = {kTokens}, table[] = {1, 0};
  const auto frequencies = Numbers(20, 40, 41);
  Heads{{x.data(), y.data(), x.data(), nullptr, nullptr, keys.data(), values.data(), nullptr, starts,
         lengths, table, out.data(), kTokens, 1, 2, 1, 1, kDim, kDim, 16},
        norm, norm, frequencies.data(), 20, kDim, 1.5f, false}
      .Run();
  for (const auto& each : {out, keys}) Emit(each);

  const auto gate = Numbers(kDim * 64), up = Numbers(gate.size());
  GroupedMatmul(x.data(), {{gate.data(), kWidth, out.data(), true}, {up.data(), kWidth, other.data()}},
                {lengths, 1, kTokens}, kDim);
  Emit(out);
}

void Recurrence() {
  constexpr int kTokens = 9, kChannels = 2 * (2 * 16 + 2 * 20), kPageBytes = 1 << 14;
  const int32_t starts[] = {0, 8, 9}, sources[] = {-1, 1}, targets[] = {0, 1};
  const auto qkv = Numbers(kTokens * kChannels), taps = Numbers(4 * kChannels);
  const auto beta = Numbers(kTokens * 4, 0.5, 0.5), decay = Numbers(kTokens * 4, 0.25, -0.25);
  std::vector<float> pages = Numbers(2 * kPageBytes / 4), out(kTokens * 4 * 20);
  char* const data = reinterpret_cast<char*>(pages.data());
  DeltaRule{qkv.data(), beta.data(), decay.data(), taps.data(), starts, sources, targets,
            {{data, kPageBytes}, {data, 0}}, out.data(), kTokens, 2, 2, 2, 16, 20, 4}
      .Run();
  Emit(out);
}

void Lora() {
  const int32_t slots[] = {0, -1, 1, 0, 0, 0, 1}, ranks[] = {8, 3};
  const auto x = Numbers(7 * 50), a = Numbers(2 * 8 * 50), b = Numbers(2 * 8 * 70);
  auto out = Numbers(7 * 70);
  AddLora(x.data(), slots, 7, 2, {{a.data(), b.data(), ranks, out.data(), 8, 50, 70}});
  Emit(out);
}

// The last page, and the last vector, end where their arrays do.
template <class C>
void Sparse() {
  constexpr int kTokens = 3, kHeads = 35, kDim = 21, kLine = 21, kPage = 16, kPages = 70, kTop = 45;
  const auto whole = [](size_t count) {  // Small integers give the same scores in any order.
    std::vector<float> values(count);
    for (float& value : values) value = int(bits() % 5) - 2;
    return values;
  };
  std::vector<C> lines(kPages * kPage * kLine);
  const auto cached = whole(lines.size()), q = whole(kTokens * kHeads * kDim);
  for (size_t i = 0; i < lines.size(); ++i) Store(&lines[i], cached[i]);
  const auto weights = whole(kTokens * kHeads);
  std::vector<int32_t> table(kPages), chosen(kTokens * kTop);
  std::iota(table.rbegin(), table.rend(), 0);
  const int32_t sequences[kTokens] = {}, counts[] = {kPages * kPage, 1025, 7};
  TopKeys<C>{q.data(), weights.data(), lines.data(), table.data(), sequences, counts, chosen.data(),
             kTokens, kHeads, kDim, kTop, kPages, kLine, 0, 1, 1, kPage, kPage}
      .Run();
  Emit({chosen.begin(), chosen.end()});

  chosen[0] = kPages * kPage - 1;
  std::vector<float> out(kTokens * kHeads * 17), log_totals(kTokens * kHeads);
  SparseAttention<C>{q.data(), lines.data(), chosen.data(), out.data(), log_totals.data(), kTokens,
                     1, kTop, kHeads, 1, kDim, 17, 0, kLine, 0.125f}
      .Run();
  for (const auto& values : {out, log_totals}) Emit(values);
}

void Trees() {
  constexpr int kLength = 96, kHeads = 2, kDim = 32;
  std::vector<int32_t> ends, positions, oldest;
  for (int t = 0; t < kLength; ++t) {  // A prompt of 36 tokens and samples of 20, under a window.
    ends.push_back(t < 36 ? kLength : t + 20 - (t - 36) % 20);
    positions.push_back(t < 36 ? t : 36 + (t - 36) % 20);
    oldest.push_back(positions.back() - 40);
  }
  const auto q = Numbers(kLength * kHeads * kDim), cotangent = Numbers(q.size());
  const auto k = Numbers(kLength * kDim), v = Numbers(k.size()), overlap = Numbers(kLength * kHeads);
  std::vector<float> out(q.size()), totals(overlap.size()), dq(out), dk(out), dv(out);
  const TreeAttention attention{ends.data(), positions.data(), oldest.data(), q.data(), k.data(),
                                v.data(), 1, kLength, kHeads, 1, kDim, kDim, 0.5f, 3};
  attention.Forward(out.data(), totals.data());
  attention.Backward(cotangent.data(), totals.data(), overlap.data(), dq.data(), dk.data(),
                     dv.data());
  for (const auto& values : {out, totals, dq, dk, dv}) Emit(values);
}

}  // namespace

// The one argument is the number of threads.
int main(int, char** arguments) {
  Pool::Get().Start(std::atoi(arguments[1]));
  Products();
  ExtremeProducts();
  Attention<float>(0, 0);
  Attention<uint16_t>(9, 3);
  Attention<int8_t>(0, 0);
  Attention<Fp8>(0, 0);
  Fused();
  Recurrence();
  Lora();
  Sparse<float>();
  Sparse<uint16_t>();
  Trees();
}
