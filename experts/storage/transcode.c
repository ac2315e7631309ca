#include "experts/storage/transcode.h"

#include <math.h>

#include "experts/storage/floats.h"
#include "experts/storage/quantize.h"
#include "experts/storage/strip.h"

enum way { WAY_FLOATS, WAY_STEPS, WAY_F32 };

static enum way way_between(const struct stored *from, const struct matrix *to)
{
    if (stored_shape(from).format != format_unpacked(to->format))
        return WAY_F32;
    if (formats[to->format].scale)
        return WAY_STEPS;
    return from->scales.name ? WAY_F32 : WAY_FLOATS;
}

size_t transcode_scratch_bytes(const struct stored *from, const struct matrix *to, size_t panels)
{
    size_t converted = way_between(from, to) == WAY_FLOATS ? 0 : matrix_row_bytes(to);

    return strip_bytes(from, panels * PANEL_ROWS) + PANEL_ROWS * converted;
}

enum status transcode_misfit(const struct stored *from, const struct matrix *to, const char *too,
                             struct error *err)
{
    const struct view *view = &from->values;
    const char *format = format_name(to->format);

    if (!view->name)
        return fail(err, ERR_INVALID, "the random weights are too %s for %s", too, format);
    return fail(err, ERR_INVALID, "%s: tensor %s has weights too %s for %s; leave out --weights",
                view->path, view->name, too, format);
}

/* Rounds a row of floats to the matrix's format. */
static enum status round_row(struct transcode *job, const float *floats, void *out,
                             struct error *err)
{
    const struct matrix *to = job->to;
    bool fits;

    if (formats[to->format].scale) {
        float scale = quantize(to->format, floats, matrix_steps(to), out);
        job->largest_scale = fmaxf(job->largest_scale, scale);
        fits = isfinite(scale);
    } else {
        enum storage type = to->format == FORMAT_F32 ? STORAGE_F32 : STORAGE_BF16;
        floats_narrow(type, floats, to->cols, out);
        fits = type == STORAGE_F32 || floats_finite(type, out, to->cols);
    }
    return fits ? OK : transcode_misfit(job->from, to, "large", err);
}

static enum status convert_row(struct transcode *job, enum way way, const struct strip *strip,
                               size_t row, void *out, struct error *err)
{
    if (way == WAY_STEPS)
        return strip_steps(strip, row, out, err);
    TRY(strip_floats(strip, row, err));
    return round_row(job, strip->floats, out, err);
}

enum status transcode(struct transcode *job, void *scratch, struct error *err)
{
    const struct matrix *to = job->to;
    const enum way way = way_between(job->from, to);
    const size_t first = job->first_panel * PANEL_ROWS, row_bytes = matrix_row_bytes(to);
    const size_t end = min_size(first + job->panels * PANEL_ROWS, to->rows);
    uint8_t *converted = (uint8_t *)scratch + strip_bytes(job->from, end - first);
    struct strip strip;

    TRY(strip_read(&strip, job->from, first, end - first, scratch, err));
    for (size_t top = first; top < end; top += PANEL_ROWS) {
        const void *rows = way == WAY_FLOATS ? strip_row(&strip, top) : converted;

        for (size_t r = 0; way != WAY_FLOATS && r < min_size(PANEL_ROWS, end - top); r++)
            TRY(convert_row(job, way, &strip, top + r, converted + r * row_bytes, err));
        if (!matrix_pack(to, top / PANEL_ROWS, rows))
            return fail(err, ERR_MEMORY, "out of memory while packing the weights");
    }
    return OK;
}
