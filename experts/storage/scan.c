#include "experts/storage/scan.h"

#include <assert.h>

#include "experts/storage/digest.h"
#include "experts/storage/floats.h"
#include "experts/storage/normal.h"
#include "experts/storage/scales.h"
#include "experts/storage/words.h"

enum {
    CHUNK_BYTES = 256 << 10,
    WORDS_CHUNK_BYTES = 1 << 20, /* words are mostly transposed, so short chunks mean short reads */
    MOST_LINE_BYTES = 16 << 10,  /* longer rows and columns are read in pieces */

    /* A run is transposed at once. It is 256 values of each row, or 256 bytes if they are
     * floats. */
    MOST_RUN_BYTES = 5 * 4 * TRANSPOSED_WORDS,
    RUN_PLANES = MOST_RUN_BYTES / 4 + 1, /* a decoder may read one plane too many */
};

/* A scan's state, at the front of its room. A chunk's values follow it, then the chunk's scales,
 * and then what reordering needs, if the matrix has groups. */
struct scanner {
    struct step step, floats;
    plane run[RUN_PLANES];
    struct stored_scan scan;
    const struct storage_type *type;
    unsigned group;
    struct scales scales;
    struct digest digest;
    int32_t *order; /* of a reordered matrix: the file's column for each column */
    plane *panel;   /* of a reordered matrix: all the words of the panel that is being visited */
    struct error *err;
};

/* Chunks ------------------------------------------------------------------------------------- */

/* The number of columns to read at once: all of a reordered matrix, 256 of codes that share words,
 * a few of a transposed matrix, and otherwise up to 16 KiB of each row. */
static size_t chunk_cols(const struct stored *stored)
{
    size_t most_groups = MOST_LINE_BYTES / storage_bytes(stored->values.type, MAX_GROUP);

    if (stored->reordered) /* a step may take any of them */
        return stored->cols;
    if (stored->packing)
        return min_size(MAX_GROUP, stored->cols);
    if (view_is_transposed(&stored->values)) /* few and long lines, for few system calls */
        return min_size(round_up(CACHE_LINE / storage_bytes(stored->values.type, 1), STEP),
                        stored->cols);
    return min_size(even_share(divide_up(stored->cols, MAX_GROUP), most_groups) * MAX_GROUP,
                    stored->cols);
}

size_t scan_panels(const struct stored *stored)
{
    const struct view *view = &stored->values;
    size_t most_rows = view_is_transposed(view)
                           ? MOST_LINE_BYTES / max_size(view->row_stride, 1)
                           : CHUNK_BYTES / storage_bytes(view->type, chunk_cols(stored));

    if (stored->packing)
        most_rows = WORDS_CHUNK_BYTES / storage_bytes(view->type, chunk_cols(stored));
    return even_share(divide_up(stored->rows, PANEL_ROWS), max_size(most_rows / PANEL_ROWS, 1));
}

/* The view from which a chunk's values are read. If codes share words, it is a view of those words,
 * and area is changed from weights to words. */
static struct view chunk_view(const struct stored *stored, struct area *area)
{
    if (!stored->packing)
        return stored->values;
    *area = words_area(stored, *area);
    return words_view(stored);
}

/* The memory for one chunk's values. Random weights need none. */
static size_t values_room(const struct stored *stored)
{
    struct area most = {0, scan_panels(stored) * PANEL_ROWS, 0, chunk_cols(stored)};
    struct view view = chunk_view(stored, &most);

    return stored->deviation != 0 ? 0 : view_room(&view, most.rows, most.cols);
}

/* The memory for one chunk's values, scales and zero points. */
static size_t chunk_room(const struct stored *stored)
{
    return values_room(stored) +
           scales_room(stored, scan_panels(stored) * PANEL_ROWS, chunk_cols(stored));
}

/* The words in a row of a reordered matrix, or 0 for any other matrix. */
static size_t panel_words(const struct stored *stored)
{
    return stored->reordered ? words_area(stored, (struct area){.cols = stored->cols}).cols : 0;
}

size_t scan_room(const struct stored *stored)
{
    return sizeof(struct scanner) + chunk_room(stored) + 2 * stored_order_room(stored) +
           round_up(panel_words(stored), TRANSPOSED_WORDS) * sizeof(plane);
}

/* Steps -------------------------------------------------------------------------------------- */

/* Fails, naming the damaged tensor, unless finite is true. */
static enum status check(bool finite, const struct view *view, struct error *err)
{
    if (finite)
        return OK;
    return fail(err, ERR_INVALID,
                "%s: tensor %s holds a value that is NaN or infinite; the file is damaged, so "
                "download or convert it again",
                view->path, view->name);
}

enum content { CONTENT_VALUES, CONTENT_SCALES, CONTENT_SUBSCALES };

/* A number that identifies some planes in the digest: what they hold, and their first weight's row
 * and column. */
static uint64_t place_of(enum content content, size_t top, size_t left)
{
    return (uint64_t)top << 32 | left << 2 | content;
}

/* Gives a step its separate scales and zero points at column col, and fails if one is not finite.
 * Where col begins a scale block, it also adds them to the digest. */
static enum status fill_scales(struct scanner *sc, size_t top, size_t col, struct step *step)
{
    const struct stored *stored = sc->scan.stored;

    scales_fill(&sc->scales, top, col, step);
    if (col % stored->block_cols == 0) /* true once for each scale, in any scan */
        digest_add_pair(&sc->digest, place_of(CONTENT_SCALES, top, col), step->scale, step->min);
    return check(floats_finite_scales(step), &stored->scales, sc->err);
}

/* Gives a step NVFP4's matrix scale and its own two subscales, and adds them to the digest. Fails,
 * naming the tensor, if a subscale is NaN or negative. */
static enum status fill_nvfp4(struct scanner *sc, size_t top, size_t col, struct step *step)
{
    const struct view *view = &sc->scan.stored->scales;

    if (!scales_fill_nvfp4(&sc->scales, top, col, step))
        return fail(sc->err, ERR_INVALID,
                    "%s: tensor %s holds a scale that is NaN or negative; the file is damaged, so "
                    "download or convert it again",
                    view->path, view->name);
    if (col == 0)
        digest_add_pair(&sc->digest, place_of(CONTENT_SCALES, top, col), step->scale, step->min);
    digest_add_pair(&sc->digest, place_of(CONTENT_SUBSCALES, top, col), step->subscales[0],
                    step->subscales[1]);
    return OK;
}

/* Dequantizes a step into the scanner's floats, applying any separate scales, and checks that the
 * results are finite. Columns past the end of the matrix become 0, and the step's own scales may be
 * overwritten. */
static enum status dequantize_step(struct scanner *sc, size_t top, size_t left, struct step *step)
{
    const struct stored *stored = sc->scan.stored;
    const size_t cols = min_size(stored->cols - left, STEP);
    const bool unscaled = stored->scales.name && !stored->matrix_scale.name;

    for (size_t r = 0; unscaled && r < PANEL_ROWS; r++) {
        step->scale[r] = 1;
        step->min[r] = 0;
    }
    floats_dequantize(sc->type->format, step, &sc->floats);
    for (size_t first = 0, end; unscaled && first < cols; first = end) {
        end = min_size(round_up(left + first + 1, stored->block_cols) - left, cols);
        TRY(fill_scales(sc, top, left + first, &sc->floats));
        scales_apply(stored, &sc->floats, first, end);
    }
    if (cols < STEP)
        memset(sc->floats.floats[cols], 0, (STEP - cols) * WORD_PLANE);

    /* A finite scale times a finite code can still overflow. */
    return check(!formats[sc->type->format].scale ||
                     floats_finite(FORMAT_F32, sc->floats.words, STEP),
                 &stored->values, sc->err);
}

/* Completes the step that has just been decoded, with its scales or as floats, and hands it to the
 * visitor. It fails instead if a scale or a dequantized weight is not finite. */
static enum status visit_step(struct scanner *sc, size_t top, size_t left)
{
    const struct stored *stored = sc->scan.stored;
    struct step *step = &sc->step;

    if (sc->type->block_values >= STEP && (left & (sc->type->block_values - 1)) == 0)
        TRY(check(floats_finite_scales(step), &stored->values, sc->err));
    if (stored->matrix_scale.name)
        TRY(fill_nvfp4(sc, top, left, step));
    else if (stored->scales.name && !sc->scan.as_floats && (left & (sc->group - 1)) == 0)
        TRY(fill_scales(sc, top, left, step));
    if (sc->scan.as_floats) {
        TRY(dequantize_step(sc, top, left, step));
        step = &sc->floats;
    }
    return sc->scan.visit(sc->scan.context, top, left, step, sc->err);
}

/* Runs --------------------------------------------------------------------------------------- */

/* Zeroes the padding of a run: the rows from `rows` on, and each row's bytes from `bytes` on. */
static void trim(plane *run, size_t words, size_t rows, size_t bytes)
{
    for (size_t w = rows < PANEL_ROWS ? 0 : bytes / 4; w < words; w++) {
        size_t kept = min_size(bytes - min_size(bytes, 4 * w), 4);
        uint32_t mask = (uint32_t)((1ULL << 8 * kept) - 1);

        EACH_ROW (r)
            run[w][r] &= (uint32_t)r < (uint32_t)rows ? mask : 0;
    }
}

/* Makes so many planes of a panel's rows, whichever way the file holds them. */
static void make_planes(const struct scanner *sc, struct cells cells, size_t words, plane *planes)
{
    const struct stored *stored = sc->scan.stored;

    if (stored->packing == PACKING_OUTPUTS)
        words_transpose_nibbles(&cells, words, planes);
    else if (stored->values.cell_stride)
        cells_gather(&cells, stored->packing ? 4 : sc->type->block_bytes, words, planes);
    else
        cells_transpose(&cells, words, planes);
}

/* Makes planes of a run, zeroes its padding, checks that it is finite, adds it to the digest, and
 * decodes and visits its steps. */
static enum status visit_run(struct scanner *sc, struct area run, struct cells cells)
{
    const struct stored *stored = sc->scan.stored;
    const struct view *view = &stored->values;
    const size_t words = divide_up(storage_bytes(view->type, round_up(run.cols, STEP)), 4);

    assert(words <= MOST_RUN_BYTES / 4);
    if (stored->reordered)
        words_reorder(stored, sc->panel, sc->order + run.left, run.cols, sc->run);
    else
        make_planes(sc, cells, words, sc->run);
    trim(sc->run, words, run.rows, storage_bytes(view->type, run.cols));
    TRY(check(floats_finite(sc->type->format, sc->run, words), view, sc->err));
    digest_add(&sc->digest, place_of(CONTENT_VALUES, run.top, run.left), sc->run, words);

    for (size_t s = 0; s * STEP < run.cols; s++) {
        sc->type->decode(sc->run, s, &sc->step);
        TRY(visit_step(sc, run.top, run.left + s * STEP));
    }
    return OK;
}

/* The cells of a chunk from its row r and its column c on. */
static struct cells cells_at(const struct scanner *sc, struct cells cells, size_t r, size_t c)
{
    if (!sc->scan.stored->packing)
        return cells_from(cells, r, c / sc->type->block_values);
    const struct area words = words_area(sc->scan.stored, (struct area){.top = r, .left = c});
    return cells_from(cells, words.top, words.left);
}

/* Visits every run of a chunk that has been read. */
static PER_CPU enum status visit_chunk(struct scanner *sc, struct area chunk, struct cells cells)
{
    const size_t run_cols = MAX_GROUP / (sc->type->block_values == 1 ? sc->type->block_bytes : 1);

    for (size_t r = 0; r < chunk.rows; r += PANEL_ROWS) {
        if (sc->scan.stored->reordered)
            make_planes(sc, cells_at(sc, cells, r, 0), panel_words(sc->scan.stored), sc->panel);
        for (size_t c = 0; c < chunk.cols; c += run_cols) {
            struct area run = {chunk.top + r, min_size(PANEL_ROWS, chunk.rows - r), chunk.left + c,
                               min_size(run_cols, chunk.cols - c)};
            TRY(visit_run(sc, run, cells_at(sc, cells, r, c)));
        }
    }
    return OK;
}

/* Draws random weights for all the columns of an area's rows, and visits their steps. They are
 * rounded to bf16 if that is the stored type, and the padding is zero. */
static enum status visit_drawn(struct scanner *sc, struct area area)
{
    const struct stored *stored = sc->scan.stored;
    struct step *drawn = stored->values.type == STORAGE_BF16 ? &sc->floats : &sc->step;

    for (size_t top = area.top; top < area.top + area.rows; top += PANEL_ROWS) {
        for (size_t left = 0; left < stored->cols; left += STEP) {
            normal_step(stored->seed, top, left, stored->deviation, drawn);
            trim(drawn->words, STEP, min_size(PANEL_ROWS, stored->rows - top),
                 (stored->cols - left) * sizeof(float));
            if (drawn != &sc->step)
                floats_to_bf16(drawn, &sc->step);
            TRY(visit_step(sc, top, left));
        }
    }
    return OK;
}

enum status scan_steps(const struct stored_scan *scan, void *room, struct error *err)
{
    const struct stored *stored = scan->stored;
    struct scanner *sc = room;
    uint8_t *values = (uint8_t *)(sc + 1), *scales = values + values_room(stored);
    uint8_t *order_room = values + chunk_room(stored);
    struct area area = {.top = scan->first_panel * PANEL_ROWS};
    struct cells cells;

    sc->scan = *scan;
    sc->type = &storage_types[stored->values.type];
    sc->group = stored_shape(stored).group;
    sc->digest = (struct digest){0};
    sc->order = (void *)(order_room + stored_order_room(stored));
    sc->panel = (void *)(order_room + 2 * stored_order_room(stored));
    sc->err = err;
    area.rows = min_size(scan->panels * PANEL_ROWS, stored->rows - area.top);
    if (stored->deviation != 0)
        return visit_drawn(sc, area);
    if (stored->groups.name)
        TRY(stored_order(stored, sc->order, order_room, err));
    for (; area.left < stored->cols; area.left += area.cols) {
        area.cols = min_size(chunk_cols(stored), stored->cols - area.left);
        struct area in_view = area;
        struct view view = chunk_view(stored, &in_view);
        TRY(view_read(&view, in_view, values, &cells, &scan->notes->met_zeros, err));
        if (stored->scales.name)
            TRY(scales_read(&sc->scales, stored, area, scales, &scan->notes->met_zeros, err));
        TRY(visit_chunk(sc, area, cells));
    }
    scan->notes->checksum += digest_value(&sc->digest);
    return OK;
}
