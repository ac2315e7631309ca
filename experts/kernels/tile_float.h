/* tile_float.h - the tile loop for floating-point weights.
 *
 * The loop takes a token's inputs a 32-bit word at a time: one f32, or two bf16. The including file
 * gives
 *
 *     FLOAT_OPERAND, WORD_VALUES       the type of input, and how many are in a word
 *     FLOAT_DEPTH, FLOAT_TOKENS        the words, and the tokens, that its registers take at once
 *     float_weights(step, word, v, i)  the weights for a word of input, in vector v + i; v is even
 *     E4M3_FACTOR                      what float_weights' FP8 values must be multiplied by
 *     float_dot(sums, weights, x)      sums plus the products of a word of weights and one of x
 *     vector_fma(a, b, c)              a * b + c
 */
#pragma once

#include "experts/kernels/float_step.h"

enum { FLOAT_WORDS = STEP / WORD_VALUES, FLOAT_WIDTH = 2 };

/* A patch of a panel, decoded into registers. */
struct float_patch {
    vu32 weights[FLOAT_DEPTH][FLOAT_WIDTH];
};

/* Decodes the weights for FLOAT_DEPTH words of input and FLOAT_WIDTH vectors of rows into a
 * patch. */
static ALWAYS_INLINE void float_decode(struct float_patch *patch, struct float_step step,
                                       size_t first_word, size_t first_vector)
{
    UNROLL
    for (size_t i = 0; i < FLOAT_DEPTH * FLOAT_WIDTH; i++) {
        size_t v = i / FLOAT_DEPTH, word = i % FLOAT_DEPTH;
        patch->weights[word][v] = float_weights(step, first_word + word, first_vector, v);
        OPAQUE(patch->weights[word][v]);
    }
}

/* Multiplies a patch by a few tokens, and adds the results to out. */
static ALWAYS_INLINE void float_multiply(const struct float_patch *patch, const uint32_t *x,
                                         float *out, size_t tokens)
{
    vf32 sums[FLOAT_TOKENS][FLOAT_WIDTH];

    UNROLL
    for (size_t i = 0; i < tokens * FLOAT_WIDTH; i++) {
        size_t t = i / FLOAT_WIDTH, v = i % FLOAT_WIDTH;
        sums[t][v] = load_floats(out + t * PANEL_ROWS + v * LANES);
    }
    UNROLL
    for (size_t i = 0; i < FLOAT_DEPTH * tokens; i++) {
        size_t word = i / tokens, t = i % tokens;
        vu32 input = splat_word(x + t * FLOAT_WORDS + word);
        UNROLL
        for (size_t v = 0; v < FLOAT_WIDTH; v++) {
            sums[t][v] = float_dot(sums[t][v], patch->weights[word][v], input);
            OPAQUE(sums[t][v]);
        }
    }
    UNROLL
    for (size_t i = 0; i < tokens * FLOAT_WIDTH; i++) {
        size_t t = i / FLOAT_WIDTH, v = i % FLOAT_WIDTH;
        store_floats(out + t * PANEL_ROWS + v * LANES, sums[t][v]);
    }
}

enum { PATCHES = FLOAT_WORDS / FLOAT_DEPTH };

/* Prefetches one patch's share of a later step, so that the prefetches are spread evenly over the
 * work. */
static ALWAYS_INLINE void prefetch_patch(const struct format *f, const struct step_cursor *at,
                                         size_t word)
{
    size_t share = divide_up(format_header_bytes(f) + format_step_bytes(f), PATCHES);
    prefetch(at->ahead + word / FLOAT_DEPTH * share, share);
}

/* Multiplies a step by a single token, adds the results to out, and prefetches a later step. Its
 * speed is set by the latency of the sums, so all the panel's sums stay in registers, and each
 * weight is used as soon as it is decoded. */
static ALWAYS_INLINE void float_step_alone(struct float_step step, const struct step_cursor *at,
                                           float *out)
{
    vf32 sums[PANEL_VECTORS];

    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        sums[v] = load_floats(out + v * LANES);
    UNROLL
    for (size_t word = 0; word < FLOAT_WORDS; word++) {
        if (word % FLOAT_DEPTH == 0)
            prefetch_patch(step.format, at, word);
        vu32 input = splat_word(at->x + word * 4);
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            sums[v] = float_dot(sums[v], float_weights(step, word, v - v % 2, v % 2), input);
            OPAQUE(sums[v]);
        }
    }
    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        store_floats(out + v * LANES, sums[v]);
}

/* Multiplies a step by any number of tokens, at_once of them and one patch at a time, and adds the
 * results to sums. It also prefetches a later step. */
static ALWAYS_INLINE void float_step(struct float_step step, const struct step_cursor *at,
                                     float *sums, size_t tokens, size_t at_once)
{
    const uint32_t *x = (const void *)at->x;

    UNROLL
    for (size_t word = 0; word < FLOAT_WORDS; word += FLOAT_DEPTH) {
        prefetch_patch(step.format, at, word);
        for (size_t v = 0; v < PANEL_VECTORS; v += FLOAT_WIDTH) {
            struct float_patch patch;
            float *out = sums + v * LANES;
            size_t t = 0;

            float_decode(&patch, step, word, v);
            for (; at_once > 1 && t + at_once <= tokens; t += at_once)
                float_multiply(&patch, x + t * FLOAT_WORDS + word, out + t * PANEL_ROWS, at_once);
            for (; t < tokens; t++)
                float_multiply(&patch, x + t * FLOAT_WORDS + word, out + t * PANEL_ROWS, 1);
        }
    }
}

/* Ends a group: adds its unscaled sums, times the scales in its header, to the tile's sums, and
 * clears them. */
static ALWAYS_INLINE void close_group(const struct tile *tile, const uint8_t *header, float *sums)
{
    vf32 scales[PANEL_VECTORS];

    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        scales[v] = load_floats(plane_at(header, 4, 0, v)) * E4M3_FACTOR;
    for (size_t t = 0; t < tile->tokens; t++) {
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            size_t i = t * PANEL_ROWS + v * LANES;
            store_floats(tile->sums + i,
                         vector_fma(load_floats(sums + i), scales[v], load_floats(tile->sums + i)));
            store_floats(sums + i, (vf32){0});
        }
    }
}

/* Runs a tile: multiplies each step by all the tokens, and adds the results to the tile's sums. A
 * format with scales sums each group by itself, and scales the sum once. */
static ALWAYS_INLINE void float_tile(const struct tile tile, const struct format *f)
{
    _Alignas(CACHE_LINE) float unscaled[TILE_TOKENS * PANEL_ROWS];
    float *sums = f->scale ? memset(unscaled, 0, tile.tokens * WORD_PLANE) : tile.sums;

    for (struct step_cursor at = cursor_start(&tile); cursor_next(&at, &tile, f);) {
        struct float_step step = {f, at.header, at.step, NULL};
        const uint8_t *spill = f->coding == CODING_BF12 ? bf12_spill(at.header) : NULL;

        /* float_step is inlined for each case, so that the usual ones have no test for a spill. */
        if (spill) {
            /* Spills were handed out in order, so the next one tends to follow this one. */
            prefetch(spill + BF12_SPILL_BYTES, BF12_SPILL_BYTES);
            step.spill = spill;
            float_step(step, &at, sums, tile.tokens, 1);
        } else if (tile.tokens == 1) {
            float_step_alone(step, &at, sums);
        } else if (too_few_to_interleave(tile.tokens)) {
            float_step(step, &at, sums, tile.tokens, 1);
        } else {
            float_step(step, &at, sums, tile.tokens, FLOAT_TOKENS);
        }
        if (f->scale && (cursor_between_groups(&at, &tile, f) || at.rest == tile.end))
            close_group(&tile, at.header, sums);
    }
}

/* struct kernel's peak: runs only multiply-adds, and returns the number of operations. */
static double float_peak(size_t rounds)
{
    vf32 sums[PEAK_CHAINS] = {0};
    vu32 input = {0};

    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < PEAK_CHAINS; i++) {
            OPAQUE(input);
            sums[i] = float_dot(sums[i], input, input);
            OPAQUE(sums[i]);
        }
    }
    return 2.0 * (double)rounds * PEAK_CHAINS * LANES * WORD_VALUES;
}

#define DEFINE_FLOAT_TILE(id, name, ...)             \
    static void tile_##name(const struct tile *tile) \
    {                                                \
        float_tile(*tile, &formats[id]);             \
    }
#define FLOAT_KERNEL(id, name, ...) \
    [id] = {#name "/" ISA_NAME, FLOAT_OPERAND, tile_##name, float_peak},
