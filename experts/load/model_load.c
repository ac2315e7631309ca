/* The model's memory is cut into equal stretches, and a task fills the walks that begin in one.
 * So tasks are even whatever the matrices' sizes, and threads rarely meet in a huge page. */
#include <inttypes.h>
#include <math.h>
#include <omp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/pages.h"
#include "experts/load/fingerprint.h"
#include "experts/load/part.h"
#include "experts/storage/quantize.h"
#include "experts/storage/transcode.h"

enum {
    LEAST_STRETCH = 64 << 10,
    MOST_STRETCH = 16 << 20,
    TASKS_PER_THREAD = 8,
};

struct load {
    struct model *model;
    load_progress *progress;
    void *context;
    unsigned threads;
    size_t stretch_bytes, stretches;
    size_t scratch_bytes; /* for each thread */
    uint8_t *scratch;

    atomic_size_t bytes_done;
    atomic_size_t failed_task; /* the first to fail, so that the message never varies */
    enum status status;
    struct error *err;
};

static void size_load(struct load *load)
{
    const struct model *model = load->model;

    for (const struct part *part = model->parts; part < model->parts + model->part_count; part++)
        load->scratch_bytes = max_size(load->scratch_bytes, walk_room(part->from));

    load->stretch_bytes = MOST_STRETCH;
    while (load->stretch_bytes > LEAST_STRETCH &&
           model->bytes / load->stretch_bytes < (size_t)load->threads * TASKS_PER_THREAD)
        load->stretch_bytes /= 2;
    load->stretches = divide_up(model->bytes, load->stretch_bytes);
}

/* Tasks -------------------------------------------------------------------------------------- */

static enum status report(struct load *load, size_t more_bytes, struct error *err)
{
    size_t done = atomic_fetch_add(&load->bytes_done, more_bytes) + more_bytes;

    if (omp_get_thread_num() == 0 && load->progress && !load->progress(load->context, done))
        return fail(err, ERR_CANCELLED, "loading was cancelled");
    return OK;
}

static enum status load_vector(struct load *load, const struct part *part, void *scratch,
                               struct error *err)
{
    TRY(transcode_vector(part->from, (void *)(load->model->memory + part->offset), scratch, err));
    return report(load, round_up(part->from->cols, STEP) * sizeof(float), err);
}

/* How many of a matrix's panels are in walks that begin before this offset in memory. */
static size_t panels_before(const struct part *part, size_t offset)
{
    size_t bytes = max_size(offset, part->offset) - part->offset;
    size_t panels = divide_up(bytes, part->matrix->panel_bytes);

    return min_size(round_up(panels, walk_panels(part->from)), matrix_panels(part->matrix));
}

static enum status load_panels(struct load *load, struct part *part, size_t first, size_t end,
                               void *scratch, struct error *err)
{
    struct transcode job = {.from = part->from, .to = part->matrix};
    size_t at_once = walk_panels(part->from);

    for (job.first_panel = first; job.first_panel < end; job.first_panel += job.panels) {
        job.panels = min_size(at_once, end - job.first_panel);
        TRY(transcode(&job, scratch, err));
        TRY(report(load, job.panels * part->matrix->panel_bytes, err));
    }
#pragma omp critical(largest_scale)
    part->leader->largest_scale = fmaxf(part->leader->largest_scale, job.largest_scale);
    return OK;
}

static struct part *part_holding(const struct model *model, size_t offset)
{
    size_t low = 0, high = model->part_count;

    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(model->parts[middle].offset <= offset ? &low : &high) = middle;
    }
    return &model->parts[low];
}

static enum status load_stretch(struct load *load, size_t stretch, struct error *err)
{
    const struct model *model = load->model;
    size_t begin = stretch * load->stretch_bytes, end = begin + load->stretch_bytes;
    void *scratch = load->scratch + (size_t)omp_get_thread_num() * load->scratch_bytes;

    for (struct part *part = part_holding(model, begin);
         part < model->parts + model->part_count && part->offset < end; part++) {
        if (part->matrix)
            TRY(load_panels(load, part, panels_before(part, begin), panels_before(part, end),
                            scratch, err));
        else if (part->offset >= begin)
            TRY(load_vector(load, part, scratch, err));
    }
    return OK;
}

static enum status set_fingerprint(const struct model *model, size_t i, struct error *err)
{
    struct layer *layer = &model->layers[i];
    uint64_t fingerprint;

    TRY(fingerprint_layer(&model->checkpoint->layers[i], &fingerprint, err));
    snprintf(layer->fingerprint, sizeof layer->fingerprint, "%016" PRIx64, fingerprint);
    snprintf(layer->etag, sizeof layer->etag, "%016" PRIx64, fingerprint);
    return OK;
}

/* The stretches come first, and then a task for each layer's fingerprint. */
static void run_task(struct load *load, size_t task)
{
    struct error err;

    if (task > atomic_load(&load->failed_task))
        return;
    enum status status = task < load->stretches
                             ? load_stretch(load, task, &err)
                             : set_fingerprint(load->model, task - load->stretches, &err);
    if (status == OK)
        return;
#pragma omp critical(failed_task)
    if (task < atomic_load(&load->failed_task)) {
        atomic_store(&load->failed_task, task);
        load->status = status;
        *load->err = err;
    }
}

/* The load ----------------------------------------------------------------------------------- */

static void place_parts(const struct model *model)
{
    for (const struct part *part = model->parts; part < model->parts + model->part_count; part++) {
        void *place = model->memory + part->offset;

        if (part->matrix)
            part->matrix->panels = place;
        else
            *part->vector = place;
    }
}

/* Training leaves single rows and whole experts near zero, and those may round away. But where a
 * projection is that small in every expert, its size was meant, and the rest makes up for it. */
static enum status check_scales(const struct model *model, struct error *err)
{
    for (const struct part *part = model->parts; part < model->parts + model->part_count; part++)
        if (part->largest_scale > 0 && part->largest_scale < QUANTIZE_COARSE_SCALE)
            return transcode_misfit(part->from, part->matrix, "small", err);
    return OK;
}

enum status model_load(struct model *model, unsigned threads, load_progress *progress,
                       void *context, struct error *err)
{
    struct load load = {.model = model, .progress = progress, .context = context, .err = err};

    atomic_init(&load.failed_task, SIZE_MAX);
    load.threads = threads;
    size_load(&load);
    model->memory = pages_alloc(model->bytes);
    if (!model->memory)
        return fail(err, ERR_MEMORY, "cannot allocate %zu bytes for the weights", model->bytes);
    place_parts(model);

    size_t team_bytes = load.threads * load.scratch_bytes;
    load.scratch = pages_alloc(team_bytes);
    if (!load.scratch)
        return fail(err, ERR_MEMORY, "cannot allocate %zu bytes to load the weights", team_bytes);
#pragma omp parallel for schedule(dynamic) num_threads(load.threads)
    for (size_t task = 0; task < load.stretches + model->layer_count; task++)
        run_task(&load, task);
    pages_free(load.scratch, team_bytes);

    TRY(load.status);
    TRY(check_scales(model, err));
    return report(&load, 0, err);
}
