/* tile_int.h - the tile loop for integer and 4-bit weights, on 8-bit dot products.
 *
 * A step's dot products are exact. They are then scaled, and added to the f32 sums. The including
 * file gives
 *
 *     INT_WIDTH, INT_TOKENS                 the vectors, and the tokens, that it takes at once
 *     int_weights(codes, quad)              unsigned codes, as int_dot would like them
 *     int_start(codes, correction)          a dot product, which
 *     int_dot(codes, dots, weights, x)      takes a quad of weights and one of x at a time, until
 *     int_finish(codes, dots, correction)   gives the sum of (code - codes.offset) * x
 *     lookup(table, nibbles), widen_f16(halves), widen_i8(from), vector_fma(a, b, c)
 *
 * correction is -128 * the sum of x, for whichever of start and finish has use for it.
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

static ALWAYS_INLINE vi32 load_correction(const struct format *f, const struct i8_block *x,
                                          size_t part)
{
    vi32 whole = (vi32)splat_word(&x->correction), first = (vi32)splat_word(&x->first_correction);
    return step_parts(f) == 1 ? whole : part == 0 ? first : whole - first;
}

static ALWAYS_INLINE void int_multiply(const struct format *f, const struct int_patch *patch,
                                       size_t part, const struct i8_block *x, float *out,
                                       size_t tokens)
{
    size_t quads = QUADS / step_parts(f);
    vi32 dots[INT_TOKENS][INT_WIDTH];

    UNROLL
    for (size_t i = 0; i < tokens * INT_WIDTH; i++) {
        size_t t = i / INT_WIDTH, v = i % INT_WIDTH;
        dots[t][v] = int_start(codes_of(f), load_correction(f, &x[t], part));
    }
    UNROLL
    for (size_t i = 0; i < quads * tokens; i++) {
        size_t q = i / tokens, t = i % tokens;
        vu32 input = splat_word(x[t].codes + (part * quads + q) * 4);
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++) {
            dots[t][v] = int_dot(codes_of(f), dots[t][v], patch->weights[q][v], input);
            OPAQUE(dots[t][v]);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        vf32 scale = splat_float(&x[t].scale), total = splat_float(&x[t].total);
        vi32 correction = load_correction(f, &x[t], part);
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++) {
            float *to = out + t * PANEL_ROWS + v * LANES;
            vi32 dot = int_finish(codes_of(f), dots[t][v], correction);
            vf32 sum = vector_fma(__builtin_convertvector(dot, vf32), patch->scales[v] * scale,
                                  load_floats(to));
            store_floats(to, f->min ? vector_fma(patch->mins[v], total, sum) : sum);
        }
    }
}

static ALWAYS_INLINE void int_tile(const struct tile tile, const struct format *f)
{
    for (struct walk at = walk_start(&tile); walk_next(&at, &tile, f);) {
        const struct i8_block *x = (const void *)at.x;

        prefetch(at.ahead, format_header_bytes(f) + format_step_bytes(f));
        UNROLL
        for (size_t part = 0; part < step_parts(f); part++) {
            for (size_t v = 0; v < PANEL_VECTORS; v += INT_WIDTH) {
                struct int_patch patch;
                float *out = tile.sums + v * LANES;
                size_t t = 0;

                int_decode(&patch, f, &at, part, v);
                for (; t + INT_TOKENS <= tile.tokens; t += INT_TOKENS)
                    int_multiply(f, &patch, part, x + t, out + t * PANEL_ROWS, INT_TOKENS);
                for (; t < tile.tokens; t++)
                    int_multiply(f, &patch, part, x + t, out + t * PANEL_ROWS, 1);
            }
        }
    }
}

/* On 4-bit codes, which no instruction set multiplies more slowly than wider ones. */
static double int_peak(size_t rounds)
{
    vi32 dots[PEAK_CHAINS] = {0};
    vu32 input = {0};

    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < PEAK_CHAINS; i++) {
            OPAQUE(input);
            dots[i] = int_dot((struct codes){.bits = 4}, dots[i], input, input);
            OPAQUE(dots[i]);
        }
    }
    return 2.0 * (double)rounds * PEAK_CHAINS * VECTOR_BYTES;
}

// clang-format off
#define INT_FORMATS(X) \
    X(q8_0, FORMAT_Q8_0) X(q4_0, FORMAT_Q4_0) X(q4_1, FORMAT_Q4_1) X(q5_0, FORMAT_Q5_0) \
    X(q5_1, FORMAT_Q5_1) X(q4_k, FORMAT_Q4_K) X(q5_k, FORMAT_Q5_K) X(q6_k, FORMAT_Q6_K) \
    X(mxfp4, FORMAT_MXFP4) X(int4, FORMAT_INT4) X(int4_zeros, FORMAT_INT4_ZEROS)
// clang-format on

#define DEFINE_INT_TILE(name, id)                    \
    static void tile_##name(const struct tile *tile) \
    {                                                \
        int_tile(*tile, &formats[id]);               \
    }
#define INT_KERNEL(name, id) [id] = {#name "/" ISA_NAME, OPERAND_I8, tile_##name, int_peak},

INT_FORMATS(DEFINE_INT_TILE)
