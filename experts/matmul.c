#include "experts/matmul.h"

#include <string.h>

/* The steps are cut twice. A slab of all the tokens' inputs stays in the L2 cache while the panels
 * go by. A chunk of one panel stays in L1 while the tokens go by, and the next is prefetched. */
size_t SLAB_BYTES = 384 << 10, CHUNK_BYTES = 16 << 10;

/* The most steps, in whole groups, whose bytes are near a budget and that divide steps evenly. */
static size_t steps_within(const struct matrix *m, size_t steps, size_t bytes, size_t budget)
{
    return round_up(divide_up(steps, divide_up(bytes, budget)), m->group / STEP);
}

/* Runs all the tokens over one chunk, in tiles of nearly equal size. */
static void run_chunk(const struct matmul *job, struct tile tile, size_t bytes)
{
    size_t tiles = divide_up(job->tokens, job->kernel->max_tokens), left = job->tokens;
    size_t block_bytes = operand_bytes(job->kernel->operand);

    tile.ahead_stride = divide_up(CACHE_LINE, tiles);
    for (size_t share = bytes / tiles; tiles > 0; tiles--) {
        tile.tokens = left / tiles;
        job->kernel->tile(&tile);
        left -= tile.tokens;
        tile.x += tile.tokens * block_bytes;
        tile.sums += tile.tokens * PANEL_ROWS;
        tile.ahead += share;
    }
}

void matmul(const struct matmul *job)
{
    const struct matrix *m = job->matrix;
    const uint8_t *first = m->panels + job->first_panel * m->panel_bytes;
    size_t steps = matrix_steps(m), panel_sums = job->tokens * PANEL_ROWS;
    size_t x_stride = job->tokens * operand_bytes(job->kernel->operand);
    size_t slab = steps_within(m, steps, steps * x_stride, SLAB_BYTES);
    size_t chunk = steps_within(m, slab, matrix_step_offset(m, slab), CHUNK_BYTES);
    size_t chunk_bytes = matrix_step_offset(m, chunk);

    for (size_t begin = 0; begin < steps; begin += slab) {
        size_t end = min_size(begin + slab, steps);
        const uint8_t *next_slab = end < steps ? first + matrix_step_offset(m, end) : job->next;
        const uint8_t *panel = first + matrix_step_offset(m, begin);

        for (size_t p = 0; p < job->panels; p++, panel += m->panel_bytes) {
            const uint8_t *next_panel = p + 1 < job->panels ? panel + m->panel_bytes : next_slab;
            struct tile tile = {.weights = panel,
                                .group_steps = m->group / STEP,
                                .x_stride = x_stride,
                                .sums = job->sums + p * panel_sums};

            if (begin == 0)
                memset(tile.sums, 0, panel_sums * sizeof(float));
            for (size_t s = begin; s < end; s += chunk, tile.weights += chunk_bytes) {
                tile.steps = min_size(chunk, end - s);
                tile.x = job->x + s * x_stride;
                tile.ahead = s + chunk < end ? tile.weights + chunk_bytes : next_panel;
                if (!tile.ahead)
                    tile.ahead = tile.weights;
                run_chunk(job, tile, chunk_bytes);
            }
        }
    }
}
