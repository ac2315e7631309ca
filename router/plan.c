#include "router/plan.h"

#include <string.h>

#include "base/compiler.h"
#include "router/router.h"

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

void plan_build(struct plan *plan, const struct pair *pairs, size_t pair_count, unsigned experts,
                size_t wanted_tokens)
{
    const size_t most = min_size(max_size(wanted_tokens, FINE_BUNDLE_TOKENS), BUNDLE_TOKENS);
    uint32_t places[MAX_EXPERTS + 1], first = 0;

    memset(places, 0, experts * sizeof *places);
    for (size_t i = 0; i < pair_count; i++)
        places[pairs[i].expert]++;

    plan->bundle_count = 0;
    for (uint32_t e = 0; e < experts; e++) {
        uint32_t count = places[e];
        if (count > 0)
            add_bundles(plan, e, first, count, most);
        places[e] = first;
        first += count;
    }
    for (size_t i = 0; i < pair_count; i++)
        plan->pairs[places[pairs[i].expert]++] = pairs[i];
}
