#include "experts/storage/walk.h"

#include <assert.h>

#include "experts/storage/digest.h"
#include "experts/storage/floats.h"
#include "experts/storage/normal.h"
#include "experts/storage/tiles.h"

enum {
    PATCH_BYTES = 256 << 10,
    MOST_LINE_BYTES = 16 << 10, /* longer rows and columns are read in pieces */

    /* A run is what is turned into planes at once: a whole group, unless it is of floats. */
    MOST_RUN_BYTES = 5 * 4 * TURNED_WORDS,
    RUN_PLANES = MOST_RUN_BYTES / 4 + 1, /* and one that a decoder may look at */
};

/* The front of a walk's room. A patch's values follow it, and then its tiles. */
struct walker {
    struct step step, floats;
    plane run[RUN_PLANES];
    struct stored_walk walk;
    const struct storage_type *type;
    unsigned group;
    struct tiles tiles;
    struct digest digest;
    struct error *err;
};

/* Patches ------------------------------------------------------------------------------------ */

static size_t patch_cols(const struct stored *stored)
{
    size_t most_groups = MOST_LINE_BYTES / storage_bytes(stored->values.type, MAX_GROUP);

    if (view_is_transposed(&stored->values)) /* few and long lines, for few system calls */
        return min_size(round_up(CACHE_LINE / storage_bytes(stored->values.type, 1), STEP),
                        stored->cols);
    return min_size(even_share(divide_up(stored->cols, MAX_GROUP), most_groups) * MAX_GROUP,
                    stored->cols);
}

size_t walk_panels(const struct stored *stored)
{
    const struct view *view = &stored->values;
    size_t most_rows = view_is_transposed(view)
                           ? MOST_LINE_BYTES / max_size(view->row_stride, 1)
                           : PATCH_BYTES / storage_bytes(view->type, patch_cols(stored));

    return even_share(divide_up(stored->rows, PANEL_ROWS), max_size(most_rows / PANEL_ROWS, 1));
}

static size_t values_room(const struct stored *stored)
{
    if (stored->deviation != 0)
        return 0;
    return view_room(&stored->values, walk_panels(stored) * PANEL_ROWS, patch_cols(stored));
}

size_t walk_room(const struct stored *stored)
{
    return sizeof(struct walker) + values_room(stored) +
           tiles_room(stored, walk_panels(stored) * PANEL_ROWS, patch_cols(stored));
}

/* Steps -------------------------------------------------------------------------------------- */

static enum status check(bool finite, const struct view *view, struct error *err)
{
    if (finite)
        return OK;
    return fail(err, ERR_INVALID,
                "%s: tensor %s holds a value that is NaN or infinite; the file is damaged, so "
                "download or convert it again",
                view->path, view->name);
}

/* What a plane holds, and so with its first weight's row and column, its place in the digest. */
enum content { CONTENT_VALUES, CONTENT_SCALES, CONTENT_ZERO_POINTS };

static uint64_t place_of(enum content content, size_t top, size_t left)
{
    return (uint64_t)top << 32 | left << 2 | content;
}

static enum status fill_scales(struct walker *w, size_t top, size_t col, struct step *step)
{
    const struct stored *stored = w->walk.stored;

    tiles_fill(&w->tiles, top, col, step);
    if (col % stored->tile_cols == 0) { /* every walk comes here once for each scale */
        digest_add(&w->digest, place_of(CONTENT_SCALES, top, col), step->scale, 1);
        if (stored->zeros.name)
            digest_add(&w->digest, place_of(CONTENT_ZERO_POINTS, top, col), step->min, 1);
    }
    return check(floats_finite_scales(step), &stored->scales, w->err);
}

/* Leaves what a step is worth in w->floats. */
static enum status widen(struct walker *w, size_t top, size_t left, struct step *step)
{
    const struct stored *stored = w->walk.stored;
    const size_t cols = min_size(stored->cols - left, STEP);

    for (size_t r = 0; stored->scales.name && r < PANEL_ROWS; r++) {
        step->scale[r] = 1;
        step->min[r] = 0;
    }
    floats_widen(w->type->format, step, &w->floats);
    for (size_t first = 0, end; stored->scales.name && first < cols; first = end) {
        end = min_size(round_up(left + first + 1, stored->tile_cols) - left, cols);
        TRY(fill_scales(w, top, left + first, &w->floats));
        tiles_apply(&w->floats, first, end);
    }
    if (cols < STEP)
        memset(w->floats.floats[cols], 0, (STEP - cols) * WORD_PLANE);

    /* A finite scale times a finite code can still overflow. */
    return check(!formats[w->type->format].scale ||
                     floats_finite(FORMAT_F32, w->floats.words, STEP),
                 &stored->values, w->err);
}

static enum status visit_step(struct walker *w, size_t top, size_t left)
{
    const struct stored *stored = w->walk.stored;
    struct step *step = &w->step;

    if ((left & (w->group - 1)) == 0) {
        if (w->type->block_values >= STEP)
            TRY(check(floats_finite_scales(step), &stored->values, w->err));
        else if (stored->scales.name && !w->walk.as_floats)
            TRY(fill_scales(w, top, left, step));
    }
    if (w->walk.as_floats) {
        TRY(widen(w, top, left, step));
        step = &w->floats;
    }
    return w->walk.visit(w->walk.context, top, left, step, w->err);
}

/* Runs --------------------------------------------------------------------------------------- */

/* Clears what came from beyond so many rows, and so many bytes of each. */
static void trim(plane *run, size_t words, size_t rows, size_t bytes)
{
    for (size_t w = rows < PANEL_ROWS ? 0 : bytes / 4; w < words; w++) {
        size_t kept = min_size(bytes - min_size(bytes, 4 * w), 4);
        uint32_t mask = (uint32_t)((1ULL << 8 * kept) - 1);

        EACH_ROW (r)
            run[w][r] &= (uint32_t)r < (uint32_t)rows ? mask : 0;
    }
}

static enum status visit_run(struct walker *w, struct area run, struct cells cells)
{
    const struct view *view = &w->walk.stored->values;
    const size_t words = divide_up(storage_bytes(view->type, round_up(run.cols, STEP)), 4);

    assert(words <= MOST_RUN_BYTES / 4);
    if (view->cell_stride)
        cells_weave(&cells, w->type->block_bytes, words, w->run);
    else
        cells_turn(&cells, words, w->run);
    trim(w->run, words, run.rows, storage_bytes(view->type, run.cols));
    TRY(check(floats_finite(w->type->format, w->run, words), view, w->err));
    digest_add(&w->digest, place_of(CONTENT_VALUES, run.top, run.left), w->run, words);

    for (size_t s = 0; s * STEP < run.cols; s++) {
        w->type->decode(w->run, s, &w->step);
        TRY(visit_step(w, run.top, run.left + s * STEP));
    }
    return OK;
}

static enum status visit_patch(struct walker *w, struct area patch, struct cells cells)
{
    const size_t run_cols = MAX_GROUP / (w->type->block_values == 1 ? w->type->block_bytes : 1);

    for (size_t r = 0; r < patch.rows; r += PANEL_ROWS) {
        for (size_t c = 0; c < patch.cols; c += run_cols) {
            struct area run = {patch.top + r, min_size(PANEL_ROWS, patch.rows - r), patch.left + c,
                               min_size(run_cols, patch.cols - c)};
            TRY(visit_run(w, run, cells_from(cells, r, c / w->type->block_values)));
        }
    }
    return OK;
}

static enum status visit_drawn(struct walker *w, struct area area)
{
    const struct stored *stored = w->walk.stored;
    struct step *drawn = stored->values.type == STORAGE_BF16 ? &w->floats : &w->step;

    for (size_t top = area.top; top < area.top + area.rows; top += PANEL_ROWS) {
        for (size_t left = 0; left < stored->cols; left += STEP) {
            normal_step(stored->seed, top, left, stored->deviation, drawn);
            trim(drawn->words, STEP, min_size(PANEL_ROWS, stored->rows - top),
                 (stored->cols - left) * sizeof(float));
            if (drawn != &w->step)
                floats_to_bf16(drawn, &w->step);
            TRY(visit_step(w, top, left));
        }
    }
    return OK;
}

enum status walk_steps(const struct stored_walk *walk, void *room, struct error *err)
{
    const struct stored *stored = walk->stored;
    struct walker *w = room;
    uint8_t *values = (uint8_t *)(w + 1), *tiles = values + values_room(stored);
    struct area area = {.top = walk->first_panel * PANEL_ROWS};
    struct cells cells;

    w->walk = *walk;
    w->type = &storage_types[stored->values.type];
    w->group = stored_shape(stored).group;
    w->digest = (struct digest){0};
    w->err = err;
    area.rows = min_size(walk->panels * PANEL_ROWS, stored->rows - area.top);
    if (stored->deviation != 0)
        return visit_drawn(w, area);
    for (; area.left < stored->cols; area.left += area.cols) {
        area.cols = min_size(patch_cols(stored), stored->cols - area.left);
        TRY(view_read(&stored->values, area, values, &cells, &walk->notes->met_zeros, err));
        if (stored->scales.name)
            TRY(tiles_read(&w->tiles, stored, area, tiles, &walk->notes->met_zeros, err));
        TRY(visit_patch(w, area, cells));
    }
    walk->notes->checksum += digest_value(&w->digest);
    return OK;
}
