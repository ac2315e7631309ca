/* tile_float.h - the tile loop for floating-point weights.
 *
 * It walks a step by 32-bit words of input: one f32, or a pair of bf16. The including file gives
 *
 *     FLOAT_OPERAND, FLOAT_SUMS                  the input type; the registers there are for sums
 *     float_weights(format, step, word, v)       the weights that meet that word
 *     float_dot(sums, weights, x)
 *     vector_fma(a, b, c)
 */
#pragma once

#include "experts/kernels/vector.h"

enum { FLOAT_WORDS = FLOAT_OPERAND == OPERAND_F32 ? STEP : STEP / 2, WORDS_UNROLLED = 4 };

static ALWAYS_INLINE void float_step(vf32 sums[][PANEL_VECTORS], const struct format *f,
                                     const uint8_t *step, const uint8_t *x, const uint8_t **ahead,
                                     size_t ahead_stride, size_t tokens, size_t first,
                                     size_t vectors)
{
    size_t lines = format_step_bytes(f) / CACHE_LINE / (FLOAT_WORDS / WORDS_UNROLLED);

#pragma GCC unroll 1
    for (size_t base = 0; base < FLOAT_WORDS; base += WORDS_UNROLLED) {
        prefetch_lines(ahead, ahead_stride, lines);
        UNROLL
        for (size_t word = 0; word < WORDS_UNROLLED; word++) {
            vu32 weights[PANEL_VECTORS];
            UNROLL
            for (size_t v = 0; v < vectors; v++)
                weights[v] = float_weights(f, step, word, first + v);
            UNROLL
            for (size_t t = 0; t < tokens; t++) {
                vu32 input = splat_word(x + (t * FLOAT_WORDS + base + word) * 4);
                UNROLL
                for (size_t v = 0; v < vectors; v++)
                    sums[t][v] = float_dot(sums[t][v], weights[v], input);
            }
        }
        step += lines * CACHE_LINE;
    }
}

/* A format with scales is summed a group at a time, and any other in a single run. */
static ALWAYS_INLINE void float_strip(const struct tile *tile, const struct format *f,
                                      size_t tokens, size_t first, size_t vectors)
{
    const uint8_t *weights = tile->weights, *x = tile->x, *ahead = tile->ahead;
    float *out = tile->sums + first * LANES;

    for (size_t left = tile->steps; left > 0;) {
        size_t run = f->scale ? min_size(tile->group_steps, left) : left;
        const uint8_t *header = weights;
        vf32 sums[MOST_TOKENS][PANEL_VECTORS];

        UNROLL
        for (size_t i = 0; i < tokens * vectors; i++) {
            size_t t = i / vectors, v = i % vectors;
            sums[t][v] = f->scale ? (vf32){0} : load_floats(out + t * PANEL_ROWS + v * LANES);
        }
        weights += format_header_bytes(f);
        for (left -= run; run > 0; run--, weights += format_step_bytes(f), x += tile->x_stride)
            float_step(sums, f, weights, x, &ahead, tile->ahead_stride, tokens, first, vectors);
        UNROLL
        for (size_t i = 0; i < tokens * vectors; i++) {
            size_t t = i / vectors, v = i % vectors;
            float *to = out + t * PANEL_ROWS + v * LANES;
            if (f->scale) {
                vf32 scales = load_floats(plane_at(header, 4, 0, first + v));
                sums[t][v] = vector_fma(sums[t][v] * E4M3_FACTOR, scales, load_floats(to));
            }
            store_floats(to, sums[t][v]);
        }
    }
}

static double float_peak(size_t rounds)
{
    vf32 sums[FLOAT_SUMS] = {0};
    vu32 input = {0};

    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < FLOAT_SUMS; i++) {
            sums[i] = float_dot(sums[i], input, input);
            OPAQUE(sums[i]);
        }
    }
    return 2.0 * (double)rounds * FLOAT_SUMS * LANES * STEP / FLOAT_WORDS;
}

#define DEFINE_FLOAT_TILE(name, id) DEFINE_TILE(name, id, float_strip, FLOAT_SUMS)
#define FLOAT_KERNEL(name, id) \
    [id] = {#name "/" ISA_NAME, FLOAT_OPERAND, FLOAT_SUMS / 2, tile_##name, float_peak},
