/* compare.h - an earlier report, and how a run differs from it. */
#pragma once

#include "load/tally.h"

/* The figures of a run that are compared side by side. One that the run lacks is NaN. */
enum headline {
    HEADLINE_GENERATED,
    HEADLINE_BETWEEN_TOKENS,
    HEADLINE_FIRST_TOKEN,
    HEADLINE_LAYER_TOKENS,
    HEADLINE_CALL_LATENCY,
    HEADLINE_BATCH,
    HEADLINE_COUNT,
};

struct headline_name {
    const char *label, *key; /* in the text, and in JSON */
};
extern const struct headline_name headline_names[HEADLINE_COUNT];

double tally_headline(const struct tally *tally, enum headline headline);

struct earlier_report {
    double headlines[HEADLINE_COUNT];
    uint64_t **expert_tokens; /* for each of target->layers, its counts or else NULL */
    size_t layer_count;
};

/* Reads the JSON report of one run. It refuses a sweep's report, one that has no tokens for any
 * layer under test, and one in which such a layer has another number of experts. Call
 * earlier_release afterwards, whatever the result. */
MUST_CHECK enum status earlier_read(const char *path, const struct target *target,
                                    struct earlier_report *earlier, struct error *err);
void earlier_release(struct earlier_report *earlier);

/* An expert's share of its layer's load, from 0 to 1, in both runs. */
struct share_change {
    unsigned expert;
    double earlier, now;
};

/* How one layer's routing differs from the earlier report's. */
struct routing_shift {
    /* The least share of the load that would have to move to other experts to make the two alike:
     * 0 for equal shares, and 1 if no expert is used in both. It is their total variation
     * distance. */
    double moved;
    unsigned hottest_earlier, hottest_now;
    struct share_change gained_most, lost_most;
};

/* Fills in the shift of target->layers[layer]. Returns false unless it had tokens in both runs. */
bool routing_shift(const struct earlier_report *earlier, const struct tally *tally, size_t layer,
                   struct routing_shift *shift);
