#include "experts/load/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "experts/load/fingerprint.h"
#include "experts/load/gaps.h"
#include "experts/storage/narrow.h"

/* Upper bounds. An expert has a matrix, a bias, a scale and an order for each of three projections.
 * A layer also has up to four other projections, three vectors for its router, and a table. */
enum { PLACEMENTS_PER_EXPERT = 12, OTHER_PLACEMENTS_PER_LAYER = 20 };

struct matrix model_matrix_shape(const struct stored *stored, enum moed_weights weights,
                                 const struct isa *isa)
{
    static const enum format_id asked[MOED_WEIGHTS_COUNT] = {
        [MOED_WEIGHTS_F32] = FORMAT_F32,         [MOED_WEIGHTS_BF16] = FORMAT_BF16,
        [MOED_WEIGHTS_Q8] = FORMAT_Q8_0,         [MOED_WEIGHTS_Q4] = FORMAT_Q4_0,
        [MOED_WEIGHTS_BF16_PLAIN] = FORMAT_BF16,
    };
    struct matrix shape = weights == MOED_WEIGHTS_STORED
                              ? stored_shape(stored)
                              : matrix_shape(asked[weights], stored->rows, stored->cols, 0);

    if (shape.format == FORMAT_BF16 && weights != MOED_WEIGHTS_BF16_PLAIN && isa_packs_bf16(isa))
        return matrix_shape(FORMAT_BF12, shape.rows, shape.cols, 0);
    return shape;
}

/* Adds a vector, such as a bias or a scale, to the layout if the checkpoint has it. */
static void plan_vector(struct model *model, const struct stored *from, const float **vector)
{
    if (from->rows)
        layout_add_vector(&model->layout, from, vector);
}

/* Chooses a matrix's format, and adds it to the layout with whichever it has of an order of inputs,
 * a bias and a scale. It does nothing if the checkpoint has no such matrix. */
static void plan_projection(struct model *model, const struct stored_projection *from,
                            enum moed_weights weights, struct projection *to)
{
    if (!from->matrix.rows)
        return;
    to->matrix = model_matrix_shape(&from->matrix, weights, model->isa);
    layout_add_matrix(&model->layout, &from->matrix, &to->matrix);
    to->reordered = from->matrix.reordered;
    if (to->reordered)
        layout_add_order(&model->layout, &from->matrix, &to->order);
    plan_vector(model, &from->bias, &to->bias);
    plan_vector(model, &from->scale, &to->scale);
}

/* Adds an expert's gate, up and down to the layout, and copies its activation. */
static void plan_expert(struct model *model, const struct stored_expert *from,
                        enum moed_weights weights, struct expert *to)
{
    to->activation = from->activation;
    plan_projection(model, &from->gate, weights, &to->gate);
    plan_projection(model, &from->up, weights, &to->up);
    plan_projection(model, &from->down, weights, &to->down);
}

/* Appends to layer->format, which starts empty, the formats of these placements' matrices, such as
 * "q4_k+q6_k": each once, in the order in which they first appear. */
static void name_formats(const struct placement *placements, size_t count, struct layer *layer)
{
    bool listed[FORMAT_COUNT] = {0};

    for (const struct placement *p = placements; p < placements + count; p++) {
        if (!p->matrix || listed[p->matrix->format])
            continue;
        size_t used = strlen(layer->format);
        snprintf(layer->format + used, sizeof layer->format - used, "%s%s", used ? "+" : "",
                 format_name(p->matrix->format));
        listed[p->matrix->format] = true;
    }
}

/* Adds a layer's routed experts to the layout, makes the first expert's placements the leaders of
 * the others', and names the layer's formats. */
static void plan_routed(struct model *model, const struct stored_layer *from,
                        enum moed_weights weights, struct layer *to)
{
    struct placement *placements = model->layout.placements + model->layout.count;

    for (unsigned e = 0; e < from->rule.experts; e++)
        plan_expert(model, &from->experts[e], weights, &to->experts[e]);

    size_t count = (size_t)(model->layout.placements + model->layout.count - placements);
    const size_t per_expert = has_matrix(&to->experts->gate) ? 3 : 2;
    struct placement *leaders[MOED_PROJECTION_COUNT] = {0};

    /* Only the matrices are counted, since some experts may have vectors that others lack. */
    for (size_t i = 0, matrices = 0; i < count; i++) {
        if (!placements[i].matrix)
            continue;
        if (matrices < per_expert)
            leaders[matrices] = &placements[i];
        placements[i].leader = leaders[matrices++ % per_expert];
    }
    name_formats(placements, count, to);
}

/* Gives the layer its settings and a new array of experts, and adds all its weights to the layout.
 * The router and the shared expert's gate are planned as f32. False if memory ran out. */
static bool plan_layer(struct model *model, const struct stored_layer *from,
                       enum moed_weights weights, struct layer *to)
{
    *to = (struct layer){
        .index = from->index,
        .d_model =
            (from->latent_in.matrix.rows ? &from->latent_in : &from->experts->up)->matrix.cols,
        .rule = from->rule,
        .weights_scale_input = from->weights_scale_input,
        .averages_shared = from->averages_shared,
        .vocab_size = from->token_experts.rows,
        .router_norm_epsilon = from->router_norm_epsilon,
        .experts = calloc(from->rule.experts, sizeof *to->experts),
    };
    if (!to->experts)
        return false;

    plan_projection(model, &from->router, MOED_WEIGHTS_F32, &to->router);
    plan_vector(model, &from->selection_bias, &to->selection_bias);
    plan_vector(model, &from->router_norm, &to->router_norm);
    plan_vector(model, &from->weight_factors, &to->weight_factors);
    if (from->token_experts.rows)
        layout_add_table(&model->layout, &from->token_experts, from->rule.experts,
                         &to->token_experts);
    plan_projection(model, &from->latent_in, weights, &to->latent_in);
    plan_routed(model, from, weights, to);
    plan_projection(model, &from->latent_out, weights, &to->latent_out);
    plan_expert(model, &from->shared, weights, &to->shared);
    plan_projection(model, &from->shared_gate, MOED_WEIGHTS_F32, &to->shared_gate);
    return true;
}

/* Gives the model its checkpoint and isa, allocates its arrays, and plans every layer, noting where
 * each one's placements begin. False if memory ran out. */
static bool plan_layers(struct model *model, const struct checkpoint *checkpoint,
                        const struct isa *isa, enum moed_weights weights)
{
    size_t most = checkpoint->layer_count * (OTHER_PLACEMENTS_PER_LAYER + PLACEMENTS_PER_EXPERT);

    model->checkpoint = checkpoint;
    model->isa = isa;
    model->layers = calloc(checkpoint->layer_count, sizeof *model->layers);
    for (size_t i = 0; i < checkpoint->layer_count; i++)
        most += (size_t)checkpoint->layers[i].rule.experts * PLACEMENTS_PER_EXPERT;
    model->layout.placements = calloc(most, sizeof *model->layout.placements);
    model->first_placements = calloc(checkpoint->layer_count + 1, sizeof *model->first_placements);
    if (!model->layers || !model->layout.placements || !model->first_placements)
        return false;

    model->layer_count = checkpoint->layer_count;
    for (size_t i = 0; i < model->layer_count; i++) {
        if (!plan_layer(model, &checkpoint->layers[i], weights, &model->layers[i]))
            return false;
        model->first_placements[i + 1] = model->layout.count;
    }
    return true;
}

enum status model_plan(const struct checkpoint *checkpoint, enum moed_weights weights,
                       const struct isa *isa, struct model **model, struct error *err)
{
    *model = calloc(1, sizeof **model);
    if (*model && plan_layers(*model, checkpoint, isa, weights))
        return OK;

    model_destroy(*model);
    *model = NULL;
    return fail(err, ERR_MEMORY, "out of memory while planning %zu layers",
                checkpoint->layer_count);
}

/* Sets the fingerprints and the ETag of the model's layer i, which has been loaded. */
static enum status identify_layer(const struct model *model, size_t i, struct error *err)
{
    const struct stored_layer *stored = &model->checkpoint->layers[i];
    const size_t *first = &model->first_placements[i];
    struct layer *layer = &model->layers[i];
    uint64_t fingerprint;

    TRY(fingerprint_layer(stored, &fingerprint, layer->projections, err));
    snprintf(layer->fingerprint, sizeof layer->fingerprint, "%016" PRIx64, fingerprint);
    snprintf(layer->etag, sizeof layer->etag, "%016" PRIx64,
             layer_etag(stored, model->layout.placements + first[0], first[1] - first[0]));
    return OK;
}

/* Sets every layer's fingerprints and ETag. That takes many small reads of the files, so the
 * threads share the layers. The first layer that fails is done again, to get its error message. */
static enum status identify_layers(const struct model *model, unsigned threads, struct error *err)
{
    size_t failed = SIZE_MAX;

#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(min : failed)
    for (size_t i = 0; i < model->layer_count; i++)
        if (identify_layer(model, i, &(struct error){0}) != OK)
            failed = min_size(failed, i);
    return failed == SIZE_MAX ? OK : identify_layer(model, failed, err);
}

enum status model_load(struct model *model, unsigned threads, load_progress *progress,
                       void *context, struct error *err)
{
    model->block = pages_reserve(layout_block_bytes(&model->layout));
    if (!model->block)
        return fail(err, ERR_MEMORY, "cannot allocate %zu bytes for the weights",
                    model->layout.bytes);
    TRY(share_block(&model->layout, model->block, model->no_numa ? 1 : threads, &model->sharing,
                    err));
    TRY(loader_fill(&model->layout, model->block, threads, progress, context, err));
    TRY(refuse_gaps(model->checkpoint, &model->layout, err));
#pragma omp parallel for num_threads(threads)
    for (size_t i = 0; i < model->layer_count; i++)
        narrow_if_exact(&model->layers[i].router.matrix);
    return identify_layers(model, threads, err);
}

void model_destroy(struct model *model)
{
    if (!model)
        return;
    pages_free(model->block, layout_block_bytes(&model->layout));
    for (size_t i = 0; i < model->layer_count; i++)
        free(model->layers[i].experts);
    free(model->layers);
    free(model->sharing.shares);
    free(model->layout.placements);
    free(model->first_placements);
    free(model);
}

const struct layer *model_layer(const struct model *model, unsigned index)
{
    for (size_t i = 0; i < model->layer_count; i++)
        if (model->layers[i].index == index)
            return &model->layers[i];
    return NULL;
}
