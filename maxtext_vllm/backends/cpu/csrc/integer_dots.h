// Each processor's instructions for dot products of small integers. All give exact sums.
//
// They are assembly because, with intrinsics, GCC 12 copies every sum to another register and back.
// It also multiplies well ahead of adding, and keeps the products in the sums' registers.
#pragma once

#include "simd.h"

namespace maxtext {

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define MAXTEXT_VPDP
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define MAXTEXT_VPMADD
#endif

#if defined(MAXTEXT_VPDP) || defined(MAXTEXT_VPMADD)
constexpr bool kHasShortDots = true, kHasByteDots = true;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasShortDots = false, kHasByteDots = true;
#else
constexpr bool kHasShortDots = false, kHasByteDots = false;
#endif

// With no VNNI, x86 sums products of bytes in 16 bits, which hold those of 4-bit weights alone.
// 8-bit weights and their inputs are widened to int16s.
#ifdef MAXTEXT_VPMADD
constexpr bool kNarrowByteSums = true;
#else
constexpr bool kNarrowByteSums = false;
#endif

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

// Adds to each lane the product of its two int16s with two others.
INLINE void AddPairs(Ints& sums, Ints weights, Ints inputs) {
  Ints total = sums;
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
#elif defined(MAXTEXT_VPDP)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(total) : "x"(weights), "x"(inputs));
#elif defined(MAXTEXT_VPMADD)
  Ints product;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(total), "=v"(product)
               : "v"(weights), "v"(inputs));
#else
  const auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  total += low(weights) * low(inputs) + (weights >> 16) * (inputs >> 16);
#endif
  sums = total;
}

// Adds to each lane the product of its four unsigned bytes with four signed ones. With
// kNarrowByteSums, each half of a lane gets two of the four.
INLINE void AddDot(Ints& sums, Words codes, Ints inputs) {
  Ints total = sums;
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(inputs));
#elif defined(MAXTEXT_VPDP)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(codes), "x"(inputs));
#elif defined(MAXTEXT_VPMADD)
  Ints product;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(total), "=v"(product)
               : "v"(codes), "v"(inputs));
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  total = vusdotq_s32(total, (uint8x16_t)codes, (int8x16_t)inputs);
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    total += (Ints)(codes >> shift & 255) * ((Ints)((Words)inputs << (24 - shift)) >> 24);
  }
#endif
  sums = total;
}

// Returns each lane's sum, from what AddDot left in it.
INLINE Ints WholeLanes(Ints sums) {
#ifdef MAXTEXT_VPMADD
  asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "v"(Ints{} + 0x10001));
#endif
  return sums;
}

}  // namespace maxtext
