/* warm.c - each thread takes the same rows of every matrix, expert after expert. Those are the rows
 * that it or a neighbour will multiply for one token (see start_bundle_schedule), which matters
 * where each group of cores has a cache of its own. */
#include "experts/run/warm.h"

/* A thread offers its CPU to other threads after reading about this many bytes. */
enum { YIELD_BYTES = 512 << 10 };

/* A CPU drops most prefetches if they come faster than memory answers. So each cache line is also
 * loaded, which sets the pace, and the prefetches run this far ahead of the loads. */
enum { LEAD_BYTES = 2048 };

struct warming {
    const struct layer *layer;
    struct team *team;
    const int32_t *experts;
    size_t count;
    size_t threads;
    moed_stop *stop;
    void *context;
    atomic_bool stopped;
};

/* Whether to give up. Only the leader may ask the caller. */
static bool should_stop(struct warming *warming, struct seat seat)
{
    if (seat.number == 0 && !warming->stopped && warming->stop && warming->stop(warming->context)) {
        warming->stopped = true;
        team_hurry(warming->team);
    }
    return warming->stopped;
}

/* Reads a matrix's panels from one fraction of its rows to another. */
static void warm_rows(struct warming *warming, struct seat seat, const struct matrix *m,
                      double from, double to)
{
    const size_t end = item_at(to, matrix_panels(m));

    for (size_t p = item_at(from, matrix_panels(m)); p < end && !should_stop(warming, seat); p++) {
        const uint8_t *panel = matrix_panel(m, p);
        for (size_t at = 0; at < m->panel_bytes; at += CACHE_LINE) {
            __builtin_prefetch(panel + at + LEAD_BYTES);
            (void)*(const volatile uint8_t *)(panel + at);
        }
    }
}

/* A lot stands for one thread's rows of all the matrices, in order. A claim lies within one lot. */
static void warm_claim(void *context, struct seat seat, struct claim claim)
{
    struct warming *warming = context;
    const double threads = (double)warming->threads;
    const double lot = (double)(size_t)((claim.from + claim.to) / 2 * threads);
    const size_t matrices = warming->count * MOED_PROJECTION_COUNT;
    const size_t end = item_at(claim.to * threads - lot, matrices);

    for (size_t i = item_at(claim.from * threads - lot, matrices); i < end; i++) {
        const struct expert *expert =
            layer_expert(warming->layer, (size_t)warming->experts[i / MOED_PROJECTION_COUNT]);
        warm_rows(warming, seat, &expert_projection(expert, i % MOED_PROJECTION_COUNT)->matrix,
                  lot / threads, (lot + 1) / threads);
    }
}

static void warm_job(void *context)
{
    struct warming *warming = context;
    const size_t bytes =
        warming->count * MOED_PROJECTION_COUNT * matrix_bytes(&warming->layer->experts->up.matrix);

    warming->threads = team_job_threads(warming->team);
    team_run(warming->team,
             &(struct phase){.run = warm_claim,
                             .context = warming,
                             .most_claims = max_size(bytes / YIELD_BYTES, warming->threads),
                             .yields = true});
}

void warm_experts(const struct layer *layer, struct team *team, const int32_t *experts,
                  size_t count, moed_stop *stop, void *context)
{
    struct warming warming = {.layer = layer,
                              .team = team,
                              .experts = experts,
                              .count = count,
                              .stop = stop,
                              .context = context};

    team_work(team, layer_threads(layer, layer->rule.top_k), warm_job, &warming);
}
