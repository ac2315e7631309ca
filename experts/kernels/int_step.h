/* int_step.h - decodes integer and 4-bit weights into registers, and scales their dot products.
 *
 * The including file gives
 *
 *     INT_WIDTH                  the vectors of a panel that its registers take at once
 *     int_weights(codes, quad)   unsigned codes, as its dot product would like them
 *     lookup(table, nibbles), widen_f16(halves), widen_i8(from), vector_fma(a, b, c)
 */
#pragma once

#include "experts/kernels/vector.h"

enum { QUADS = STEP / 4 };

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

    vu32 nibbles = load_nibbles(planes, quad, v);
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

static ALWAYS_INLINE vf32 load_min(const struct format *f, const struct walk *at, size_t v)
{
    vf32 min = widen_f16(load_halves(plane_at(at->header + format_scale_bytes(f), 2, 0, v)));

    if (f->min == MIN_IN_SCALES)
        return min * load_scale(f, at->header, v);
    return f->subscales ? min * load_subscale(at->step, 1, v) : min;
}

/* A format with two subscales takes a step in two parts. */
static ALWAYS_INLINE size_t step_parts(const struct format *f)
{
    return f->subscales == 2 ? 2 : 1;
}

/* A patch of a panel, decoded into registers. */
struct int_patch {
    vu32 weights[QUADS][INT_WIDTH];
    vf32 scales[INT_WIDTH], mins[INT_WIDTH];
};

static ALWAYS_INLINE void int_decode(struct int_patch *patch, const struct format *f,
                                     const struct walk *at, size_t part, size_t first_vector)
{
    const uint8_t *planes = at->step + format_subscale_bytes(f);
    size_t quads = QUADS / step_parts(f);

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        patch->scales[v] = load_scale(f, at->header, first_vector + v);
        if (f->subscales)
            patch->scales[v] *= load_subscale(at->step, part, first_vector + v);
        if (f->min)
            patch->mins[v] = load_min(f, at, first_vector + v);
        UNROLL
        for (size_t q = 0; q < quads; q++) {
            vu32 quad = load_quad(f, planes, part * quads + q, first_vector + v);
            patch->weights[q][v] = int_weights(codes_of(f), quad);
        }
    }
}

/* Adds one token's exact dot products, scaled, to its sums. */
static ALWAYS_INLINE void int_accumulate(const struct format *f, const struct int_patch *patch,
                                         const vi32 dots[INT_WIDTH], const struct i8_block *x,
                                         float *sums)
{
    vf32 scale = splat_float(&x->scale), total = splat_float(&x->total);

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        vf32 sum = vector_fma(__builtin_convertvector(dots[v], vf32), patch->scales[v] * scale,
                              load_floats(sums + v * LANES));
        store_floats(sums + v * LANES, f->min ? vector_fma(patch->mins[v], total, sum) : sum);
    }
}
