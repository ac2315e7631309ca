#include "experts/storage/pack.h"

#include "base/half.h"

/* Rounds a plane of PANEL_ROWS floats to f16. */
static ALWAYS_INLINE void pack_f16(uint16_t *to, const float *floats)
{
    EACH_ROW (r)
        to[r] = f32_to_f16(floats[r]);
}

/* Writes a group's header: the step's scales in the format's type, and then its mins, if any. */
static ALWAYS_INLINE void pack_header(const struct format *f, uint8_t *to, const struct step *step)
{
    uint16_t *halves = (void *)to;

    if (f->scale == SCALE_F32) {
        memcpy(to, step->scale, sizeof step->scale);
    } else if (f->scale == SCALE_F16) {
        pack_f16(halves, step->scale);
    } else if (f->scale == SCALE_BF16) {
        EACH_ROW (r)
            halves[r] = f32_to_bf16(step->scale[r]);
    } else {
        EACH_ROW (r)
            to[r] = (uint8_t)(f32_to_bits(step->scale[r]) >> 23);
    }
    if (f->min)
        pack_f16((void *)(to + format_scale_bytes(f)), step->min);
}

/* Adds a step's 4-bit subscales and the high bits of its indexes to its group's header. place is
 * the step's number in the group, and step 0 clears the other steps' bits. */
static ALWAYS_INLINE void pack_into_header(const struct format *f, uint8_t *header, unsigned place,
                                           const struct step *step)
{
    const struct codebook *book = format_codebook(f);
    const uint32_t kept = place ? UINT32_MAX : 0;
    plane *to = (void *)(header + format_nibbles_offset(f));

    for (size_t k = 0; k < format_subscale_planes(f); k++, to++)
        EACH_ROW (r)
            (*to)[r] = ((*to)[r] & kept) | (uint32_t)step->subscales[k][r] << 4 * place;
    for (size_t p = 0; p < codebook_index_planes(book); p++) {
        const uint32_t *high = step->words[f->bits + p];

        for (unsigned bit = 0; bit < codebook_high_bits(book); bit++, to++)
            EACH_ROW (r)
                (*to)[r] = ((*to)[r] & kept) | (high[r] >> bit & 0x01010101) << place;
    }
}

/* Splits each plane of 32-bit words into two planes of 16-bit elements. */
static ALWAYS_INLINE void pack_halves(uint16_t (*to)[PANEL_ROWS], const struct step *step,
                                      size_t words)
{
    for (size_t w = 0; w < words; w++) {
        EACH_ROW (r) {
            to[2 * w][r] = (uint16_t)step->words[w][r];
            to[2 * w + 1][r] = (uint16_t)(step->words[w][r] >> 16);
        }
    }
}

/* Packs a step's quads, which have a code in each byte, into `bits` planes, as format.h draws
 * it. */
static ALWAYS_INLINE void pack_codes(plane *to, const struct step *step, unsigned bits)
{
    EACH_ROW (r) {
        EACH (w, bits) {
            uint32_t word = 0;
            EACH (q, QUADS) {
                struct quad_piece piece = format_quad_piece(bits, q, w);
                word |= (step->words[q][r] & piece.mask) << piece.shift;
            }
            to[w][r] = word;
        }
    }
}

/* Writes a step's planes of floats or codes, without any scales. f16 and fp8 go into 16-bit
 * elements, plain codes of under 8 bits are packed together, and the rest is copied. */
static ALWAYS_INLINE void pack_values(const struct format *f, void *to, const struct step *step)
{
    if (f->coding == CODING_F16 || f->coding == CODING_E4M3)
        pack_halves(to, step, f->bits);
    else if (format_codebook(f)->grid || f->bits >= 8)
        planes_copy(to, step->words, f->bits);
    else
        pack_codes(to, step, f->bits);
}

/* Where the step that starts at [top][left] begins in memory, or its header if it has one. */
static ALWAYS_INLINE uint8_t *place_of(const struct matrix *m, size_t top, size_t left)
{
    return matrix_panel(m, top / PANEL_ROWS) + matrix_step_offset(m, left / STEP);
}

/* pack_step, for a format that is a constant, so that every test of it folds away. */
static ALWAYS_INLINE void pack_as(const struct format *f, const struct matrix *m, size_t top,
                                  size_t left, const struct step *step, struct spill_area *spills)
{
    uint8_t *to = place_of(m, top, left);

    if (f->coding == CODING_BF12) {
        bf12_pack(step->halves, to, spills);
        return;
    }
    if (f->scale && (left & (m->group - 1)) == 0) {
        pack_header(f, to, step);
        to += format_header_bytes(f);
    }
    if (format_has_nibble_subscales(f)) {
        unsigned place = left % MAX_GROUP / STEP;
        pack_into_header(f, to - place * format_step_bytes(f) - format_header_bytes(f), place,
                         step);
    }
    for (size_t k = 0; k < format_subscale_bytes(f) / PANEL_ROWS; k++, to += PANEL_ROWS)
        EACH_ROW (r)
            to[r] = (uint8_t)step->subscales[k][r];
    pack_values(f, to, step);
}

#define PACK_CASE(id, ...)                                 \
    case id:                                               \
        pack_as(&formats[id], m, top, left, step, spills); \
        break;

PER_CPU void pack_step(const struct matrix *m, size_t top, size_t left, const struct step *step,
                       struct spill_area *spills)
{
    switch (m->format) {
        FLOAT_FORMATS(PACK_CASE)
        INT_FORMATS(PACK_CASE)
    default:
        __builtin_unreachable();
    }
}

void pack_prefetch(const struct matrix *m, size_t top, size_t left)
{
    if (top >= m->rows)
        return;
    const uint8_t *end = place_of(m, top, left + STEP);
    for (const uint8_t *at = place_of(m, top, left); at < end; at += CACHE_LINE)
        __builtin_prefetch(at, 1);
}
