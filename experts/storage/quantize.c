#include "experts/storage/quantize.h"

#include <assert.h>
#include <math.h>

#include "base/half.h"

/* Partial results are kept by lane, so that the loops vectorize in the order written. */
enum { LANES = 4 };

#define LEAST_SCALE 0x1p-24F

static ALWAYS_INLINE float lesser(float a, float b)
{
    return a < b ? a : b;
}

static ALWAYS_INLINE float greater(float a, float b)
{
    return a > b ? a : b;
}

/* The integer from -offset to offset - 1 that is nearest to value. */
static ALWAYS_INLINE float nearest_level(float value, float offset)
{
    const float whole = 0x1.8p23F; /* floats of this size have no fraction */
    return lesser(greater(value, -offset), offset - 1) + whole - whole;
}

/* The weight of the largest magnitude, with its sign. */
static ALWAYS_INLINE float extreme_of(const float *x)
{
    float low[LANES] = {0}, high[LANES] = {0};

    for (size_t i = 0; i < STEP; i += LANES) {
#pragma omp simd
        for (size_t l = 0; l < LANES; l++) {
            low[l] = lesser(low[l], x[i + l]);
            high[l] = greater(high[l], x[i + l]);
        }
    }
    float lowest = lesser(lesser(low[0], low[1]), lesser(low[2], low[3]));
    float highest = greater(greater(high[0], high[1]), greater(high[2], high[3]));
    return copysignf(greater(highest, -lowest), highest + lowest);
}

struct fit {
    float scale;
    float explained; /* of the sum of squares; the rest is error */
};

/* Rounds x * inverse to levels, and finds the best scale for those by least squares. Each
 * error counts in proportion to its weight's magnitude: a plain fit shrinks the largest weights,
 * which matter the most, and cost one trained model a third more error than no fit at all. */
static ALWAYS_INLINE struct fit fit_scale(const float *x, float inverse, float offset)
{
    float xq[LANES] = {0}, qq[LANES] = {0};

    for (size_t i = 0; i < STEP; i += LANES) {
#pragma omp simd
        for (size_t l = 0; l < LANES; l++) {
            float q = nearest_level(x[i + l] * inverse, offset);
            float counted = fabsf(x[i + l]) * q;

            xq[l] += counted * x[i + l];
            qq[l] += counted * q;
        }
    }
    float product = (xq[0] + xq[2]) + (xq[1] + xq[3]);
    float scale = product / ((qq[0] + qq[2]) + (qq[1] + qq[3]));
    return (struct fit){scale, scale * product};
}

/* Among the subnormals, where rounding down would clip the weights, it rounds all but always up. */
static ALWAYS_INLINE float round_to_f16(float scale)
{
    if (fabsf(scale) < 0x1p-14F)
        scale += copysignf(0.49F * LEAST_SCALE, scale);
    return f16_to_f32(f32_to_f16(scale));
}

/* Tries the extreme weight at each of some levels below zero, where there is one more of them. */
static ALWAYS_INLINE float choose_scale(const float *x, float offset, const float *levels,
                                        size_t level_count)
{
    float extreme = extreme_of(x);
    struct fit best = {0};

    if (fabsf(extreme) < LEAST_SCALE)
        return extreme == 0 ? 0 : LEAST_SCALE;
    if (fabsf(extreme) > 0x1p24F)
        return INFINITY;
    for (size_t i = 0; i < level_count; i++) {
        struct fit fit = fit_scale(x, levels[i] / extreme, offset);
        best.scale = fit.explained > best.explained ? fit.scale : best.scale;
        best.explained = greater(fit.explained, best.explained);
    }
    return round_to_f16(best.scale);
}

float quantize(enum format_id format, const float *restrict floats, size_t count,
               struct quant_step *restrict steps)
{
    static const float q8_levels[] = {-127}, q4_levels[] = {-8, -7.4F, -8.6F};
    const float offset = (float)formats[format].offset;
    float largest = 0;

    assert(format == FORMAT_Q8_0 || format == FORMAT_Q4_0);
    for (size_t s = 0; s < count; s++) {
        const float *x = floats + s * STEP;
        float scale = format == FORMAT_Q8_0
                          ? choose_scale(x, offset, q8_levels, COUNT_OF(q8_levels))
                          : choose_scale(x, offset, q4_levels, COUNT_OF(q4_levels));

        steps[s] = (struct quant_step){.scale = scale, .subscale = {1, 1}, .submin = 1};
        largest = greater(largest, fabsf(scale));
    }
    for (size_t s = 0; s < count; s++) {
        float inverse = steps[s].scale != 0 ? 1 / steps[s].scale : 0;
#pragma omp simd
        for (size_t i = 0; i < STEP; i++)
            steps[s].codes[i] =
                (uint8_t)(int)(nearest_level(floats[s * STEP + i] * inverse, offset) + offset);
    }
    return largest;
}
