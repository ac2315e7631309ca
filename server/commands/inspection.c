#include "server/commands/inspection.h"

#include "server/work/limits.h"

const char *const score_names[] = {
    [SCORE_SOFTMAX] = "softmax",
    [SCORE_SIGMOID] = "sigmoid",
    [SCORE_SPARSEMIXER] = "sparsemixer",
    [SCORE_SQRT_SOFTPLUS] = "sqrtsoftplus",
};

static size_t count_values(const struct stored *stored)
{
    return stored->rows * stored->cols;
}

/* The number of values in a projection's matrix, bias and scale. */
static size_t count_projection(const struct stored_projection *p)
{
    return count_values(&p->matrix) + count_values(&p->bias) + count_values(&p->scale);
}

/* The number of values in an expert's three projections, with their biases and scales. */
static size_t count_expert(const struct stored_expert *e)
{
    return count_projection(&e->gate) + count_projection(&e->up) + count_projection(&e->down);
}

struct parameters count_parameters(const struct stored_layer *layer)
{
    size_t always = count_projection(&layer->router) + count_values(&layer->selection_bias) +
                    count_expert(&layer->shared) + count_projection(&layer->shared_gate) +
                    count_projection(&layer->latent_in) + count_projection(&layer->latent_out) +
                    count_values(&layer->router_norm) + count_values(&layer->weight_factors);
    size_t each = count_expert(layer->experts);

    return (struct parameters){always + each * layer->rule.experts,
                               always + each * layer->rule.top_k, layer->top_k_unknown};
}

enum status inspection_make(const struct options *options, const struct moed_model *stored,
                            struct inspection *report, struct error *err)
{
    const struct checkpoint *c = stored->checkpoint;
    struct moed_scenario scenario = scenario_for(options, stored, 0, c->layer_count);

    *report = (struct inspection){.stored = stored, .checkpoint = c};
    for (size_t i = 0; i < c->layer_count; i++) {
        struct parameters layer = count_parameters(&c->layers[i]);
        report->parameters.total += layer.total;
        report->parameters.active += layer.active;
        report->parameters.active_unknown |= layer.active_unknown;
    }
    for (scenario.weights = 0; scenario.weights < MOED_WEIGHTS_COUNT; scenario.weights++) {
        struct moed_memory memory;
        TRY(moed_estimate(stored, &scenario, &memory, err->message));
        report->weight_bytes[scenario.weights] = memory.weight_bytes;
        report->needed_bytes[scenario.weights] = memory_needed(options, memory);
        if (scenario.weights == options->engine.weights)
            report->scratch_bytes = memory.scratch_bytes;
    }
    return OK;
}
