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
#include "experts/kernels/x86/dot_vnni.h"

#include "experts/kernels/grid_step.h"

/* vpternlog's table for taking each bit from its first operand where its third has a 1, and else
 * from its second. */
enum { FIRST_WHERE_SET = 0xe4 };

/* Replaces each byte of some vectors of indexes by that byte of a table of 256. Each permute
 * changes only the bytes whose entry is in its half of the table. */
static ALWAYS_INLINE void permute_256(const uint8_t *table, __m512i bytes[INT_WIDTH])
{
    __mmask64 upper[INT_WIDTH];

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++)
        upper[v] = _mm512_movepi8_mask(bytes[v]);
    UNROLL
    for (size_t half = 0; half < 2; half++) {
        __m512i low = _mm512_load_si512(table + 128 * half),
                high = _mm512_load_si512(table + 128 * half + 64);

        __asm__("" : "+v"(low), "+v"(high)); /* loads are scarce, so the vectors must share these */
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++)
            bytes[v] =
                _mm512_mask2_permutex2var_epi8(low, bytes[v], half ? upper[v] : ~upper[v], high);
    }
}

/* Looks up the first or the second half of each grid entry that a plane of indexes names, with the
 * indexes' high bits from the header. Each half is a byte of halves, in the place of its index. */
static ALWAYS_INLINE void find_halves(const struct format *f, const struct step_cursor *at,
                                      size_t plane, size_t half, __m512i halves[INT_WIDTH])
{
    const struct codebook *book = format_codebook(f);
    const uint8_t *table = book->grid->halves + (half << book->index_bits);
    const __m512i step_bit = _mm512_set1_epi32((int)(0x01010101U << cursor_place(at)));
    const size_t high_bits = codebook_high_bits(book);
    const size_t runs = 1U << high_bits; /* the grid has 1, 2 or 4 runs of 256 entries */
    __m512i found[4][INT_WIDTH];         /* in each run */

    UNROLL
    for (size_t i = 0; i < runs; i++) {
        UNROLL
        for (size_t v = 0; v < INT_WIDTH; v++)
            found[i][v] = (__m512i)load_words(plane_at(at->step, 4, plane, v));
        permute_256(table + 256 * i, found[i]);
    }
    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        UNROLL
        for (size_t bit = 0; bit < high_bits; bit++) {
            __mmask64 set =
                _mm512_test_epi8_mask((__m512i)load_high_bits(f, at, plane, bit, v), step_bit);
            const size_t runs_left = runs >> (bit + 1);
            UNROLL
            for (size_t i = 0; i < runs_left; i++)
                found[i][v] = _mm512_mask_blend_epi8(set, found[2 * i][v], found[2 * i + 1][v]);
        }
        halves[v] = found[0][v];
    }
}

/* Puts the two halves of each entry side by side: entries 0 and 2 in `first`, 1 and 3 in `second`.
 */
static ALWAYS_INLINE void join_halves(__m512i first[INT_WIDTH], __m512i second[INT_WIDTH])
{
    const __m512i low_bytes = _mm512_set1_epi16(0xff);

    UNROLL
    for (size_t v = 0; v < INT_WIDTH; v++) {
        __m512i a = first[v], b = second[v];

        first[v] =
            _mm512_ternarylogic_epi32(a, _mm512_slli_epi16(b, 8), low_bytes, FIRST_WHERE_SET);
        second[v] =
            _mm512_ternarylogic_epi32(_mm512_srli_epi16(a, 8), b, low_bytes, FIRST_WHERE_SET);
    }
}

/* Moves four codes of each 32-bit lane, which start at bit `first`, to the low bits of its bytes.
 */
static ALWAYS_INLINE __m512i spread_codes(__m512i codes, size_t first, size_t code_bits)
{
    uint64_t even = first * 0x01010101 + code_bits * 0x03020100, odd = even + 0x20202020;

    return _mm512_multishift_epi64_epi8(_mm512_set1_epi64((int64_t)(even | odd << 32)), codes);
}

/* A table for vpermb, which gives 128 plus a weight. An index has the magnitude's code in its low
 * bits, and the sign in bit 3 + sign_place. The rest of its bits do not matter. */
static ALWAYS_INLINE __m512i levels_of(const struct codebook *book, size_t sign_place)
{
    uint64_t eights[2] = {0};

    UNROLL
    for (size_t code = 0; code < 16; code++) {
        uint64_t level = book->levels[book->entry_weights == 8 ? code & ~4U : code];
        eights[code / 8] |= (level + 128 - (1U << book->level_bits) / 2) << code % 8 * 8;
    }
#define EIGHT(i) (int64_t) eights[(i) >> sign_place & 1]
    return _mm512_set_epi64(EIGHT(7), EIGHT(6), EIGHT(5), EIGHT(4), EIGHT(3), EIGHT(2), EIGHT(1),
                            EIGHT(0));
#undef EIGHT
}

/* Turns the spread codes of quad q into weights. Three quads share each shift of the signs. */
static ALWAYS_INLINE vu32 signed_levels(const struct codebook *book, __m512i codes, vu32 signs,
                                        size_t q)
{
    const unsigned bit = codebook_sign_bit(q);
    const vu32 shifted = bit < 3 ? signs << 3 : bit < 6 ? signs : signs >> 3;
    __m512i indexes =
        _mm512_ternarylogic_epi32(codes, (__m512i)shifted, _mm512_set1_epi8(7), FIRST_WHERE_SET);

    return (vu32)_mm512_permutexvar_epi8(indexes, levels_of(book, bit % 3));
}

/* Decodes the weights of the cursor's step for the whole panel, each as 128 plus its level. */
static ALWAYS_INLINE void grid_decode(const struct format *f, const struct step_cursor *at,
                                      UNUSED size_t first_vector, vu32 weights[QUADS][INT_WIDTH])
{
    const struct codebook *book = format_codebook(f);
    const size_t planes = codebook_index_planes(book), code_bits = 16 / book->entry_weights;
    __m512i found[2][2][INT_WIDTH]; /* the codes of a plane's even quads, and of its odd ones */

    _Static_assert(INT_WIDTH == PANEL_VECTORS, "a patch is as wide as a panel");
    UNROLL
    for (size_t plane = 0; plane < planes; plane++) {
        find_halves(f, at, plane, 0, found[plane][0]);
        find_halves(f, at, plane, 1, found[plane][1]);
        if (book->entry_weights == 4)
            join_halves(found[plane][0], found[plane][1]);
    }
    UNROLL
    for (size_t i = 0; i < QUADS * INT_WIDTH; i++) {
        size_t q = i / INT_WIDTH, v = i % INT_WIDTH, plane = q * planes / QUADS;
        __m512i codes = spread_codes(found[plane][q % 2][v], q / 2 * 4 * code_bits % 32, code_bits);

        weights[q][v] = signed_levels(book, codes, load_signs(f, at, v), q);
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
