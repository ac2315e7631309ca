#include "load/states.h"

#include <stdlib.h>

#include "base/normal.h"
#include "base/random.h"

enum status states_start(struct hidden_states *states, const struct target *target,
                         struct error *err)
{
    *states = (struct hidden_states){.layers = calloc(target->layer_count, sizeof *states->layers)};
    if (!states->layers)
        return fail(err, ERR_MEMORY, "out of memory");
    states->layer_count = target->layer_count;
    return OK;
}

void states_release(struct hidden_states *states)
{
    for (size_t i = 0; i < states->layer_count; i++) {
        free(states->layers[i].experts);
        free(states->layers[i].weights);
    }
    free(states->layers);
    free(states->token_ids);
    free(states->values);
    free(states->router_values);
}

enum status states_draw(struct hidden_states *states, const struct target *target,
                        size_t token_count, uint64_t seed, struct error *err)
{
    /* The layers share the rows, but each starts one row later than the layer before. */
    size_t rows = token_count + target->layer_count, d_model = target->d_model;

    states->token_count = token_count;
    states->values = calloc(rows * d_model, sizeof *states->values);
    states->token_ids = calloc(token_count, sizeof *states->token_ids);
    if (!states->values || !states->token_ids)
        return fail(err, ERR_MEMORY, "no memory for %zu random tokens", rows);

    for (size_t row = 0; row < rows; row++)
        normal_row(seed, row, d_model, states->values + row * d_model);
    for (size_t t = 0; t < token_count; t++)
        states->token_ids[t] = random_token_id(target, seed, t);
    for (size_t i = 0; i < target->layer_count; i++)
        states->layers[i].tokens = states->layers[i].router_tokens = states->values + i * d_model;
    return OK;
}

int32_t random_token_id(const struct target *target, uint64_t seed, size_t nth)
{
    return (int32_t)(random_word(~seed, nth) % max_size(1, target->vocab_size));
}
