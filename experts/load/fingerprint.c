#include "experts/load/fingerprint.h"

#include <string.h>

#include "experts/storage/normal.h"
#include "experts/storage/view.h"

enum { SAMPLE_BYTES = 256 };

/* Continues a 64-bit FNV-1a hash with these bytes. */
static void fnv1a(uint64_t *hash, const void *data, size_t size)
{
    const uint8_t *bytes = data;

    for (size_t i = 0; i < size; i++)
        // NOLINTNEXTLINE(clang-analyzer-core.Undefined*): it cannot follow the bytes of a double
        *hash = (*hash ^ bytes[i]) * 0x100000001b3U;
}

enum status fingerprint_add(uint64_t *hash, const struct stored *matrix, struct error *err)
{
    size_t bytes = matrix->rows * storage_bytes(matrix->values.type, matrix->cols);
    float sample[SAMPLE_BYTES / sizeof(float)];

    if (!matrix->rows)
        return OK;
    bytes = min_size(bytes, sizeof sample);
    if (matrix->deviation != 0) /* random weights have no file, so sample their seed and width */
        normal_row(matrix->seed, matrix->cols, COUNT_OF(sample), sample);
    else
        TRY(view_read_bytes(&matrix->values, 0, bytes, sample, err));
    fnv1a(hash, sample, bytes);
    return OK;
}

/* Continues the hash with an expert's gate, up and down. An up in its gate's tensor is left out. */
static enum status add_expert(uint64_t *hash, const struct stored_expert *expert, struct error *err)
{
    const char *gate = expert->gate.matrix.values.name, *up = expert->up.matrix.values.name;

    TRY(fingerprint_add(hash, &expert->gate.matrix, err));
    if (!gate || strcmp(gate, up) != 0)
        TRY(fingerprint_add(hash, &expert->up.matrix, err));
    return fingerprint_add(hash, &expert->down.matrix, err);
}

enum status fingerprint_layer(const struct stored_layer *layer, uint64_t *fingerprint,
                              struct error *err)
{
    *fingerprint = FINGERPRINT_START;
    TRY(fingerprint_add(fingerprint, &layer->router.matrix, err));
    for (unsigned e = 0; e < layer->rule.experts; e++)
        TRY(add_expert(fingerprint, &layer->experts[e], err));
    return add_expert(fingerprint, &layer->shared, err);
}

enum status fingerprint_projection(const struct stored_layer *layer, enum moed_projection which,
                                   struct moed_fingerprints *fingerprints, struct error *err)
{
    uint64_t *hashes[] = {&fingerprints->matrix, &fingerprints->bias, &fingerprints->scale};

    for (unsigned e = 0; e < layer->rule.experts; e++) {
        const struct stored_expert *expert = &layer->experts[e];
        const struct stored_projection *all[] = {&expert->gate, &expert->up, &expert->down};
        const struct stored *stored[] = {&all[which]->matrix, &all[which]->bias,
                                         &all[which]->scale};

        for (size_t i = 0; i < COUNT_OF(stored); i++) {
            if (e == 0)
                *hashes[i] = stored[i]->rows ? FINGERPRINT_START : 0;
            TRY(fingerprint_add(hashes[i], stored[i], err));
        }
    }
    return OK;
}

/* Continues the hash with numbers. They are all doubles, so that no struct's padding is hashed. */
static void add_numbers(uint64_t *hash, const double *numbers, size_t count)
{
    fnv1a(hash, numbers, count * sizeof *numbers);
}

#define ADD_NUMBERS(hash, ...) \
    add_numbers(hash, (double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__})))

static void add_activation(uint64_t *hash, struct moed_activation a)
{
    ADD_NUMBERS(hash, a.function, a.beta, a.limit, a.up_offset, a.limits_after, a.gate_soft_cap,
                a.up_soft_cap);
}

uint64_t layer_etag(const struct stored_layer *layer, const struct placement *placements,
                    size_t count)
{
    const struct routing_rule *rule = &layer->rule;
    uint64_t hash = FINGERPRINT_START;

    ADD_NUMBERS(&hash, rule->score, rule->experts, rule->top_k, rule->normalize, rule->epsilon,
                rule->scale, rule->jitter, rule->groups, rule->top_groups, rule->group_best,
                layer->weights_scale_input, layer->selection_bias.rows, rule->biases_logits,
                layer->averages_shared, layer->router_norm_epsilon);
    add_activation(&hash, layer->experts->activation);
    add_activation(&hash, layer->shared.activation);
    for (const struct placement *p = placements; p < placements + count; p++) {
        const struct stored *from = p->from;
        ADD_NUMBERS(&hash, from->rows, from->cols, from->values.type, from->deviation,
                    from->zero_offset);
        fnv1a(&hash, &from->seed, sizeof from->seed);
        fnv1a(&hash, &p->notes.checksum, sizeof p->notes.checksum);
    }
    return hash;
}
