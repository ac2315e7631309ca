/* tile_int.h - the tile loop for integer and 4-bit weights, on 8-bit dot products.
 *
 * Besides what int_step.h asks for, the including file gives
 *
 *     INT_TOKENS                           the tokens that it takes at once
 *     int_start(codes, correction, less)   a dot product, from one correction less another, which
 *     int_dot(codes, dots, weights, x)     takes a quad of weights and one of x at a time, until
 *     int_finish(codes, dots)              gives the sum of (code - codes.offset) * x
 */
#pragma once

#include "experts/kernels/int_step.h"

static ALWAYS_INLINE vi32 start_part(const struct format *f, const struct i8_block *x, size_t part)
{
    vu32 whole = splat_word(&x->correction), first = splat_word(&x->first_correction), none = {0};
    bool to_end = part + 1 == step_parts(f);

    return int_start(codes_of(f), to_end ? whole : first, part ? first : none);
}

/* Each part of each token is a chain of dot products, and the chains take turns. */
static ALWAYS_INLINE void int_multiply(const struct format *f, const struct int_patch *patch,
                                       const struct i8_block *x, float *out, size_t tokens)
{
    size_t parts = step_parts(f), quads = QUADS / parts, chains = tokens * parts;
    vi32 dots[INT_TOKENS * INT_WIDTH];

    UNROLL
    for (size_t i = 0; i < chains * INT_WIDTH; i++)
        dots[i] = start_part(f, &x[i / INT_WIDTH / parts], i / INT_WIDTH % parts);
    UNROLL
    for (size_t i = 0; i < quads * chains; i++) {
        size_t chain = i % chains, q = chain % parts * quads + i / chains;
        vu32 input = splat_word(x[chain / parts].codes + q * 4);
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++) {
            vi32 *dot = &dots[chain * INT_WIDTH + v];
            *dot = int_dot(codes_of(f), *dot, patch->weights[q][v], input);
            OPAQUE(*dot);
        }
    }
    UNROLL
    for (size_t i = 0; i < chains * INT_WIDTH; i++)
        dots[i] = int_finish(codes_of(f), dots[i]);
    UNROLL
    for (size_t t = 0; t < tokens; t++)
        int_accumulate(f, patch, dots + t * parts * INT_WIDTH, &x[t], out + t * PANEL_ROWS);
}

static ALWAYS_INLINE void int_tile(const struct tile tile, const struct format *f)
{
    size_t at_once = INT_TOKENS / step_parts(f);

    for (struct walk at = walk_start(&tile); walk_next(&at, &tile, f);) {
        const struct i8_block *x = (const void *)at.x;

        prefetch(at.ahead, format_header_bytes(f) + format_step_bytes(f));
        for (size_t v = 0; v < PANEL_VECTORS; v += INT_WIDTH) {
            struct int_patch patch;
            float *out = tile.sums + v * LANES;
            size_t t = 0;

            int_decode(&patch, f, &at, v);
            for (; t + at_once <= tile.tokens; t += at_once)
                int_multiply(f, &patch, x + t, out + t * PANEL_ROWS, at_once);
            for (; t < tile.tokens; t++)
                int_multiply(f, &patch, x + t, out + t * PANEL_ROWS, 1);
        }
    }
}

static ALWAYS_INLINE double int_peak(size_t rounds, struct codes codes)
{
    vi32 dots[PEAK_CHAINS] = {0};
    vu32 weights = {0}, input = {0};

    OPAQUE(weights);
    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < PEAK_CHAINS; i++) {
            OPAQUE(input);
            dots[i] = int_dot(codes, dots[i], weights, input);
            OPAQUE(dots[i]);
        }
    }
    return 2.0 * (double)rounds * PEAK_CHAINS * VECTOR_BYTES;
}

#define DEFINE_INT_PEAK(id, name)                        \
    static double peak_##name(size_t rounds)             \
    {                                                    \
        return int_peak(rounds, codes_of(&formats[id])); \
    }
#define DEFINE_INT_TILE(id, name, ...)               \
    DEFINE_INT_PEAK(id, name)                        \
    static void tile_##name(const struct tile *tile) \
    {                                                \
        int_tile(*tile, &formats[id]);               \
    }
#define INT_KERNEL(id, name, ...) \
    [id] = {#name "/" ISA_NAME, INT_OPERAND, tile_##name, peak_##name},
