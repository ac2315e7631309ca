/* plan.h - regroups a batch's token-expert pairs by expert, so that weights are read once. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A token, one of the experts that it goes to, and the weight of that expert's output. */
struct pair {
    uint32_t token, expert;
    float weight;
    uint32_t index; /* its place among the pairs before they are sorted by expert */
};

/* Consecutive pairs of one expert. An expert with many tokens has several. */
struct bundle {
    uint32_t expert, first, count;
};

/* The most tokens in a bundle, which bounds each thread's scratch memory. With this many tokens,
 * reading the expert's weights again for the next bundle costs next to nothing. A large team
 * needs finer work, and may lower the limit as far as FINE_BUNDLE_TOKENS. */
enum { BUNDLE_TOKENS = 256, FINE_BUNDLE_TOKENS = 64 };

/* Threads can sort this many equal stretches of the pairs at once. */
enum { MOST_STRETCHES = 16 };

struct plan {
    /* What to sort. Every pair's expert is below `experts`. */
    const struct pair *given;
    size_t pair_count, stretches;
    unsigned experts;

    uint32_t *places;       /* scratch: [stretches][experts] */
    struct pair *pairs;     /* by expert, then in the order given */
    struct bundle *bundles; /* by expert; needs room for plan_most_bundles() */
    size_t bundle_count;
};

/* The most bundles that so many pairs can make, however they are routed. */
size_t plan_most_bundles(size_t pair_count, unsigned experts);

/* The three steps of a stable counting sort: plan_count for every stretch, then plan_cut, and then
 * plan_place for every stretch. plan_cut makes the bundles. Each has at most wanted_tokens, once
 * that is brought within the two limits above. */
void plan_count(const struct plan *plan, size_t stretch);
void plan_cut(struct plan *plan, size_t wanted_tokens);
void plan_place(const struct plan *plan, size_t stretch);
