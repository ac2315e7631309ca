#include "experts/checkpoint/names.h"

#include <stdio.h>
#include <string.h>

#include "base/decimal.h"
#include "base/text.h"

/* A stack of layers, known by the text before and after a layer's number in its tensors' names. */
struct stack {
    const char *before, *after;
};

static const struct stack stacks[] = {
    {"layers.", "."},
    {"blocks.", "."}, /* Kimi-K2.5, as transformers 5.17 saves it */
    {"encoder.block.", ".layer.1."},
    {"blk.", "."},
    {"enc.blk.", "."},
    {0},
};

static const struct stack decoder_stacks[] = {
    {"decoder.block.", ".layer.2."}, {"dec.blk.", "."}, {0}};

/* What families call the feed-forward block: the text that @ may stand for. */
static const char *const blocks[] = {
    "block_sparse_moe.", "mlp.",        "feed_forward.", "mixer.", "moe.", "ffn.",
    "DenseReluDense.",   "shared_mlp.", "ffn_",
};

/* The prefixes of all of a block's tensors. Most lie outside the block's own name. */
static const char *const block_patterns[] = {"@", "shared_mlp.", "share_expert.", "exp_probs_b.",
                                             NULL};

/* The same for a block that has no name, so that its tensors lie directly under the layer. */
static const char *const bare_patterns[] = {"router.", "gate.", "experts.", "shared_experts.",
                                            NULL};

/* The same for a GGUF's block that stands beside a dense one, whose names begin with ffn_ too. */
static const char *const gguf_expert_patterns[] = {
    "@gate_inp.", "@gate_exps.", "@up_exps.", "@gate_up_exps.", "@down_exps.", NULL,
};

/* What PEFT and MLX put in the names of a module that has an adapter. */
static const char *const adapter_marks[] = {".base_layer.", ".lora_", ".modules_to_save."};

/* Endings of tensors that do not change what the block computes in float32. Inkling 2's
 * ffn_post_conv and ffn_res_query act outside the block, and DeepSeek-V4's bias_vl routes only
 * image tokens. */
static const char *const harmless[] = {
    "ffn_norm.weight",      "ffn_norm.bias",        "weight_shape",     "input_scale",
    "input_scale_ub",       "input_zero_point",     "activation_scale", "input_global_scale",
    "ffn_post_conv.weight", "ffn_res_query.weight", "gate.bias_vl",
};

// clang-format off
#define THREE(in, gate, up, down) {in gate ".weight", in up ".weight", in down ".weight", false}
#define PROJECTIONS(in)           THREE(in, "gate_proj", "up_proj", "down_proj")
#define NUMBERED(in)              THREE(in, "w1", "w3", "w2")
#define FUSED(in)                 THREE(in, "gate_up_proj", "gate_up_proj", "down_proj")
#define LINEARS(in)               THREE(in, "input_linear", "input_linear", "output_linear")

/* The spellings of each kind of expert. Routed experts with no # are stacked in one tensor. */
static const struct spelling *const spellings[] = {
    [EXPERT_ROUTED] = (const struct spelling[]){
        PROJECTIONS("@experts.#."),
        NUMBERED("@experts.#."),
        PROJECTIONS("@switch_mlp."), /* MLX has these three */
        PROJECTIONS("@experts."),
        THREE("@switch_mlp.", "gate_proj", "fc1", "fc2"),
        {"@experts.gate_up_proj", "@experts.gate_up_proj", "@experts.down_proj", false},
        {"@experts.gate_proj", "@experts.up_proj", "@experts.down_proj", false},
        {"@experts.w13_weight", "@experts.w13_weight", "@experts.w2_weight", true},
        LINEARS("@"),
        THREE("@", "gate_exps", "up_exps", "down_exps"),
        THREE("@", "gate_up_exps", "gate_up_exps", "down_exps"),
        THREE("@", "gate.#", "up.#", "down.#"),
        PROJECTIONS("@"), /* Step-3.5's, in a block named "moe." */
        {0},
    },
    [EXPERT_SHARED] = (const struct spelling[]){
        PROJECTIONS("@shared_experts."),
        PROJECTIONS("@shared_expert."),
        PROJECTIONS("@shared_mlp."),
        PROJECTIONS("share_expert."),
        NUMBERED("@shared_experts."),
        THREE("@shared_experts.", "linear_gate", "up_proj", "down_proj"),
        FUSED("@shared_experts."),
        LINEARS("shared_mlp."),
        THREE("@", "gate_shexp", "up_shexp", "down_shexp"),
        {0},
    },
    [EXPERT_DENSE] = (const struct spelling[]){
        PROJECTIONS("@"),
        FUSED("@"),
        LINEARS("@"),
        THREE("@", "wi_0", "wi_1", "wo"),
        THREE("@", "wi_0", "wi", "wo"),
        THREE("@", "gate", "up", "down"),
        THREE("@", "up", "up", "down"),
        {0},
    },
};

static const struct {
    const char *what, *patterns[16];
} roles[] = {
    [ROLE_ROUTER] = {"router", {
        "@gate_inp.weight" /* first, since Gemma 4's ffn_gate is its dense block's */,
        "@gate.weight", "@router.weight", "@router.layer.weight", "@router.gate.weight",
        "@gate.wg.weight", "@router.proj.weight"}},
    [ROLE_SELECTION_BIAS] = {"selection bias", {
        "@gate.e_score_correction_bias", "@e_score_correction_bias", "@expert_bias",
        "@moe_statics.e_score_correction_bias", "@gate.moe_statics.e_score_correction_bias",
        "@experts.e_score_correction_bias", "@gate.expert_bias", "@router_bias", "@gate.bias",
        "moe.router.expert_bias", "exp_probs_b.bias", "exp_probs_b" /* hy_v3 */}},
    [ROLE_SHARED_GATE] = {"shared expert's gate", {
        "@shared_expert_gate.weight", "@gate_inp_shexp.weight"}},
    [ROLE_TOKEN_EXPERTS] = {"table of each token id's experts", {
        "@gate.tid2eid", "@gate_tid2eid.weight"}},
    [ROLE_ROUTER_NORM] = {"scale of the router's input", {"@router.scale", "@gate_inp.scale"}},
    [ROLE_WEIGHT_FACTORS] = {"scale of each expert's weight", {"@router.per_expert_scale"}},
    [ROLE_LATENT_IN] = {"projection into the latent space", {
        "@fc1_latent_proj.weight", "@latent_down.weight"}},
    [ROLE_LATENT_OUT] = {"projection out of the latent space", {
        "@fc2_latent_proj.weight", "@latent_up.weight"}},
};
// clang-format on

/* Appends length bytes of text to the name, or as many as fit. */
static void append_bytes(struct name *name, const char *text, size_t length)
{
    size_t used = strlen(name->text);

    length = min_size(length, sizeof name->text - 1 - used);
    *(char *)mempcpy(name->text + used, text, length) = '\0';
}

/* Appends text to the name, or as much as fits. */
static void append(struct name *name, const char *text)
{
    append_bytes(name, text, strlen(text));
}

/* Appends the number in decimal, or as many digits as fit. */
static void append_number(struct name *name, unsigned number)
{
    char digits[DECIMAL_COUNT_ROOM];

    append_bytes(name, digits, (size_t)(decimal_print_count(digits, number) - digits));
}

struct name name_join(const char *first, const char *second)
{
    struct name name = {""};

    append(&name, first);
    append(&name, second);
    return name;
}

struct name scope_name(const struct scope *scope, const char *pattern, unsigned expert)
{
    bool in_block = pattern[0] == '@';
    struct name name = name_join(scope->layer.text, in_block ? scope->block : "");
    const char *rest = pattern + in_block, *number = strchrnul(rest, '#');

    append_bytes(&name, rest, (size_t)(number - rest));
    if (*number) {
        append_number(&name, expert);
        append(&name, number + 1);
    }
    return name;
}

struct name sibling_name(const char *matrix, const char *word)
{
    struct name name = {""};
    bool is_weight = ends_with(matrix, ".weight");

    append_bytes(&name, matrix, strlen(matrix) - (is_weight ? strlen(".weight") : 0));
    append(&name, is_weight ? "." : "_");
    append(&name, word);
    return name;
}

struct name bias_name(const char *matrix)
{
    return sibling_name(matrix, "bias");
}

struct name scale_name(const char *matrix)
{
    return sibling_name(matrix, "scale");
}

/* Whether any tensor's name starts with what pattern stands for. A prefix is enough, because a
 * quantized matrix may be stored only under longer names, such as NAME_packed. GPTQ and AWQ say
 * qweight for weight. */
static bool has(const struct scope *scope, const char *pattern)
{
    struct name name = scope_name(scope, pattern, 0);

    return catalog_first(scope->catalog, name.text) ||
           catalog_has(scope->catalog, sibling_name(name.text, "qweight").text);
}

/* Gives the scope this block's name and these patterns, and returns the first tensor that one of
 * the patterns finds, or NULL. */
static const struct tensor *try_block(struct scope *scope, const char *block,
                                      const char *const *patterns)
{
    const struct tensor *t = NULL;

    scope->block = block;
    scope->patterns = patterns;
    for (; *patterns && !t; patterns++)
        t = catalog_first(scope->catalog, scope_name(scope, *patterns, 0).text);
    return t;
}

/* Sets the scope to the prefixes that the catalog uses for this layer, and returns the first tensor
 * of the layer's block. NULL if the layer has no block. */
static const struct tensor *enter_layer(struct catalog *c, const struct model_config *config,
                                        unsigned layer, struct scope *scope)
{
    bool decoder = config->encoder_layers && layer >= config->encoder_layers;
    const struct stack *first = decoder ? decoder_stacks : stacks, *stack = first;
    const struct tensor *t = NULL;

    while (stack->before && !catalog_first(c, stack->before))
        stack++;
    if (!stack->before)
        stack = first;
    *scope = (struct scope){.catalog = c};
    snprintf(scope->layer.text, sizeof scope->layer.text, "%s%u%s", stack->before,
             decoder ? layer - config->encoder_layers : layer, stack->after);
    t = try_block(scope, "", bare_patterns); /* first, since its layer may have an ffn_norm */
    if (!t && config->traits & TRAIT_BESIDE_DENSE)
        return try_block(scope, "ffn_", gguf_expert_patterns);
    for (size_t i = 0; i < COUNT_OF(blocks) && !t; i++) {
        scope->patterns = block_patterns;
        scope->block = blocks[i];
        t = catalog_first(c, scope_name(scope, "@", 0).text);
    }
    return t;
}

const struct tensor *first_in_block(struct catalog *c, const struct model_config *config,
                                    unsigned layer)
{
    struct scope scope;
    return enter_layer(c, config, layer, &scope);
}

/* A tensor whose name has the scope's layer and a block's name, but under other words, such as
 * "visual.". NULL if there is none. */
static const struct tensor *find_lookalike(const struct scope *scope)
{
    const struct tensor_list *all = &scope->catalog->tensors;

    for (size_t t = 0; t < all->count; t++) {
        const char *layer = strstr(all->items[t].key, scope->layer.text);
        for (size_t i = 0; layer && i < COUNT_OF(blocks); i++)
            if (strstr(layer, name_join(".", blocks[i]).text))
                return &all->items[t];
    }
    return NULL;
}

/* Always fails, saying that the layer has no block, and showing a lookalike if there is one. */
static enum status refuse_missing_block(const struct scope *scope, struct error *err)
{
    struct catalog *c = scope->catalog;
    const struct tensor *lookalike = find_lookalike(scope);
    enum status status =
        catalog_lacks(c, scope_name(scope, "* (the feed-forward block)", 0).text, err);

    if (!lookalike || c->part_error)
        return status;
    return fail(err, status,
                "%s There is %s, but by its name it could belong to another network, such as a "
                "vision tower or a draft model; if it is the one to serve, rename the tensors to "
                "begin model.%s",
                err->message, lookalike->name, scope->layer.text);
}

/* Fails if a tensor of the block has one of the adapter_marks in its name. */
static enum status refuse_unmerged_adapter(const struct scope *scope, struct error *err)
{
    struct catalog *c = scope->catalog;

    for (const char *const *pattern = scope->patterns; *pattern; pattern++) {
        struct name prefix = scope_name(scope, *pattern, 0);
        for (struct tensor *t = catalog_first(c, prefix.text); t;
             t = catalog_next(c, prefix.text, t))
            for (size_t mark = 0; mark < COUNT_OF(adapter_marks); mark++)
                if (strstr(t->key, adapter_marks[mark]))
                    return fail(err, ERR_INVALID,
                                "%s: tensor %s shows that these weights were saved with a LoRA or "
                                "other adapter still apart from them; " MERGE_ADAPTER,
                                t->file->path, t->name);
    }
    return OK;
}

enum status scope_find(struct catalog *c, const struct model_config *config, unsigned layer,
                       struct scope *scope, struct error *err)
{
    if (!enter_layer(c, config, layer, scope))
        return refuse_missing_block(scope, err);
    return refuse_unmerged_adapter(scope, err);
}

const struct spelling *scope_spelling(const struct scope *scope, enum expert_kind kind, bool gated)
{
    const struct spelling *best = spellings[kind];
    int most = 0;

    for (const struct spelling *s = best; s->up; s++) {
        int found = (gated && has(scope, s->gate)) + has(scope, s->up) + has(scope, s->down);
        if (found > most && (gated || strcmp(s->gate, s->up) != 0)) {
            best = s;
            most = found;
        }
    }
    return best;
}

enum status scope_role(const struct scope *scope, enum block_role role, struct name *name,
                       struct error *err)
{
    struct error tried = {""};

    for (const char *const *pattern = roles[role].patterns; *pattern; pattern++) {
        *name = scope_name(scope, *pattern, 0);
        if (has(scope, *pattern))
            return OK;
        error_set(&tried, "%s%s%s", tried.message, *tried.message ? " or " : "", name->text);
    }
    error_set(&tried, "%s (the %s)", tried.message, roles[role].what);
    return catalog_lacks(scope->catalog, tried.message, err);
}

/* Whether a tensor's name has one of the harmless endings, so that it may stay unused. */
static bool is_harmless(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        if (ends_with(name, harmless[i]))
            return true;
    return false;
}

/* Fails for a tensor that the config does not account for, unless it is a matrix with no elements,
 * which is marked as used. transformers saves a shared expert of width 0 as such tensors. */
static enum status refuse_unless_empty(struct catalog *c, const char *key, struct error *err)
{
    const struct tensor *t;

    TRY(catalog_use(c, key, &t, err));
    if (t->rank == 2 && (t->shape[0] == 0 || t->shape[1] == 0))
        return OK;
    return fail(err, ERR_INVALID,
                "%s: tensor %s has no place in the block that the config describes, and ignoring "
                "it could give wrong results; is the config the one that came with these weights?",
                t->file->path, t->name);
}

enum status scope_refuse_leftovers(const struct scope *scope, struct error *err)
{
    struct catalog *c = scope->catalog;

    for (const char *const *pattern = scope->patterns; *pattern; pattern++) {
        struct name prefix = scope_name(scope, *pattern, 0);
        for (struct tensor *t = catalog_first(c, prefix.text); t;
             t = catalog_next(c, prefix.text, t))
            if (!t->used && !is_harmless(t->key))
                TRY(refuse_unless_empty(c, t->key, err));
    }
    return OK;
}
