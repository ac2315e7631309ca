/* exp.h - the exponential and the sigmoid, free of calls and branches so that loops vectorize. */
#pragma once

#include <math.h>

#include "base/compiler.h"
#include "base/half.h"

/* a * b + c, fused in files that are compiled for a CPU that can. */
static ALWAYS_INLINE float multiply_add(float a, float b, float c)
{
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* at_most and at_least clamp a value. They pass a NaN through, where fminf and fmaxf would drop
 * it. */
static ALWAYS_INLINE float at_most(float value, float limit)
{
    return limit < value ? limit : value;
}

static ALWAYS_INLINE float at_least(float value, float limit)
{
    return limit > value ? limit : value;
}

/* Adding this to a float below 2^22 leaves the nearest integer in the low bits of the sum. */
#define ROUNDER 0x1.8p23F

/* exp_f32 clamps its argument to these. They are variables in exp.c because GCC compiles a clamp
 * between constants to three times as many instructions. */
extern const float exp_lowest, exp_highest;

/* e^x, with a relative error below 3e-7. It is 0 below about -87.7, and infinite above about
 * 88.4. */
static ALWAYS_INLINE float exp_f32(float x)
{
    /* x = n ln 2 + r. ln 2 is split into two terms, so that n times the first is exact. */
    x = at_least(at_most(x, exp_highest), exp_lowest);
    float rounded = multiply_add(x, 1.44269504F, ROUNDER), n = rounded - ROUNDER;
    float r = multiply_add(n, -0x1.7f7d1cp-20F, multiply_add(n, -0x1.62e4p-1F, x));

    float series = multiply_add(r, 1.0F / 720, 1.0F / 120);
    series = multiply_add(series, r, 1.0F / 24);
    series = multiply_add(series, r, 1.0F / 6);
    series = multiply_add(series, r, 0.5F);
    series = multiply_add(series, r, 1);
    series = multiply_add(series, r, 1);
    return series * f32_from_bits((f32_to_bits(rounded) + 127) << 23);
}

static ALWAYS_INLINE float sigmoid_f32(float x)
{
    return 1 / (1 + exp_f32(-x));
}
