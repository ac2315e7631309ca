#include "experts/formats/matrix.h"

#include <assert.h>
#include <string.h>

#include "base/half.h"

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
    const struct format *f = &formats[m->format];
    return f->scale ? matrix_steps(m) * sizeof(struct quant_step) : m->cols * f->bits / 8;
}

/* Deals a row's bytes out to consecutive planes, cell bytes to each. */
static ALWAYS_INLINE void deal(uint8_t *planes, size_t row, const void *values, size_t bytes,
                               size_t cell)
{
    const uint8_t *from = values;
    size_t whole = bytes / cell * cell;

    planes += row * cell;
    for (size_t at = 0; at < whole; at += cell)
        memcpy(planes + at * PANEL_ROWS, from + at, cell);
    if (whole < bytes)
        memcpy(planes + whole * PANEL_ROWS, from + whole, bytes - whole);
}

static void pack_floats(const struct format *f, uint8_t *step, size_t row, const void *values,
                        size_t count)
{
    if (f->coding == CODING_F16)
        deal(step, row, values, count * 2, 2);
    else
        deal(step, row, values, count * f->bits / 8, 4);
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

bool matrix_pack(const struct matrix *m, size_t panel, const void *rows)
{
    const struct format *f = &formats[m->format];
    size_t row_count = min_size(PANEL_ROWS, m->rows - panel * PANEL_ROWS);
    size_t row_bytes = matrix_row_bytes(m);
    uint8_t *to = m->panels + panel * m->panel_bytes;

    for (size_t s = 0; s < matrix_steps(m); s++) {
        size_t header_bytes = s * STEP % m->group ? 0 : format_header_bytes(f);

        for (size_t row = 0; row < row_count; row++) {
            const void *from = (const uint8_t *)rows + row * row_bytes;
            if (!f->scale) {
                pack_floats(f, to, row, (const uint8_t *)from + s * STEP * f->bits / 8,
                            min_size(STEP, m->cols - s * STEP));
                continue;
            }
            const struct quant_step *step = (const struct quant_step *)from + s;
            if (header_bytes)
                pack_header(f, to, row, step);
            pack_codes(f, to + header_bytes, row, step);
        }
        to += header_bytes + format_step_bytes(f);
    }
    return true;
}

void matrix_release(const struct matrix *m)
{
    (void)m;
}
