#include "experts/run/matmul.h"

#include <string.h>

/* A job is cut into slabs of steps, so that a slab's inputs stay in L2 while the panels go by. */
enum { SLAB_BYTES = 256 << 10 };

void matmul_warm(const uint8_t *first, size_t bytes)
{
    for (size_t at = 0; at < min_size(bytes, PREFETCH_BYTES); at += CACHE_LINE)
        __builtin_prefetch(first + at);
}

/* Multiplies all the job's panels and tokens over the steps from begin to end - 1, a tile at a
 * time, and adds the results to the job's sums. The slab that begins at step 0 clears the sums
 * first. */
static void run_slab(const struct matmul *job, size_t begin, size_t end)
{
    const struct matrix *m = job->matrix;
    const uint8_t *first = matrix_panel(m, job->first_panel);
    size_t from = matrix_step_offset(m, begin), to = matrix_step_offset(m, end);
    const uint8_t *next_slab = end < matrix_steps(m) ? first + to : job->next;
    size_t block_bytes = operand_bytes(job->kernel->operand);
    size_t share = even_share(job->tokens, TILE_TOKENS);
    struct tile tile = {.group_steps = m->group / STEP, .x_stride = job->tokens * block_bytes};

    tile.next = first + from;
    for (size_t p = 0; p < job->panels; p++) {
        tile.weights = tile.next;
        tile.end = tile.weights + (to - from);
        tile.next =
            p + 1 < job->panels ? matrix_panel(m, job->first_panel + p + 1) + from : next_slab;
        for (size_t t = 0; t < job->tokens; t += share) {
            tile.tokens = min_size(share, job->tokens - t);
            tile.x = job->x + begin * tile.x_stride + t * block_bytes;
            tile.sums = job->sums + (p * job->tokens + t) * PANEL_ROWS;
            if (begin == 0)
                memset(tile.sums, 0, tile.tokens * WORD_PLANE);
            job->kernel->tile(&tile);
        }
        if (job->pauses)
            team_pause(*job->pauses);
    }
}

void matmul(const struct matmul *job)
{
    size_t steps = matrix_steps(job->matrix);
    size_t fit = SLAB_BYTES / (job->tokens * operand_bytes(job->kernel->operand));
    size_t slab = round_up(even_share(steps, fit), job->matrix->group / STEP);

    for (size_t begin = 0; begin < steps; begin += slab)
        run_slab(job, begin, min_size(begin + slab, steps));
}
