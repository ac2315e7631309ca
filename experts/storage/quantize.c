#include "experts/storage/quantize.h"

#include <assert.h>
#include <math.h>

#include "base/half.h"

enum { CHAINS = 4 }; /* of a sum or a maximum, so that no operation waits for the last */

#define LEAST_SCALE 0x1p-24F
#define WHOLE       0x1.8p23F /* floats of this size have no fraction */

static ALWAYS_INLINE float lesser(float a, float b)
{
    return a < b ? a : b;
}

static ALWAYS_INLINE float greater(float a, float b)
{
    return a > b ? a : b;
}

/* WHOLE plus the integer from -offset to offset - 1 that is nearest to value, whose magnitude is
 * known to be reach at the most. */
static ALWAYS_INLINE float nearest_level(float value, float reach, float offset)
{
    if (reach > offset + 0.49F)
        value = greater(value, -offset);
    if (reach > offset - 0.51F)
        value = lesser(value, offset - 1);
    return value + WHOLE;
}

/* A row's weight of the largest magnitude, with its sign. */
static ALWAYS_INLINE float extreme_of(const struct step *x, size_t r)
{
    float low[CHAINS] = {0}, high[CHAINS] = {0};

    EACH (i, STEP) {
        low[i % CHAINS] = lesser(low[i % CHAINS], x->floats[i][r]);
        high[i % CHAINS] = greater(high[i % CHAINS], x->floats[i][r]);
    }
    float lowest = lesser(lesser(low[0], low[1]), lesser(low[2], low[3]));
    float highest = greater(greater(high[0], high[1]), greater(high[2], high[3]));
    return copysignf(greater(highest, -lowest), highest + lowest);
}

struct fit {
    float scale;
    float explained; /* of the sum of squares; the rest is error */
};

/* Rounds a row so that its extreme is at -reach, on the side that has one more level. Then finds
 * the best scale for those levels by least squares, and keeps the better of that fit and best.
 *
 * Each error counts in proportion to its weight's magnitude: a plain fit shrinks the largest
 * weights, which matter the most, and cost one trained model a third more error than no fit. */
static ALWAYS_INLINE struct fit try_fit(const struct step *x, size_t r, float extreme, float reach,
                                        float offset, struct fit best)
{
    float inverse = -reach / extreme, xq[CHAINS] = {0}, qq[CHAINS] = {0};

    EACH (i, STEP) {
        float weight = x->floats[i][r], q = nearest_level(weight * inverse, reach, offset) - WHOLE;
        float counted = fabsf(weight) * q;

        xq[i % CHAINS] += counted * weight;
        qq[i % CHAINS] += counted * q;
    }
    float product = (xq[0] + xq[2]) + (xq[1] + xq[3]);
    float scale = product / ((qq[0] + qq[2]) + (qq[1] + qq[3])), explained = scale * product;
    return (struct fit){explained > best.explained ? scale : best.scale,
                        greater(explained, best.explained)};
}

/* Among the subnormals, where rounding down would clip the weights, it rounds all but always up. */
static ALWAYS_INLINE float round_to_f16(float scale)
{
    scale += fabsf(scale) < 0x1p-14F ? copysignf(0.49F * LEAST_SCALE, scale) : 0;
    return f16_to_f32(f32_to_f16(scale));
}

static ALWAYS_INLINE float choose_scale(enum format_id format, const struct step *x, size_t r)
{
    const float offset = (float)formats[format].offset, extreme = extreme_of(x, r);
    struct fit best =
        try_fit(x, r, extreme, format == FORMAT_Q8_0 ? 127 : 8, offset, (struct fit){0});

    if (format == FORMAT_Q4_0) {
        best = try_fit(x, r, extreme, 7.4F, offset, best);
        best = try_fit(x, r, extreme, 8.6F, offset, best);
    }
    float scale = fabsf(extreme) > 0x1p24F ? INFINITY : round_to_f16(best.scale);
    return fabsf(extreme) >= LEAST_SCALE ? scale : extreme != 0 ? LEAST_SCALE : 0;
}

static ALWAYS_INLINE void quantize_rows(enum format_id format, const struct step *x,
                                        struct step *step)
{
    const float offset = (float)formats[format].offset;

    EACH_ROW (r)
        step->scale[r] = choose_scale(format, x, r);
    EACH_ROW (r) {
        float inverse = step->scale[r] != 0 ? 1 / step->scale[r] : 0;

        EACH (q, QUADS) {
            uint32_t quad = 0;
            EACH (i, 4) {
                float level = nearest_level(x->floats[4 * q + i][r] * inverse, INFINITY, offset);
                quad += (f32_to_bits(level) - f32_to_bits(WHOLE - offset)) << 8 * i;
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
        quantize_rows(FORMAT_Q8_0, floats, step);
    else
        quantize_rows(FORMAT_Q4_0, floats, step);
    for (size_t r = 0; r < PANEL_ROWS; r++) {
        uint32_t magnitude = f32_to_bits(fabsf(step->scale[r]));
        largest = magnitude > largest ? magnitude : largest;
    }
    return f32_from_bits(largest);
}
