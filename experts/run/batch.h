/* batch.h - a batch on its way through a layer, for the files that hold its phases. */
#pragma once

#include "experts/run/projection.h"

struct batch {
    const struct layer *layer;
    struct workspace *ws;
    const struct moed_activation *activation; /* NULL, or what replaces the routed experts' own */
    size_t tokens, pairs;
    size_t router_panels; /* 0 if no token needs the router */
    size_t run_tokens;    /* the tokens that are prepared together */
    bool gates_shared;    /* whether the shared expert has a gate that must be computed */
    bool any_unmerged;
    bool pauses; /* for the team's interlude */
};

/* Whether a span's tokens go through the layer's shared expert too. */
static inline bool runs_shared(const struct layer *layer, const struct moed_span *span)
{
    return span->y && span->operation != MOED_EXPERTS && has_matrix(&layer->shared.up);
}

/* The number of pairs that each of a span's tokens has, with that of the shared expert. */
static inline size_t pairs_per_token(const struct layer *layer, const struct moed_span *span)
{
    return span->y ? span->top_k + runs_shared(layer, span) : 0;
}

/* An expert of the same shape as a bundle's. Serial code asks this, because reading each expert's
 * own description would cost the leader a cache miss for every bundle. */
static inline const struct expert *bundle_shape(const struct layer *layer,
                                                const struct bundle *bundle)
{
    return bundle->expert < layer->rule.experts ? layer->experts : &layer->shared;
}

static inline struct worker batch_worker(const struct batch *batch, struct seat seat)
{
    return (struct worker){batch->layer,      batch->ws, &batch->ws->scratch[seat.number],
                           batch->activation, seat,      batch->pauses};
}
