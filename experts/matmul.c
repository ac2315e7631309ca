#include "experts/matmul.h"

#include <string.h>

/* A slab of the tokens' inputs stays in the L2 cache while the panels go by, and the sums of a
 * tile's tokens stay in L1 while the steps go by. */
size_t SLAB_BYTES = 384 << 10, TILE_TOKENS = 128, PREFETCH_BYTES = 8192;

/* The size of the pieces, when count is cut into the fewest equal ones of at most most. */
static size_t even_share(size_t count, size_t most)
{
    return divide_up(count, divide_up(count, most));
}

/* Takes all the tokens through the steps that tile describes. */
static void run_tiles(const struct matmul *job, struct tile tile)
{
    size_t share = even_share(job->tokens, TILE_TOKENS);

    for (size_t first = 0; first < job->tokens; first += share) {
        tile.tokens = min_size(share, job->tokens - first);
        job->kernel->tile(&tile);
        tile.x += share * operand_bytes(job->kernel->operand);
        tile.sums += share * PANEL_ROWS;
    }
}

void matmul(const struct matmul *job)
{
    const struct matrix *m = job->matrix;
    const uint8_t *first = m->panels + job->first_panel * m->panel_bytes;
    size_t steps = matrix_steps(m), group_steps = m->group / STEP;
    size_t x_stride = job->tokens * operand_bytes(job->kernel->operand);
    size_t slab = round_up(even_share(steps, SLAB_BYTES / x_stride), group_steps);

    for (size_t begin = 0; begin < steps; begin += slab) {
        size_t end = min_size(begin + slab, steps);
        size_t from = matrix_step_offset(m, begin), to = matrix_step_offset(m, end);
        const uint8_t *next_slab = end < steps ? first + to : job->next;

        for (size_t p = 0; p < job->panels; p++) {
            const uint8_t *panel = first + p * m->panel_bytes;
            struct tile tile = {
                .weights = panel + from,
                .end = panel + to,
                .next = p + 1 < job->panels ? panel + m->panel_bytes + from : next_slab,
                .group_steps = group_steps,
                .x = job->x + begin * x_stride,
                .x_stride = x_stride,
                .sums = job->sums + p * job->tokens * PANEL_ROWS,
            };
            if (begin == 0)
                memset(tile.sums, 0, job->tokens * WORD_PLANE);
            run_tiles(job, tile);
        }
    }
}
