#include "experts/checkpoint/random_weights.h"

#include <math.h>

/* Hands out one layer's random arrays, each with a seed of its own. */
struct random_source {
    enum storage type;
    uint64_t seed;
    struct moed_activation activation;
};

/* Describes rows x cols normally distributed values, and takes the source's next seed for them. */
static struct stored random_array(struct random_source *source, size_t rows, size_t cols,
                                  float deviation)
{
    return (struct stored){.rows = rows,
                           .cols = cols,
                           .values.type = source->type,
                           .deviation = deviation,
                           .seed = source->seed++};
}

/* A random bias. It is small, as a larger one would send most tokens to the same few experts. */
static struct stored random_bias(struct random_source *source, size_t length)
{
    return random_array(source, 1, length, 0.01F);
}

/* A random matrix, with a bias if biased is set. The deviation of 1/sqrt(cols) makes its outputs
 * about as large as its inputs. */
static struct stored_projection random_projection(struct random_source *source, size_t rows,
                                                  size_t cols, bool biased)
{
    struct stored_projection p = {.matrix =
                                      random_array(source, rows, cols, 1 / sqrtf((float)cols))};

    if (biased)
        p.bias = random_bias(source, rows);
    return p;
}

static void random_expert(struct random_source *source, const struct model_config *config,
                          size_t width, bool biased, struct stored_expert *e)
{
    if (!(config->traits & TRAIT_UNGATED))
        e->gate = random_projection(source, width, config->d_model, biased);
    e->up = random_projection(source, width, config->d_model, biased);
    e->down = random_projection(source, config->d_model, width, biased);
    e->activation = source->activation;
}

void random_layer(const struct model_config *config, enum storage type, struct stored_layer *layer)
{
    struct random_source source = {type, (uint64_t)layer->index << 32,
                                   model_config_activation(config, layer->index)};
    unsigned experts = config->rule.experts, traits = config->traits;

    for (unsigned i = 0; i < experts; i++)
        random_expert(&source, config, config->d_hidden, traits & TRAIT_EXPERT_BIAS,
                      &layer->experts[i]);
    if (!(traits & TRAIT_DENSE))
        layer->router =
            random_projection(&source, experts, config->d_model, traits & TRAIT_ROUTER_BIAS);
    if (traits & TRAIT_SELECTION_BIAS)
        layer->selection_bias = random_bias(&source, experts);
    if (config->d_shared)
        random_expert(&source, config, config->d_shared, traits & TRAIT_SHARED_BIAS,
                      &layer->shared);
    if (config->d_shared && traits & TRAIT_SHARED_GATE)
        layer->shared_gate = random_projection(&source, 1, config->d_model, false);
}
