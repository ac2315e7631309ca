/* description.c - reads a hand-written config.json, which describes a block directly instead of
 * naming a family. docs/blocks.md lists its keys. */
#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/family.h"

#define KEYS                                                                                   \
    "model_type d_model d_hidden multiple_of activation beta bias layers experts top_k score " \
    "normalize scale d_shared"

/* Refuses any key that is not among KEYS. People type these files, and a misspelt key must not
 * silently leave the default in force. */
static void refuse_unknown_keys(struct reader *r)
{
    for (void *at = json_object_iter(r->json); at; at = json_object_iter_next(r->json, at))
        if (!is_among(json_object_iter_key(at), KEYS))
            reader_refuse(r, "unknown key \"%s\"; a hand-written description takes: " KEYS,
                          json_object_iter_key(at));
}

/* Reads the activation's name, such as "swiglu" (the default) or "relu", which gives both the
 * function and whether the block has a gate. Also reads beta, which must be 1 for any function but
 * swish. An unknown name is refused. */
static void read_variant(struct reader *r, struct model_config *config)
{
    const char *name = reader_text(r, "activation", "swiglu");

    for (unsigned i = 0; i < 2 * MOED_FUNCTION_COUNT; i++) {
        enum moed_function function = i / 2;
        bool gated = i % 2;
        if (strcasecmp(name, moed_activation_name(function, gated)) == 0) {
            config->activation.function = function;
            config->activation.beta = reader_real(r, (struct setting){"beta", 1});
            config->traits |= gated ? 0 : TRAIT_UNGATED;
            if (function != MOED_SWISH && config->activation.beta != 1)
                reader_refuse(r, "beta belongs to swiglu and swish, not to %s", name);
            return;
        }
    }
    reader_refuse(
        r,
        "unknown activation \"%s\"; use swiglu, geglu, geglu_tanh, reglu, reglu2, glu "
        "or bilinear, or the ungated swish, gelu, gelu_tanh, relu, relu2, sigmoid or linear",
        name);
}

/* Reads d_model, d_hidden and d_shared. d_hidden defaults to 4 * d_model. A gated block has three
 * matrices instead of two, so its default is two thirds of that, for the same parameter count. The
 * default is rounded up to multiple_of, and a stated d_hidden that is no such multiple is
 * refused. */
static void read_widths(struct reader *r, struct model_config *config)
{
    config->d_model = reader_count(r, (struct setting){"d_model", 0}, 1, MOED_MAX_WIDTH / 8);
    size_t width =
        config->traits & TRAIT_UNGATED ? 4 * config->d_model : 4 * config->d_model * 2 / 3;
    size_t multiple = reader_count(r, (struct setting){"multiple_of", 1}, 1, MOED_MAX_WIDTH);
    struct setting d_hidden = {"d_hidden", (double)round_up(width, multiple)};

    config->d_hidden = reader_count(r, d_hidden, 1, MOED_MAX_WIDTH);
    if (config->d_hidden % multiple)
        reader_refuse(r, "d_hidden is %zu, which is not a multiple_of %zu; leave one out",
                      config->d_hidden, multiple);
    config->d_shared = reader_count(r, (struct setting){"d_shared", 0}, 0, MOED_MAX_WIDTH);
}

/* Reads the routing rule, which has no groups. The defaults are 1 expert, a top_k of 2 (1 if there
 * is only one expert), softmax, normalized weights and a scale of 1. Refuses an unknown score, a
 * scale of 0 or less, and score, normalize, scale or d_shared with only one expert. */
static void read_routing(struct reader *r, struct routing_rule *rule)
{
    const char *score = reader_text(r, "score", "softmax");

    if (!is_among(score, "softmax sigmoid"))
        reader_refuse(r, "unknown score \"%s\"; use softmax or sigmoid", score);
    rule->score = strcmp(score, "sigmoid") == 0 ? SCORE_SIGMOID : SCORE_SOFTMAX;
    rule->experts = reader_count(r, (struct setting){"experts", 1}, 1, MAX_EXPERTS);
    struct setting top_k = {"top_k", rule->experts > 1 ? 2 : 1};
    rule->top_k = reader_count(r, top_k, 1, rule->experts);
    rule->normalize =
        !reader_get(r, "normalize") || reader_flag(r, (struct setting){"normalize", 0});
    rule->scale = reader_real(r, (struct setting){"scale", 1});
    rule->groups = rule->top_groups = rule->group_best = 1;
    if (rule->scale <= 0)
        reader_refuse(r, "scale must be above 0");
    if (rule->experts == 1 && reader_get(r, "score normalize scale d_shared"))
        reader_refuse(r, "score, normalize, scale and d_shared need more than one expert");
}

void read_description(struct reader *r, struct model_config *config)
{
    refuse_unknown_keys(r);
    read_variant(r, config);
    read_widths(r, config);
    read_routing(r, &config->rule);
    if (config->rule.experts == 1)
        config->traits |= TRAIT_DENSE;
    if (reader_flag(r, (struct setting){"bias", false}))
        config->traits |= TRAIT_EXPERT_BIAS | TRAIT_SHARED_BIAS;

    config->layers = reader_count(r, (struct setting){"layers", 1}, 1, MOED_MAX_LAYERS);
    for (unsigned i = 0; i < config->layers; i++)
        config->servable[i] = true;
}
