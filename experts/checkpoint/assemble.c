#include "experts/checkpoint/assemble.h"

#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/locate.h"

/* How one layer stores its experts of one kind (routed, shared or dense). */
struct expert_layout {
    const struct scope *scope;
    const struct model_config *config;
    const struct spelling *spelling;
    struct moed_activation activation;
    size_t d_model, width; /* of the experts' tokens, and of their hidden values */
    size_t stack;          /* the number of experts that share a tensor; 0 if each has its own */
    bool biased, scaled;   /* whether each matrix must have a bias, and a scale */
    bool transposed, interleaved;
    struct error *err;
};

/* Locates one expert's matrix of rows x cols, whose name follows pattern, with its bias and its
 * scale. Those two are required if the layout says so. Otherwise they are taken if they are there:
 * a scale in any GGUF, and a bias in an experts-only model. */
static enum status read_projection(const struct expert_layout *layout, const char *pattern,
                                   unsigned expert, size_t rows, size_t cols,
                                   struct stored_projection *p)
{
    struct catalog *c = layout->scope->catalog;
    const unsigned traits = layout->config->traits;
    const struct name name = scope_name(layout->scope, pattern, expert);
    const struct name bias = bias_name(name.text), scale = scale_name(name.text);
    const size_t at = layout->stack ? expert : 0;
    struct wanted w = {name.text, rows, cols, layout->stack, at, layout->transposed};

    TRY(locate_matrix(c, layout->config, &w, &p->matrix, layout->err));
    w = (struct wanted){bias.text, 1, rows, w.stack, w.at, false};
    if (layout->biased || (traits & TRAIT_EXPERTS_ONLY && catalog_has(c, bias.text)))
        TRY(locate_vector(c, &w, &p->bias, layout->err));
    w = (struct wanted){scale.text, 1, 1, w.stack, w.at, false};
    if (layout->scaled || (traits & TRAIT_SCALE_AS_STORED && catalog_has(c, scale.text)))
        TRY(locate_vector(c, &w, &p->scale, layout->err));
    return OK;
}

/* Narrows the bias of a fused gate and up to the gate's values (half 0) or the up's (half 1). */
static void take_half_of_bias(struct stored *bias, unsigned half, bool interleaved)
{
    size_t cell = storage_types[bias->values.type].block_bytes;

    bias->cols /= 2;
    bias->values.offset += half * cell * (interleaved ? 1 : bias->cols);
    bias->values.cell_stride = interleaved ? 2 * cell : 0;
}

/* Locates the one tensor that holds an expert's gate and up, and gives each of the two its half of
 * the rows and of the bias. */
static enum status read_fused(const struct expert_layout *layout, unsigned index,
                              struct stored_expert *e)
{
    struct stored_projection *halves[] = {&e->gate, &e->up};

    TRY(read_projection(layout, layout->spelling->up, index, 2 * layout->width, layout->d_model,
                        &e->up));
    e->gate = e->up;
    for (unsigned half = 0; half < 2; half++) {
        TRY(take_half(&halves[half]->matrix, half, layout->interleaved, layout->err));
        if (halves[half]->bias.rows)
            take_half_of_bias(&halves[half]->bias, half, layout->interleaved);
    }
    return OK;
}

/* Locates the gate (if there is one), up and down of the expert with this index, and gives the
 * expert the layout's activation. */
static enum status read_expert(const struct expert_layout *layout, unsigned index,
                               struct stored_expert *e)
{
    const struct spelling *names = layout->spelling;
    size_t d_model = layout->d_model;

    e->activation = layout->activation;
    if (strcmp(names->gate, names->up) == 0) {
        TRY(read_fused(layout, index, e));
    } else {
        if (!(layout->config->traits & TRAIT_UNGATED))
            TRY(read_projection(layout, names->gate, index, layout->width, d_model, &e->gate));
        TRY(read_projection(layout, names->up, index, layout->width, d_model, &e->up));
    }
    return read_projection(layout, names->down, index, d_model, layout->width, &e->down);
}

/* Gives the length of the last axis of the tensor that pattern names, and marks the tensor as used.
 * Unless the matrix is stored transposed, that is its number of inputs. Fails if the tensor is
 * absent, or the length is not from 1 to MOED_MAX_WIDTH. */
static enum status last_length(const struct expert_layout *layout, const char *pattern,
                               size_t *length)
{
    const struct tensor *t;

    TRY(catalog_use(layout->scope->catalog, scope_name(layout->scope, pattern, 0).text, &t,
                    layout->err));
    *length = t->rank >= 1 && t->rank <= MAX_TENSOR_RANK ? t->shape[t->rank - 1] : 0;
    if (*length < 1 || *length > MOED_MAX_WIDTH)
        return fail(layout->err, ERR_INVALID,
                    "%s: tensor %s has rows of %zu values; moed takes 1 to %d", t->file->path,
                    t->name, *length, MOED_MAX_WIDTH);
    return OK;
}

/* Sets layout->transposed if the shapes show that the stacked gate_up and down are stored as
 * [expert][input][output]. A square matrix cannot show it, but the two are never both square. */
static enum status detect_transposed(struct expert_layout *layout)
{
    size_t up, down;

    TRY(last_length(layout, layout->spelling->up, &up));
    TRY(last_length(layout, layout->spelling->down, &down));
    layout->transposed = up == 2 * layout->width && down == layout->d_model;
    return OK;
}

/* Whether any layer's feed-forward block has a .scale tensor. If so, and a part of a split GGUF is
 * missing, a scale that is not found may be in that part, so it must not be taken as absent. */
static bool has_scales(const struct catalog *c)
{
    for (const struct tensor *t = c->tensors.items; t < c->tensors.items + c->tensors.count; t++)
        if (strstr(t->key, ".ffn_") && ends_with(t->key, ".scale"))
            return true;
    return false;
}

/* Works out how a layer stores its experts of one kind, from the config and from the tensor names
 * that the layer turns out to use. A width that the config does not give is taken from the down
 * tensor. Fails for a fused gate and up in a family that has TRAIT_NEVER_FUSED. */
static enum status find_layout(const struct scope *scope, const struct model_config *config,
                               unsigned layer, enum expert_kind kind, struct expert_layout *layout,
                               struct error *err)
{
    const struct spelling *names = scope_spelling(scope, kind, !(config->traits & TRAIT_UNGATED));
    bool stacked = kind == EXPERT_ROUTED && !strchr(names->up, '#');

    *layout = (struct expert_layout){
        .scope = scope,
        .config = config,
        .spelling = names,
        .activation = model_config_activation(config, layer, kind == EXPERT_SHARED),
        .d_model = kind == EXPERT_ROUTED && config->d_latent ? config->d_latent : config->d_model,
        .width = kind == EXPERT_SHARED ? config->d_shared : model_config_d_hidden(config, layer),
        .stack = stacked ? model_config_rule(config, layer).experts : 0,
        .biased = config->traits & (kind == EXPERT_SHARED ? TRAIT_SHARED_BIAS : TRAIT_EXPERT_BIAS),
        .scaled = scope->catalog->part_error && has_scales(scope->catalog),
        .transposed = stacked && config->traits & TRAIT_TRANSPOSED,
        .interleaved = names->interleaved || (stacked && config->traits & TRAIT_INTERLEAVED),
        .err = err,
    };
    if (config->traits & TRAIT_NEVER_FUSED && strcmp(names->gate, names->up) == 0)
        return fail(err, ERR_INVALID,
                    "%s: tensor %s interleaves gate and up, in the layout of Ollama's first "
                    "gpt-oss files, which moed does not read; use a current GGUF of the model",
                    scope->catalog->path, scope_name(scope, names->up, 0).text);
    if (config->traits & TRAIT_BIAS_AS_STORED)
        layout->biased |=
            catalog_has(scope->catalog, bias_name(scope_name(scope, names->up, 0).text).text);
    if (stacked && config->traits & TRAIT_MAYBE_TRANSPOSED)
        TRY(detect_transposed(layout));
    return layout->width == WIDTH_AS_STORED ? last_length(layout, names->down, &layout->width) : OK;
}

enum status assemble_experts(const struct scope *scope, const struct model_config *config,
                             unsigned layer, enum expert_kind kind, struct stored_expert *experts,
                             struct error *err)
{
    const unsigned count = kind == EXPERT_ROUTED ? model_config_rule(config, layer).experts : 1;
    struct expert_layout layout;

    TRY(find_layout(scope, config, layer, kind, &layout, err));
    for (unsigned i = 0; i < count; i++)
        TRY(read_expert(&layout, i, &experts[i]));
    return OK;
}

/* Locates the vector of this many values that has a role in the block. */
static enum status read_vector(const struct scope *scope, enum block_role role, size_t length,
                               struct stored *vector, struct error *err)
{
    struct name name;

    TRY(scope_role(scope, role, &name, err));
    return locate_vector(scope->catalog,
                         &(struct wanted){.name = name.text, .rows = 1, .cols = length}, vector,
                         err);
}

/* Whether the block has a tensor with this role. */
static bool has_role(const struct scope *scope, enum block_role role)
{
    return scope_role(scope, role, &(struct name){""}, &(struct error){""}) == OK;
}

/* Locates what chooses a layer's experts besides the router's scores: a selection bias, or a table
 * by token id. A layer with a table may have a bias too, which is checked and then dropped. Fails
 * if a GGUF that was assumed to use softmax has a selection bias, which belongs to sigmoid. */
static enum status read_selection(const struct scope *scope, const struct model_config *config,
                                  struct stored_layer *layer, struct error *err)
{
    const struct catalog *c = scope->catalog;
    const bool by_token_id = config->by_layer[layer->index].by_token_id;
    const bool optional =
        by_token_id || (config->traits & TRAIT_SELECTION_BIAS_AS_STORED && !c->part_error);
    struct name name;

    if (config->traits & TRAIT_SCORE_ASSUMED &&
        scope_role(scope, ROLE_SELECTION_BIAS, &name, err) == OK)
        return fail(err, ERR_INVALID,
                    "%s: %s.expert_gating_func is missing, which means softmax, but tensor %s "
                    "belongs to a sigmoid router; add \"scoring_func\": \"sigmoid\" to the model's "
                    "config.json and convert it again",
                    c->path, config->model_type, name.text);
    if (optional ? has_role(scope, ROLE_SELECTION_BIAS)
                 : config->traits & (TRAIT_SELECTION_BIAS | TRAIT_SELECTION_BIAS_AS_STORED))
        TRY(read_vector(scope, ROLE_SELECTION_BIAS, layer->rule.experts, &layer->selection_bias,
                        err));
    if (!by_token_id)
        return OK;
    layer->selection_bias = (struct stored){0};
    TRY(scope_role(scope, ROLE_TOKEN_EXPERTS, &name, err));
    return locate_table(scope->catalog, name.text, layer->rule.top_k, &layer->token_experts, err);
}

/* Locates the vectors of Gemma 4's router: the norm of its input, and a factor for each expert's
 * weight. A GGUF has those factors as the scales of the experts' down matrices instead. Fails if a
 * g_idx reorders the router's inputs. */
static enum status read_router_scales(const struct scope *scope, const struct model_config *config,
                                      struct stored_layer *layer, struct error *err)
{
    if (layer->router.matrix.reordered)
        return fail(err, ERR_INVALID,
                    "%s: moed does not read a router that is reordered by tensor %s",
                    layer->router.matrix.groups.path, layer->router.matrix.groups.name);
    TRY(read_vector(scope, ROLE_ROUTER_NORM, config->d_model, &layer->router_norm, err));
    if (config->traits & TRAIT_SCALE_AS_STORED)
        return OK;
    return read_vector(scope, ROLE_WEIGHT_FACTORS, layer->rule.experts, &layer->weight_factors,
                       err);
}

/* Locates the projections into and out of the routed experts' latent space. They have biases if the
 * shared expert does. */
static enum status read_latent(const struct scope *scope, const struct model_config *config,
                               struct stored_layer *layer, struct error *err)
{
    struct expert_layout layout;
    struct name in, out;
    const size_t prefix = strlen(scope->layer.text); /* without it, a name is a pattern */

    TRY(find_layout(scope, config, layer->index, EXPERT_SHARED, &layout, err));
    TRY(scope_role(scope, ROLE_LATENT_IN, &in, err));
    TRY(scope_role(scope, ROLE_LATENT_OUT, &out, err));
    TRY(read_projection(&layout, in.text + prefix, 0, config->d_latent, config->d_model,
                        &layer->latent_in));
    return read_projection(&layout, out.text + prefix, 0, config->d_model, config->d_latent,
                           &layer->latent_out);
}

/* Locates the router and whichever of these the family has: the router's bias, a selection bias or
 * a table by token id, Gemma 4's vectors, and the shared expert's gate. That gate is dropped if no
 * expert is shared. */
static enum status read_routing(const struct scope *scope, const struct model_config *config,
                                struct stored_layer *layer, struct error *err)
{
    struct catalog *c = scope->catalog;
    struct name name;
    struct wanted router = {
        .name = name.text, .rows = layer->rule.experts, .cols = config->d_model};
    struct wanted bias = {.name = name.text, .rows = 1, .cols = layer->rule.experts};
    struct wanted gate = {.name = name.text, .rows = 1, .cols = config->d_model};

    TRY(scope_role(scope, ROLE_ROUTER, &name, err));
    TRY(locate_matrix(c, config, &router, &layer->router.matrix, err));
    if (config->traits & TRAIT_ROUTER_BIAS) {
        name = bias_name(name.text);
        TRY(locate_vector(c, &bias, &layer->router.bias, err));
    }
    TRY(read_selection(scope, config, layer, err));
    if (config->traits & TRAIT_BESIDE_DENSE)
        TRY(read_router_scales(scope, config, layer, err));
    if (config->traits & TRAIT_SHARED_GATE) {
        TRY(scope_role(scope, ROLE_SHARED_GATE, &name, err));
        TRY(locate_matrix(c, config, &gate, &layer->shared_gate.matrix, err));
        if (!config->d_shared)
            layer->shared_gate = (struct stored_projection){0};
    }
    return OK;
}

enum status assemble_layer(struct catalog *c, const struct model_config *config,
                           struct stored_layer *layer, struct error *err)
{
    bool dense = config->traits & TRAIT_DENSE;
    struct scope scope;

    TRY(scope_find(c, config, layer->index, &scope, err));
    if (!dense)
        TRY(read_routing(&scope, config, layer, err));
    TRY(assemble_experts(&scope, config, layer->index, dense ? EXPERT_DENSE : EXPERT_ROUTED,
                         layer->experts, err));
    if (config->d_shared)
        TRY(assemble_experts(&scope, config, layer->index, EXPERT_SHARED, &layer->shared, err));
    if (config->d_latent)
        TRY(read_latent(&scope, config, layer, err));
    return scope_refuse_leftovers(&scope, err);
}
