/* vector.h - vector types of the including file's VECTOR_BYTES, and what the tile loops share.
 *
 * The loops are written once, on GCC and Clang's vector extensions. An instruction set adds the
 * few operations that those cannot express, and instantiates each loop for each format.
 */
#pragma once

#include <string.h>

#include "experts/kernels/kernel.h"

typedef float vf32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vhalves __attribute__((vector_size(VECTOR_BYTES / 2))); /* one for each lane */

enum { LANES = VECTOR_BYTES / 4, PANEL_VECTORS = PANEL_ROWS / LANES };

#define UNROLL _Pragma("GCC unroll 32")

/* Keeps a vector in a register, and the compiler from knowing its value. */
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+m"(vector))
#endif

/* An E4M3's bits, placed in an f16, read as 2^-8 of its value. Every decoder follows suit. */
#define E4M3_FACTOR 256.0F

/* Unsigned weights as they reach a dot product: below 2^bits, and offset above their value. */
struct codes {
    unsigned bits, offset;
};

static ALWAYS_INLINE vu32 load_words(const void *from)
{
    vu32 words;
    memcpy(&words, from, sizeof words);
    return words;
}

static ALWAYS_INLINE vhalves load_halves(const void *from)
{
    vhalves halves;
    memcpy(&halves, from, sizeof halves);
    return halves;
}

static ALWAYS_INLINE vu32 splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vu32){0} + word;
}

static ALWAYS_INLINE vf32 load_floats(const void *from)
{
    return (vf32)load_words(from);
}

static ALWAYS_INLINE vf32 splat_float(const void *from)
{
    return (vf32)splat_word(from);
}

static ALWAYS_INLINE void store_floats(float *to, vf32 values)
{
    memcpy(to, &values, sizeof values);
}

/* Vector v of a plane, among planes whose elements have the given size. */
static ALWAYS_INLINE const uint8_t *plane_at(const uint8_t *planes, size_t size, size_t plane,
                                             size_t v)
{
    return planes + (plane * PANEL_ROWS + v * LANES) * size;
}

static ALWAYS_INLINE void prefetch_lines(const uint8_t **ahead, size_t stride, size_t lines)
{
    UNROLL
    for (size_t line = 0; line < lines; line++, *ahead += stride)
        __builtin_prefetch(*ahead);
}

/* How many vectors of a panel's width to take at once: as many as leave the sums in registers. */
static ALWAYS_INLINE size_t strip_vectors(size_t tokens, size_t sum_registers)
{
    size_t fit = sum_registers / tokens;
    return min_size(PANEL_VECTORS, fit >= 8 ? 8 : fit >= 4 ? 4 : 2);
}

/* Defines tile_NAME, which covers the panel with strip(tile, format, tokens, first, vectors).
 * All but the tile are constants in each case, so that loops unroll and sums stay in registers. */
#define DEFINE_TILE(name, id, strip, sum_registers)             \
    static void tile_##name(const struct tile *tile)            \
    {                                                           \
        switch (tile->tokens) {                                 \
            TILE_CASES(id, strip, sum_registers, 1, 2, 3, 4)    \
            TILE_CASES(id, strip, sum_registers, 5, 6, 7, 8)    \
            TILE_CASES(id, strip, sum_registers, 9, 10, 11, 12) \
        }                                                       \
    }

#define TILE_CASES(id, strip, sum_registers, a, b, c, d)                          \
    TILE_CASE(id, strip, sum_registers, a)                                        \
    TILE_CASE(id, strip, sum_registers, b) TILE_CASE(id, strip, sum_registers, c) \
        TILE_CASE(id, strip, sum_registers, d)

#define TILE_CASE(id, strip, sum_registers, tokens)                                          \
    case tokens:                                                                             \
        if (2 * (tokens) <= (sum_registers))                                                 \
            for (size_t v = 0; v < PANEL_VECTORS; v += strip_vectors(tokens, sum_registers)) \
                strip(tile, &formats[id], tokens, v, strip_vectors(tokens, sum_registers));  \
        break;

enum { MOST_TOKENS = 12 };
