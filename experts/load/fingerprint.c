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

/* Continues two FNV-1a hashes with the same sample of a matrix: its first 256 stored bytes (or all,
 * if fewer), or for random weights, values drawn from its seed. A matrix with no rows adds nothing.
 * The hashes advance in one loop, in which each hides the other's wait for a multiplication. */
static enum status add_to_both(uint64_t *first, uint64_t *second, const struct stored *matrix,
                               struct error *err)
{
    size_t bytes = matrix->rows * storage_bytes(matrix->values.type, matrix->cols);
    float sample[SAMPLE_BYTES / sizeof(float)];
    uint64_t hashes[] = {*first, *second};

    if (!matrix->rows)
        return OK;
    bytes = min_size(bytes, sizeof sample);
    if (matrix->deviation != 0) /* random weights have no file, so sample their seed and width */
        normal_row(matrix->seed, matrix->cols, COUNT_OF(sample), sample);
    else
        TRY(view_read_bytes(&matrix->values, 0, bytes, sample, err));
    for (size_t i = 0; i < bytes; i++) {
        fnv1a(&hashes[0], (const uint8_t *)sample + i, 1);
        fnv1a(&hashes[1], (const uint8_t *)sample + i, 1);
    }
    *first = hashes[0];
    *second = hashes[1];
    return OK;
}

enum status fingerprint_add(uint64_t *hash, const struct stored *matrix, struct error *err)
{
    return add_to_both(hash, &(uint64_t){0}, matrix, err);
}

/* Continues the layer's hash with samples of an expert's gate, up and down, but not of an up that
 * is in its gate's tensor. Also continues each projection's own three hashes: of its matrix, its
 * bias and its scale. */
static enum status add_expert(uint64_t *hash, struct moed_fingerprints *projections,
                              const struct stored_expert *expert, struct error *err)
{
    const struct stored_projection *all[] = {&expert->gate, &expert->up, &expert->down};
    const char *gate = expert->gate.matrix.values.name, *up = expert->up.matrix.values.name;

    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        uint64_t unused = 0;
        const bool fused = p == MOED_UP && gate && strcmp(gate, up) == 0;

        TRY(add_to_both(fused ? &unused : hash, &projections[p].matrix, &all[p]->matrix, err));
        TRY(fingerprint_add(&projections[p].bias, &all[p]->bias, err));
        TRY(fingerprint_add(&projections[p].scale, &all[p]->scale, err));
    }
    return OK;
}

/* A projection's hashes before any expert has been added: 0 for what is absent. */
static struct moed_fingerprints start_fingerprints(const struct stored_projection *projection)
{
    return (struct moed_fingerprints){
        .matrix = projection->matrix.rows ? FINGERPRINT_START : 0,
        .bias = projection->bias.rows ? FINGERPRINT_START : 0,
        .scale = projection->scale.rows ? FINGERPRINT_START : 0,
    };
}

enum status fingerprint_layer(const struct stored_layer *layer, uint64_t *fingerprint,
                              struct moed_fingerprints projections[MOED_PROJECTION_COUNT],
                              struct error *err)
{
    struct moed_fingerprints of_shared[MOED_PROJECTION_COUNT] = {0};

    *fingerprint = FINGERPRINT_START;
    projections[MOED_GATE] = start_fingerprints(&layer->experts->gate);
    projections[MOED_UP] = start_fingerprints(&layer->experts->up);
    projections[MOED_DOWN] = start_fingerprints(&layer->experts->down);
    TRY(fingerprint_add(fingerprint, &layer->router.matrix, err));
    for (unsigned e = 0; e < layer->rule.experts; e++)
        TRY(add_expert(fingerprint, projections, &layer->experts[e], err));
    return add_expert(fingerprint, of_shared, &layer->shared, err);
}

/* Continues the hash with numbers. They are all doubles, so that no struct's padding is hashed. */
static void add_numbers(uint64_t *hash, const double *numbers, size_t count)
{
    fnv1a(hash, numbers, count * sizeof *numbers);
}

#define ADD_NUMBERS(hash, ...) \
    add_numbers(hash, (double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__})))

/* Continues the hash with the activation's function and all its parameters. */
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
