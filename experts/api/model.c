/* model.c - the part of moed.h that opens, describes and loads checkpoints. */
#include <stdlib.h>

#include "base/resources.h"
#include "base/text.h"
#include "base/version.h"
#include "experts/api/handles.h"

#define SAME_STATUS(name) \
    _Static_assert((int)MOED_##name == (int)(name), #name " must be one number")
SAME_STATUS(OK);
SAME_STATUS(ERR_USAGE);
SAME_STATUS(ERR_INVALID);
SAME_STATUS(ERR_SYSTEM);
SAME_STATUS(ERR_MEMORY);
SAME_STATUS(ERR_NOT_FOUND);
SAME_STATUS(ERR_TOO_LARGE);
SAME_STATUS(ERR_OVERFLOW);
SAME_STATUS(ERR_CANCELLED);
_Static_assert(sizeof(struct error) == MOED_ERROR_BYTES, "a caller's buffer is a struct error");
_Static_assert((int)MAX_EXPERTS == (int)MOED_MAX_EXPERTS, "the router's limit is the library's");

const char *const moed_weights_names[MOED_WEIGHTS_COUNT] = {"stored", "f32", "bf16",
                                                            "q8",     "q4",  "bf16-plain"};

const char *const moed_projection_names[MOED_PROJECTION_COUNT] = {"gate", "up", "down"};

const char *moed_version(void)
{
    return MOED_VERSION;
}

/* Fails with ERR_USAGE unless weights is a value of its enum. */
static enum status check_weights(enum moed_weights weights, struct error *err)
{
    if ((unsigned)weights >= MOED_WEIGHTS_COUNT)
        return fail(err, ERR_USAGE, "weights is %d, which is no enum moed_weights", (int)weights);
    return OK;
}

/* Fills in the handle and the public description of the model's ith chosen layer. */
static void describe_layer(struct moed_model *m, size_t i)
{
    const struct layer *layer = &m->model->layers[i];

    m->handles[i] = (struct moed_layer){
        .layer = layer,
        .demands = layer_demands(layer, 1, m->model->isa),
        .experts_only = m->checkpoint->experts_only,
    };
    m->layers[i] = (struct moed_layer_info){
        .handle = &m->handles[i],
        .index = layer->index,
        .experts = layer->rule.experts,
        .top_k = layer->rule.top_k,
        .max_top_k = moed_max_top_k(&m->handles[i], NULL),
        .d_model = layer->d_model,
        .d_hidden = layer->experts->up.matrix.rows,
        .shared_d_hidden = layer->shared.up.matrix.rows,
        .expert_d_model = layer->experts->up.matrix.cols,
        .vocab_size = layer->vocab_size,
        .needs_router_x = m->checkpoint->layers[i].router_norm.rows != 0,
        .gated = has_matrix(&layer->experts->gate),
        .format = layer->format,
        .experts_only = m->checkpoint->experts_only,
        .etag = layer->etag,
        .fingerprint = layer->fingerprint,
    };
}

/* Lists in m->kernels the name of the kernel for each format that the model's routed or shared
 * experts use, once each. */
static void list_kernels(struct moed_model *m)
{
    bool used[FORMAT_COUNT] = {0};
    size_t count = 0;

    for (size_t i = 0; i < m->model->layer_count; i++) {
        const struct layer *layer = &m->model->layers[i];
        for (size_t e = 0; e <= layer->rule.experts; e++) {
            for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
                const struct projection *projection = expert_projection(layer_expert(layer, e), p);
                used[projection->matrix.format] |= has_matrix(projection);
            }
        }
    }
    for (enum format_id format = 0; format < FORMAT_COUNT; format++)
        if (used[format])
            m->kernels[count++] = isa_kernel_name(m->model->isa, format);
}

/* Checks the options, chooses the instruction set, opens the checkpoint, plans the weights' memory,
 * and fills in the descriptions of the model and its layers. It loads no weights. After a failure,
 * the caller must still close m. */
static enum status open_model(const struct moed_options *options, struct moed_model *m,
                              struct error *err)
{
    const struct checkpoint_options asked = {options->model, options->layers,
                                             options->random_weights};
    const struct isa *isa;

    TRY(check_weights(options->weights, err));
    TRY(isa_choose(options->isa, &isa, err));
    TRY(checkpoint_open(&asked, &m->checkpoint, err));
    TRY(model_plan(m->checkpoint, options->weights, isa, &m->model, err));
    m->model->no_numa = options->no_numa;

    const struct checkpoint *c = m->checkpoint;
    m->handles = calloc(c->layer_count, sizeof *m->handles);
    m->layers = calloc(c->layer_count, sizeof *m->layers);
    if (!m->handles || !m->layers)
        return fail(err, ERR_MEMORY, "out of memory while opening %s", c->name);
    for (size_t i = 0; i < c->layer_count; i++)
        describe_layer(m, i);
    list_kernels(m);
    m->info = (struct moed_model_info){
        .name = c->name,
        .model_type = c->model_type,
        .d_model = c->d_model,
        .random_weights = c->random_weights,
        .weight_bytes = m->model->layout.bytes,
        .open_files = c->open_files,
        .isa = isa_name(isa),
        .kernels = m->kernels,
        .layers = m->layers,
        .layer_count = c->layer_count,
        .servable = c->servable,
        .servable_count = c->servable_count,
    };
    return OK;
}

int moed_open(const struct moed_options *options, struct moed_model **model, char *error)
{
    *model = calloc(1, sizeof **model);
    if (!*model)
        return fail(as_error(error), ERR_MEMORY, "out of memory");

    enum status status =
        open_model(options ? options : &(struct moed_options){0}, *model, as_error(error));
    if (status != OK) {
        moed_close(*model);
        *model = NULL;
    }
    return status;
}

void moed_close(struct moed_model *model)
{
    if (!model)
        return;
    model_destroy(model->model);
    checkpoint_close(model->checkpoint);
    free(model->handles);
    free(model->layers);
    free(model);
}

const struct moed_model_info *moed_describe(const struct moed_model *model)
{
    return &model->info;
}

const struct moed_layer_info *moed_find_layer(const struct moed_model *model, unsigned index)
{
    const struct layer *layer = model_layer(model->model, index);

    return layer ? &model->layers[layer - model->model->layers] : NULL;
}

int moed_estimate(const struct moed_model *model, const struct moed_scenario *scenario,
                  struct moed_memory *memory, char *error)
{
    struct error *err = as_error(error);
    struct checkpoint some = *model->checkpoint;
    struct workspace_options scratch = {.threads = scenario->threads,
                                        .max_tokens = scenario->batch_tokens};
    struct model *plan;

    if (scenario->first_layer >= some.layer_count || scenario->layer_count < 1 ||
        scenario->layer_count > some.layer_count - scenario->first_layer)
        return fail(err, ERR_USAGE, "the model has %zu chosen layers, and not %zu from entry %zu",
                    some.layer_count, scenario->layer_count, scenario->first_layer);
    some.layers += scenario->first_layer;
    some.layer_count = scenario->layer_count;
    TRY(check_weights(scenario->weights, err));
    TRY(choose_threads(&scratch.threads, err));
    TRY(choose_batch_tokens(&scratch.max_tokens, err));
    TRY(model_plan(&some, scenario->weights, model->model->isa, &plan, err));

    scratch.demands = layer_demands(plan->layers, plan->layer_count, plan->isa);
    memory->weight_bytes = plan->layout.bytes;
    memory->scratch_bytes = workspace_bytes(&scratch);
    scratch.max_tokens = MOED_INTERLUDE_TOKENS;
    memory->scratch_bytes += scenario->has_interlude ? workspace_bytes(&scratch) : 0;
    memory->total_bytes = layout_resident_bytes(&plan->layout) + memory->scratch_bytes;
    model_destroy(plan);
    return OK;
}

int moed_load(struct moed_model *model, unsigned threads, moed_progress *progress, void *context,
              char *error)
{
    struct error *err = as_error(error);
    const struct memory_limit memory = usable_memory("");

    if (model->model->block)
        return fail(err, ERR_USAGE, "moed_load has been called on %s before", model->info.name);
    if (model->info.weight_bytes > memory.bytes)
        return fail(err, ERR_MEMORY, "%s needs %s of memory for its weights, but %s has %s",
                    model->info.name, size_text(model->info.weight_bytes).text, memory.owner,
                    size_text(memory.bytes).text);
    TRY(choose_threads(&threads, err));

    /* A file that changed during the load would explain any other failure, so it is reported first.
     */
    enum status status = model_load(model->model, threads, progress, context, err);
    if (status != ERR_CANCELLED)
        TRY(checkpoint_check_unchanged(model->checkpoint, err));
    TRY(status);

    model->info.numa = model->model->sharing.numa;
    for (size_t i = 0; i < model->info.layer_count; i++) {
        for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++)
            model->layers[i].projections[p] = model->model->layers[i].projections[p];
        model->handles[i].ready = true;
    }
    return OK;
}
