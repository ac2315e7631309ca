/* avx512.h - what the AVX-512 files share. */
#pragma once

#define VECTOR_BYTES 64
#define FLOAT_DEPTH  8 /* 16 registers of weights, and 8 of sums */
#define FLOAT_TOKENS 4
#define INT_WIDTH    2
#define INT_TOKENS   4

#include <immintrin.h>

#include "experts/kernels/vector.h"

static ALWAYS_INLINE vf32 vector_fma(vf32 a, vf32 b, vf32 c)
{
    return _mm512_fmadd_ps(a, b, c);
}

/* Loads 16 bytes into each quarter of a vector, as a table for lookup. */
static ALWAYS_INLINE vu32 load_table(const uint8_t table[16])
{
    return (vu32)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
}

/* Replaces each byte of nibbles, from 0 to 15, by that byte of the table. */
static ALWAYS_INLINE vu32 lookup(vu32 table, vu32 nibbles)
{
    return (vu32)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}

/* For each lane, takes that byte of the lane's word in indexes, and loads the first word of the
 * pair that it picks. If second is not NULL, its negative lanes get the pair's second word. Only
 * CPUs without VBMI use this. */
static ALWAYS_INLINE vu32 gather(const uint32_t *pairs, const uint8_t *indexes, size_t byte,
                                 const vi32 *second)
{
    vu32 words = (load_words(indexes) >> 8 * byte & 0xff) << 1;

    if (second)
        words |= (vu32)*second >> 31;
    return (vu32)_mm512_i32gather_epi32((__m512i)words, pairs, 4);
}

static ALWAYS_INLINE vf32 widen_f16(vhalves halves)
{
    return _mm512_cvtph_ps((__m256i)halves);
}

/* Loads a signed byte for each lane, and extends it to 32 bits. */
static ALWAYS_INLINE vi32 widen_i8(const uint8_t *from)
{
    return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}

/* Adds to each lane of dots the four products of its unsigned bytes and its signed bytes. */
static ALWAYS_INLINE vi32 multiply_quads(vi32 dots, vu32 unsigned_bytes, vu32 signed_bytes)
{
    return (vi32)_mm512_dpbusd_epi32((__m512i)dots, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
