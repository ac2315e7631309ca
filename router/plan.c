#include "router/plan.h"

#include <string.h>

#include "base/compiler.h"

size_t plan_most_bundles(size_t pair_count, unsigned experts)
{
    return min_size(pair_count, experts) + pair_count / FINE_BUNDLE_TOKENS;
}

/* Cuts one expert's count pairs, from index first on, into the fewest equal bundles of at most
 * `most` pairs. */
static void add_bundles(struct plan *plan, uint32_t expert, uint32_t first, uint32_t count,
                        size_t most)
{
    for (uint32_t left = (uint32_t)divide_up(count, most); left > 0; left--) {
        uint32_t share = count / left;
        plan->bundles[plan->bundle_count++] = (struct bundle){expert, first, share};
        first += share;
        count -= share;
    }
}

static const struct pair *stretch_start(const struct plan *plan, size_t stretch)
{
    return plan->given + plan->pair_count * stretch / plan->stretches;
}

void plan_count(const struct plan *plan, size_t stretch)
{
    uint32_t *counts = plan->places + stretch * plan->experts;
    const struct pair *end = stretch_start(plan, stretch + 1);

    memset(counts, 0, plan->experts * sizeof *counts);
    for (const struct pair *pair = stretch_start(plan, stretch); pair < end; pair++)
        counts[pair->expert]++;
}

/* Replaces each count by the place of the first pair that it counted. */
void plan_cut(struct plan *plan, size_t wanted_tokens)
{
    const size_t most = min_size(max_size(wanted_tokens, FINE_BUNDLE_TOKENS), BUNDLE_TOKENS);
    const size_t experts = plan->experts, end = plan->stretches * experts;
    uint32_t next = 0;

    plan->bundle_count = 0;
    for (uint32_t e = 0; e < experts; e++) {
        const uint32_t first = next;

        for (size_t at = e; at < end; at += experts) {
            const uint32_t count = plan->places[at];
            plan->places[at] = next;
            next += count;
        }
        if (next > first)
            add_bundles(plan, e, first, next - first, most);
    }
}

void plan_place(const struct plan *plan, size_t stretch)
{
    uint32_t *places = plan->places + stretch * plan->experts;
    const struct pair *end = stretch_start(plan, stretch + 1);

    for (const struct pair *pair = stretch_start(plan, stretch); pair < end; pair++)
        plan->pairs[places[pair->expert]++] = *pair;
}
