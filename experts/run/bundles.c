#include "experts/run/bundles.h"

/* Sorting this many pairs takes about as long as the two waits that sharing the sort adds. */
enum { STRETCH_PAIRS = 512 };

/* The pairs of a token or two. */
enum { FEW_PAIRS = 20 };

/* One of the sort's two shared steps. */
struct sorting {
    const struct plan *plan;
    void (*step)(const struct plan *plan, size_t stretch);
};

static void sort_claim(void *context, UNUSED struct seat seat, struct claim claim)
{
    const struct sorting *sorting = context;
    const size_t stretches = sorting->plan->stretches;

    for (size_t s = item_at(claim.from, stretches); s < item_at(claim.to, stretches); s++)
        sorting->step(sorting->plan, s);
}

void plan_bundles(struct workspace *ws, size_t pairs, unsigned experts, const struct matrix *shape)
{
    const size_t threads = team_job_threads(ws->team);
    struct plan *plan = &ws->plan;

    plan->given = ws->pairs;
    plan->pair_count = pairs;
    plan->experts = experts;
    plan->stretches = min_size(min_size(divide_up(pairs, STRETCH_PAIRS), threads), MOST_STRETCHES);

    struct sorting sorting = {plan, plan_count};
    const struct phase phase = {sort_claim, &sorting, .most_claims = plan->stretches};
    team_run(ws->team, &phase);

    /* One panel of one bundle is the smallest task, and each thread should get about 16 of those.
     */
    plan_cut(plan, pairs * matrix_panels(shape) / (16 * threads));
    sorting.step = plan_place;
    team_run(ws->team, &phase);
}

/* For a token or two, every 8 threads get a band of their own. A row is then read by the same cores
 * whichever experts are chosen, which lets moed_warm put it into the right cache. A larger batch
 * has only a band for each NUMA node, since narrow tasks gather their tokens more often. */
void start_bundle_schedule(struct workspace *ws, const struct matrix *divided)
{
    schedule_start(&ws->schedule, divided,
                   ws->plan.pair_count <= FEW_PAIRS ? team_job_threads(ws->team) / 8 : 1);
}

void run_schedule(const struct workspace *ws, struct phase phase)
{
    phase.most_claims = claims_for(schedule_cost(&ws->schedule), team_job_threads(ws->team));
    team_run(ws->team, &phase);
}
