/* int_step.h - decodes integer and 4-bit weights into registers, and scales their dot products.
 *
 * The including file gives
 *
 *     INT_OPERAND                the type in which tokens come
 *     INT_WIDTH                  how many vectors of a panel's rows fit its registers at once
 *     int_weights(codes, quad)   a quad of unsigned codes, in the form that its dot product takes
 *     lookup(table, nibbles)     each byte replaced by that entry of a 16-byte table
 *     widen_f16(halves)          an f32 from each f16
 *     widen_i8(from)             an int32 from each signed byte
 *     vector_fma(a, b, c)        a * b + c
 */
#pragma once

#include "experts/kernels/vector.h"

/* 16 plus twice each E2M1 value, which makes it an unsigned 5-bit integer. */
static const uint8_t e2m1_codes[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                       16, 15, 14, 13, 12, 10, 8,  4};

/* The width and offset of a format's codes, as the dot product sees them. A format with a min has
 * no offset. But the paired and narrow dot products need weights of small magnitude, so there the
 * codes are centred all the same, and int_decode adds scale * offset to the min to make up for
 * it. */
static ALWAYS_INLINE struct codes codes_of(const struct format *f)
{
    unsigned bits = f->coding == CODING_E2M1 ? 5 : f->bits;
    bool small = INT_OPERAND == OPERAND_I8_PAIRED || (INT_OPERAND == OPERAND_I8_NARROW && bits > 4);

    return (struct codes){bits, f->min && !small ? 0 : (1U << bits) / 2};
}

/* Collects a quad's codes from the planes, one code to a byte, for the rows of vector v. */
static ALWAYS_INLINE vu32 load_quad(const struct format *f, const uint8_t *planes, size_t quad,
                                    size_t v)
{
    vu32 codes = {0};

    UNROLL
    for (size_t plane = 0; plane < f->bits; plane++) {
        struct quad_piece piece = format_quad_piece(f->bits, quad, plane);
        codes |= load_words(plane_at(planes, 4, plane, v)) >> piece.shift & piece.mask;
    }
    return f->coding == CODING_E2M1 ? lookup(e2m1_codes, codes) : codes;
}

/* A header's scales as floats, for the rows of vector v. */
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

/* A step's plane of subscales or submins as floats, for the rows of vector v. */
static ALWAYS_INLINE vf32 load_subscale(const uint8_t *step, size_t plane, size_t v)
{
    return __builtin_convertvector(widen_i8(plane_at(step, 1, plane, v)), vf32);
}

/* What is added to every weight of the cursor's step, for the rows of vector v. */
static ALWAYS_INLINE vf32 load_min(const struct format *f, const struct step_cursor *at, size_t v)
{
    vf32 min = widen_f16(load_halves(plane_at(at->header + format_scale_bytes(f), 2, 0, v)));

    if (f->min == MIN_IN_SCALES)
        return min * load_scale(f, at->header, v);
    return f->subscales ? min * load_subscale(at->step, 1, v) : min;
}

/* A segment is the weights of a step that share a subscale: all 32, or 16. Each has its own dot
 * product. */
enum { MOST_SEGMENTS = 2 };

static ALWAYS_INLINE size_t step_segments(const struct format *f)
{
    return f->subscales == 2 ? 2 : 1;
}

/* A patch of a panel, decoded into registers. */
struct int_patch {
    vu32 weights[QUADS][INT_WIDTH];
    vf32 scales[MOST_SEGMENTS][INT_WIDTH], mins[INT_WIDTH];
};

/* Decodes the cursor's step into a patch, for INT_WIDTH vectors of rows from first_vector on. */
static ALWAYS_INLINE void int_decode(struct int_patch *patch, const struct format *f,
                                     const struct step_cursor *at, size_t first_vector)
{
    const uint8_t *planes = at->step + format_subscale_bytes(f);
    vf32 offset = (vf32){0} + (float)codes_of(f).offset;

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        size_t vector = first_vector + v;

        UNROLL
        for (size_t segment = 0; segment < step_segments(f); segment++) {
            patch->scales[segment][v] = load_scale(f, at->header, vector);
            if (f->subscales)
                patch->scales[segment][v] *= load_subscale(at->step, segment, vector);
        }
        if (f->min)
            patch->mins[v] = load_min(f, at, vector);
        if (f->min && codes_of(f).offset)
            patch->mins[v] = vector_fma(patch->scales[0][v], offset, patch->mins[v]);
        UNROLL
        for (size_t q = 0; q < QUADS; q++)
            patch->weights[q][v] = int_weights(codes_of(f), load_quad(f, planes, q, vector));
    }
}

/* Scales one token's integer dot products, [step_segments][INT_WIDTH], and adds them and the mins'
 * share to the token's sums. */
static ALWAYS_INLINE void int_accumulate(const struct format *f, const struct int_patch *patch,
                                         const vi32 *dots, const struct i8_block *x, float *sums)
{
    vf32 scale = splat_float(&x->scale), total = splat_float(&x->total);

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        vf32 dot = __builtin_convertvector(dots[v], vf32), sum = load_floats(sums + v * LANES);

        if (step_segments(f) == 1) {
            sum = vector_fma(dot, patch->scales[0][v] * scale, sum);
        } else {
            vf32 second = __builtin_convertvector(dots[INT_WIDTH + v], vf32);
            dot = vector_fma(second, patch->scales[1][v], dot * patch->scales[0][v]);
            sum = vector_fma(dot, scale, sum);
        }
        store_floats(sums + v * LANES, f->min ? vector_fma(patch->mins[v], total, sum) : sum);
    }
}
