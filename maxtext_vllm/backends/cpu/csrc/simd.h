// Vector types for whichever processor compiles this: the library is built with -march=native.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace maxtext {

// A tile keeps kRows rows of two vectors in registers, with a few to spare for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRows = 12;
#else
constexpr int kLanes = 4, kRows = 6;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

enum class Half : uint16_t {};  // The bits of a float16.
enum class Fp8 : uint8_t {};    // Those of an e4m3, which is never NaN here.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

template <class V>
INLINE V Read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE void Write(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

// Left to itself, GCC fuses a loop's multiply and add for some numbers of rows and not for others,
// and a row would be rounded differently in another batch.
INLINE void AddProduct(Floats& sum, Floats a, Floats b) {
#if defined(__AVX512F__)
  sum = _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__) && defined(__FMA__)
  sum = _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  sum = vfmaq_f32(sum, a, b);
#else
  sum += a * b;
#endif
}
INLINE void AddProduct(Floats& sum, Floats a, float b) {
#if defined(__aarch64__)
  sum = vfmaq_n_f32(sum, a, b);
#else
  AddProduct(sum, a, b - Floats{});
#endif
}

// The same, for an unrolled loop whose sums fill AVX2's 16 registers. Free to reorder the products
// and to choose where their results go, GCC moves sums to memory.
INLINE void AddInPlace(Floats& sum, Floats a, float b) {
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  Floats total = sum;  // An array that an operand lies in may be kept in memory.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a), "x"(b - Floats{}));
  sum = total;
#else
  AddProduct(sum, a, b);
#endif
}

INLINE void KeepInMemory(const void* array) { asm volatile("" : : "r"(array) : "memory"); }

#if defined(__aarch64__)
INLINE int16x4_t WidenBytes(const void* from) {
  return vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(Read<uint32_t>(from)))));
}
#endif

// A uint16_t is always the bits of a bfloat16: the upper half of a float.
INLINE Floats Load(const float* from) { return Read<Floats>(from); }
INLINE Floats Load(const uint16_t* from) {
#if defined(__aarch64__)
  return (Floats)vshll_n_u16(vld1_u16(from), 16);
#else
  return (Floats)(__builtin_convertvector(Read<Halves>(from), Words) << 16);
#endif
}

// GCC widens a vector of bytes in several steps, where these processors need one.
INLINE Floats Load(const int8_t* from) {
#if defined(__AVX512F__)
  const Ints wide = (Ints)_mm512_cvtepi8_epi32(Read<__m128i>(from));
#elif defined(__AVX2__)
  const Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Read<int64_t>(from)));
#elif defined(__aarch64__)
  const Ints wide = (Ints)vmovl_s16(WidenBytes(from));
#else
  const Ints wide = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(wide, Floats);
}

INLINE Floats FromHalves(Halves bits) {
#if defined(__AVX512F__)
  return (Floats)_mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__) && defined(__F16C__)
  return (Floats)_mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)bits);
#else  // By way of integers, since the processor may be set to take a subnormal float for 0.
  const Words wide = __builtin_convertvector(bits, Words), size = wide & 0x7fff;
  const Words normal = (size << 13) + (112u << 23) + ((Words)(size >= 0x7c00) & (112u << 23));
  const Floats small = __builtin_convertvector((Ints)size, Floats) * 0x1p-24f;
  return (Floats)((size < 0x400 ? (Words)small : normal) | (wide & 0x8000) << 16);
#endif
}
INLINE Floats Load(const Half* from) { return FromHalves(Read<Halves>(from)); }

// With one more bit of exponent, an e4m3 is the start of a float16 that is 256 times smaller.
INLINE Floats Load(const Fp8* from) {
#if defined(__AVX512F__)
  const Halves wide = (Halves)_mm256_cvtepi8_epi16(Read<__m128i>(from));
#elif defined(__AVX2__)
  const Halves wide = (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(Read<int64_t>(from)));
#elif defined(__aarch64__)
  const Halves wide = (Halves)WidenBytes(from);
#else
  Halves wide = __builtin_convertvector(Read<Bytes>(from), Halves);
  wide |= (wide & 0x80) << 1;
#endif
  return FromHalves(wide << 7 & 0xbfff) * 256.0f;
}

// The value came from the narrower type, so cutting it loses nothing.
INLINE void Store(uint16_t* to, float value) { *to = Read<uint32_t>(&value) >> 16; }
INLINE void Store(float* to, float value) { *to = value; }
INLINE void Store(int8_t* to, float value) { *to = static_cast<int8_t>(value); }
INLINE void Store(Fp8* to, float bits) { *to = Fp8{static_cast<uint8_t>(bits)}; }

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Lane by lane: a sum whose bytes are read is kept in memory while it is summed.
template <int kFirst, class V, int... kPlaces>
INLINE auto HalfOf(V lanes, std::integer_sequence<int, kPlaces...>) {
  typedef std::decay_t<decltype(lanes[0])> Part __attribute__((vector_size(sizeof(V) / 2)));
  return Part{lanes[kFirst + kPlaces]...};
}

// Combines a vector's lanes, by halves.
template <int kCount = kLanes, class V, class Combine>
INLINE auto Fold(V lanes, Combine combine) {
  if constexpr (kCount == 2) {
    return combine(lanes[0], lanes[1]);
  } else {
    constexpr int kHalf = kCount / 2;
    constexpr auto kPlaces = std::make_integer_sequence<int, kHalf>{};
    return Fold<kHalf>(combine(HalfOf<0>(lanes, kPlaces), HalfOf<kHalf>(lanes, kPlaces)), combine);
  }
}

INLINE float Sum(Floats lanes) {
  return Fold(lanes, [](auto a, auto b) { return a + b; });
}

// The bits of the largest size among so many floats. As integers, a NaN's are the largest.
template <int kCount>
INLINE uint32_t PeakBits(const float* x) {
  Words peaks = {};
  UNROLL for (int k = 0; k < kCount; k += kLanes) {
    const Words sizes = Read<Words>(x + k) & 0x7fffffffu;
    peaks = sizes > peaks ? sizes : peaks;
  }
  return Fold(peaks, [](auto a, auto b) { return a > b ? a : b; });
}

// For the end of a row, which may not fill a vector.
INLINE Floats LoadUpTo(const float* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  Floats value = {};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}
INLINE void WriteUpTo(float* to, Floats value, int64_t count) {
  if (count >= kLanes) {
    Write(to, value);
  } else if (count > 0) {
    std::memcpy(to, &value, count * sizeof(float));
  }
}

// e^x for x <= 0, to about 2e-7; 0 below e^-87; NaN stays NaN.
INLINE Floats Exp(Floats x) {
  const Floats shifted = x * 1.44269504f + 12582912.0f;  // Adding 1.5 * 2^23 rounds to an integer.
  const Floats n = shifted - 12582912.0f;
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Floats p = r * (1.0f / 720) + 1.0f / 120;
  p = p * r + 1.0f / 24;
  p = p * r + 1.0f / 6;
  p = p * r + 0.5f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  const Floats scaled = p * (Floats)(((Words)shifted + 127) << 23);
  return (Floats)((Ints)scaled & ~(x < -87.0f));
}

typedef float Four __attribute__((vector_size(16)));

// Places 0 to 3 are a's, and 4 to 7 are b's.
template <int... kPlaces>
INLINE Four Shuffle(Four a, Four b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPlaces...);
#else
  typedef int32_t Places __attribute__((vector_size(16)));
  return __builtin_shuffle(a, b, Places{kPlaces...});
#endif
}

// from[R, width] becomes to[width, R], in squares of four. The last rows' square may overlap others.
template <int R>
void Transpose(const float* __restrict from, int64_t width, float* __restrict to) {
  int64_t k = 0;
  for (; R >= 4 && k + 4 <= width; k += 4) {
    UNROLL for (int next = 0; next < R; next += 4) {
      const int r = next + 4 <= R ? next : R - 4;
      Four in[4];
      UNROLL for (int i = 0; i < 4; ++i) in[i] = Read<Four>(from + (r + i) * width + k);
      const Four top[] = {Shuffle<0, 4, 1, 5>(in[0], in[1]), Shuffle<2, 6, 3, 7>(in[0], in[1])};
      const Four bottom[] = {Shuffle<0, 4, 1, 5>(in[2], in[3]), Shuffle<2, 6, 3, 7>(in[2], in[3])};
      UNROLL for (int i = 0; i < 4; ++i) {
        const Four column = i % 2 ? Shuffle<2, 3, 6, 7>(top[i / 2], bottom[i / 2])
                                  : Shuffle<0, 1, 4, 5>(top[i / 2], bottom[i / 2]);
        std::memcpy(to + (k + i) * R + r, &column, sizeof column);
      }
    }
  }
  for (; k < width; ++k) {
    UNROLL for (int r = 0; r < R; ++r) to[k * R + r] = from[r * width + k];
  }
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls body with `rows` as a compile-time constant, so that its accumulators stay in registers.
template <int R = kRows, class Body>
INLINE void WithRows(int rows, Body body) {
  if (rows == R) {
    body(Constant<R>{});
  } else if constexpr (R > 1) {
    WithRows<R - 1>(rows, body);
  }
}

}  // namespace maxtext
