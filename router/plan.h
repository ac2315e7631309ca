/* plan.h - regroups a batch's token-expert pairs by expert, so that weights are read once. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct pair {
    uint32_t token, expert;
    float weight;
};

/* Consecutive pairs of one expert. An expert with more than BUNDLE_TOKENS has several. */
struct bundle {
    uint32_t expert, first, count;
};

/* Bounds each thread's scratch. Past it, reading an expert's weights again costs next to nothing.
 */
enum { BUNDLE_TOKENS = 256 };

struct plan {
    struct pair *pairs;     /* by expert, then in the order given */
    struct bundle *bundles; /* likewise; room for plan_most_bundles() */
    size_t bundle_count;
};

size_t plan_most_bundles(size_t pair_count, unsigned experts);

/* experts, at most MAX_EXPERTS + 1, exceeds every pair's expert. */
void plan_build(struct plan *plan, const struct pair *pairs, size_t pair_count, unsigned experts);
