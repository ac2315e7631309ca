/* int_step.h - decodes integer and 4-bit weights into registers, and scales their dot products.
 *
 * The including file gives
 *
 *     INT_OPERAND                the type in which tokens come
 *     INT_WIDTH                  how many vectors of a panel's rows fit its registers at once
 *     int_weights(codes, quad)   a quad of unsigned codes, in the form that its dot product takes
 *     grid_decode(f, at, v, out) a patch's weights, as int_weights gives them, from a grid
 *     load_table(bytes)          16 bytes, as a table for lookup
 *     lookup(table, nibbles)     each byte replaced by that entry of a 16-byte table
 *     widen_f16(halves)          an f32 from each f16
 *     widen_i8(from)             an int32 from each signed byte
 *     vector_fma(a, b, c)        a * b + c
 */
#pragma once

#include "experts/kernels/vector.h"

/* The width and offset of a format's codes, as the dot product sees them. A format with a min has
 * no offset. But 8-bit codes must fit a signed byte, and the paired and narrow dot products need
 * weights of small magnitude. There the codes are centred all the same, and int_decode adds scale *
 * offset to the min to make up for it. */
static ALWAYS_INLINE struct codes codes_of(const struct format *f)
{
    unsigned level_bits = format_codebook(f)->level_bits, bits = level_bits ? level_bits : f->bits;
    bool centred = !f->min || bits == 8 || INT_OPERAND == OPERAND_I8_PAIRED ||
                   (INT_OPERAND == OPERAND_I8_NARROW && bits > 4);

    return (struct codes){bits, f->offset ? f->offset : centred ? (1U << bits) / 2 : 0};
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
    return codes;
}

/* Turns a quad of codes into what the dot product takes. With a codebook, int_weights is applied to
 * its 16 levels once, instead of to every quad. */
static ALWAYS_INLINE vu32 weights_of(const struct format *f, vu32 quad)
{
    const struct codebook *book = format_codebook(f);

    if (book->level_bits)
        return lookup(int_weights(codes_of(f), load_table(book->levels)), quad);
    return int_weights(codes_of(f), quad);
}

/* A header's scales as floats, for the rows of vector v. */
static ALWAYS_INLINE vf32 load_scale(const struct format *f, const uint8_t *header, size_t v)
{
    if (f->scale == SCALE_F32)
        return load_floats(plane_at(header, 4, 0, v));
    if (f->scale == SCALE_E8M0)
        return (vf32)(((vu32)widen_i8(plane_at(header, 1, 0, v)) & 0xff) << 23);

    vhalves halves = load_halves(plane_at(header, 2, 0, v));
    if (f->scale == SCALE_F16)
        return widen_f16(halves);
    return (vf32)(__builtin_convertvector(halves, vu32) << 16);
}

/* Multiplies a scale by one plane of the subscales of the cursor's step, if it has any, for the
 * rows of vector v. Submins count as the planes that follow the subscales. */
static ALWAYS_INLINE vf32 apply_subscale(const struct format *f, const struct step_cursor *at,
                                         size_t plane, size_t v, vf32 scale)
{
    if (f->subscale == SUB_NONE)
        return scale;
    if (f->subscale == SUB_I8)
        return scale * __builtin_convertvector(widen_i8(plane_at(at->step, 1, plane, v)), vf32);
    if (f->subscale == SUB_E4M3) /* its bits, moved into an f16, are 256 times too small */
        return scale * 256.0F *
               widen_f16(load_bytes_as_halves(plane_at(at->step, 1, plane, v)) << 7);

    vu32 words = load_words(plane_at(at->header + format_nibbles_offset(f), 4, plane, v));
    vf32 nibbles = __builtin_convertvector((vi32)(words >> 4 * cursor_place(at) & 15), vf32);
    return f->subscale == SUB_ODD ? vector_fma(nibbles, scale + scale, scale) : scale * nibbles;
}

/* What is added to every weight of one segment of the cursor's step, for the rows of vector v. */
static ALWAYS_INLINE vf32 load_min(const struct format *f, const struct step_cursor *at,
                                   size_t segment, size_t v)
{
    vf32 min = widen_f16(load_halves(plane_at(at->header + format_scale_bytes(f), 2, 0, v)));

    if (f->min == MIN_IN_SCALES)
        return min * load_scale(f, at->header, v);
    return apply_subscale(f, at, f->subscales + segment, v, min);
}

/* A segment is the weights of a step that share a subscale: all 32, or 16. Each has its own dot
 * product. */
enum { MOST_SEGMENTS = 2 };

/* The number of segments in a step: 2 if each half has its own subscale, or else 1. */
static ALWAYS_INLINE size_t step_segments(const struct format *f)
{
    return f->subscales == 2 ? 2 : 1;
}

/* A patch of a panel, decoded into registers. */
struct int_patch {
    vu32 weights[QUADS][INT_WIDTH];
    vf32 scales[MOST_SEGMENTS][INT_WIDTH], mins[MOST_SEGMENTS][INT_WIDTH];
};

/* Decodes the cursor's step into a patch, for INT_WIDTH vectors of rows from first_vector on. The
 * patch gets the weights as the dot product takes them, and each segment's scales and mins as
 * floats. */
static ALWAYS_INLINE void int_decode(struct int_patch *patch, const struct format *f,
                                     const struct step_cursor *at, size_t first_vector)
{
    const struct codebook *book = format_codebook(f);
    const uint8_t *planes = at->step + format_subscale_bytes(f);
    vf32 offset = (vf32){0} + (float)codes_of(f).offset;

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        size_t vector = first_vector + v;
        vf32 scale = load_scale(f, at->header, vector) * (book->level_bits ? book->unit : 1);

        UNROLL
        for (size_t s = 0; s < step_segments(f); s++) {
            patch->scales[s][v] = apply_subscale(f, at, s, vector, scale);
            if (f->min)
                patch->mins[s][v] = load_min(f, at, s, vector);
            if (f->min && codes_of(f).offset)
                patch->mins[s][v] = vector_fma(patch->scales[s][v], offset, patch->mins[s][v]);
        }
        if (book->entry_weights)
            continue;
        UNROLL
        for (size_t q = 0; q < QUADS; q++)
            patch->weights[q][v] = weights_of(f, load_quad(f, planes, q, vector));
    }
    if (book->entry_weights)
        grid_decode(f, at, first_vector, patch->weights);

    /* Without this, GCC keeps each shuffle's result twice, once for each vector type, and spills.
     * The narrow sets do better when the compiler may mix decoding with multiplying. */
    if (book->level_bits && INT_OPERAND != OPERAND_I8_NARROW) {
        UNROLL
        for (size_t i = 0; i < QUADS * INT_WIDTH; i++)
            OPAQUE(patch->weights[i / INT_WIDTH][i % INT_WIDTH]);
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
        if (f->min && step_segments(f) == 2) {
            sum = vector_fma(patch->mins[0][v], splat_float(&x->first_total), sum);
            sum = vector_fma(patch->mins[1][v], splat_float(&x->second_total), sum);
        } else if (f->min) {
            sum = vector_fma(patch->mins[0][v], total, sum);
        }
        store_floats(sums + v * LANES, sum);
    }
}
