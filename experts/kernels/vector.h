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

/* Whether a tile is faster in a loop that takes one token at a time. With AVX2's 16 registers, a
 * second loop that interleaves tokens spills part of each patch, and it takes 9 tokens to repay
 * that. */
static ALWAYS_INLINE bool too_few_to_interleave(size_t tokens)
{
    return VECTOR_BYTES == 32 && tokens > 0 && tokens < 9;
}

/* Keeps a vector in a register, and the compiler from knowing its value. */
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#endif

/* Describes weights as they reach an integer dot product. Each is an unsigned code below 2^bits,
 * and stands for code - offset. The offset is 0, or a power of two up to 2^(bits - 1). */
struct codes {
    unsigned bits, offset;
};

static ALWAYS_INLINE vu32 load_words(const void *from)
{
    vu32 words;
    memcpy(&words, from, sizeof words);
    return words;
}

/* Loads a 16-bit element for each lane, which makes half a vector. */
static ALWAYS_INLINE vhalves load_halves(const void *from)
{
    vhalves halves;
    memcpy(&halves, from, sizeof halves);
    return halves;
}

/* Loads one 32-bit word into every lane. */
static ALWAYS_INLINE vu32 splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vu32){0} + word;
}

/* Loads a byte for each lane, and extends it to 16 bits with zeros. */
static ALWAYS_INLINE vhalves load_bytes_as_halves(const void *from)
{
    uint8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, vhalves);
}

static ALWAYS_INLINE vf32 load_floats(const void *from)
{
    return (vf32)load_words(from);
}

/* Loads one float into every lane. */
static ALWAYS_INLINE vf32 splat_float(const void *from)
{
    return (vf32)splat_word(from);
}

static ALWAYS_INLINE void store_floats(float *to, vf32 values)
{
    memcpy(to, &values, sizeof values);
}

/* The address of vector v of one plane, among planes whose elements have `size` bytes. */
static ALWAYS_INLINE const uint8_t *plane_at(const uint8_t *planes, size_t size, size_t plane,
                                             size_t v)
{
    return planes + (plane * PANEL_ROWS + v * LANES) * size;
}

/* Prefetches a range of bytes. The loop must stay a loop: unrolled, it reads memory up to a fifth
 * more slowly on Zen 5. */
static ALWAYS_INLINE void prefetch(const uint8_t *from, size_t bytes)
{
#pragma GCC unroll 1
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch(from + at);
}

/* A position among a tile's steps. Use it as
 *
 *     for (struct step_cursor at = cursor_start(tile); cursor_next(&at, tile, f);)
 */
struct step_cursor {
    const uint8_t *header, *step, *x; /* the group's header, the step, and the tokens' blocks */
    const uint8_t *ahead;             /* where to prefetch */
    const uint8_t *rest;              /* what follows the step */
    size_t count;                     /* of the steps so far, with this one */
};

/* A cursor that stands before the tile's first step, so cursor_next must come before any use. */
static ALWAYS_INLINE struct step_cursor cursor_start(const struct tile *tile)
{
    return (struct step_cursor){.rest = tile->weights};
}

/* The number of the cursor's step within a group of MAX_GROUP inputs, from 0 to 7. */
static ALWAYS_INLINE unsigned cursor_place(const struct step_cursor *at)
{
    return (at->count - 1) % (MAX_GROUP / STEP);
}

/* Whether the next step begins a new group. */
static ALWAYS_INLINE bool cursor_between_groups(const struct step_cursor *at,
                                                const struct tile *tile, const struct format *f)
{
    size_t group_steps = f->group ? f->group / STEP : tile->group_steps;
    return (at->count & (group_steps - 1)) == 0;
}

/* Moves the cursor to the next step, or returns false at the end of the tile. It passes over a new
 * group's header, and also updates the tokens' blocks and the address to prefetch, which runs on
 * into tile->next near the end. */
static ALWAYS_INLINE bool cursor_next(struct step_cursor *at, const struct tile *tile,
                                      const struct format *f)
{
    size_t left = (size_t)(tile->end - at->rest);

    if (left == 0)
        return false;
    bool crosses = left <= PREFETCH_BYTES && tile->next;
    at->ahead = crosses ? tile->next + (PREFETCH_BYTES - left) : at->rest + PREFETCH_BYTES;
    if (cursor_between_groups(at, tile, f)) {
        at->header = at->rest;
        at->rest += format_header_bytes(f);
    }
    at->step = at->rest;
    at->rest += format_step_bytes(f);
    at->x = tile->x + at->count++ * tile->x_stride;
    return true;
}
