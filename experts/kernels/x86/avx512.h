/* avx512.h - what the AVX-512 files share. */
#pragma once

#define VECTOR_BYTES 64
#define FLOAT_DEPTH  8 /* 16 registers of weights, and 8 of sums */
#define FLOAT_TOKENS 4

#include <immintrin.h>

#include "experts/kernels/vector.h"

static ALWAYS_INLINE vf32 vector_fma(vf32 a, vf32 b, vf32 c)
{
    return _mm512_fmadd_ps(a, b, c);
}

static ALWAYS_INLINE vu32 lookup(const uint8_t table[16], vu32 nibbles)
{
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vu32)_mm512_shuffle_epi8(entries, (__m512i)nibbles);
}
