/* tile_int.h - the tile loop for integer and 4-bit weights, on 8-bit dot products.
 *
 * A step's dot products are exact; they are then scaled and added to the f32 sums, which stay in
 * memory so that the registers can hold more tokens. The including file gives
 *
 *     INT_SUMS                              the registers there are for dot products
 *     int_start(codes, correction)          a dot product, which
 *     int_dot(codes, dots, weights, x)      takes a quad of unsigned weights and one of x, until
 *     int_finish(codes, dots, correction)   gives the sum of (weight - codes.offset) * x
 *     lookup(table, nibbles)                replaces each byte by one of 16
 *     widen_f16(halves), widen_i8(from), vector_fma(a, b, c)
 *
 * correction is -codes.offset * the sum of x, for whichever of start and finish has use for it.
 */
#pragma once

#include "experts/kernels/vector.h"

/* Twice each E2M1 value, plus E2M1_OFFSET. */
enum { E2M1_OFFSET = 16 };
static const uint8_t e2m1_codes[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                       16, 15, 14, 13, 12, 10, 8,  4};

static ALWAYS_INLINE struct codes codes_of(const struct format *f)
{
    if (f->coding == CODING_E2M1)
        return (struct codes){.bits = 5, .offset = E2M1_OFFSET};
    return (struct codes){.bits = f->bits, .offset = f->offset};
}

static ALWAYS_INLINE vu32 load_quad(const struct format *f, const uint8_t *planes, size_t quad,
                                    size_t v)
{
    if (f->bits == 8)
        return load_words(plane_at(planes, 4, quad, v));

    vu32 nibbles = load_words(plane_at(planes, 4, quad / 2, v)) >> quad % 2 * 4 & 0x0f0f0f0f;
    if (f->bits == 4)
        return f->coding == CODING_E2M1 ? lookup(e2m1_codes, nibbles) : nibbles;

    size_t bit = quad * (f->bits - 4), shift = bit % 8;
    vu32 upper = load_words(plane_at(planes, 4, 4 + bit / 8, v));
    upper = shift < 4 ? upper << (4 - shift) : upper >> (shift - 4);
    return nibbles | (upper & (f->bits == 5 ? 0x10101010 : 0x30303030));
}

static ALWAYS_INLINE vf32 load_scale(const struct format *f, const uint8_t *header, size_t v)
{
    if (f->scale == SCALE_F32)
        return load_floats(plane_at(header, 4, 0, v));
    if (f->scale == SCALE_E8M0) /* halved, as the codes are doubled */
        return (vf32)(((vu32)widen_i8(plane_at(header, 1, 0, v)) & 0xff) << 23) * 0.5F;

    vhalves halves = load_halves(plane_at(header, 2, 0, v));
    if (f->scale == SCALE_F16)
        return widen_f16(halves);
    return (vf32)(__builtin_convertvector(halves, vu32) << 16);
}

static ALWAYS_INLINE vf32 load_subscale(const uint8_t *step, size_t plane, size_t v)
{
    return __builtin_convertvector(widen_i8(plane_at(step, 1, plane, v)), vf32);
}

static ALWAYS_INLINE vf32 load_min(const struct format *f, const uint8_t *header,
                                   const uint8_t *step, size_t v)
{
    vf32 min = widen_f16(load_halves(plane_at(header + format_scale_bytes(f), 2, 0, v)));

    if (f->min == MIN_IN_SCALES)
        return min * load_scale(f, header, v);
    return f->subscales ? min * load_subscale(step, 1, v) : min;
}

/* A format with two subscales takes a step in two parts. */
static ALWAYS_INLINE size_t step_parts(const struct format *f)
{
    return f->subscales == 2 ? 2 : 1;
}

static ALWAYS_INLINE vi32 load_correction(const struct format *f, const struct i8_block *x,
                                          size_t part)
{
    vi32 whole = (vi32)splat_word(&x->negated_sum), first = (vi32)splat_word(&x->negated_first);
    vi32 negated = step_parts(f) == 1 ? whole : part == 0 ? first : whole - first;
    return negated * (int32_t)codes_of(f).offset;
}

/* Where the work is in a panel, and which vectors of its width. */
struct int_cursor {
    const uint8_t *header, *step, *ahead;
    size_t ahead_stride, first, vectors;
};

static ALWAYS_INLINE void int_multiply(vi32 dots[][PANEL_VECTORS], const struct format *f,
                                       struct int_cursor *at, const struct i8_block *x,
                                       size_t tokens, size_t part)
{
    const uint8_t *planes = at->step + format_subscale_bytes(f);
    size_t quads = STEP / 4 / step_parts(f);

    UNROLL
    for (size_t i = 0; i < tokens * at->vectors; i++) {
        size_t t = i / at->vectors, v = i % at->vectors;
        dots[t][v] = int_start(codes_of(f), load_correction(f, &x[t], part));
    }
    UNROLL
    for (size_t quad = part * quads; quad < (part + 1) * quads; quad++) {
        vu32 weights[PANEL_VECTORS];

        prefetch_lines(&at->ahead, at->ahead_stride, quad < f->bits ? 2 : 0);
        UNROLL
        for (size_t v = 0; v < at->vectors; v++)
            weights[v] = load_quad(f, planes, quad, at->first + v);
        UNROLL
        for (size_t t = 0; t < tokens; t++) {
            vu32 input = splat_word(x[t].codes + quad * 4);
            UNROLL
            for (size_t v = 0; v < at->vectors; v++) {
                dots[t][v] = int_dot(codes_of(f), dots[t][v], weights[v], input);
                OPAQUE(dots[t][v]);
            }
        }
    }
}

static ALWAYS_INLINE void int_accumulate(float *sums, vi32 dots[][PANEL_VECTORS],
                                         const struct format *f, const struct int_cursor *at,
                                         const struct i8_block *x, size_t tokens, size_t part)
{
    vf32 scales[PANEL_VECTORS], mins[PANEL_VECTORS];

    UNROLL
    for (size_t v = 0; v < at->vectors; v++) {
        scales[v] = load_scale(f, at->header, at->first + v);
        if (f->subscales)
            scales[v] *= load_subscale(at->step, part, at->first + v);
        if (f->min)
            mins[v] = load_min(f, at->header, at->step, at->first + v);
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        vf32 scale = splat_float(&x[t].scale), total = splat_float(&x[t].total);
        vi32 correction = load_correction(f, &x[t], part);
        UNROLL
        for (size_t v = 0; v < at->vectors; v++) {
            float *to = sums + t * PANEL_ROWS + (at->first + v) * LANES;
            vf32 dot =
                __builtin_convertvector(int_finish(codes_of(f), dots[t][v], correction), vf32);
            vf32 sum = vector_fma(dot, scales[v] * scale, load_floats(to));
            store_floats(to, f->min ? vector_fma(mins[v], total, sum) : sum);
        }
    }
}

static ALWAYS_INLINE void int_strip(const struct tile *given, const struct format *f, size_t tokens,
                                    size_t first, size_t vectors)
{
    const struct tile tile = *given; /* a copy, which the stores to sums cannot alias */
    size_t group_steps = f->group ? f->group / STEP : tile.group_steps;
    struct int_cursor at = {NULL, tile.weights, tile.ahead, tile.ahead_stride, first, vectors};

    for (size_t s = 0; s < tile.steps; s++, at.step += format_step_bytes(f)) {
        const struct i8_block *x = (const void *)(tile.x + s * tile.x_stride);

        if ((s & (group_steps - 1)) == 0) {
            at.header = at.step;
            at.step += format_header_bytes(f);
            prefetch_lines(&at.ahead, at.ahead_stride,
                           divide_up(format_header_bytes(f), CACHE_LINE));
        }
        prefetch_lines(&at.ahead, at.ahead_stride, format_subscale_bytes(f) / CACHE_LINE);
        UNROLL
        for (size_t part = 0; part < step_parts(f); part++) {
            vi32 dots[MOST_TOKENS][PANEL_VECTORS];
            int_multiply(dots, f, &at, x, tokens, part);
            int_accumulate(tile.sums, dots, f, &at, x, tokens, part);
        }
    }
}

/* On 4-bit codes, which no instruction set multiplies more slowly than wider ones. */
static double int_peak(size_t rounds)
{
    vi32 dots[INT_SUMS] = {0};
    vu32 input = {0};

    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < INT_SUMS; i++) {
            OPAQUE(input);
            dots[i] = int_dot((struct codes){.bits = 4}, dots[i], input, input);
            OPAQUE(dots[i]);
        }
    }
    return 2.0 * (double)rounds * INT_SUMS * VECTOR_BYTES;
}

// clang-format off
#define INT_FORMATS(X) \
    X(q8_0, FORMAT_Q8_0) X(q4_0, FORMAT_Q4_0) X(q4_1, FORMAT_Q4_1) X(q5_0, FORMAT_Q5_0) \
    X(q5_1, FORMAT_Q5_1) X(q4_k, FORMAT_Q4_K) X(q5_k, FORMAT_Q5_K) X(q6_k, FORMAT_Q6_K) \
    X(mxfp4, FORMAT_MXFP4) X(int4, FORMAT_INT4) X(int4_zeros, FORMAT_INT4_ZEROS)
// clang-format on

#define DEFINE_INT_TILE(name, id) DEFINE_TILE(name, id, int_strip, INT_SUMS)
#define INT_KERNEL(name, id) \
    [id] = {#name "/" ISA_NAME, OPERAND_I8, INT_SUMS / 2, tile_##name, int_peak},

INT_FORMATS(DEFINE_INT_TILE)
