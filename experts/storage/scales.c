#include "experts/storage/scales.h"

#include <math.h>

#include "base/half.h"
#include "experts/storage/floats.h"

/* The number of zero points in a 32-bit word: 8 for 4-bit codes, or 4 for 8-bit ones. */
static uint32_t zeros_per_word(const struct stored *stored)
{
    return 32 / stored_code_bits(stored);
}

/* The zero point of integer codes that have none in the file: the middle of their range. Floats get
 * 0. */
static float default_zero(const struct stored *stored)
{
    const struct format *f = &formats[storage_types[stored->values.type].format];

    return f->coding == CODING_UINT ? (float)(1U << (f->bits - 1)) : 0;
}

/* The area of a tensor of scales or zero points that covers an area of weights, if each of its
 * entries serves `served` rows. */
static struct area entries_for(const struct stored *stored, struct area area, size_t served)
{
    size_t top = stored->first_row + area.top, first = top / served;
    size_t left = area.left / stored->block_cols;

    return (struct area){first, divide_up(top + area.rows, served) - first, left,
                         divide_up(area.left + area.cols, stored->block_cols) - left};
}

/* The memory for reading the entries that cover rows x cols weights. Those need not begin where a
 * scale block does, so they may touch one more block in each direction. It is 0 if the view names
 * no tensor. */
static size_t entries_room(const struct stored *stored, const struct view *view, size_t rows,
                           size_t cols, size_t served)
{
    return view->name ? view_room(view, rows / served + 2, cols / stored->block_cols + 2) : 0;
}

/* The zero points, viewed as 32-bit words. */
static struct view zero_words(const struct stored *stored)
{
    struct view words = stored->zeros;

    words.type = STORAGE_F32; /* for its size */
    return words;
}

size_t scales_room(const struct stored *stored, size_t rows, size_t cols)
{
    struct view zeros = zero_words(stored);

    return entries_room(stored, &stored->scales, rows, cols, stored->block_rows) +
           entries_room(stored, &zeros, rows, cols, zeros_per_word(stored));
}

/* Reads NVFP4's scale for the whole matrix, as a factor: the reciprocal, if the file stores a
 * divisor. Fails, naming the tensor, if the stored value or the factor is not finite. */
static enum status read_matrix_scale(const struct stored *stored, float *factor, struct error *err)
{
    const struct view *view = &stored->matrix_scale;
    uint32_t bits = 0;

    TRY(view_read_bytes(view, 0, storage_bytes(view->type, 1), &bits, err));
    float value = view->type == STORAGE_F16
                      ? low_f16(bits)
                      : f32_from_bits(view->type == STORAGE_BF16 ? bits << 16 : bits);
    *factor = stored->matrix_scale_divides ? 1 / value : value;
    if (isfinite(value) && isfinite(*factor))
        return OK;
    return fail(err, ERR_INVALID,
                "%s: tensor %s is %g, which scales the weights to NaN or infinity; the file is "
                "damaged, so download or convert it again",
                view->path, view->name, value);
}

enum status scales_read(struct scales *scales, const struct stored *stored, struct area area,
                        uint8_t *room, bool *met_zeros, struct error *err)
{
    struct view zeros = zero_words(stored);

    *scales = (struct scales){.stored = stored, .area = area};
    TRY(view_read(&stored->scales, entries_for(stored, area, stored->block_rows), room,
                  &scales->values, met_zeros, err));
    if (stored->matrix_scale.name)
        TRY(read_matrix_scale(stored, &scales->matrix_scale, err));
    if (!zeros.name)
        return OK;
    room += entries_room(stored, &stored->scales, area.rows, area.cols, stored->block_rows);
    return view_read(&zeros, entries_for(stored, area, zeros_per_word(stored)), room,
                     &scales->zeros, met_zeros, err);
}

/* For each row of the panel that begins at top, loads the 32 bits at that row's entry in one column
 * of scales or zero points. Each entry serves `served` rows. */
static ALWAYS_INLINE void gather(const struct scales *scales, struct cells column, size_t top,
                                 size_t rows, size_t served, plane *words)
{
    size_t above = scales->stored->first_row;

    if (served == 1) {
        column = cells_from(column, top - scales->area.top, 0);
        EACH_ROW (r)
            (*words)[r] = word_at(cells_from(column, r, 0).first);
        return;
    }
    size_t entry = (above + top) / served - (above + scales->area.top) / served;
    for (uint32_t first = 0, shared = served - (above + top) % served; first < rows; entry++) {
        uint32_t word = word_at(cells_from(column, entry, 0).first);

        EACH_ROW (r)
            (*words)[r] = (uint32_t)r >= first ? word : (*words)[r];
        first += shared;
        shared = served;
    }
}

/* Converts the scale in the low bits of each word to f32. Rows from `rows` on get 0. */
static ALWAYS_INLINE void widen_scales(enum storage type, const plane words, uint32_t rows,
                                       float *scales)
{
    EACH_ROW (r) {
        uint32_t word = words[r];
        float scale = type == STORAGE_E8M0   ? e8m0_to_f32(word & 0xff)
                      : type == STORAGE_F16  ? low_f16(word)
                      : type == STORAGE_BF16 ? f32_from_bits(word << 16)
                                             : f32_from_bits(word);
        scales[r] = (uint32_t)r < rows ? scale : 0;
    }
}

PER_CPU void scales_fill(const struct scales *scales, size_t top, size_t col, struct step *step)
{
    const struct stored *stored = scales->stored;
    const size_t block = col / stored->block_cols - scales->area.left / stored->block_cols;
    const uint32_t rows = min_size(PANEL_ROWS, stored->rows - top);
    plane words = {0};

    gather(scales, cells_from(scales->values, 0, block), top, rows, stored->block_rows, &words);
    if (stored->scales.type == STORAGE_E8M0)
        widen_scales(STORAGE_E8M0, words, rows, step->scale);
    else if (stored->scales.type == STORAGE_F16)
        widen_scales(STORAGE_F16, words, rows, step->scale);
    else if (stored->scales.type == STORAGE_BF16)
        widen_scales(STORAGE_BF16, words, rows, step->scale);
    else
        widen_scales(STORAGE_F32, words, rows, step->scale);

    const float middle = default_zero(stored);
    EACH_ROW (r)
        step->min[r] = -middle;
    if (!stored->zeros.name)
        return;

    const uint32_t bits = stored_code_bits(stored), per_word = zeros_per_word(stored);
    const uint32_t first = (uint32_t)(stored->first_row + top), offset = stored->zero_offset;
    const enum packing packing = stored->packing;
    gather(scales, cells_from(scales->zeros, 0, block), top, rows, per_word, &words);
    EACH_ROW (r) {
        uint32_t shift = stored_place_in_word(packing, per_word, first + (uint32_t)r) * bits;
        step->min[r] = -(float)(int32_t)((words[r] >> shift & ((1U << bits) - 1)) + offset);
    }
}

PER_CPU bool scales_fill_nvfp4(const struct scales *scales, size_t top, size_t col,
                               struct step *step)
{
    const struct stored *stored = scales->stored;
    const uint32_t rows = min_size(PANEL_ROWS, stored->rows - top);
    const uint32_t mask = col + stored->block_cols < stored->cols ? 0xffff : 0xff;
    const size_t block = (col - scales->area.left) / stored->block_cols;
    uint32_t faults = 0;
    plane pairs;

    gather(scales, cells_from(scales->values, 0, block), top, rows, 1, &pairs);
    for (uint32_t r = 0; r < PANEL_ROWS; r++) {
        uint32_t pair = r < rows ? pairs[r] & mask : 0;

        faults |= pair | ((pair & 0x7f7f) + 0x0101); /* only NaN carries into the sign */
        step->scale[r] = scales->matrix_scale;
        step->min[r] = 0;
        step->subscales[0][r] = (int32_t)(pair & 0xff);
        step->subscales[1][r] = (int32_t)(pair >> 8);
    }
    return !(faults & 0x8080);
}

PER_CPU void scales_apply(const struct stored *stored, struct step *floats, size_t first,
                          size_t end)
{
    const float offset = (float)formats[storage_types[stored->values.type].format].offset;

    for (size_t c = first; c < end; c++)
        EACH_ROW (r)
            floats->floats[c][r] =
                (floats->floats[c][r] + (offset + floats->min[r])) * floats->scale[r];
}
