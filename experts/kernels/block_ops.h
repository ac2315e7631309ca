/* block_ops.h - struct block_ops as plain loops, which each instruction set's file vectorizes. */
#pragma once

#include "base/exp.h"
#include "experts/kernels/kernel.h"
#include "router/plan.h"

/* The standard normal distribution function, within 4e-7: Abramowitz and Stegun, formula
 * 26.2.17. */
static ALWAYS_INLINE float normal_cdf(float x)
{
    float t = 1 / multiply_add(fabsf(x), 0.2316419F, 1);
    float series = multiply_add(t, 1.330274429F, -1.821255978F);

    series = multiply_add(series, t, 1.781477937F);
    series = multiply_add(series, t, -0.356563782F);
    series = multiply_add(series, t, 0.319381530F);
    float tail = series * t * 0.3989422804F * exp_f32(-0.5F * x * x);
    return x < 0 ? tail : 1 - tail;
}

/* The value of an activation function at x. */
static ALWAYS_INLINE float apply(enum moed_function function, float beta, float x)
{
    switch (function) {
    case MOED_SWISH:
        return x / (1 + exp_f32(-beta * x));
    case MOED_GELU:
        return x * normal_cdf(x);
    case MOED_GELU_TANH: /* (1 + tanh z) / 2 is the sigmoid of 2z */
        return x / (1 + exp_f32(-1.5957691216F * x * multiply_add(0.044715F * x, x, 1)));
    case MOED_RELU:
        return at_least(x, 0);
    case MOED_RELU_SQUARED:
        return at_least(x, 0) * at_least(x, 0);
    case MOED_SIGMOID:
        return sigmoid_f32(x);
    case MOED_IDENTITY:
        break;
    }
    return x;
}

/* Replaces up with the hidden values, as moed.h defines them. function is a constant, so that the
 * loops vectorize. */
static ALWAYS_INLINE void activate_with(enum moed_function function, struct moed_activation a,
                                        const float *gate, float *up, size_t values)
{
    const float limit = a.limit > 0 ? a.limit : INFINITY;
    const float before = a.limits_after ? INFINITY : limit;
    const float after = a.limits_after ? limit : INFINITY;

    if (!gate) {
#pragma omp simd
        for (size_t i = 0; i < values; i++)
            up[i] = apply(function, a.beta, up[i]);
        return;
    }
#pragma omp simd
    for (size_t i = 0; i < values; i++)
        up[i] = at_most(apply(function, a.beta, at_most(gate[i], before)), after) *
                (at_least(at_most(up[i], limit), -limit) + a.up_offset);
}

/* cap * tanh(x / cap), or x if cap is 0. Near 0, where the exponential's form would lose digits, it
 * takes tanh's series. */
static ALWAYS_INLINE float soft_cap(float x, float cap)
{
    float t = x * (cap > 0 ? 1 / cap : 0), square = t * t;
    float series = multiply_add(square, 62.0F / 2835, -17.0F / 315);

    series = multiply_add(series, square, 2.0F / 15);
    series = multiply_add(series, square, -1.0F / 3);
    series = multiply_add(series, square, 1);
    return fabsf(t) < 0.3F ? x * series : cap * (1 - 2 / (1 + exp_f32(2 * t)));
}

/* Replaces up with the hidden values of a gated Swish that has soft caps: soft_cap(gate) *
 * sigmoid(beta * gate) * (soft_cap(up) + up_offset). */
static void activate_soft_capped(struct moed_activation a, const float *gate, float *up,
                                 size_t values)
{
#pragma omp simd
    for (size_t i = 0; i < values; i++)
        up[i] = soft_cap(gate[i], a.gate_soft_cap) * sigmoid_f32(a.beta * gate[i]) *
                (soft_cap(up[i], a.up_soft_cap) + a.up_offset);
}

/* Replaces count blocks of STEP floats in up with the hidden values that moed.h defines, with any
 * limit or soft caps. gate is NULL for an ungated expert, which gets only the function. */
static void activate(const struct moed_activation *activation, const float *gate, float *up,
                     size_t count)
{
#define CASE(function)                                               \
    case function:                                                   \
        activate_with(function, *activation, gate, up, count *STEP); \
        break

    if (gate && (activation->gate_soft_cap > 0 || activation->up_soft_cap > 0)) {
        activate_soft_capped(*activation, gate, up, count * STEP);
        return;
    }
    switch (activation->function) {
        CASE(MOED_SWISH);
        CASE(MOED_GELU);
        CASE(MOED_GELU_TANH);
        CASE(MOED_RELU);
        CASE(MOED_RELU_SQUARED);
        CASE(MOED_SIGMOID);
        CASE(MOED_IDENTITY);
    }
#undef CASE
}

/* Blocks are encoded 16 at a time, in three passes, so that the CPU can overlap one block's long
 * chain of dependent instructions with the next one's. */
enum { ENCODED_AT_ONCE = 16, HALF_STEP = STEP / 2 };

/* The largest magnitude among a block's values, with the first 16 multiplied by first_half_factor.
 * They are compared as integers, which ranks NaN highest, so that a NaN reaches the scale and then
 * the result. It is at least 2^-118, even for a block of zeros. */
static ALWAYS_INLINE float largest_magnitude(const float *values, float first_half_factor)
{
    int32_t largest = 0;

    for (size_t i = 0; i < HALF_STEP; i++) {
        int32_t first = (int32_t)f32_to_bits(fabsf(values[i]) * first_half_factor);
        int32_t second = (int32_t)f32_to_bits(fabsf(values[i + HALF_STEP]));
        int32_t larger = first > second ? first : second;
        largest = larger > largest ? larger : largest;
    }
    return at_least(f32_from_bits((uint32_t)largest), 0x1p-118F); /* so that 127 / it is finite */
}

/* The least value that code 127 must stand for, so that the codes keep within BOUNDED_SUM. Rounding
 * may add a half to each of the 8 codes in a sum. */
static ALWAYS_INLINE float least_bounded_top(const float *values)
{
    float largest = 0;

    UNROLL
    for (size_t first = 0; first < STEP; first += HALF_STEP) {
        float sums[4] = {0};

        UNROLL
        for (size_t q = 0; q < HALF_STEP / 4; q++)
            for (size_t i = 0; i < 4; i++)
                sums[i] += fabsf(values[first + 4 * q + i]) * (127.0F / (BOUNDED_SUM - 4));
        largest = at_least(largest, at_least(sums[0] + sums[1], sums[2] + sums[3]));
    }
    return largest;
}

/* Two small sums are computed in one pass, as low + 65536 * high. */
struct two_sums {
    int32_t low, high;
};

/* Recovers both sums from low + 65536 * high. */
static ALWAYS_INLINE struct two_sums separate(int32_t both)
{
    return (struct two_sums){(int16_t)both, (both - (int16_t)both) / 65536};
}

/* -8 times each sum, packed as the low and the high 16 bits of one word. */
static ALWAYS_INLINE int32_t narrow_correction(struct two_sums sums)
{
    return (int32_t)((uint16_t)(-8 * sums.low) | (uint32_t)(-8 * sums.high) << 16);
}

/* Sets the corrections of a narrow or bounded block, and returns the sum of its codes. */
static ALWAYS_INLINE int32_t correct_narrow(const int32_t *restrict codes,
                                            struct i8_block *restrict block)
{
    int32_t first = 0, second = 0;

    for (size_t i = 0; i < HALF_STEP; i++) {
        static const int32_t places[HALF_STEP] = {1, 1, 65536, 65536, 1, 1, 65536, 65536,
                                                  1, 1, 65536, 65536, 1, 1, 65536, 65536};
        first += codes[i] * places[i];
        second += codes[i + HALF_STEP] * places[i];
    }
    struct two_sums whole = separate(first + second);
    block->correction = narrow_correction(whole);
    block->first_correction = narrow_correction(separate(first));
    return whole.low + whole.high;
}

/* Sets the corrections of an OPERAND_I8 or OPERAND_I8_PAIRED block, and returns the sum of its
 * codes. */
static ALWAYS_INLINE int32_t correct_wide(const int32_t *restrict codes, bool paired,
                                          struct i8_block *restrict block)
{
    int32_t both = 0, crossed = 0;

    for (size_t i = 0; i < HALF_STEP; i++)
        both += codes[i] * 65537 + codes[i + HALF_STEP];
    struct two_sums sums = separate(both); /* of all, and of the first half */

    /* x86/zen4.c pairs code i, its xa, with code i + 8, its xb. It needs the sum of xa xb taken
     * off, and an offset of 128 that multiplies xb. The second half meets weights with an offset
     * of 8. */
    for (size_t i = 0; paired && i < HALF_STEP / 2; i++)
        crossed += (codes[i] + 128) * codes[i + HALF_STEP / 2];

    if (paired) {
        block->correction = -8 * sums.low;
        block->paired_correction = -8 * (sums.low - sums.high) - crossed;
    } else {
        block->correction = -128 * sums.low;
        block->first_correction = -128 * sums.high;
    }
    return sums.low;
}

/* Replaces the corrections of an OPERAND_I8 block by the totals of its two halves. A total is the
 * block's scale times the sum of 16 codes. */
static ALWAYS_INLINE void total_halves(struct i8_block *block)
{
    int32_t first = block->first_correction / -128, second = block->correction / -128 - first;

    block->first_total = block->scale * (float)first;
    block->second_total = block->scale * (float)second;
}

/* Fills a block from its codes and its scale: the codes as bytes, the scale, the total, and the
 * corrections that the operand needs. */
static ALWAYS_INLINE void finish_block(enum operand operand, const int32_t *restrict codes,
                                       float scale, struct i8_block *restrict block)
{
    int32_t sum = operand == OPERAND_I8_NARROW || operand == OPERAND_I8_BOUNDED
                      ? correct_narrow(codes, block)
                      : correct_wide(codes, operand == OPERAND_I8_PAIRED, block);

    for (size_t i = 0; i < STEP; i++)
        block->codes[i] = (int8_t)codes[i];
    block->scale = scale;
    block->total = scale * (float)sum;
}

/* Rounds count blocks of floats, at most ENCODED_AT_ONCE, to 8 bits. Each gets its own scale, and
 * the totals and corrections that the operand needs. */
static ALWAYS_INLINE void encode_i8(enum operand operand, const float *values, size_t count,
                                    struct i8_block *blocks)
{
    float first_half_factor = operand == OPERAND_I8_PAIRED ? 127.0F / PAIRED_REACH : 1;
    float tops[ENCODED_AT_ONCE];
    int32_t codes[ENCODED_AT_ONCE][STEP];

    for (size_t b = 0; b < count; b++)
        tops[b] = largest_magnitude(values + b * STEP, first_half_factor);
    for (size_t b = 0; operand == OPERAND_I8_BOUNDED && b < count; b++)
        tops[b] = at_least(tops[b], least_bounded_top(values + b * STEP));
    for (size_t b = 0; b < count; b++) {
        float inverse = 127 / tops[b];
        for (size_t i = 0; i < STEP; i++) {
            uint32_t rounded = f32_to_bits(multiply_add(values[b * STEP + i], inverse, ROUNDER));
            codes[b][i] = (int32_t)(rounded << 24) >> 24;
        }
    }
    for (size_t b = 0; b < count; b++)
        finish_block(operand, codes[b], tops[b] * (1.0F / 127), &blocks[b]);
    for (size_t b = 0; operand == OPERAND_I8_HALVES && b < count; b++)
        total_halves(&blocks[b]);
}

/* Converts count blocks of STEP floats to an operand: a plain copy, bf16, or struct i8_block. */
static void encode(enum operand operand, const float *values, size_t count, void *blocks)
{
    if (operand == OPERAND_F32) {
        memcpy(blocks, values, count * operand_bytes(OPERAND_F32));
    } else if (operand == OPERAND_BF16) {
#pragma omp simd
        for (size_t i = 0; i < count * STEP; i++)
            ((uint16_t *)blocks)[i] = f32_to_bf16(values[i]);
    } else {
        for (size_t b = 0; b < count; b += ENCODED_AT_ONCE)
            encode_i8(operand, values + b * STEP, min_size(count - b, ENCODED_AT_ONCE),
                      (struct i8_block *)blocks + b);
    }
}

/* Adds one expert's outputs, [panels][count][PANEL_ROWS], to the totals of the tokens that its
 * pairs name, [token][panels][PANEL_ROWS]. If weighted, each is multiplied by its pair's weight. */
static void merge(float *totals, const float *outputs, size_t panels, const struct pair *pairs,
                  size_t count, bool weighted)
{
    for (size_t t = 0; t < count; t++) {
        float *total = totals + pairs[t].token * panels * PANEL_ROWS;
        const float *next = totals + pairs[min_size(t + 1, count - 1)].token * panels * PANEL_ROWS;
        float weight = weighted ? pairs[t].weight : 1;

        for (size_t p = 0; p < panels; p++, total += PANEL_ROWS, next += PANEL_ROWS) {
            const float *output = outputs + (p * count + t) * PANEL_ROWS;
            __builtin_prefetch(next);
            __builtin_prefetch(next + PANEL_ROWS / 2);
#pragma omp simd
            for (size_t i = 0; i < PANEL_ROWS; i++)
                total[i] = multiply_add(output[i], weight, total[i]);
        }
    }
}

/* Has its top bit set if value is NaN or infinite: only an exponent of all ones carries that
 * far. */
static ALWAYS_INLINE uint32_t exponent_carry(float value)
{
    return (f32_to_bits(value) & 0x7f800000) + 0x00800000;
}

/* Copies count floats, finite or not, and returns whether all are finite. The source is in runs of
 * PANEL_ROWS floats that begin from_pitch floats apart, and `to` is contiguous. If `to` is NULL, it
 * only checks. */
static bool copy_finite(float *to, const float *from, size_t count, size_t from_pitch)
{
    uint32_t carries[PANEL_ROWS] = {0}, any = 0;
    size_t done = 0;

    for (; done + PANEL_ROWS <= count; done += PANEL_ROWS, from += from_pitch) {
#pragma omp simd
        for (size_t i = 0; i < PANEL_ROWS; i++)
            carries[i] |= exponent_carry(from[i]);
        if (!to)
            continue;
#pragma omp simd
        for (size_t i = 0; i < PANEL_ROWS; i++)
            to[done + i] = from[i];
    }
    for (size_t i = 0; done + i < count; i++) {
        any |= exponent_carry(from[i]);
        if (to)
            to[done + i] = from[i];
    }
    for (size_t i = 0; i < PANEL_ROWS; i++)
        any |= carries[i];
    return any >> 31 == 0;
}

static const struct block_ops block_ops = {activate, encode, merge, copy_finite};
