#include "experts/load/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "experts/load/part.h"

const char *const weights_names[WEIGHTS_COUNT] = {"stored", "f32", "bf16",
                                                  "q8",     "q4",  "bf16-plain"};

/* At the most: a matrix and a bias for each projection, and a layer's router and gate likewise. */
enum { PARTS_PER_EXPERT = 6, OTHER_PARTS_PER_LAYER = 5 };

/* A step that spills grows by a third, and under 1% of trained ones do. This allows for 3%. */
enum { PACKED_BYTES_PER_SPILLED = 100 };

static struct matrix shape_for(const struct stored *stored, enum weights weights,
                               const struct isa *isa)
{
    static const enum format_id asked[WEIGHTS_COUNT] = {
        [WEIGHTS_F32] = FORMAT_F32, [WEIGHTS_BF16] = FORMAT_BF16,       [WEIGHTS_Q8] = FORMAT_Q8_0,
        [WEIGHTS_Q4] = FORMAT_Q4_0, [WEIGHTS_BF16_PLAIN] = FORMAT_BF16,
    };
    struct matrix shape = weights == WEIGHTS_STORED
                              ? stored_shape(stored)
                              : matrix_shape(asked[weights], stored->rows, stored->cols, 0);

    if (shape.format == FORMAT_BF16 && weights != WEIGHTS_BF16_PLAIN && isa_packs_bf16(isa))
        return matrix_shape(FORMAT_BF12, shape.rows, shape.cols, 0);
    return shape;
}

static struct part *add_part(struct model *model, const struct stored *from, size_t bytes)
{
    struct part *part = &model->parts[model->part_count++];

    *part = (struct part){.from = from, .offset = model->bytes, .leader = part};
    model->bytes += bytes;
    return part;
}

static void plan_vector(struct model *model, const struct stored *from, const float **vector)
{
    if (from->rows)
        add_part(model, from, round_up(from->cols, STEP) * sizeof(float))->vector = vector;
}

static void plan_projection(struct model *model, const struct stored_projection *from,
                            enum weights weights, struct projection *to)
{
    if (!from->matrix.rows)
        return;
    to->matrix = shape_for(&from->matrix, weights, model->isa);
    add_part(model, &from->matrix, matrix_bytes(&to->matrix))->matrix = &to->matrix;
    if (to->matrix.format == FORMAT_BF12)
        model->spill_bytes += matrix_bytes(&to->matrix) / PACKED_BYTES_PER_SPILLED;
    plan_vector(model, &from->bias, &to->bias);
}

static void plan_expert(struct model *model, const struct stored_expert *from, enum weights weights,
                        struct expert *to)
{
    to->activation = from->activation;
    plan_projection(model, &from->gate, weights, &to->gate);
    plan_projection(model, &from->up, weights, &to->up);
    plan_projection(model, &from->down, weights, &to->down);
}

/* Lists the routed experts' formats, each once, in the order met. */
static void name_formats(const struct part *parts, size_t count, struct layer *layer)
{
    bool listed[FORMAT_COUNT] = {0};

    for (const struct part *part = parts; part < parts + count; part++) {
        if (!part->matrix || listed[part->matrix->format])
            continue;
        size_t used = strlen(layer->format);
        snprintf(layer->format + used, sizeof layer->format - used, "%s%s", used ? "+" : "",
                 format_name(part->matrix->format));
        listed[part->matrix->format] = true;
    }
}

static void plan_routed(struct model *model, const struct stored_layer *from, enum weights weights,
                        struct layer *to)
{
    struct part *parts = model->parts + model->part_count;

    for (unsigned e = 0; e < from->rule.experts; e++)
        plan_expert(model, &from->experts[e], weights, &to->experts[e]);

    size_t count = (size_t)(model->parts + model->part_count - parts);
    for (size_t i = 0; i < count; i++)
        parts[i].leader = &parts[i % (count / from->rule.experts)];
    name_formats(parts, count, to);
}

static bool plan_layer(struct model *model, const struct stored_layer *from, enum weights weights,
                       struct layer *to)
{
    *to = (struct layer){
        .index = from->index,
        .d_model = model->checkpoint->d_model,
        .rule = from->rule,
        .weights_scale_input = from->weights_scale_input,
        .experts = calloc(from->rule.experts, sizeof *to->experts),
    };
    if (!to->experts)
        return false;

    plan_projection(model, &from->router, WEIGHTS_F32, &to->router);
    plan_vector(model, &from->selection_bias, &to->selection_bias);
    plan_routed(model, from, weights, to);
    plan_expert(model, &from->shared, weights, &to->shared);
    plan_projection(model, &from->shared_gate, WEIGHTS_F32, &to->shared_gate);
    return true;
}

static bool plan_layers(struct model *model, const struct checkpoint *checkpoint,
                        const struct isa *isa, enum weights weights)
{
    size_t most_parts = checkpoint->layer_count * (OTHER_PARTS_PER_LAYER + PARTS_PER_EXPERT);

    model->checkpoint = checkpoint;
    model->isa = isa;
    model->layers = calloc(checkpoint->layer_count, sizeof *model->layers);
    for (size_t i = 0; i < checkpoint->layer_count; i++)
        most_parts += (size_t)checkpoint->layers[i].rule.experts * PARTS_PER_EXPERT;
    model->parts = calloc(most_parts, sizeof *model->parts);
    if (!model->layers || !model->parts)
        return false;

    model->layer_count = checkpoint->layer_count;
    for (size_t i = 0; i < model->layer_count; i++)
        if (!plan_layer(model, &checkpoint->layers[i], weights, &model->layers[i]))
            return false;
    return true;
}

enum status model_plan(const struct checkpoint *checkpoint, enum weights weights,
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

void model_destroy(struct model *model)
{
    if (!model)
        return;
    for (size_t i = 0; model->memory && i < model->part_count; i++)
        if (model->parts[i].matrix)
            matrix_release(model->parts[i].matrix);
    pages_free(model->memory, model->bytes);
    for (size_t i = 0; i < model->layer_count; i++)
        free(model->layers[i].experts);
    free(model->layers);
    free(model->parts);
    free(model);
}

const struct layer *model_layer(const struct model *model, unsigned index)
{
    for (size_t i = 0; i < model->layer_count; i++)
        if (model->layers[i].index == index)
            return &model->layers[i];
    return NULL;
}
