#include "experts/storage/quantize.h"

#include <assert.h>
#include <math.h>

#include "base/exp.h"

enum {
    CHAINS = 4, /* independent partial sums or maxima, to hide the latency of each operation */
    MOST_TRIES = 3,
};

#define LEAST_SCALE 0x1p-24F

/* Rounds value to the nearest integer from -offset to offset - 1, and returns that plus ROUNDER.
 * |value| is known to be at most reach, so a clamp that cannot matter is left out. Floats near
 * ROUNDER are ordered as their bits are, so the clamps compare integers. */
static ALWAYS_INLINE float nearest_level(float value, float reach, float offset)
{
    const int32_t lowest = (int32_t)f32_to_bits(ROUNDER - offset);
    const int32_t highest = (int32_t)f32_to_bits(ROUNDER + offset - 1);
    int32_t level = (int32_t)f32_to_bits(value + ROUNDER);

    if (reach > offset + 0.49F)
        level = level > lowest ? level : lowest;
    if (reach > offset - 0.51F)
        level = level < highest ? level : highest;
    return f32_from_bits((uint32_t)level);
}

/* A row's weight of the largest magnitude, with its sign. */
static ALWAYS_INLINE float extreme_of(const struct step *x, size_t r)
{
    float low[CHAINS] = {0}, high[CHAINS] = {0};

    EACH (i, STEP) {
        low[i % CHAINS] = at_most(x->floats[i][r], low[i % CHAINS]);
        high[i % CHAINS] = at_least(x->floats[i][r], high[i % CHAINS]);
    }
    float lowest = at_most(at_most(low[3], low[2]), at_most(low[1], low[0]));
    float highest = at_least(at_least(high[3], high[2]), at_least(high[1], high[0]));
    return copysignf(at_least(-lowest, highest), highest + lowest);
}

/* The scales to try. Each puts the row's extreme weight at level -reach, on the negative side
 * because that side has one more level. */
struct tries {
    unsigned count;
    float reach[MOST_TRIES];
};

/* For each try and row, the sums of weight * level and of level * level that least squares needs.
 * Each term is multiplied by its weight's magnitude. A plain fit shrinks the largest weights, which
 * matter the most, and gave one trained model a third more error than no fit at all. */
struct sums {
    float xq[MOST_TRIES][CHAINS][PANEL_ROWS], qq[MOST_TRIES][CHAINS][PANEL_ROWS];
};

/* Rounds every row once for each try, and fills sums from the resulting levels. */
static ALWAYS_INLINE void add_up(const struct step *x, const float *extremes, struct tries tries,
                                 float offset, struct sums *sums)
{
    float inverses[MOST_TRIES][PANEL_ROWS];

    EACH_ROW (r)
        EACH (t, tries.count)
            inverses[t][r] = -tries.reach[t] / extremes[r];
    for (size_t chain = 0; chain < CHAINS; chain++) {
        EACH_ROW (r) {
            EACH (t, tries.count) {
                float xq = -0.0F, qq = -0.0F; /* adding to these takes no instruction */

                EACH (i, STEP / CHAINS) {
                    float weight = x->floats[i * CHAINS + chain][r];
                    float q =
                        nearest_level(weight * inverses[t][r], tries.reach[t], offset) - ROUNDER;
                    float counted = fabsf(weight) * q;

                    xq += counted * weight;
                    qq += counted * q;
                }
                sums->xq[t][chain][r] = xq;
                sums->qq[t][chain][r] = qq;
            }
        }
    }
}

/* Adds up row r's four partial sums. */
static ALWAYS_INLINE float total(float chains[CHAINS][PANEL_ROWS], size_t r)
{
    return (chains[0][r] + chains[2][r]) + (chains[1][r] + chains[3][r]);
}

/* Fits a scale to each try's levels by least squares, and returns the one that leaves row r the
 * least error. */
static ALWAYS_INLINE float best_scale(struct sums *sums, unsigned tries, size_t r)
{
    float best = 0, most = 0;

    EACH (t, tries) {
        float product = total(sums->xq[t], r), scale = product / total(sums->qq[t], r);

        best = scale * product > most ? scale : best;
        most = at_least(most, scale * product);
    }
    return best;
}

/* Rounds a scale to an f16. A subnormal scale is rounded away from zero, since rounding it down
 * would clip the weights. */
static ALWAYS_INLINE float round_to_f16(float scale)
{
    scale += fabsf(scale) < 0x1p-14F ? copysignf(0.49F * LEAST_SCALE, scale) : 0;
    return f16_to_f32(f32_to_f16(scale));
}

/* Chooses each row's f16 scale, as the best of the tries once each is fitted by least squares. It
 * is 0 for a row of zeros, LEAST_SCALE for a row whose weights are smaller than that, and infinite
 * for a row that no f16 scale can reach. */
static ALWAYS_INLINE void choose_scales(const struct step *x, struct tries tries, float offset,
                                        float *scales)
{
    float extremes[PANEL_ROWS];
    struct sums sums;

    EACH_ROW (r)
        extremes[r] = extreme_of(x, r);
    add_up(x, extremes, tries, offset, &sums);
    EACH_ROW (r) {
        float size = fabsf(extremes[r]), scale = round_to_f16(best_scale(&sums, tries.count, r));

        scale = size > 0x1p24F ? INFINITY : scale;
        scales[r] = size >= LEAST_SCALE ? scale : size != 0 ? LEAST_SCALE : 0;
    }
}

/* Chooses each row's scale, and rounds the row's weights to codes. The step gets the scales, and a
 * byte for each code, which includes the format's offset. */
static ALWAYS_INLINE void quantize_rows(enum format_id format, struct tries tries,
                                        const struct step *x, struct step *step)
{
    const float offset = (float)formats[format].offset;

    choose_scales(x, tries, offset, step->scale);
    EACH_ROW (r) {
        float inverse = step->scale[r] != 0 ? 1 / step->scale[r] : 0;

        EACH (q, QUADS) {
            uint32_t quad = -f32_to_bits(ROUNDER - offset) *
                            0x01010101; /* cancels ROUNDER's bits, modulo 2^32 */
            EACH (i, 4) {
                float level = nearest_level(x->floats[4 * q + i][r] * inverse, INFINITY, offset);
                quad += f32_to_bits(level) << 8 * i;
            }
            step->words[q][r] = quad;
        }
    }
}

PER_CPU float quantize(enum format_id format, const struct step *restrict floats,
                       struct step *restrict step)
{
    uint32_t largest = 0; /* magnitudes rank as their bits do */

    assert(format == FORMAT_Q8_0 || format == FORMAT_Q4_0);
    if (format == FORMAT_Q8_0)
        quantize_rows(FORMAT_Q8_0, (struct tries){1, {127}}, floats, step);
    else
        quantize_rows(FORMAT_Q4_0, (struct tries){3, {8, 7.4F, 8.6F}}, floats, step);
    for (size_t r = 0; r < PANEL_ROWS; r++) {
        uint32_t magnitude = f32_to_bits(fabsf(step->scale[r]));
        largest = magnitude > largest ? magnitude : largest;
    }
    return f32_from_bits(largest);
}
