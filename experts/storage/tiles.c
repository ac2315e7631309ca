#include "experts/storage/tiles.h"

#include "experts/storage/floats.h"

enum { ZEROS_PER_WORD = 8, INT4_MIDDLE = 8 };

/* The entries that serve an area of weights, if each serves so many rows. */
static struct area entries_for(const struct stored *stored, struct area area, size_t served)
{
    size_t top = stored->first_row + area.top, first = top / served;
    size_t left = area.left / stored->tile_cols;

    return (struct area){first, divide_up(top + area.rows, served) - first, left,
                         divide_up(area.left + area.cols, stored->tile_cols) - left};
}

/* An area need not begin where a tile does, so it may touch one more each way. */
static size_t entries_room(const struct stored *stored, const struct view *view, size_t rows,
                           size_t cols, size_t served)
{
    return view->name ? view_room(view, rows / served + 2, cols / stored->tile_cols + 2) : 0;
}

static struct view zero_words(const struct stored *stored)
{
    struct view words = stored->zeros;

    words.type = STORAGE_F32; /* for its size */
    return words;
}

size_t tiles_room(const struct stored *stored, size_t rows, size_t cols)
{
    struct view zeros = zero_words(stored);

    return entries_room(stored, &stored->scales, rows, cols, stored->tile_rows) +
           entries_room(stored, &zeros, rows, cols, ZEROS_PER_WORD);
}

enum status tiles_read(struct tiles *tiles, const struct stored *stored, struct area area,
                       uint8_t *room, bool *met_zeros, struct error *err)
{
    struct view zeros = zero_words(stored);

    *tiles = (struct tiles){.stored = stored, .area = area};
    TRY(view_read(&stored->scales, entries_for(stored, area, stored->tile_rows), room,
                  &tiles->scales, met_zeros, err));
    if (!zeros.name)
        return OK;
    room += entries_room(stored, &stored->scales, area.rows, area.cols, stored->tile_rows);
    return view_read(&zeros, entries_for(stored, area, ZEROS_PER_WORD), room, &tiles->zeros,
                     met_zeros, err);
}

/* The words at which a panel's entries begin, in one column of them. */
static ALWAYS_INLINE void gather(const struct tiles *tiles, struct cells column, size_t top,
                                 size_t rows, size_t served, plane *words)
{
    size_t above = tiles->stored->first_row;

    if (served == 1) {
        column = cells_from(column, top - tiles->area.top, 0);
        EACH_ROW (r)
            (*words)[r] = word_at(cells_from(column, r, 0).first);
        return;
    }
    size_t entry = (above + top) / served - (above + tiles->area.top) / served;
    for (uint32_t first = 0, shared = served - (above + top) % served; first < rows; entry++) {
        uint32_t word = word_at(cells_from(column, entry, 0).first);

        EACH_ROW (r)
            (*words)[r] = (uint32_t)r >= first ? word : (*words)[r];
        first += shared;
        shared = served;
    }
}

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

PER_CPU void tiles_fill(const struct tiles *tiles, size_t top, size_t col, struct step *step)
{
    const struct stored *stored = tiles->stored;
    const size_t tile = col / stored->tile_cols - tiles->area.left / stored->tile_cols;
    const uint32_t rows = min_size(PANEL_ROWS, stored->rows - top);
    plane words = {0};

    gather(tiles, cells_from(tiles->scales, 0, tile), top, rows, stored->tile_rows, &words);
    if (stored->scales.type == STORAGE_E8M0)
        widen_scales(STORAGE_E8M0, words, rows, step->scale);
    else if (stored->scales.type == STORAGE_F16)
        widen_scales(STORAGE_F16, words, rows, step->scale);
    else if (stored->scales.type == STORAGE_BF16)
        widen_scales(STORAGE_BF16, words, rows, step->scale);
    else
        widen_scales(STORAGE_F32, words, rows, step->scale);

    EACH_ROW (r)
        step->min[r] = -INT4_MIDDLE;
    if (!stored->zeros.name)
        return;
    gather(tiles, cells_from(tiles->zeros, 0, tile), top, rows, ZEROS_PER_WORD, &words);
    EACH_ROW (r) {
        uint32_t nibble = ((uint32_t)(stored->first_row + top) + (uint32_t)r) % ZEROS_PER_WORD;
        step->min[r] = -(float)(int32_t)(words[r] >> nibble * 4 & 15);
    }
}

PER_CPU void tiles_apply(struct step *floats, size_t first, size_t end)
{
    for (size_t c = first; c < end; c++)
        EACH_ROW (r)
            floats->floats[c][r] =
                (floats->floats[c][r] + (INT4_MIDDLE + floats->min[r])) * floats->scale[r];
}
