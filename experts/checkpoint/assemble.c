#include "experts/checkpoint/assemble.h"

#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/locate.h"

/* How to read every expert of one kind in one layer. */
struct recipe {
    const struct scope *scope;
    const struct blueprint *blueprint;
    const struct spelling *spelling;
    struct moed_activation activation;
    size_t width;
    size_t stack;        /* the experts in one tensor, or 0 */
    bool biased, scaled; /* whether each matrix must have a bias, and a scale */
    bool transposed, interleaved;
    struct error *err;
};

static enum status read_projection(const struct recipe *r, const char *pattern, unsigned expert,
                                   size_t rows, size_t cols, struct stored_projection *p)
{
    struct catalog *c = r->scope->catalog;
    const unsigned traits = r->blueprint->traits;
    const struct name name = scope_name(r->scope, pattern, expert);
    const struct name bias = bias_name(name.text), scale = scale_name(name.text);
    struct wanted w = {name.text, rows, cols, r->stack, r->stack ? expert : 0, r->transposed};

    TRY(locate_matrix(c, r->blueprint, &w, &p->matrix, r->err));
    w = (struct wanted){bias.text, 1, rows, w.stack, w.at, false};
    if (r->biased || (traits & TRAIT_EXPERTS_ONLY && catalog_has(c, bias.text)))
        TRY(locate_vector(c, &w, &p->bias, r->err));
    w = (struct wanted){scale.text, 1, 1, w.stack, w.at, false};
    if (r->scaled || (traits & TRAIT_SCALE_AS_STORED && catalog_has(c, scale.text)))
        TRY(locate_vector(c, &w, &p->scale, r->err));
    return OK;
}

static void take_half_of_bias(struct stored *bias, unsigned half, bool interleaved)
{
    size_t cell = storage_types[bias->values.type].block_bytes;

    bias->cols /= 2;
    bias->values.offset += half * cell * (interleaved ? 1 : bias->cols);
    bias->values.cell_stride = interleaved ? 2 * cell : 0;
}

static enum status read_fused(const struct recipe *r, unsigned index, struct stored_expert *e)
{
    struct stored_projection *halves[] = {&e->gate, &e->up};

    TRY(read_projection(r, r->spelling->up, index, 2 * r->width, r->blueprint->d_model, &e->up));
    e->gate = e->up;
    for (unsigned half = 0; half < 2; half++) {
        TRY(take_half(&halves[half]->matrix, half, r->interleaved, r->err));
        if (halves[half]->bias.rows)
            take_half_of_bias(&halves[half]->bias, half, r->interleaved);
    }
    return OK;
}

static enum status read_expert(const struct recipe *r, unsigned index, struct stored_expert *e)
{
    const struct spelling *names = r->spelling;
    size_t d_model = r->blueprint->d_model;

    e->activation = r->activation;
    if (strcmp(names->gate, names->up) == 0) {
        TRY(read_fused(r, index, e));
    } else {
        if (!(r->blueprint->traits & TRAIT_UNGATED))
            TRY(read_projection(r, names->gate, index, r->width, d_model, &e->gate));
        TRY(read_projection(r, names->up, index, r->width, d_model, &e->up));
    }
    return read_projection(r, names->down, index, d_model, r->width, &e->down);
}

/* The length of the last axis, along which a matrix that is not transposed has its inputs. */
static enum status last_length(const struct recipe *r, const char *pattern, size_t *length)
{
    const struct tensor *t;

    TRY(catalog_use(r->scope->catalog, scope_name(r->scope, pattern, 0).text, &t, r->err));
    *length = t->rank >= 1 && t->rank <= MAX_TENSOR_RANK ? t->shape[t->rank - 1] : 0;
    if (*length < 1 || *length > MOED_MAX_WIDTH)
        return fail(r->err, ERR_INVALID, "%s: tensor %s has rows of %zu values; moed takes 1 to %d",
                    t->shard->path, t->name, *length, MOED_MAX_WIDTH);
    return OK;
}

/* One of the two tensors may be square, but never both. */
static enum status detect_transposed(struct recipe *r)
{
    size_t up, down;

    TRY(last_length(r, r->spelling->up, &up));
    TRY(last_length(r, r->spelling->down, &down));
    r->transposed = up == 2 * r->width && down == r->blueprint->d_model;
    return OK;
}

/* Whether a block has scales in some layer. If so, and a part of a split GGUF is missing, a scale
 * that is not found may well be in that part. */
static bool has_scales(const struct catalog *c)
{
    for (const struct tensor *t = c->tensors.items; t < c->tensors.items + c->tensors.count; t++)
        if (strstr(t->key, ".ffn_") && ends_with(t->key, ".scale"))
            return true;
    return false;
}

static enum status make_recipe(const struct scope *scope, const struct blueprint *b, unsigned layer,
                               enum expert_kind kind, struct recipe *r, struct error *err)
{
    const struct spelling *names = scope_spelling(scope, kind, !(b->traits & TRAIT_UNGATED));
    bool stacked = kind == EXPERT_ROUTED && !strchr(names->up, '#');

    *r = (struct recipe){
        .scope = scope,
        .blueprint = b,
        .spelling = names,
        .activation = blueprint_activation(b, layer),
        .width = kind == EXPERT_SHARED ? b->d_shared : b->d_hidden,
        .stack = stacked ? b->rule.experts : 0,
        .biased = b->traits & (kind == EXPERT_SHARED ? TRAIT_SHARED_BIAS : TRAIT_EXPERT_BIAS),
        .scaled = scope->catalog->trouble && has_scales(scope->catalog),
        .transposed = stacked && b->traits & TRAIT_TRANSPOSED,
        .interleaved = stacked && b->traits & TRAIT_INTERLEAVED,
        .err = err,
    };
    if (b->traits & TRAIT_NEVER_FUSED && strcmp(names->gate, names->up) == 0)
        return fail(err, ERR_INVALID,
                    "%s: tensor %s interleaves gate and up, in the layout of Ollama's first "
                    "gpt-oss files, which moed does not read; use a current GGUF of the model",
                    scope->catalog->path, scope_name(scope, names->up, 0).text);
    if (b->traits & TRAIT_BIAS_AS_STORED)
        r->biased =
            catalog_has(scope->catalog, bias_name(scope_name(scope, names->up, 0).text).text);
    if (stacked && b->traits & TRAIT_MAYBE_TRANSPOSED)
        TRY(detect_transposed(r));
    return r->width == WIDTH_AS_STORED ? last_length(r, names->down, &r->width) : OK;
}

enum status assemble_experts(const struct scope *scope, const struct blueprint *b, unsigned layer,
                             enum expert_kind kind, struct stored_expert *experts,
                             struct error *err)
{
    struct recipe recipe;

    TRY(make_recipe(scope, b, layer, kind, &recipe, err));
    for (unsigned i = 0; i < (kind == EXPERT_ROUTED ? b->rule.experts : 1); i++)
        TRY(read_expert(&recipe, i, &experts[i]));
    return OK;
}

static enum status read_routing(const struct scope *scope, const struct blueprint *b,
                                struct stored_layer *layer, struct error *err)
{
    struct catalog *c = scope->catalog;
    struct name name;
    struct wanted router = {.name = name.text, .rows = b->rule.experts, .cols = b->d_model};
    struct wanted bias = {.name = name.text, .rows = 1, .cols = b->rule.experts};
    struct wanted gate = {.name = name.text, .rows = 1, .cols = b->d_model};

    TRY(scope_part(scope, PART_ROUTER, &name, err));
    TRY(locate_matrix(c, b, &router, &layer->router.matrix, err));
    if (b->traits & TRAIT_ROUTER_BIAS) {
        name = bias_name(name.text);
        TRY(locate_vector(c, &bias, &layer->router.bias, err));
    }
    if (b->traits & TRAIT_SCORE_ASSUMED && scope_part(scope, PART_SELECTION_BIAS, &name, err) == OK)
        return fail(err, ERR_INVALID,
                    "%s: %s.expert_gating_func is missing, which means softmax, but tensor %s "
                    "belongs to a sigmoid router; add \"scoring_func\": \"sigmoid\" to the model's "
                    "config.json and convert it again",
                    c->path, b->model_type, name.text);
    if (b->traits & TRAIT_SELECTION_BIAS) {
        TRY(scope_part(scope, PART_SELECTION_BIAS, &name, err));
        TRY(locate_vector(c, &bias, &layer->selection_bias, err));
    }
    if (b->traits & TRAIT_SHARED_GATE) {
        TRY(scope_part(scope, PART_SHARED_GATE, &name, err));
        TRY(locate_matrix(c, b, &gate, &layer->shared_gate.matrix, err));
        if (!b->d_shared)
            layer->shared_gate = (struct stored_projection){0};
    }
    return OK;
}

enum status assemble_layer(struct catalog *c, const struct blueprint *b, struct stored_layer *layer,
                           struct error *err)
{
    bool dense = b->traits & TRAIT_DENSE;
    struct scope scope;

    TRY(scope_find(c, b, layer->index, &scope, err));
    if (!dense)
        TRY(read_routing(&scope, b, layer, err));
    TRY(assemble_experts(&scope, b, layer->index, dense ? EXPERT_DENSE : EXPERT_ROUTED,
                         layer->experts, err));
    if (b->d_shared)
        TRY(assemble_experts(&scope, b, layer->index, EXPERT_SHARED, &layer->shared, err));
    return scope_refuse_leftovers(&scope, err);
}
