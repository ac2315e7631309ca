/* The layout is cut into stretches of equal size, and one task fills the panels that begin
 * in one stretch. So tasks are even whatever the matrices' sizes, and two threads rarely write to
 * the same huge page. */
#include "experts/load/loader.h"

#include <math.h>
#include <omp.h>

#include "base/pages.h"
#include "base/random.h"
#include "experts/storage/indexes.h"
#include "experts/storage/quantize.h"
#include "experts/storage/transcode.h"
#include "experts/storage/words.h"

enum {
    LEAST_STRETCH = 64 << 10,
    MOST_STRETCH = 16 << 20,
    TASKS_PER_THREAD = 8,
};

struct load {
    const struct layout *layout;
    struct spill_area spills;
    load_progress *progress;
    void *context;
    unsigned threads;
    size_t stretch_bytes, stretches;
    size_t scratch_bytes; /* for each thread */
    uint8_t *scratch;

    atomic_size_t bytes_done;
    atomic_size_t failed_task; /* the lowest task that has failed, so the message never varies */
    enum status status;
    struct error *err;
};

/* Chooses each thread's scratch size, and the stretch size: 16 MiB, or down to 64 KiB if that is
 * needed to give each thread TASKS_PER_THREAD tasks. */
static void size_load(struct load *load)
{
    const struct layout *layout = load->layout;

    for (const struct placement *p = layout->placements; p < layout->placements + layout->count;
         p++)
        if (!p->table)
            load->scratch_bytes = max_size(load->scratch_bytes, scan_room(p->from));

    load->stretch_bytes = MOST_STRETCH;
    while (load->stretch_bytes > LEAST_STRETCH &&
           layout->bytes / load->stretch_bytes < (size_t)load->threads * TASKS_PER_THREAD)
        load->stretch_bytes /= 2;
    load->stretches = divide_up(layout->bytes, load->stretch_bytes);
}

/* Tasks -------------------------------------------------------------------------------------- */

/* Counts more_bytes as done. On the calling thread of the load, it also tells the progress
 * callback, and fails with ERR_CANCELLED if that returns false. */
static enum status report(struct load *load, size_t more_bytes, struct error *err)
{
    size_t done = atomic_fetch_add(&load->bytes_done, more_bytes) + more_bytes;

    if (omp_get_thread_num() == 0 && load->progress && !load->progress(load->context, done))
        return fail(err, ERR_CANCELLED, "loading was cancelled");
    return OK;
}

/* Reads a vector, such as a bias or a scale, into its place in the block as floats, and reports the
 * progress. */
static enum status load_vector(struct load *load, struct placement *p, void *scratch,
                               struct error *err)
{
    TRY(transcode_vector(p->from, p->place, &p->notes, scratch, err));
    return report(load, round_up(p->from->cols, STEP) * sizeof(float), err);
}

/* Reads and checks a table of experts, or computes a reordered matrix's order, into its place in
 * the block. With random weights it draws the table, in which each row is a run of consecutive
 * experts. Then adds the entries to the placement's checksum, and reports the progress. */
static enum status load_table(struct load *load, struct placement *p, void *scratch,
                              struct error *err)
{
    const struct stored *from = p->from;
    const size_t count = (from->reordered ? 1 : from->rows) * from->cols;
    int32_t *table = p->place;

    if (from->reordered)
        TRY(stored_order(from, table, scratch, err));
    else if (from->values.name)
        TRY(indexes_read(&from->values, count, p->experts, "experts", table, err));
    for (size_t i = 0; i < count; i++) {
        if (!from->values.name)
            table[i] = (int32_t)((random_word(from->seed, i / from->cols) / 2 + i) % p->experts);
        p->notes.checksum += random_word((uint64_t)table[i], i);
    }
    return report(load, round_up(count * sizeof *table, CACHE_LINE), err);
}

/* How many of a matrix's panels belong to tasks before this offset in the layout. Panels are read
 * in groups of scan_panels, and a group belongs to the stretch in which it begins. */
static size_t panels_before(const struct placement *p, size_t offset)
{
    size_t bytes = max_size(offset, p->offset) - p->offset;
    size_t panels = divide_up(bytes, p->matrix->panel_bytes);

    return min_size(round_up(panels, scan_panels(p->from)), matrix_panels(p->matrix));
}

/* Reads and packs a matrix's panels from first up to end, reporting the progress. Then, under a
 * lock, adds the checksum and any zeros that it met to the placement, and its largest scale to the
 * placement's leader. */
static enum status load_panels(struct load *load, struct placement *p, size_t first, size_t end,
                               void *scratch, struct error *err)
{
    struct scan_notes notes = {0};
    struct transcode job = {
        .from = p->from, .to = p->matrix, .spills = &load->spills, .notes = &notes};
    size_t at_once = scan_panels(p->from);

    for (job.first_panel = first; job.first_panel < end; job.first_panel += job.panels) {
        job.panels = min_size(at_once, end - job.first_panel);
        TRY(transcode(&job, scratch, err));
        TRY(report(load, job.panels * p->matrix->panel_bytes, err));
    }
#pragma omp critical(findings)
    {
        p->leader->largest_scale = fmaxf(p->leader->largest_scale, job.largest_scale);
        p->notes.checksum += notes.checksum;
        p->notes.met_zeros |= notes.met_zeros;
    }
    return OK;
}

/* The placement that holds this offset of the layout, by binary search. */
static struct placement *placement_at(const struct layout *layout, size_t offset)
{
    size_t low = 0, high = layout->count;

    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(layout->placements[middle].offset <= offset ? &low : &high) = middle;
    }
    return &layout->placements[low];
}

/* Loads the vectors, the tables and the groups of panels that begin in one stretch of the layout.
 */
static enum status load_stretch(struct load *load, size_t stretch, struct error *err)
{
    const struct layout *layout = load->layout;
    size_t begin = stretch * load->stretch_bytes, end = begin + load->stretch_bytes;
    void *scratch = load->scratch + (size_t)omp_get_thread_num() * load->scratch_bytes;

    for (struct placement *p = placement_at(layout, begin);
         p < layout->placements + layout->count && p->offset < end; p++) {
        if (p->matrix)
            TRY(load_panels(load, p, panels_before(p, begin), panels_before(p, end), scratch, err));
        else if (p->offset >= begin)
            TRY(p->table ? load_table(load, p, scratch, err) : load_vector(load, p, scratch, err));
    }
    return OK;
}

/* Loads one stretch, unless an earlier one has failed. The earliest failure's error is kept. */
static void run_task(struct load *load, size_t task)
{
    struct error err;

    if (task > atomic_load(&load->failed_task))
        return;
    enum status status = load_stretch(load, task, &err);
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

/* Fails if quantizing found a projection too small for its scales in all of a layer's experts.
 * Training leaves single rows and whole experts near zero, and those may round away. But if a
 * projection is tiny in every expert, the model was scaled that way on purpose, and rounding it to
 * zero would erase the layer. */
static enum status check_scales(const struct layout *layout, struct error *err)
{
    for (const struct placement *p = layout->placements; p < layout->placements + layout->count;
         p++)
        if (p->largest_scale > 0 && p->largest_scale < QUANTIZE_COARSE_SCALE)
            return transcode_misfit(p->from, p->matrix, "small", err);
    return OK;
}

enum status loader_fill(const struct layout *layout, uint8_t *block, unsigned threads,
                        load_progress *progress, void *context, struct error *err)
{
    struct load load = {
        .layout = layout,
        .spills.start = block + layout->bytes,
        .progress = progress,
        .context = context,
        .threads = threads,
        .failed_task = SIZE_MAX,
        .err = err,
    };

    size_load(&load);
    size_t team_bytes = threads * load.scratch_bytes;
    load.scratch = pages_alloc(team_bytes);
    if (!load.scratch)
        return fail(err, ERR_MEMORY, "cannot allocate %zu bytes to load the weights", team_bytes);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (size_t task = 0; task < load.stretches; task++)
        run_task(&load, task);
    pages_free(load.scratch, team_bytes);

    TRY(load.status);
    TRY(check_scales(layout, err));
    return report(&load, 0, err);
}
