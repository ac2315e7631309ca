#include "experts/formats/matrix.h"

#include <assert.h>
#include <string.h>

#include "base/half.h"
#include "experts/formats/bf12.h"

struct matrix matrix_shape(enum format_id format, size_t rows, size_t cols, unsigned group)
{
    const struct format *f = &formats[format];
    struct matrix m = {
        .format = format, .group = f->group ? f->group : group, .rows = rows, .cols = cols};

    assert(m.group >= STEP && MAX_GROUP % m.group == 0);
    m.panel_bytes = round_up(matrix_step_offset(&m, matrix_steps(&m)), CACHE_LINE);
    return m;
}

size_t matrix_row_bytes(const struct matrix *m)
{
    const struct format *f = &formats[format_unpacked(m->format)];
    return f->scale ? matrix_steps(m) * sizeof(struct quant_step) : m->cols * f->bits / 8;
}

/* A panel's rows, as matrix_pack takes them. */
struct rows {
    const uint8_t *first;
    size_t count, bytes;
};

/* Deals a row's bytes out to consecutive planes, cell bytes to each. */
static ALWAYS_INLINE void deal(uint8_t *planes, size_t row, const void *values, size_t bytes,
                               size_t cell)
{
    const uint8_t *from = values;
    size_t whole = bytes / cell * cell;

    planes += row * cell;
#pragma GCC unroll 16
    for (size_t at = 0; at < whole; at += cell)
        memcpy(planes + at * PANEL_ROWS, from + at, cell);
    if (whole < bytes)
        memcpy(planes + whole * PANEL_ROWS, from + whole, bytes - whole);
}

/* One step of some rows, of which bytes are left. Constant sizes turn the copies into moves. */
static ALWAYS_INLINE void deal_step(uint8_t *step, struct rows rows, size_t bytes, size_t whole,
                                    size_t cell)
{
    for (size_t row = 0; row < rows.count; row++) {
        if (bytes >= whole)
            deal(step, row, rows.first + row * rows.bytes, whole, cell);
        else
            deal(step, row, rows.first + row * rows.bytes, bytes, cell);
    }
}

static bool pack_floats(const struct matrix *m, struct rows rows, uint8_t *to)
{
    const struct format *f = &formats[m->format];
    size_t taken = STEP * formats[format_unpacked(m->format)].bits / 8;

    for (size_t at = 0; at < rows.bytes; at += taken, rows.first += taken) {
        if (f->coding == CODING_F32) {
            deal_step(to, rows, rows.bytes - at, STEP * sizeof(float), 4);
        } else if (f->coding == CODING_F16) {
            deal_step(to, rows, rows.bytes - at, STEP * sizeof(uint16_t), 2);
        } else if (f->coding == CODING_BF16) {
            deal_step(to, rows, rows.bytes - at, STEP * sizeof(uint16_t), 4);
        } else {
            uint16_t plain[PANEL_ROWS * STEP];
            if (rows.count < PANEL_ROWS || rows.bytes - at < taken)
                memset(plain, 0, sizeof plain);
            deal_step((uint8_t *)plain, rows, rows.bytes - at, STEP * sizeof(uint16_t), 4);
            if (!bf12_pack(plain, to))
                return false;
        }
        to += format_header_bytes(f) + format_step_bytes(f);
    }
    return true;
}

static void pack_header(const struct format *f, uint8_t *header, size_t row,
                        const struct quant_step *step)
{
    uint16_t half = f->scale == SCALE_F16 ? f32_to_f16(step->scale) : f32_to_bf16(step->scale);

    if (f->scale == SCALE_F32)
        deal(header, row, &step->scale, 4, 4);
    else if (f->scale == SCALE_E8M0)
        header[row] = (uint8_t)(f32_to_bits(step->scale) >> 23);
    else
        deal(header, row, &half, 2, 2);
    if (f->min)
        deal(header + format_scale_bytes(f), row, &(uint16_t){f32_to_f16(step->min)}, 2, 2);
}

/* Codes of 4 to 6 bits, four to a word, as format.h lays them out. */
static void pack_narrow_codes(const struct format *f, uint8_t *planes, size_t row,
                              const uint8_t codes[STEP])
{
    uint32_t quads[STEP / 4], words[6] = {0};

    memcpy(quads, codes, sizeof quads);
    for (unsigned q = 0; q < STEP / 4; q++) {
        words[q / 2] |= (quads[q] & 0x0f0f0f0f) << q % 2 * 4;
        if (f->bits == 5)
            words[4] |= (quads[q] >> 4 & 0x01010101) << q;
        if (f->bits == 6)
            words[4 + q / 4] |= (quads[q] >> 4 & 0x03030303) << q % 4 * 2;
    }
    deal(planes, row, words, f->bits * sizeof *words, 4);
}

static void pack_codes(const struct format *f, uint8_t *planes, size_t row,
                       const struct quant_step *step)
{
    if (f->subscales) {
        planes[row] = (uint8_t)step->subscale[0];
        planes[PANEL_ROWS + row] = (uint8_t)(f->subscales == 2 ? step->subscale[1] : step->submin);
        planes += format_subscale_bytes(f);
    }
    if (f->coding == CODING_E4M3)
        deal(planes, row, step->codes, STEP, 2);
    else if (f->bits == 8)
        deal(planes, row, step->codes, STEP, 4);
    else
        pack_narrow_codes(f, planes, row, step->codes);
}

static void pack_quantized(const struct matrix *m, struct rows rows, uint8_t *to)
{
    const struct format *f = &formats[m->format];

    for (size_t s = 0; s < matrix_steps(m); s++) {
        size_t header_bytes = s * STEP % m->group ? 0 : format_header_bytes(f);

        for (size_t row = 0; row < rows.count; row++) {
            const struct quant_step *steps = (const void *)(rows.first + row * rows.bytes);
            if (header_bytes)
                pack_header(f, to, row, &steps[s]);
            pack_codes(f, to + header_bytes, row, &steps[s]);
        }
        to += header_bytes + format_step_bytes(f);
    }
}

bool matrix_pack(const struct matrix *m, size_t panel, const void *rows)
{
    struct rows from = {rows, min_size(PANEL_ROWS, m->rows - panel * PANEL_ROWS),
                        matrix_row_bytes(m)};
    uint8_t *to = m->panels + panel * m->panel_bytes;

    if (!formats[m->format].scale)
        return pack_floats(m, from, to);
    pack_quantized(m, from, to);
    return true;
}

void matrix_release(const struct matrix *m)
{
    for (size_t panel = 0; m->format == FORMAT_BF12 && panel < matrix_panels(m); panel++)
        bf12_release(m->panels + panel * m->panel_bytes, matrix_steps(m));
}
