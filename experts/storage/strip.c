#include "experts/storage/strip.h"

#include <math.h>

#include "experts/storage/floats.h"
#include "experts/storage/normal.h"
#include "experts/storage/view.h"

enum { ZEROS_PER_WORD = 8, INT4_MIDDLE = 8 };

static enum status not_finite(const struct view *view, struct error *err)
{
    if (!view->name)
        return fail(err, ERR_INVALID, "the random weights are too large for %s",
                    storage_types[view->type].name);
    return fail(err, ERR_INVALID,
                "%s: tensor %s holds a value that is NaN or infinite; the file is damaged, so "
                "download or convert it again",
                view->path, view->name);
}

/* With no memory, it only counts. */
static void *take(uint8_t *memory, size_t *used, size_t bytes)
{
    void *taken = memory ? memory + *used : NULL;

    *used += round_up(bytes, CACHE_LINE);
    return taken;
}

static size_t lay_out(struct strip *strip, size_t rows, uint8_t *memory)
{
    const struct stored *stored = strip->stored;
    size_t steps = divide_up(stored->cols, STEP), used = 0;
    size_t scale_bytes = rows * stored_tiles(stored) * sizeof(float); /* at the most */

    strip->values = take(memory, &used, rows * storage_bytes(stored->values.type, stored->cols));
    strip->stored_scales = take(memory, &used, scale_bytes);
    strip->scales = take(memory, &used, scale_bytes);
    strip->zeros = take(memory, &used, stored->zeros.name ? scale_bytes : 0);
    strip->steps = take(memory, &used, steps * sizeof *strip->steps);
    strip->floats = take(memory, &used, steps * STEP * sizeof *strip->floats);
    return used;
}

size_t strip_bytes(const struct stored *stored, size_t rows)
{
    return lay_out(&(struct strip){.stored = stored}, rows, NULL);
}

/* Where a row's entries begin among those read, if each row of entries serves so many rows. */
static size_t tiles_before(const struct strip *strip, size_t row, size_t served)
{
    size_t above = strip->stored->first_row;

    return ((above + row) / served - (above + strip->first_row) / served) *
           stored_tiles(strip->stored);
}

/* Reads the entries that serve the strip's rows. */
static enum status read_tiles(const struct strip *strip, const struct view *view, size_t rows,
                              size_t served, void *out, struct error *err)
{
    size_t top = strip->stored->first_row + strip->first_row;

    return view_read_rows(view, top / served, (top + rows - 1) / served - top / served + 1,
                          stored_tiles(strip->stored), out, err);
}

static enum status read_scales(const struct strip *strip, size_t rows, struct error *err)
{
    const struct stored *stored = strip->stored;
    size_t last_row = strip->first_row + rows - 1;
    size_t count = tiles_before(strip, last_row, stored->tile_rows) + stored_tiles(stored);
    struct view zeros = stored->zeros;

    TRY(read_tiles(strip, &stored->scales, rows, stored->tile_rows, strip->stored_scales, err));
    floats_widen(stored->scales.type, strip->stored_scales, count, strip->scales);
    if (!floats_finite(STORAGE_F32, strip->scales, count))
        return not_finite(&stored->scales, err);

    zeros.type = STORAGE_F32; /* for its size */
    return zeros.name ? read_tiles(strip, &zeros, rows, ZEROS_PER_WORD, strip->zeros, err) : OK;
}

static void draw_values(const struct strip *strip, size_t rows)
{
    const struct stored *stored = strip->stored;
    size_t row_bytes = storage_bytes(stored->values.type, stored->cols);

    for (size_t r = 0; r < rows; r++) {
        normal_row(stored->seed, strip->first_row + r, stored->deviation, stored->cols,
                   strip->floats);
        floats_narrow(stored->values.type, strip->floats, stored->cols,
                      strip->values + r * row_bytes);
    }
}

enum status strip_read(struct strip *strip, const struct stored *stored, size_t first_row,
                       size_t rows, void *memory, struct error *err)
{
    *strip = (struct strip){.stored = stored, .first_row = first_row};
    lay_out(strip, rows, memory);

    if (stored->deviation != 0)
        draw_values(strip, rows);
    else
        TRY(view_read_rows(&stored->values, first_row, rows, stored->cols, strip->values, err));
    if (!floats_finite(stored->values.type, strip->values, rows * stored->cols))
        return not_finite(&stored->values, err);
    return stored->scales.name ? read_scales(strip, rows, err) : OK;
}

const uint8_t *strip_row(const struct strip *strip, size_t row)
{
    const struct stored *stored = strip->stored;

    return strip->values +
           (row - strip->first_row) * storage_bytes(stored->values.type, stored->cols);
}

static enum status decode_row(const struct strip *strip, size_t row, struct quant_step *steps,
                              struct error *err)
{
    const struct stored *stored = strip->stored;
    bool finite = true;

    storage_types[stored->values.type].decode(strip_row(strip, row), stored->cols, steps);
    for (size_t s = 0; s < divide_up(stored->cols, STEP); s++)
        finite &= isfinite(steps[s].scale + steps[s].min) != 0;
    return finite ? OK : not_finite(&stored->values, err);
}

/* One row's share of the scales and zero points that lie in other tensors. */
struct row_tiles {
    size_t count;
    const float *scales;
    const uint32_t *zeros; /* or NULL */
    unsigned zero_shift;
};

static struct row_tiles tiles_of(const struct strip *strip, size_t row)
{
    const struct stored *stored = strip->stored;

    if (!stored->scales.name)
        return (struct row_tiles){0};
    return (struct row_tiles){
        .count = stored_tiles(stored),
        .scales = strip->scales + tiles_before(strip, row, stored->tile_rows),
        .zeros =
            stored->zeros.name ? strip->zeros + tiles_before(strip, row, ZEROS_PER_WORD) : NULL,
        .zero_shift = (stored->first_row + row) % ZEROS_PER_WORD * 4,
    };
}

static float zero_point(const struct row_tiles *tiles, size_t tile)
{
    return tiles->zeros ? (float)(tiles->zeros[tile] >> tiles->zero_shift & 15) : INT4_MIDDLE;
}

/* The column before which a tile ends. */
static size_t tile_end(const struct stored *stored, size_t tile)
{
    return min_size((tile + 1) * stored->tile_cols, stored->cols);
}

enum status strip_steps(const struct strip *strip, size_t row, struct quant_step *steps,
                        struct error *err)
{
    struct row_tiles tiles = tiles_of(strip, row);

    TRY(decode_row(strip, row, steps, err));
    for (size_t tile = 0, s = 0; tile < tiles.count; tile++) {
        for (size_t end = tile_end(strip->stored, tile); s * STEP < end; s++) {
            steps[s].scale = tiles.scales[tile];
            steps[s].min = -zero_point(&tiles, tile); /* only one format has a use for it */
        }
    }
    return OK;
}

enum status strip_floats(const struct strip *strip, size_t row, struct error *err)
{
    const struct stored *stored = strip->stored;
    const struct storage_type *type = &storage_types[stored->values.type];
    struct row_tiles tiles = tiles_of(strip, row);
    size_t cols = stored->cols, steps = divide_up(cols, STEP);
    float *floats = strip->floats;

    if (type->decode) {
        TRY(decode_row(strip, row, strip->steps, err));
        floats_from_steps(type->format, strip->steps, steps, floats);
    } else {
        floats_widen(stored->values.type, strip_row(strip, row), cols, floats);
    }
    memset(floats + cols, 0, (steps * STEP - cols) * sizeof *floats);

    for (size_t tile = 0; tile < tiles.count; tile++) {
        float scale = tiles.scales[tile], shift = INT4_MIDDLE - zero_point(&tiles, tile);
        size_t end = tile_end(stored, tile);
#pragma omp simd
        for (size_t c = tile * stored->tile_cols; c < end; c++)
            floats[c] = (floats[c] + shift) * scale;
    }
    /* A finite scale times a finite code can still overflow. */
    if ((type->decode || tiles.count) && !floats_finite(STORAGE_F32, floats, cols))
        return not_finite(&stored->values, err);
    return OK;
}
