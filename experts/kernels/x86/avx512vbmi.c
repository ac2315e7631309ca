/* avx512vbmi.c - weights from a grid, on AVX-512's byte permutes: Ice Lake, Zen 4 and later.
 *
 * A gather loads one entry at a time. But half an entry fits a byte, and vpermi2b looks up 64 bytes
 * at once in a table of 128, so a grid of 256 entries takes four of those for 16 rows of 4 entries.
 * vpmultishiftqb then gives each weight's code a byte of its own, and vpermb makes it a level.
 */
/* CFLAGS: -mfma -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512vbmi */
#define ISA_NAME    "avx512vbmi"
#define INT_OPERAND OPERAND_I8

#include "experts/kernels/x86/avx512.h"

#include "experts/kernels/grid_step.h"

/* Replaces each byte of indexes by that byte of a table of 256. Each permute changes only the bytes
 * whose entry is in its half of the table. */
static ALWAYS_INLINE __m512i permute_256(const uint8_t *table, __m512i indexes)
{
    const __m512i *quarters = (const void *)table;
    __mmask64 upper = _mm512_movepi8_mask(indexes);
    __m512i some = _mm512_mask2_permutex2var_epi8(quarters[0], indexes, ~upper, quarters[1]);

    return _mm512_mask2_permutex2var_epi8(quarters[2], some, upper, quarters[3]);
}

/* Looks up one half of the four entries that a plane of indexes names. Each replaces its index. */
static ALWAYS_INLINE __m512i find_halves(const struct format *f, const struct step_cursor *at,
                                         size_t plane, size_t v, size_t half)
{
    const struct codebook *book = format_codebook(f);
    const uint8_t *table = book->grid->halves + (half << book->index_bits);
    const __m512i step_bit = _mm512_set1_epi32((int)(0x01010101U << cursor_place(at)));
    const size_t high_bits = codebook_high_bits(book);
    __m512i found[4];

    UNROLL
    for (size_t i = 0; i < 1U << high_bits; i++)
        found[i] = permute_256(table + 256 * i, (__m512i)load_low_indexes(at, plane, v));
    UNROLL
    for (size_t bit = 0; bit < high_bits; bit++) {
        __mmask64 set =
            _mm512_test_epi8_mask((__m512i)load_high_bits(f, at, plane, bit, v), step_bit);
        UNROLL
        for (size_t i = 0; i < 1U << (high_bits - bit - 1); i++)
            found[i] = _mm512_mask_blend_epi8(set, found[2 * i], found[2 * i + 1]);
    }
    return found[0];
}

/* Moves four codes of each 32-bit lane, which start at bit `first`, to the low bits of its bytes.
 */
static ALWAYS_INLINE __m512i spread_codes(__m512i codes, size_t first, size_t code_bits)
{
    uint64_t lane = first * 0x01010101 + code_bits * 0x03020100;

    return _mm512_multishift_epi64_epi8(
        _mm512_set1_epi64((int64_t)(lane | (lane + 0x20202020) << 32)), codes);
}

/* A table for vpermb, from the code in a byte's low bits to 128 plus its magnitude. */
static ALWAYS_INLINE __m512i magnitudes_of(const struct codebook *book)
{
    uint64_t eight = 0;

    UNROLL
    for (size_t i = 0; i < 8; i++) {
        uint64_t level = book->levels[book->entry_weights == 8 ? i % 4 : i];
        eight |= (level + 128 - ((1U << book->level_bits) / 2)) << 8 * i;
    }
    return _mm512_set1_epi64((int64_t)eight);
}

static ALWAYS_INLINE void grid_decode(const struct format *f, const struct step_cursor *at,
                                      size_t v, vu32 weights[QUADS])
{
    const struct codebook *book = format_codebook(f);
    const __m512i signs = (__m512i)load_signs(f, at, v);
    __m512i codes[QUADS];

    UNROLL
    for (size_t plane = 0; plane < codebook_index_planes(book); plane++) {
        __m512i first = find_halves(f, at, plane, v, 0), second = find_halves(f, at, plane, v, 1);

        if (book->entry_weights == 8) { /* a half is a quad */
            UNROLL
            for (size_t q = 0; q < QUADS; q++)
                codes[q] = spread_codes(q % 2 ? second : first, q / 2 * 8, 2);
        } else { /* an entry is a quad, so its halves are first put side by side */
            vu16 a = (vu16)first, b = (vu16)second;
            vu16 even = (a & 0xff) | b << 8, odd = a >> 8 | (b & 0xff00);
            UNROLL
            for (size_t e = 0; e < 4; e++)
                codes[4 * plane + e] = spread_codes((__m512i)(e % 2 ? odd : even), e / 2 * 16, 4);
        }
    }
    UNROLL
    for (size_t q = 0; q < QUADS; q++) { /* as a byte, -(128 + m) is 128 - m */
        __m512i positive = _mm512_permutexvar_epi8(codes[q], magnitudes_of(book));
        __mmask64 negative =
            _mm512_test_epi8_mask(signs, _mm512_set1_epi8((char)(1 << codebook_sign_bit(q))));
        weights[q] =
            (vu32)_mm512_mask_sub_epi8(positive, negative, _mm512_setzero_si512(), positive);
    }
}

#include "experts/kernels/block_ops.h"
#include "experts/kernels/tile_int.h"

GRID_FORMATS(DEFINE_INT_TILE)

extern const struct isa isa_avx512;

const struct isa isa_avx512vbmi = {
    .name = ISA_NAME,
    .base = &isa_avx512,
    .kernels = {GRID_FORMATS(INT_KERNEL)},
    .ops = &block_ops,
};
