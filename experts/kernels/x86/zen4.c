/* zen4.c - 4-bit weights on AMD's Zen 4 and later, with a quarter of the multiplications saved.
 *
 * These cores have four vector pipes, and only two of them multiply. Winograd's inner product
 * (1968) trades a multiplication for two additions, which the idle pipes can do:
 *
 *     xa wa + xb wb  =  (xa + wb) (xb + wa)  -  xa xb  -  wa wb
 *
 * Every row shares xa xb, and every token shares wa wb. In integers the identity is exact, and the
 * sums fit a byte, since w is within 8 and x within PAIRED_REACH. Treating half of each step so
 * loads all four pipes about equally. On Intel's two pipes it would be a loss.
 */
/* CFLAGS: -mfma -mavx512bw -mavx512dq -mavx512vl -mavx512vnni */
#define ISA_NAME    "zen4"
#define INT_OPERAND OPERAND_I8_PAIRED

#include "experts/kernels/x86/avx512.h"
#include "experts/kernels/x86/dot_vnni.h"

#include "experts/kernels/block_ops.h"
#include "experts/kernels/grid_gather.h"
#include "experts/kernels/tile_int.h"

typedef uint8_t vu8 __attribute__((vector_size(VECTOR_BYTES)));

/* Quads 0 and 1 are the identity's a, and quads 2 and 3 their b. Quads 4 to 7 are multiplied
 * plainly. */
enum { PAIRS = QUADS / 4, PAIRED_TOKENS = 3 };

/* With fewer tokens than this, working out wa wb costs more than pairing saves, and the plain loop
 * runs, a token at a time. Both give the same bits. */
enum { LEAST_PAIRED_TOKENS = 7 };

/* Adds four byte products to each lane of dots, as multiply_quads does, but the compiler may not
 * reorder it. */
static ALWAYS_INLINE vi32 dot(vi32 dots, vu32 unsigned_bytes, vu32 signed_bytes)
{
    dots = multiply_quads(dots, unsigned_bytes, signed_bytes);
    OPAQUE(dots);
    return dots;
}

/* Adds byte by byte, modulo 256. */
static ALWAYS_INLINE vu32 add_bytes(vu32 a, vu32 b)
{
    return (vu32)((vu8)a + (vu8)b);
}

/* Readies a patch for pairing. Each wa becomes a signed byte, and each wb gets an offset of 128,
 * while the other weights keep their offset of 8. corrections gets each row's sum of wa wb. */
static ALWAYS_INLINE void pair_weights(struct int_patch *patch, vi32 corrections[INT_WIDTH])
{
    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        corrections[v] = (vi32){0};
        UNROLL
        for (size_t a = 0; a < PAIRS; a++) {
            patch->weights[a][v] = (vu32)((vu8)patch->weights[a][v] - 8);
            patch->weights[a + PAIRS][v] = (vu32)((vu8)patch->weights[a + PAIRS][v] + 120);
            corrections[v] =
                dot(corrections[v], patch->weights[a + PAIRS][v], patch->weights[a][v]);
        }
        UNROLL
        for (size_t q = 0; q < QUADS; q++)
            OPAQUE(patch->weights[q][v]);
    }
}

/* Multiplies a patch from pair_weights by a few tokens, and adds the results to out. */
static ALWAYS_INLINE void paired_multiply(const struct format *f, const struct int_patch *patch,
                                          const vi32 corrections[INT_WIDTH],
                                          const struct i8_block *x, float *out, size_t tokens)
{
    vi32 dots[PAIRED_TOKENS][INT_WIDTH];

    UNROLL
    for (size_t i = 0; i < tokens * INT_WIDTH; i++) {
        size_t t = i / INT_WIDTH, v = i % INT_WIDTH;
        dots[t][v] = (vi32)splat_word(&x[t].paired_correction) - corrections[v];
    }
    UNROLL
    for (size_t i = 0; i < PAIRS * tokens; i++) {
        size_t a = i / tokens, b = a + PAIRS, t = i % tokens;
        vu32 xa = splat_word(x[t].codes + a * 4), xb = splat_word(x[t].codes + b * 4);
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++)
            dots[t][v] = dot(dots[t][v], add_bytes(xa, patch->weights[b][v]),
                             add_bytes(xb, patch->weights[a][v]));
    }
    UNROLL
    for (size_t i = 0; i < QUADS / 2 * tokens; i++) {
        size_t q = QUADS / 2 + i / tokens, t = i % tokens;
        vu32 input = splat_word(x[t].codes + q * 4);
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++)
            dots[t][v] = dot(dots[t][v], patch->weights[q][v], input);
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++)
        int_accumulate(f, patch, dots[t], &x[t], out + t * PANEL_ROWS);
}

/* Runs a tile as int_steps does, but with Winograd's identity. */
static ALWAYS_INLINE void paired_tile(const struct tile tile, const struct format *f)
{
    for (struct step_cursor at = cursor_start(&tile); cursor_next(&at, &tile, f);) {
        const struct i8_block *x = (const void *)at.x;
        struct int_patch patch;
        vi32 corrections[INT_WIDTH];
        size_t t = 0;

        prefetch_step(f, &at);
        int_decode(&patch, f, &at, 0);
        pair_weights(&patch, corrections);
        for (; t + PAIRED_TOKENS <= tile.tokens; t += PAIRED_TOKENS)
            paired_multiply(f, &patch, corrections, x + t, tile.sums + t * PANEL_ROWS,
                            PAIRED_TOKENS);
        for (; t < tile.tokens; t++)
            paired_multiply(f, &patch, corrections, x + t, tile.sums + t * PANEL_ROWS, 1);
    }
}

#define DEFINE_PAIRED_TILE(id, name, ...)            \
    DEFINE_INT_PEAK(id, name)                        \
    static void tile_##name(const struct tile *tile) \
    {                                                \
        if (tile->tokens < LEAST_PAIRED_TOKENS)      \
            int_steps(*tile, &formats[id], 1);       \
        else                                         \
            paired_tile(*tile, &formats[id]);        \
    }

NIBBLE_FORMATS(DEFINE_PAIRED_TILE)

extern const struct isa isa_avx512bf16;

const struct isa isa_zen4 = {
    .name = ISA_NAME,
    .base = &isa_avx512bf16,
    .kernels = {NIBBLE_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
