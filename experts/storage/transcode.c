#include "experts/storage/transcode.h"

#include <math.h>

#include "experts/storage/floats.h"
#include "experts/storage/pack.h"
#include "experts/storage/quantize.h"

enum { PREFETCH_PANELS = 2 };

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

/* A step_visitor that packs a step as it is. If the file holds the matrix transposed, it also
 * prefetches the memory for a later panel's step. */
static enum status pack(void *context, size_t top, size_t left, const struct step *step,
                        UNUSED struct error *err)
{
    const struct transcode *job = context;

    if (view_is_transposed(&job->from->values)) /* its steps go down the panels */
        pack_prefetch(job->to, top + PREFETCH_PANELS * PANEL_ROWS, left);
    pack_step(job->to, top, left, step, job->spills);
    return OK;
}

/* A step_visitor that rounds a step of f32 to bf16, q8_0 or q4_0 and packs it. It fails if a weight
 * is too large for the format. Quantizing also raises the job's largest_scale. */
static enum status round_and_pack(void *context, size_t top, size_t left, const struct step *floats,
                                  struct error *err)
{
    struct transcode *job = context;
    struct step step;
    bool fits;

    if (formats[job->to->format].scale) {
        float scale = quantize(job->to->format, floats, &step);
        job->largest_scale = scale > job->largest_scale ? scale : job->largest_scale;
        fits = isfinite(scale);
    } else {
        floats_to_bf16(floats, &step);
        fits = floats_finite(FORMAT_BF16, step.words, STEP / 2);
    }
    return fits ? pack(job, top, left, &step, err)
                : transcode_misfit(job->from, job->to, "large", err);
}

enum status transcode(struct transcode *job, void *room, struct error *err)
{
    const enum format_id to = format_unpacked(job->to->format);
    const bool agree = stored_shape(job->from).format == to;
    const struct stored_scan scan = {
        .stored = job->from,
        .first_panel = job->first_panel,
        .panels = job->panels,
        .as_floats = to == FORMAT_F32 ? job->from->values.type != STORAGE_F32 : !agree,
        .visit = agree || to == FORMAT_F32 ? pack : round_and_pack,
        .context = job,
        .notes = job->notes,
    };
    return scan_steps(&scan, room, err);
}

/* A step_visitor that copies row 0 of a step of f32 to its place in a vector. */
static enum status copy_first_row(void *context, UNUSED size_t top, size_t left,
                                  const struct step *step, UNUSED struct error *err)
{
    float *vector = context;

    for (size_t c = 0; c < STEP; c++)
        vector[left + c] = step->floats[c][0];
    return OK;
}

enum status transcode_vector(const struct stored *from, float *to, struct scan_notes *notes,
                             void *room, struct error *err)
{
    const struct stored_scan scan = {.stored = from,
                                     .panels = 1,
                                     .as_floats = true,
                                     .visit = copy_first_row,
                                     .context = to,
                                     .notes = notes};

    return scan_steps(&scan, room, err);
}
