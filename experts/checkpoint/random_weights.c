#include "experts/checkpoint/random_weights.h"

#include <math.h>

/* Hands out one layer's random arrays, each with a seed of its own. */
struct random_source {
    enum storage type;
    uint64_t seed;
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

/* A random expert, with no activation yet, on tokens of d_model values. */
static struct stored_expert random_expert(struct random_source *source, unsigned traits,
                                          size_t d_model, size_t width, bool biased)
{
    struct stored_expert e = {0};

    if (!(traits & TRAIT_UNGATED))
        e.gate = random_projection(source, width, d_model, biased);
    e.up = random_projection(source, width, d_model, biased);
    e.down = random_projection(source, d_model, width, biased);
    return e;
}

/* Gives a layer random values for what only a few families have, if config calls for it: a table of
 * experts by token id, a router's norm or latent projections. */
static void random_extras(struct random_source *source, const struct model_config *config,
                          struct stored_layer *layer)
{
    const bool biased = config->traits & TRAIT_SHARED_BIAS;

    if (config->by_layer[layer->index].by_token_id)
        layer->token_experts = random_array(source, config->vocab_size, layer->rule.top_k, 1);
    if (config->traits & TRAIT_BESIDE_DENSE)
        layer->router_norm =
            random_array(source, 1, config->d_model, sqrtf((float)config->d_model));
    if (config->d_latent) {
        layer->latent_in = random_projection(source, config->d_latent, config->d_model, biased);
        layer->latent_out = random_projection(source, config->d_model, config->d_latent, biased);
    }
}

void random_layer(const struct model_config *config, enum storage type, struct stored_layer *layer)
{
    struct random_source source = {type, (uint64_t)layer->index << 32};
    const unsigned index = layer->index, experts = layer->rule.experts, traits = config->traits;
    const size_t d_expert = config->d_latent ? config->d_latent : config->d_model;

    for (unsigned i = 0; i < experts; i++) {
        layer->experts[i] =
            random_expert(&source, traits, d_expert, model_config_d_hidden(config, index),
                          traits & TRAIT_EXPERT_BIAS);
        layer->experts[i].activation = model_config_activation(config, index, false);
    }
    if (!(traits & TRAIT_DENSE))
        layer->router =
            random_projection(&source, experts, config->d_model, traits & TRAIT_ROUTER_BIAS);
    if (traits & TRAIT_SELECTION_BIAS)
        layer->selection_bias = random_bias(&source, experts);
    if (config->d_shared) {
        layer->shared = random_expert(&source, traits, config->d_model, config->d_shared,
                                      traits & TRAIT_SHARED_BIAS);
        layer->shared.activation = model_config_activation(config, index, true);
    }
    if (config->d_shared && traits & TRAIT_SHARED_GATE)
        layer->shared_gate = random_projection(&source, 1, config->d_model, false);
    random_extras(&source, config, layer);
}
