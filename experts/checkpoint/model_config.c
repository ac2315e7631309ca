#include "experts/checkpoint/model_config.h"

#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/family.h"
#include "experts/checkpoint/function_names.h"
#include "experts/checkpoint/known_keys.h"
#include "experts/checkpoint/quantization.h"

/* Reads one layer's clamp or soft cap, and refuses a negative one. 0 usually means no clamp. But a
 * family that always clamps (its default is not 0) would take 0 literally and output nothing, so
 * there 0 is refused too. */
static float read_limit(struct reader *r, struct setting setting, unsigned layer)
{
    float limit = reader_layer_real(r, setting, layer);
    bool always_clamps = setting.fallback != 0;

    if (limit < 0 || (limit == 0 && always_clamps))
        reader_refuse(r, "%s must be %s", setting.keys, always_clamps ? "above 0" : "0 or more");
    return limit;
}

/* Reads the activation's function, its beta, up offset and soft caps, and each layer's clamps. */
static void read_activation(struct reader *r, const struct family *f, struct model_config *config)
{
    read_activation_name(r, f->activation_key, f->activation ? f->activation : "silu", config);
    if (f->beta.fallback != 0)
        config->activation.beta = reader_real(r, f->beta);
    config->activation.up_offset = f->up_offset;
    config->activation.limits_after = f->limits_after;
    config->activation.gate_soft_cap = read_limit(r, f->gate_soft_cap, 0);
    config->activation.up_soft_cap = read_limit(r, f->up_soft_cap, 0);

    for (unsigned i = 0; i < config->layers; i++) {
        config->by_layer[i].limit = read_limit(r, f->limit, i);
        config->by_layer[i].shared_limit =
            read_limit(r, f->shared_limit.keys ? f->shared_limit : f->limit, i);
    }
}

/* Reads a count of up to most, for which an absent key and 0 both mean 1. */
static unsigned count_or_one(struct reader *r, struct setting setting, unsigned most)
{
    unsigned count = reader_count(r, setting, 0, most);
    return count ? count : 1;
}

/* Reads the routing rule, with the most experts and the largest top_k of any layer. A dense family
 * gets the rule of one expert that every token chooses. Refuses an unknown scoring function, a
 * negative jitter and a scale of 0 or less; but if the family has no default scale, 0 means 1. */
static void read_rule(struct reader *r, const struct family *f, struct routing_rule *rule)
{
    bool dense = !f->experts.keys;

    *rule = (struct routing_rule){.score = f->score, .group_best = f->group_best == 2 ? 2 : 1};
    const char *score = reader_text(r, f->score_key, NULL);
    if (score && !score_by_name(score, &rule->score))
        reader_refuse(r, "%s is \"%s\"; moed knows softmax, sigmoid and sqrtsoftplus", f->score_key,
                      score);
    rule->experts = dense ? 1 : reader_largest_count(r, f->experts, 1, MAX_EXPERTS);
    rule->top_k = dense ? 1 : reader_largest_count(r, f->top_k, 1, MAX_EXPERTS);
    rule->normalize = dense || reader_flag(r, f->normalize);
    rule->epsilon = f->epsilon;
    rule->biases_logits = f->biases_logits;
    rule->jitter = reader_real(r, f->jitter);
    rule->groups = count_or_one(r, f->groups, MAX_EXPERTS);
    rule->top_groups = count_or_one(r, f->top_groups, MAX_EXPERTS);
    rule->scale = reader_real(r, f->scale);
    if (rule->scale == 0 && f->scale.fallback == 0)
        rule->scale = 1;
    if (rule->scale <= 0 || rule->jitter < 0)
        reader_refuse(r, "%s is out of range", rule->jitter < 0 ? f->jitter.keys : f->scale.keys);
}

/* Refuses a rule whose groups do not divide the experts, are smaller than group_best or are fewer
 * than top_groups, and one that leaves fewer than top_k experts eligible. */
static void check_rule(struct reader *r, const struct routing_rule *rule)
{
    unsigned group = rule->experts / rule->groups;

    if (rule->experts % rule->groups || (rule->groups > 1 && group < rule->group_best))
        reader_refuse(r, "%u experts cannot form %u equal groups of at least %u", rule->experts,
                      rule->groups, rule->group_best);
    else if (rule->top_groups > rule->groups)
        reader_refuse(r, "it routes to %u groups of experts, but has only %u", rule->top_groups,
                      rule->groups);
    else if (rule->top_k > group * rule->top_groups)
        reader_refuse(r, "it routes each token to %u experts, but has only %u to choose from",
                      rule->top_k, group * rule->top_groups);
}

/* Reads d_hidden, d_shared and d_latent. Several shared experts count as one, of their total width.
 * A width that the family has no key for is WIDTH_AS_STORED. Refuses a d_latent above d_model, and
 * a d_shared above MOED_MAX_WIDTH. */
static void read_widths(struct reader *r, const struct family *f, struct model_config *config)
{
    size_t shared_count = reader_count(r, f->shared_count, 0, MAX_EXPERTS);

    config->d_latent = reader_count(r, f->d_latent, 0, MOED_MAX_WIDTH);
    config->d_shared = reader_count(r, f->d_shared, 0, MOED_MAX_WIDTH);
    config->d_hidden = f->d_hidden.keys ? reader_largest_count(r, f->d_hidden, 1, MOED_MAX_WIDTH)
                                        : WIDTH_AS_STORED;
    if (shared_count)
        config->d_shared = f->d_hidden.keys ? shared_count * config->d_hidden : WIDTH_AS_STORED;
    if (config->d_latent > config->d_model)
        reader_refuse(r, "%s is %zu, which is wider than the model", f->d_latent.keys,
                      config->d_latent);
    if (config->d_shared > MOED_MAX_WIDTH && config->d_shared != WIDTH_AS_STORED)
        reader_refuse(r, "its shared experts are %zu wide, and the limit is %d", config->d_shared,
                      MOED_MAX_WIDTH);
}

/* The list of layer numbers that key holds, or NULL if it is absent. Anything else is refused. */
static const json_t *read_indexes(struct reader *r, const char *key)
{
    const json_t *list = reader_get(r, key);
    bool numbers = !list || json_is_array(list);

    for (size_t i = 0; i < json_array_size(list); i++)
        numbers &= json_is_number(json_array_get(list, i));
    if (!numbers)
        reader_refuse(r, "%s must be a list of layer numbers", key);
    return list;
}

/* Whether the JSON list, which may be NULL, contains this layer's number. */
static bool lists_index(const json_t *list, unsigned layer)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_number_value(json_array_get(list, i)) == layer)
            return true;
    return false;
}

/* Whether kinds says that this layer has experts. kinds has one entry for each layer: a letter of a
 * string ('E' means experts), a word ("sparse", "moe" or "hash_moe" does), or a number (any but 0
 * does). */
static bool kind_is_moe(const json_t *kinds, unsigned layer)
{
    if (json_is_string(kinds))
        return layer < json_string_length(kinds) && json_string_value(kinds)[layer] == 'E';
    const json_t *kind = json_array_get(kinds, layer);
    if (json_is_string(kind))
        return is_among(json_string_value(kind), "sparse moe hash_moe");
    return json_number_value(kind) != 0;
}

/* Marks the layers that have experts as servable, by the rules in family.h. Refuses a kind_list
 * that has fewer entries than there are layers. */
static void read_schedule(struct reader *r, const struct family *f, struct model_config *config)
{
    const json_t *kinds = reader_get(r, f->kind_list), *moe = read_indexes(r, f->moe_list);
    const json_t *dense = read_indexes(r, f->dense_list);
    unsigned first = reader_count(r, f->first_moe, 0, MOED_MAX_LAYERS);
    unsigned step = count_or_one(r, f->moe_step, MOED_MAX_LAYERS);
    unsigned period = count_or_one(r, f->moe_period, MOED_MAX_LAYERS);

    if (kinds && json_array_size(kinds) + json_string_length(kinds) < config->layers)
        reader_refuse(r, "%s must have an entry for each of the %u layers", f->kind_list,
                      config->layers);
    for (unsigned i = 0; i < config->layers; i++) {
        bool in_period = (i + 1) % step == 0 && i % period == 0;
        config->servable[i] = kinds ? kind_is_moe(kinds, i)
                              : moe ? lists_index(moe, i)
                                    : i >= first && in_period && !lists_index(dense, i);
    }
}

/* A layer's entry in a list of counts, or 0 if the setting is no list. Where only the tensors tell
 * which layers have experts, the entry of a layer without them may be 0. */
static unsigned own_count(struct reader *r, struct setting setting, unsigned layer, unsigned most,
                          const struct model_config *config)
{
    unsigned least = config->traits & TRAIT_LAYERS_AS_STORED ? 0 : 1;

    if (!json_is_array(reader_get(r, setting.keys)))
        return 0;
    return reader_layer_count(r, setting, layer, least, most);
}

/* Gives each servable layer its own experts, top_k and d_hidden, where those are lists with a
 * number for each layer. Then checks that layer's routing rule. */
static void read_layer_counts(struct reader *r, const struct family *f, struct model_config *config)
{
    for (unsigned i = 0; i < config->layers; i++) {
        if (!config->servable[i])
            continue;
        config->by_layer[i].experts = own_count(r, f->experts, i, MAX_EXPERTS, config);
        config->by_layer[i].top_k = own_count(r, f->top_k, i, MAX_EXPERTS, config);
        config->by_layer[i].d_hidden = own_count(r, f->d_hidden, i, MOED_MAX_WIDTH, config);

        struct routing_rule rule = model_config_rule(config, i);
        check_rule(r, &rule);
    }
}

/* Reads all that a family's row describes, runs its amend function, and then checks each layer's
 * rule and the known keys. config must already have its d_model and its number of layers. */
static void read_family(struct reader *r, const struct family *f, struct model_config *config)
{
    config->traits = f->traits | (f->experts.keys ? 0 : TRAIT_DENSE);
    if (reader_flag(r, f->flag))
        config->traits |= f->flag_traits;
    read_rule(r, f, &config->rule);
    read_widths(r, f, config);
    read_activation(r, f, config);
    read_schedule(r, f, config);
    if (f->amend)
        f->amend(r, config);
    read_layer_counts(r, f, config);
    refuse_unapplied_keys(r, config, f->overridden);
}

/* The row of table f for this model type, or NULL. Where a type has two rows, the second is chosen
 * if the config gives no experts. */
static const struct family *find_family(const struct family *f, const char *type, struct reader *r)
{
    const struct family *found = NULL;

    for (; f->types; f++) {
        if (!is_among(type, f->types))
            continue;
        found = f;
        bool enabled = !f->enabled_by || reader_flag(r, (struct setting){f->enabled_by, false});
        if (enabled && reader_largest_count(r, f->experts, 0, MAX_EXPERTS) != 0)
            break;
    }
    return found;
}

/* Reads a config.json that names a family in model_type: its number of layers, its d_model, and all
 * that the family's row describes. An unknown type is refused. A multimodal model keeps its
 * language model's settings under text_config, so r is moved there. Qwen3-Omni has that under
 * thinker_config. */
static void read_known_config(struct reader *r, struct model_config *config)
{
    json_t *thinker = reader_get(r, "thinker_config");
    json_t *text_config = json_object_get(thinker ? thinker : r->json, "text_config");

    if (json_is_object(text_config))
        r->json = text_config;
    const char *type = reader_text(r, "model_type", config->model_type);
    const struct family *family = find_family(config_families, type, r);
    if (!family) {
        reader_refuse(r, "unknown model_type \"%s\"; docs/families.md lists those that moed serves",
                      type);
        return;
    }
    const json_t *kinds = reader_get(r, family->kind_list);
    struct setting layers = {"num_hidden_layers num_layers",
                             (double)(json_array_size(kinds) + json_string_length(kinds))};
    config->layers = reader_count(r, layers, 1, MOED_MAX_LAYERS);
    config->d_model =
        reader_count(r, (struct setting){"hidden_size d_model", 0}, 1, MOED_MAX_WIDTH);
    read_family(r, family, config);
}

enum status model_config_from_json(const char *path, json_t *json, bool with_weights,
                                   struct model_config *config, struct error *err)
{
    struct reader r = {.path = path, .json = json, .err = err};

    *config = (struct model_config){.model_type = reader_text(&r, "model_type", "custom")};
    if (!reader_get(&r, "model_type d_model"))
        reader_refuse(&r, "it has neither a model_type nor, as a hand-written description "
                          "would, a d_model; see docs/blocks.md");
    if (strcmp(config->model_type, "custom") == 0)
        read_description(&r, config);
    else
        read_known_config(&r, config);

    json_t *quantization = json_object_get(json, "quantization_config");
    if (with_weights)
        read_quantization(
            &r, json_is_object(quantization) ? quantization : reader_get(&r, "quantization_config"),
            config);
    return r.status;
}

enum status model_config_from_gguf(const char *path, json_t *metadata, struct model_config *config,
                                   struct error *err)
{
    struct reader r = {.path = path, .json = metadata, .err = err};

    *config = (struct model_config){.model_type = reader_text(&r, "general.architecture", "")};
    r.prefix = config->model_type;
    const struct family *family = find_family(gguf_families, config->model_type, &r);
    if (!family) {
        config->traits = TRAIT_UNKNOWN;
        return fail(
            err, ERR_INVALID,
            "%s: unknown architecture \"%s\", and it has no stacked experts to serve alone; "
            "docs/families.md lists the architectures that moed serves",
            path, config->model_type);
    }

    /* The count includes layers that only predict further tokens. */
    config->layers = reader_count(&r, (struct setting){"block_count", 0}, 1, MOED_MAX_LAYERS);
    config->layers -=
        reader_count(&r, (struct setting){"nextn_predict_layers", 0}, 0, config->layers - 1);
    config->d_model = reader_count(&r, (struct setting){"embedding_length", 0}, 1, MOED_MAX_WIDTH);
    read_family(&r, family, config);
    config->traits |= TRAIT_SCALE_AS_STORED;
    return r.status;
}
