/* invent.c - layers of seeded random weights, for the demo, presets and --random-weights. */
#include <math.h>

#include "experts/checkpoint/assemble.h"

/* Hands out one layer's random arrays, each with a seed of its own. */
struct inventor {
    enum storage type;
    uint64_t seed;
    struct moed_activation activation;
};

static struct stored invent(struct inventor *from, size_t rows, size_t cols, float deviation)
{
    return (struct stored){.rows = rows,
                           .cols = cols,
                           .values.type = from->type,
                           .deviation = deviation,
                           .seed = from->seed++};
}

/* Small, as a larger one would send most tokens to the same few experts. */
static struct stored invent_bias(struct inventor *from, size_t length)
{
    return invent(from, 1, length, 0.01F);
}

static struct stored_projection invent_projection(struct inventor *from, size_t rows, size_t cols,
                                                  bool biased)
{
    struct stored_projection p = {.matrix = invent(from, rows, cols, 1 / sqrtf((float)cols))};

    if (biased)
        p.bias = invent_bias(from, rows);
    return p;
}

static void invent_expert(struct inventor *from, const struct blueprint *b, size_t width,
                          bool biased, struct stored_expert *e)
{
    if (!(b->traits & TRAIT_UNGATED))
        e->gate = invent_projection(from, width, b->d_model, biased);
    e->up = invent_projection(from, width, b->d_model, biased);
    e->down = invent_projection(from, b->d_model, width, biased);
    e->activation = from->activation;
}

void invent_layer(const struct blueprint *b, enum storage type, struct stored_layer *layer)
{
    struct inventor from = {type, (uint64_t)layer->index << 32,
                            blueprint_activation(b, layer->index)};
    unsigned experts = b->rule.experts, traits = b->traits;

    for (unsigned i = 0; i < experts; i++)
        invent_expert(&from, b, b->d_hidden, traits & TRAIT_EXPERT_BIAS, &layer->experts[i]);
    if (!(traits & TRAIT_DENSE))
        layer->router = invent_projection(&from, experts, b->d_model, traits & TRAIT_ROUTER_BIAS);
    if (traits & TRAIT_SELECTION_BIAS)
        layer->selection_bias = invent_bias(&from, experts);
    if (b->d_shared)
        invent_expert(&from, b, b->d_shared, traits & TRAIT_SHARED_BIAS, &layer->shared);
    if (b->d_shared && traits & TRAIT_SHARED_GATE)
        layer->shared_gate = invent_projection(&from, 1, b->d_model, false);
}
