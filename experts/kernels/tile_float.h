/* tile_float.h - the tile loop for floating-point weights.
 *
 * It walks a step by 32-bit words of input: one f32, or a pair of bf16. The including file gives
 *
 *     FLOAT_OPERAND, WORD_VALUES       the type of input, and how many are in a word
 *     FLOAT_DEPTH, FLOAT_TOKENS        the words, and the tokens, that its registers take at once
 *     float_weights(step, word, v)     the weights that meet a word
 *     float_dot(sums, weights, x), vector_fma(a, b, c)
 */
#pragma once

#include "experts/kernels/float_step.h"

enum { FLOAT_WORDS = STEP / WORD_VALUES, FLOAT_WIDTH = 2 };

/* A patch of a panel, decoded into registers. */
struct float_patch {
    vu32 weights[FLOAT_DEPTH][FLOAT_WIDTH];
    vf32 scales[FLOAT_WIDTH];
};

/* A bf16 has too few bits for a scaled weight, so there the scale goes on the sums. */
static ALWAYS_INLINE bool scales_sums(const struct format *f)
{
    return f->scale && WORD_VALUES > 1;
}

static ALWAYS_INLINE void float_decode(struct float_patch *patch, struct float_step step,
                                       size_t first_word, size_t first_vector)
{
    UNROLL
    for (size_t v = 0; v < FLOAT_WIDTH; v++) {
        if (step.format->scale)
            patch->scales[v] = load_floats(plane_at(step.header, 4, 0, first_vector + v));
        UNROLL
        for (size_t word = 0; word < FLOAT_DEPTH; word++) {
            vu32 weights = float_weights(step, first_word + word, first_vector + v);
            if (step.format->scale && !scales_sums(step.format))
                weights = (vu32)((vf32)weights * (patch->scales[v] * F16_TO_E4M3));
            OPAQUE(weights);
            patch->weights[word][v] = weights;
        }
    }
}

static ALWAYS_INLINE void float_multiply(const struct format *f, const struct float_patch *patch,
                                         const uint32_t *x, float *out, size_t tokens)
{
    vf32 sums[FLOAT_TOKENS][FLOAT_WIDTH];

    UNROLL
    for (size_t i = 0; i < tokens * FLOAT_WIDTH; i++) {
        size_t t = i / FLOAT_WIDTH, v = i % FLOAT_WIDTH;
        sums[t][v] = scales_sums(f) ? (vf32){0} : load_floats(out + t * PANEL_ROWS + v * LANES);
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
        float *to = out + t * PANEL_ROWS + v * LANES;
        store_floats(to, scales_sums(f) ? vector_fma(sums[t][v], patch->scales[v], load_floats(to))
                                        : sums[t][v]);
    }
}

static ALWAYS_INLINE void float_step(const struct tile *tile, struct float_step step,
                                     const uint32_t *x, const uint8_t *ahead)
{
    enum { PATCHES = FLOAT_WORDS / FLOAT_DEPTH };
    size_t share =
        divide_up(format_header_bytes(step.format) + format_step_bytes(step.format), PATCHES);

    UNROLL
    for (size_t word = 0; word < FLOAT_WORDS; word += FLOAT_DEPTH, ahead += share) {
        prefetch(ahead, share);
        for (size_t v = 0; v < PANEL_VECTORS; v += FLOAT_WIDTH) {
            struct float_patch patch;
            float *out = tile->sums + v * LANES;
            size_t t = 0;

            float_decode(&patch, step, word, v);
            for (; t + FLOAT_TOKENS <= tile->tokens; t += FLOAT_TOKENS)
                float_multiply(step.format, &patch, x + t * FLOAT_WORDS + word,
                               out + t * PANEL_ROWS, FLOAT_TOKENS);
            for (; t < tile->tokens; t++)
                float_multiply(step.format, &patch, x + t * FLOAT_WORDS + word,
                               out + t * PANEL_ROWS, 1);
        }
    }
}

static ALWAYS_INLINE void float_tile(const struct tile tile, const struct format *f)
{
    for (struct walk at = walk_start(&tile); walk_next(&at, &tile, f);) {
        struct float_step step = {f, at.header, at.step, NULL};
        const uint8_t *spill = f->coding == CODING_BF12 ? bf12_spill(at.header) : NULL;

        /* Two copies of the loop, so that the usual one knows that it has no spill. */
        if (spill) {
            prefetch(spill + BF12_SPILL_BYTES, BF12_SPILL_BYTES);
            step.spill = spill;
            float_step(&tile, step, (const void *)at.x, at.ahead);
        } else {
            float_step(&tile, step, (const void *)at.x, at.ahead);
        }
    }
}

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

#define DEFINE_FLOAT_TILE(name, id)                  \
    static void tile_##name(const struct tile *tile) \
    {                                                \
        float_tile(*tile, &formats[id]);             \
    }
#define FLOAT_KERNEL(name, id) [id] = {#name "/" ISA_NAME, FLOAT_OPERAND, tile_##name, float_peak},
