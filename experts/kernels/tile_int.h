/* tile_int.h - the tile loop for integer and 4-bit weights, on 8-bit dot products.
 *
 * Besides what int_step.h asks for, the including file gives
 *
 *     INT_TOKENS                            the tokens that it takes at once
 *     int_start(codes, correction)          a dot product, which
 *     int_dot(codes, dots, weights, x)      takes a quad of weights and one of x at a time, until
 *     int_finish(codes, dots, correction)   gives the sum of (code - codes.offset) * x
 *
 * correction is -128 * the sum of x, for whichever of start and finish has use for it.
 */
#pragma once

#include "experts/kernels/int_step.h"

static ALWAYS_INLINE vi32 load_correction(const struct format *f, const struct i8_block *x,
                                          size_t part)
{
    vi32 whole = (vi32)splat_word(&x->correction), first = (vi32)splat_word(&x->first_correction);
    return step_parts(f) == 1 ? whole : part == 0 ? first : whole - first;
}

static ALWAYS_INLINE void int_multiply(const struct format *f, const struct int_patch *patch,
                                       size_t part, const struct i8_block *x, float *out,
                                       size_t tokens)
{
    size_t quads = QUADS / step_parts(f);
    vi32 dots[INT_TOKENS][INT_WIDTH];

    UNROLL
    for (size_t i = 0; i < tokens * INT_WIDTH; i++) {
        size_t t = i / INT_WIDTH, v = i % INT_WIDTH;
        dots[t][v] = int_start(codes_of(f), load_correction(f, &x[t], part));
    }
    UNROLL
    for (size_t i = 0; i < quads * tokens; i++) {
        size_t q = i / tokens, t = i % tokens;
        vu32 input = splat_word(x[t].codes + (part * quads + q) * 4);
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++) {
            dots[t][v] = int_dot(codes_of(f), dots[t][v], patch->weights[q][v], input);
            OPAQUE(dots[t][v]);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++)
            dots[t][v] = int_finish(codes_of(f), dots[t][v], load_correction(f, &x[t], part));
        int_accumulate(f, patch, dots[t], &x[t], out + t * PANEL_ROWS);
    }
}

static ALWAYS_INLINE void int_tile(const struct tile tile, const struct format *f)
{
    for (struct walk at = walk_start(&tile); walk_next(&at, &tile, f);) {
        const struct i8_block *x = (const void *)at.x;

        prefetch(at.ahead, format_header_bytes(f) + format_step_bytes(f));
        UNROLL
        for (size_t part = 0; part < step_parts(f); part++) {
            for (size_t v = 0; v < PANEL_VECTORS; v += INT_WIDTH) {
                struct int_patch patch;
                float *out = tile.sums + v * LANES;
                size_t t = 0;

                int_decode(&patch, f, &at, part, v);
                for (; t + INT_TOKENS <= tile.tokens; t += INT_TOKENS)
                    int_multiply(f, &patch, part, x + t, out + t * PANEL_ROWS, INT_TOKENS);
                for (; t < tile.tokens; t++)
                    int_multiply(f, &patch, part, x + t, out + t * PANEL_ROWS, 1);
            }
        }
    }
}

/* On 4-bit codes, which no instruction set multiplies more slowly than wider ones. */
static double int_peak(size_t rounds)
{
    vi32 dots[PEAK_CHAINS] = {0};
    vu32 input = {0};

    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < PEAK_CHAINS; i++) {
            OPAQUE(input);
            dots[i] = int_dot((struct codes){.bits = 4}, dots[i], input, input);
            OPAQUE(dots[i]);
        }
    }
    return 2.0 * (double)rounds * PEAK_CHAINS * VECTOR_BYTES;
}

// clang-format off
#define NIBBLE_FORMATS(X) \
    X(q4_0, FORMAT_Q4_0) X(q4_1, FORMAT_Q4_1) X(q4_k, FORMAT_Q4_K) X(int4, FORMAT_INT4) \
    X(int4_zeros, FORMAT_INT4_ZEROS)
#define WIDER_FORMATS(X) \
    X(q8_0, FORMAT_Q8_0) X(q5_0, FORMAT_Q5_0) X(q5_1, FORMAT_Q5_1) X(q5_k, FORMAT_Q5_K) \
    X(q6_k, FORMAT_Q6_K) X(mxfp4, FORMAT_MXFP4)
#define INT_FORMATS(X) NIBBLE_FORMATS(X) WIDER_FORMATS(X)
// clang-format on

#define DEFINE_INT_TILE(name, id)                    \
    static void tile_##name(const struct tile *tile) \
    {                                                \
        int_tile(*tile, &formats[id]);               \
    }
#define INT_KERNEL(name, id) [id] = {#name "/" ISA_NAME, OPERAND_I8, tile_##name, int_peak},
