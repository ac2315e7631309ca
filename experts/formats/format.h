/* format.h - the in-memory weight formats: one table, which drives both packing and the kernels.
 *
 * A matrix is cut into panels of 32 rows, that is, of 32 outputs. A panel is one stream of bytes,
 * which a kernel reads from front to back:
 *
 *     | header | step | step | ... | header | step | step | ...
 *     '------ one group of inputs -'
 *
 * A step holds 32 consecutive weights of every row. A header holds the scales that a group of steps
 * shares. Both consist of planes, and a plane has one element for each row. So each row stays in a
 * vector lane of its own, and one layout serves every vector width:
 *
 *     header   scale   min   4-bit subscales   4-bit submins   high bits of indexes
 *     step     8-bit subscales   8-bit submins   codes
 *
 * A format leaves out the planes that it does not use. The value of a quantized weight is
 *
 *     scale * subscale * (code - offset) + min * submin
 *
 * unless it has a codebook (codebook.h), whose value for the code replaces code - offset. A step
 * has one subscale for each row, or one for each half of the row's 32 weights. An element of a
 * plane of 4-bit subscales is a word, whose nibble s belongs to the group's step s.
 *
 * An element of a plane of codes holds as many consecutive weights as one lane multiplies at once:
 *
 *     f32, f16    one value
 *     bf16, fp8   two values
 *     integers    a quad: four codes, one in each byte of a 32-bit word
 *
 * A step has eight quads, A to H. Codes of n bits take n planes. The first n quads lie in the low
 * bits of those planes' bytes, where one mask reads them. The other quads fill the high bits, low
 * bit first, and run on from one plane into the next. Here is one byte of each plane, with bit 7 on
 * the left:
 *
 *                4 bits               5 bits                     6 bits
 *     plane 0    E E E E A A A A      F2 F1 F0 A A A A A         G1 G0 A A A A A A
 *     plane 1    F F F F B B B B      G0 F4 F3 B B B B B         G3 G2 B B B B B B
 *     plane 2    G G G G C C C C      G3 G2 G1 C C C C C         G5 G4 C C C C C C
 *     plane 3    H H H H D D D D      H1 H0 G4 D D D D D         H1 H0 D D D D D D
 *     plane 4                         H4 H3 H2 E E E E E         H3 H2 E E E E E E
 *     plane 5                                                    H5 H4 F F F F F F
 *
 *                2 bits               3 bits
 *     plane 0    E E D D C C A A      E1 E0 D  D  D  A A A
 *     plane 1    H H G G F F B B      G0 F  F  F  E2 B B B
 *     plane 2                         H  H  H  G2 G1 C C C
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"
#include "experts/formats/codebook.h"

enum {
    PANEL_ROWS = 32,
    STEP = 32,
    QUADS = STEP / 4,
    MAX_GROUP = 256,
    BF12_HEADER_BYTES = 16,
    WORD_PLANE = PANEL_ROWS * 4, /* the bytes in a plane of 32-bit words */
};

enum scale_type { SCALE_NONE, SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0 };

/* A min is stored as an f16. MIN_IN_SCALES is a negated zero point, so it is multiplied by the
 * scale before it is added. */
enum min_type { MIN_NONE, MIN_PLAIN, MIN_IN_SCALES };

enum subscale_type {
    SUB_NONE,
    SUB_I8,
    SUB_E4M3, /* never negative or NaN */
    SUB_U4,
    SUB_ODD, /* 4 bits, of which n stands for 2n + 1 */
};

struct format {
    const char *name;
    enum coding coding;
    unsigned bits; /* of a weight in a step, which is also the number of the step's word planes */
    enum scale_type scale;
    enum min_type min;
    enum subscale_type subscale;
    unsigned subscales; /* for each row of a step: 0, 1 or 2; a min has as many submins */
    unsigned group;     /* inputs under one header, or 0 where each matrix has its own figure */
    unsigned offset;    /* for integers with no min: the middle of the range, but 1 for 2 bits */
};

/* The table. Its rows come in sets, so that an instruction set can give a whole set the same loop.
 * Every row gets a kernel on every instruction set.
 *
 * bf12 is bf16, packed without loss: see bf12.h. int4 is symmetric with bf16 scales, as most int4
 * checkpoints are. The int4_zeros formats have zero points, under scales of the file's own type.
 *
 * The weights of NIBBLE_FORMATS are integers within 8 of zero, under one scale for each step. Those
 * of GRID_FORMATS are entries of a grid. BYTE_FORMATS has all the other integers.
 */
// clang-format off
/*                       name        coding       bits scale       min            subscales group */
#define F32_FORMATS(X) \
    X(FORMAT_F32,        f32,        CODING_F32,    32, SCALE_NONE, MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_F16,        f16,        CODING_F16,    16, SCALE_NONE, MIN_NONE,      SUB_NONE, 0,  32)
#define BF16_FORMATS(X) \
    X(FORMAT_BF16,       bf16,       CODING_BF16,   16, SCALE_NONE, MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_BF12,       bf12,       CODING_BF12,   12, SCALE_NONE, MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_FP8,        fp8,        CODING_E4M3,    8, SCALE_F32,  MIN_NONE,      SUB_NONE, 0,   0)
#define NIBBLE_FORMATS(X) \
    X(FORMAT_Q2_0,       q2_0,       CODING_UINT,    2, SCALE_F16,  MIN_NONE,      SUB_NONE, 0,  64) \
    X(FORMAT_Q4_0,       q4_0,       CODING_UINT,    4, SCALE_F16,  MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_Q4_1,       q4_1,       CODING_UINT,    4, SCALE_F16,  MIN_PLAIN,     SUB_NONE, 0,  32) \
    X(FORMAT_Q4_K,       q4_k,       CODING_UINT,    4, SCALE_F16,  MIN_PLAIN,     SUB_I8,   1, 256) \
    X(FORMAT_INT4,       int4,       CODING_UINT,    4, SCALE_BF16, MIN_NONE,      SUB_NONE, 0,   0) \
    X(FORMAT_INT4_ZEROS, int4_zeros, CODING_UINT,    4, SCALE_F32,  MIN_IN_SCALES, SUB_NONE, 0,   0) \
    X(FORMAT_INT4_ZEROS_F16,  int4_zeros_f16,  CODING_UINT, 4, SCALE_F16,  MIN_IN_SCALES, SUB_NONE, 0, 0) \
    X(FORMAT_INT4_ZEROS_BF16, int4_zeros_bf16, CODING_UINT, 4, SCALE_BF16, MIN_IN_SCALES, SUB_NONE, 0, 0)
#define BYTE_FORMATS(X) \
    X(FORMAT_Q2_K,       q2_k,       CODING_UINT,    2, SCALE_F16,  MIN_PLAIN,     SUB_U4,   2, 256) \
    X(FORMAT_Q3_K,       q3_k,       CODING_UINT,    3, SCALE_F16,  MIN_NONE,      SUB_I8,   2, 256) \
    X(FORMAT_MXFP4,      mxfp4,      CODING_E2M1,    4, SCALE_E8M0, MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_NVFP4,      nvfp4,      CODING_E2M1,    4, SCALE_F32,  MIN_NONE,      SUB_E4M3, 2, 256) \
    X(FORMAT_IQ4_NL,     iq4_nl,     CODING_IQ4,     4, SCALE_F16,  MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_IQ4_XS,     iq4_xs,     CODING_IQ4,     4, SCALE_F16,  MIN_NONE,      SUB_I8,   1, 256) \
    X(FORMAT_Q5_0,       q5_0,       CODING_UINT,    5, SCALE_F16,  MIN_NONE,      SUB_NONE, 0,  32) \
    X(FORMAT_Q5_1,       q5_1,       CODING_UINT,    5, SCALE_F16,  MIN_PLAIN,     SUB_NONE, 0,  32) \
    X(FORMAT_Q5_K,       q5_k,       CODING_UINT,    5, SCALE_F16,  MIN_PLAIN,     SUB_I8,   1, 256) \
    X(FORMAT_Q6_K,       q6_k,       CODING_UINT,    6, SCALE_F16,  MIN_NONE,      SUB_I8,   2, 256) \
    X(FORMAT_INT8,       int8,       CODING_UINT,    8, SCALE_F32,  MIN_IN_SCALES, SUB_NONE, 0,   0) \
    X(FORMAT_Q8_0,       q8_0,       CODING_UINT,    8, SCALE_F16,  MIN_NONE,      SUB_NONE, 0,  32)
#define GRID_FORMATS(X) \
    X(FORMAT_IQ2_XXS,    iq2_xxs,    CODING_IQ2_XXS, 2, SCALE_F16,  MIN_NONE,      SUB_ODD,  1, 256) \
    X(FORMAT_IQ2_XS,     iq2_xs,     CODING_IQ2_XS,  2, SCALE_F16,  MIN_NONE,      SUB_ODD,  2, 256) \
    X(FORMAT_IQ2_S,      iq2_s,      CODING_IQ2_S,   2, SCALE_F16,  MIN_NONE,      SUB_ODD,  2, 256) \
    X(FORMAT_IQ3_XXS,    iq3_xxs,    CODING_IQ3_XXS, 3, SCALE_F16,  MIN_NONE,      SUB_ODD,  1, 256) \
    X(FORMAT_IQ3_S,      iq3_s,      CODING_IQ3_S,   3, SCALE_F16,  MIN_NONE,      SUB_ODD,  1, 256)

#define FLOAT_FORMATS(X) F32_FORMATS(X) BF16_FORMATS(X)
#define INT_FORMATS(X)   NIBBLE_FORMATS(X) BYTE_FORMATS(X) GRID_FORMATS(X)

#define FORMAT_ID(id, ...) id,
#define FORMAT_ROW(id, name, coding, bits, scale, min, subscale, subscales, group) \
    [id] = {#name, coding, bits, scale, min, subscale, subscales, group, \
            (coding) == CODING_UINT && (min) == MIN_NONE ? (bits) == 2 ? 1 : 1U << ((bits) - 1) : 0},

enum format_id { FLOAT_FORMATS(FORMAT_ID) INT_FORMATS(FORMAT_ID) FORMAT_COUNT };

/* In the header, so that a kernel's format is a constant and every test of it folds away. */
static const struct format formats[FORMAT_COUNT] = {FLOAT_FORMATS(FORMAT_ROW) INT_FORMATS(FORMAT_ROW)};
// clang-format on

/* The limits of the packer and the tile loops. A row outside them needs new code in both. */
#define CHECK_FLOAT(id, name, coding, bits, scale, min, subscale, subscales, group)      \
    _Static_assert(((scale) == SCALE_NONE || (scale) == SCALE_F32) && (min) == MIN_NONE, \
                   #name ": floats take only an f32 scale");
#define CHECK_INT(id, name, coding, bits, scale, min, subscale, subscales, group)           \
    _Static_assert((bits) <= 5 || (bits) == 8 || ((bits) == 6 && (subscales) == 2),         \
                   #name ": codes have 2 to 5 bits, or 8, or 6 with two subscales");        \
    _Static_assert((subscales) < 2 || (min) == MIN_NONE || (bits) <= 4,                     \
                   #name ": with two submins, tokens have no corrections for wider codes"); \
    _Static_assert((subscale) < SUB_U4 || (group) == 8 * STEP,                              \
                   #name ": a word holds the 4-bit subscales of 8 steps");
#define CHECK_NIBBLE(id, name, coding, bits, scale, min, subscale, subscales, group) \
    _Static_assert((coding) == CODING_UINT && (bits) <= 4 && (subscales) < 2,        \
                   #name ": it belongs in BYTE_FORMATS");

FLOAT_FORMATS(CHECK_FLOAT)
INT_FORMATS(CHECK_INT)
NIBBLE_FORMATS(CHECK_NIBBLE)

/* The format in which a step is handed to the packer: bf16 for bf12, and otherwise the same. */
static inline enum format_id format_unpacked(enum format_id format)
{
    return format == FORMAT_BF12 ? FORMAT_BF16 : format;
}

/* The name that users see, which is "bf16" for bf12 too. */
static inline const char *format_name(enum format_id format)
{
    return formats[format_unpacked(format)].name;
}

/* The size of a header's plane of scales. */
static ALWAYS_INLINE size_t format_scale_bytes(const struct format *f)
{
    static const size_t bytes[] = {
        [SCALE_F32] = 4, [SCALE_F16] = 2, [SCALE_BF16] = 2, [SCALE_E8M0] = 1};
    return PANEL_ROWS * bytes[f->scale];
}

static ALWAYS_INLINE const struct codebook *format_codebook(const struct format *f)
{
    return &codebooks[f->coding];
}

/* Whether subscales have 4 bits, and so lie in the header. */
static ALWAYS_INLINE bool format_has_nibble_subscales(const struct format *f)
{
    return f->subscale >= SUB_U4;
}

/* The number of a step's subscales and submins together, for each row. */
static ALWAYS_INLINE size_t format_subscale_planes(const struct format *f)
{
    return (size_t)f->subscales * (f->min ? 2 : 1);
}

/* Where a header's 4-bit subscales begin. */
static ALWAYS_INLINE size_t format_nibbles_offset(const struct format *f)
{
    return format_scale_bytes(f) + (f->min ? PANEL_ROWS * sizeof(uint16_t) : 0);
}

/* Where a header's high bits of indexes begin. */
static ALWAYS_INLINE size_t format_high_bits_offset(const struct format *f)
{
    size_t planes = format_has_nibble_subscales(f) ? format_subscale_planes(f) : 0;

    return format_nibbles_offset(f) + planes * WORD_PLANE;
}

/* The size of one group's header in a panel: its scales, mins, 4-bit subscales and high bits of
 * indexes, or else bf12's table. */
static ALWAYS_INLINE size_t format_header_bytes(const struct format *f)
{
    const struct codebook *book = format_codebook(f);

    if (f->coding == CODING_BF12)
        return BF12_HEADER_BYTES;
    return format_high_bits_offset(f) +
           codebook_index_planes(book) * codebook_high_bits(book) * WORD_PLANE;
}

/* The size of the subscales and submins with which a step begins, before its codes. It is 0 if they
 * have 4 bits, since those lie in the header. */
static ALWAYS_INLINE size_t format_subscale_bytes(const struct format *f)
{
    return format_has_nibble_subscales(f) ? 0 : format_subscale_planes(f) * PANEL_ROWS;
}

/* The size of one step of a panel: its 8-bit subscales and submins, and its codes, but no
 * header. */
static ALWAYS_INLINE size_t format_step_bytes(const struct format *f)
{
    return format_subscale_bytes(f) + (size_t)f->bits * WORD_PLANE;
}

/* The bits of a quad that one plane holds. `word >> shift & mask` moves them to their place in the
 * codes. */
struct quad_piece {
    unsigned shift;
    uint32_t mask;
};

/* Which bits of a quad lie in a plane, for codes of this width. The mask is 0 if none do. */
static ALWAYS_INLINE struct quad_piece format_quad_piece(unsigned bits, size_t quad, size_t plane)
{
    const uint32_t code = (1U << bits) - 1, each_byte = 0x01010101;
    size_t shift = bits + (quad - bits) * bits - plane * (8 - bits);

    if (quad < bits)
        return (struct quad_piece){0, quad == plane ? code * each_byte : 0};
    if (shift >= 8) /* or wrapped below zero */
        return (struct quad_piece){0, 0};
    return (struct quad_piece){(unsigned)shift, ((0xff & ~code) >> shift & code) * each_byte};
}
