/* tile_int.h - the tile loop for integer and 4-bit weights, on 8-bit dot products.
 *
 * Besides what int_step.h asks for, the including file gives INT_TOKENS, the number of tokens that
 * fit its registers at once, and a dot product in three stages:
 *
 *     int_start(codes, correction, less)   its first value, from `correction - less`
 *     int_dot(codes, dots, weights, x)     adds the products of a quad of weights and a quad of x
 *     int_finish(codes, dots)              each row's sum of (code - codes.offset) * x
 */
#pragma once

#include "experts/kernels/int_step.h"

/* A chain is one dot product, over all of a step or half of it. Each segment has its own, and so
 * has each half of a step whose products would overflow a narrow lane together. */
static ALWAYS_INLINE size_t step_chains(const struct format *f)
{
    return INT_OPERAND == OPERAND_I8_NARROW && codes_of(f).bits == 7 ? 2 : step_segments(f);
}

/* The first value of one of a step's chains, which cancels the offset of the chain's weights. */
static ALWAYS_INLINE vi32 start_chain(const struct format *f, const struct i8_block *x,
                                      size_t chain)
{
    vu32 whole = splat_word(&x->correction), first = splat_word(&x->first_correction), none = {0};
    bool to_end = chain + 1 == step_chains(f);

    return int_start(codes_of(f), to_end ? whole : first, chain ? first : none);
}

/* Multiplies a patch by a few tokens' blocks, applies the scales and mins, and adds the results to
 * out. A chain's instructions depend on each other, so the chains are interleaved to hide their
 * latency. */
static ALWAYS_INLINE void int_multiply(const struct format *f, const struct int_patch *patch,
                                       const struct i8_block *x, float *out, size_t tokens)
{
    size_t per_token = step_chains(f), quads = QUADS / per_token, chains = tokens * per_token;
    vi32 dots[INT_TOKENS * 2 * INT_WIDTH];

    UNROLL
    for (size_t i = 0; i < chains * INT_WIDTH; i++)
        dots[i] = start_chain(f, &x[i / INT_WIDTH / per_token], i / INT_WIDTH % per_token);
    UNROLL
    for (size_t i = 0; i < quads * chains; i++) {
        size_t chain = i % chains, q = chain % per_token * quads + i / chains;
        vu32 input = splat_word(x[chain / per_token].codes + q * 4);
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
    for (size_t t = 0; t < tokens; t++) {
        vi32 *own = dots + t * per_token * INT_WIDTH;

        UNROLL
        for (size_t v = 0; v < (per_token - step_segments(f)) * INT_WIDTH; v++)
            own[v] += own[INT_WIDTH + v];
        int_accumulate(f, patch, own, &x[t], out + t * PANEL_ROWS);
    }
}

/* Prefetches, from at->ahead on, as many bytes as the cursor's step and its header take. A small
 * header is counted with every step, which is cheaper than testing for it. */
static ALWAYS_INLINE void prefetch_step(const struct format *f, const struct step_cursor *at)
{
    bool with_header = !format_has_nibble_subscales(f) || cursor_place(at) == 0;

    prefetch(at->ahead, (with_header ? format_header_bytes(f) : 0) + format_step_bytes(f));
}

/* Decodes each of a tile's steps once, multiplies it by all the tokens, and adds the results to the
 * tile's sums. If at_once is more than 1, it interleaves that many tokens. */
static ALWAYS_INLINE void int_steps(const struct tile tile, const struct format *f, size_t at_once)
{
    for (struct step_cursor at = cursor_start(&tile); cursor_next(&at, &tile, f);) {
        const struct i8_block *x = (const void *)at.x;

        prefetch_step(f, &at);
        for (size_t v = 0; v < PANEL_VECTORS; v += INT_WIDTH) {
            struct int_patch patch;
            float *out = tile.sums + v * LANES;
            size_t t = 0;

            int_decode(&patch, f, &at, v);
            for (; at_once > 1 && t + at_once <= tile.tokens; t += at_once)
                int_multiply(f, &patch, x + t, out + t * PANEL_ROWS, at_once);
            for (; t < tile.tokens; t++)
                int_multiply(f, &patch, x + t, out + t * PANEL_ROWS, 1);
        }
    }
}

/* Runs a tile. Only a narrow dot product can do without interleaving, since its chain consists of
 * additions, which have little latency. */
static ALWAYS_INLINE void int_tile(const struct tile tile, const struct format *f)
{
    const size_t at_once = INT_TOKENS / step_chains(f);

    if (INT_OPERAND == OPERAND_I8_NARROW && at_once > 1 && too_few_to_interleave(tile.tokens))
        int_steps(tile, f, 1);
    else
        int_steps(tile, f, at_once);
}

/* struct kernel's peak: runs only dot products, and returns the number of operations. */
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

/* The operand of a format's kernel, as a constant expression. */
#define OPERAND_OF(coding, min, subscales)                                                      \
    ((min) && (subscales) == 2                                             ? OPERAND_I8_HALVES  \
     : INT_OPERAND == OPERAND_I8_NARROW && CODING_HAS_7_BIT_LEVELS(coding) ? OPERAND_I8_BOUNDED \
                                                                           : INT_OPERAND)
#define INT_KERNEL(id, name, coding, bits, scale, min, subscale, subscales, group) \
    [id] = {#name "/" ISA_NAME, OPERAND_OF(coding, min, subscales), tile_##name, peak_##name},
