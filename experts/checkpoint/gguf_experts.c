#include "experts/checkpoint/gguf_experts.h"

#include <math.h>
#include <stdio.h>

#include "base/text.h"
#include "experts/checkpoint/assemble.h"

#define GATE    "@gate_exps."
#define UP      "@up_exps."
#define GATE_UP "@gate_up_exps."
#define DOWN    "@down_exps."

static const char *const projections[] = {GATE, UP, GATE_UP, DOWN};

/* The traits of a known family that stay true of its experts when its routing is refused. */
enum { KEPT_TRAITS = TRAIT_EXPERT_BIAS | TRAIT_NEVER_FUSED | TRAIT_SCALES_INPUT | TRAIT_UNGATED };

/* A tensor of [count][rows][cols]. */
struct stack_shape {
    size_t count, rows, cols;
};

/* The scope in which "@" stands for "blk.N.ffn_". */
static struct scope layer_scope(struct catalog *c, unsigned layer)
{
    struct scope scope = {.catalog = c, .block = "ffn_"};

    snprintf(scope.layer.text, sizeof scope.layer.text, "blk.%u.", layer);
    return scope;
}

/* The first tensor whose name starts with what pattern stands for, or NULL. */
static const struct tensor *first_of(const struct scope *scope, const char *pattern)
{
    return catalog_first(scope->catalog, scope_name(scope, pattern, 0).text);
}

/* Whether the layer has any matrix of stacked experts. Scales do not count: a model that runs its
 * layers several times may list scales under the numbers of the later passes, which have no
 * weights. */
static bool layer_has_experts(struct catalog *c, unsigned layer)
{
    const struct scope scope = layer_scope(c, layer);

    for (size_t i = 0; i < COUNT_OF(projections); i++)
        if (first_of(&scope, name_join(projections[i], "weight").text))
            return true;
    return false;
}

bool gguf_has_experts(struct catalog *c)
{
    for (unsigned layer = 0; layer < MOED_MAX_LAYERS; layer++)
        if (layer_has_experts(c, layer))
            return true;
    return false;
}

void gguf_find_expert_layers(struct catalog *c, struct model_config *config)
{
    for (unsigned layer = 0; layer < config->layers; layer++) {
        const struct scope scope = layer_scope(c, layer);
        bool may_be_missing = c->part_error && !first_of(&scope, "@down.");

        config->servable[layer] =
            layer_has_experts(c, layer) || first_of(&scope, "@gate_inp.") || may_be_missing;
    }
}

/* A tensor's shape as a stack of matrices, or zeros if its rank is not 2 or 3. ggml drops leading
 * axes of length 1, so a stack of one expert may be a plain matrix. */
static struct stack_shape shape_of(const struct tensor *t)
{
    if (t->rank == 2)
        return (struct stack_shape){1, t->shape[0], t->shape[1]};
    if (t->rank == 3)
        return (struct stack_shape){t->shape[0], t->shape[1], t->shape[2]};
    return (struct stack_shape){0};
}

enum status gguf_experts_survey(struct catalog *c, json_t *metadata, struct model_config *config,
                                struct error *err)
{
    struct reader r = {.path = c->path, .json = metadata, .prefix = config->model_type, .err = err};

    /* A gate, a bias or a scale in a missing part would look like experts that have none. */
    if (c->part_error)
        return fail(err, ERR_INVALID,
                    "%s (but a model of which only /experts is served needs every part)",
                    c->part_error);
    config->layers = reader_count(&r, (struct setting){"block_count", 0}, 1, MOED_MAX_LAYERS);
    config->d_model = reader_count(&r, (struct setting){"embedding_length", 0}, 1, MOED_MAX_WIDTH);
    config->traits &= KEPT_TRAITS | TRAIT_UNKNOWN;
    config->traits |= TRAIT_EXPERTS_ONLY | TRAIT_SCALE_AS_STORED;
    config->rule.experts = 0;

    for (unsigned layer = 0; layer < MOED_MAX_LAYERS; layer++) {
        const struct scope scope = layer_scope(c, layer);
        const struct tensor *down = first_of(&scope, DOWN "weight");
        size_t experts = down ? min_size(shape_of(down).count, MAX_EXPERTS) : 0;

        config->servable[layer] = layer_has_experts(c, layer);
        if (config->servable[layer])
            config->layers = (unsigned)max_size(config->layers, layer + 1);
        config->rule.experts = (unsigned)max_size(config->rule.experts, experts);
    }
    catalog_forget_uses(c);
    return r.status;
}

/* Gives the shape of the stack of matrices that pattern names, and marks the tensor as used. Fails
 * if it is absent, is no such stack, or is past moed's limits. */
static enum status read_shape(const struct scope *scope, const char *pattern,
                              struct stack_shape *shape, struct error *err)
{
    const struct tensor *t;

    TRY(catalog_use(scope->catalog, scope_name(scope, pattern, 0).text, &t, err));
    *shape = shape_of(t);
    if (shape->count < 1 || shape->count > MAX_EXPERTS || shape->rows < 1 || shape->cols < 1 ||
        shape->rows > MOED_MAX_WIDTH || shape->cols > MOED_MAX_WIDTH)
        return fail(
            err, ERR_INVALID,
            "%s: tensor %s is not a stack of 1 to %d matrices with 1 to %d rows and columns",
            t->file->path, t->name, MAX_EXPERTS, MOED_MAX_WIDTH);
    return OK;
}

/* Fails if the gate or up tensor that pattern names is there but does not fit the down tensor. It
 * must have as many experts, down's outputs as its inputs, and rows_per_input rows (2 if it is
 * fused) for each of down's inputs. */
static enum status check_against_down(const struct scope *scope, const char *pattern,
                                      size_t rows_per_input, struct stack_shape down,
                                      struct error *err)
{
    struct stack_shape found, wanted = {down.count, rows_per_input * down.cols, down.rows};

    if (!first_of(scope, pattern))
        return OK;
    TRY(read_shape(scope, pattern, &found, err));
    if (found.count == wanted.count && found.rows == wanted.rows && found.cols == wanted.cols)
        return OK;
    return fail(err, ERR_INVALID,
                "%s: tensor %s has shape [%zu, %zu, %zu], but %s calls for [%zu, %zu, %zu]",
                scope->catalog->path, scope_name(scope, pattern, 0).text, found.count, found.rows,
                found.cols, scope_name(scope, DOWN "weight", 0).text, wanted.count, wanted.rows,
                wanted.cols);
}

/* Sets the layer's top_k from expert_used_count, which is one number or a list with a number for
 * each layer. Callers choose the experts themselves, so a count that is absent or impossible is
 * only marked as unknown. */
static void read_top_k(const struct reader *r, struct stored_layer *layer)
{
    const json_t *stated = reader_get(r, "expert_used_count");
    double top_k =
        json_number_value(json_is_array(stated) ? json_array_get(stated, layer->index) : stated);

    layer->top_k_unknown = top_k < 1 || top_k > layer->rule.experts || top_k != floor(top_k);
    layer->rule.top_k = layer->top_k_unknown ? 1 : (unsigned)top_k;
}

/* Fails if a tensor whose key starts with prefix has not been used. An input_scale is exempt: it
 * only tells a GPU how to quantize activations, and llama.cpp's CPU code never reads it. */
static enum status refuse_unread(struct catalog *c, const char *prefix, struct error *err)
{
    for (struct tensor *t = catalog_first(c, prefix); t; t = catalog_next(c, prefix, t))
        if (!t->used && !ends_with(t->key, ".input_scale"))
            return fail(err, ERR_INVALID,
                        "%s: tensor %s belongs to the experts, but moed does not know what it "
                        "does, and ignoring it could give wrong results",
                        t->file->path, t->name);
    return OK;
}

/* Fails if a tensor that acts inside the experts has not been used. That is any tensor named after
 * their matrices, and BitNet's sub_norm, which lies between the activation and the down matrix. The
 * block's other tensors act before or after the experts, so the caller applies them. */
static enum status refuse_leftovers(const struct scope *scope, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        TRY(refuse_unread(scope->catalog, scope_name(scope, projections[i], 0).text, err));
    return refuse_unread(scope->catalog, scope_name(scope, "@sub_norm.", 0).text, err);
}

enum status gguf_experts_layer(struct catalog *c, json_t *metadata,
                               const struct model_config *config, struct stored_layer *layer,
                               struct error *err)
{
    struct reader r = {.path = c->path, .json = metadata, .prefix = config->model_type, .err = err};
    const struct scope scope = layer_scope(c, layer->index);
    struct stack_shape down;

    TRY(read_shape(&scope, DOWN "weight", &down, err));
    TRY(check_against_down(&scope, GATE "weight", 1, down, err));
    TRY(check_against_down(&scope, UP "weight", 1, down, err));
    TRY(check_against_down(&scope, GATE_UP "weight", 2, down, err));

    layer->rule = (struct routing_rule){
        .experts = (unsigned)down.count, .scale = 1, .groups = 1, .top_groups = 1, .group_best = 1};
    read_top_k(&r, layer);
    layer->experts = arena_alloc(c->arena, down.count, sizeof *layer->experts);
    if (!layer->experts)
        return no_memory_to_open(err);

    /* A known architecture says whether its experts have a gate, so there a missing one is damage.
     */
    bool ungated =
        config->traits & TRAIT_UNKNOWN && !first_of(&scope, GATE) && !first_of(&scope, GATE_UP);
    const struct model_config own = {
        .model_type = config->model_type,
        .traits = config->traits | (ungated ? TRAIT_UNGATED : 0),
        .d_model = down.rows,
        .d_hidden = down.cols,
        .rule = layer->rule,
    };
    TRY(assemble_experts(&scope, &own, layer->index, EXPERT_ROUTED, layer->experts, err));
    return refuse_leftovers(&scope, err);
}
