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

/* Enough independent sums to keep any CPU's multipliers busy, and few enough for its registers. */
enum { PEAK_CHAINS = VECTOR_BYTES == 64 ? 24 : 12 };

/* Keeps a vector in a register, and the compiler from knowing its value. */
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#endif

/* Unsigned weights as they reach a dot product: below 2^bits, and offset above their value.
 * The offset is 0 or the middle of that range. */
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

/* The loop must stay a loop: unrolled, it reads memory up to a fifth more slowly on Zen 5. */
static ALWAYS_INLINE void prefetch(const uint8_t *from, size_t bytes)
{
#pragma GCC unroll 1
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch(from + at);
}

/* A tile's steps in turn: for (struct walk at = walk_start(tile); walk_next(&at, tile, f);) */
struct walk {
    const uint8_t *header, *step, *x;
    const uint8_t *ahead; /* where to prefetch */
    const uint8_t *rest;
    size_t count;
};

static ALWAYS_INLINE struct walk walk_start(const struct tile *tile)
{
    return (struct walk){.rest = tile->weights};
}

static ALWAYS_INLINE bool walk_between_groups(const struct walk *at, const struct tile *tile,
                                              const struct format *f)
{
    size_t group_steps = f->group ? f->group / STEP : tile->group_steps;
    return (at->count & (group_steps - 1)) == 0;
}

static ALWAYS_INLINE bool walk_next(struct walk *at, const struct tile *tile,
                                    const struct format *f)
{
    size_t left = (size_t)(tile->end - at->rest);

    if (left == 0)
        return false;
    bool crosses = left <= PREFETCH_BYTES && tile->next;
    at->ahead = crosses ? tile->next + (PREFETCH_BYTES - left) : at->rest + PREFETCH_BYTES;
    if (walk_between_groups(at, tile, f)) {
        at->header = at->rest;
        at->rest += format_header_bytes(f);
    }
    at->step = at->rest;
    at->rest += format_step_bytes(f);
    at->x = tile->x + at->count++ * tile->x_stride;
    return true;
}
