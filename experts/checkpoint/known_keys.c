#include "experts/checkpoint/known_keys.h"

#include <stdio.h>

#include "base/text.h"
#include "experts/checkpoint/function_names.h"

/* Whether a key's value, which is not null, agrees with the block that config describes. Each same_
 * function below is one of these, for the keys that the tables at the end give it. */
typedef bool agreement(const json_t *value, const struct model_config *config);

/* Whether value equals number. false counts as 0 and true as 1, as they do in Python. */
static bool is_number(const json_t *value, float number)
{
    if (json_is_boolean(value))
        return number == (json_is_true(value) ? 1.0F : 0.0F);
    return json_is_number(value) && (float)json_number_value(value) == number;
}

/* Whether value is this number, or a list that has this number for every layer. */
static bool is_everywhere(const json_t *value, float number)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!is_number(json_array_get(value, i), number))
            return false;
    return json_is_array(value) || is_number(value, number);
}

/* Like is_everywhere, but 0 and false also count as 1. For a count or a factor, configs write those
 * to mean "not used". */
static bool is_factor(const json_t *value, float number)
{
    return is_everywhere(value, number) || (number == 1 && is_everywhere(value, 0));
}

/* The string that value holds, or "" if it is no string. */
static const char *text_of(const json_t *value)
{
    return json_is_string(value) ? json_string_value(value) : "";
}

/* Whether value is a layer's number, or a list whose entry for the layer is that number. */
static bool is_in_layer(const json_t *value, unsigned layer, float number)
{
    return is_number(json_is_array(value) ? json_array_get(value, layer) : value, number);
}

/* Whether the router keeps a token out of some groups of experts. */
static bool limits_groups(const struct model_config *config)
{
    return config->rule.top_groups < config->rule.groups;
}

/* Whether a number, or a list with one for each layer, is the top_k of every servable layer. */
static bool same_top_k(const json_t *value, const struct model_config *config)
{
    for (unsigned i = 0; i < config->layers; i++)
        if (config->servable[i] &&
            !is_in_layer(value, i, (float)model_config_rule(config, i).top_k))
            return false;
    return true;
}

/* Whether value names the router's scoring function. */
static bool same_score(const json_t *value, const struct model_config *config)
{
    enum score score;
    return score_by_name(text_of(value), &score) && score == config->rule.score;
}

/* Whether a flag is true if the router scores by sigmoid, and false otherwise. */
static bool same_use_of_sigmoid(const json_t *value, const struct model_config *config)
{
    return is_number(value, config->rule.score == SCORE_SIGMOID);
}

/* Whether a GGUF's expert_gating_func agrees with the rule; GATING_UNSTATED always does. A softmax
 * over the chosen experts equals a softmax over all experts that is then normalized. */
static bool same_gating(const json_t *value, const struct model_config *config)
{
    if (is_number(value, GATING_UNSTATED))
        return true;
    if (config->rule.score == SCORE_SIGMOID)
        return is_number(value, GATING_SIGMOID);
    if (config->rule.score == SCORE_SQRT_SOFTPLUS)
        return is_number(value, GATING_SQRT_SOFTPLUS);
    return is_number(value, GATING_SOFTMAX) ||
           (is_number(value, GATING_SOFTMAX_OF_CHOSEN) && config->rule.normalize);
}

/* Whether a flag agrees on the chosen experts' weights being normalized. */
static bool same_normalizing(const json_t *value, const struct model_config *config)
{
    return is_number(value, config->rule.normalize);
}

/* Whether value is the factor on the routing weights. 0 counts as 1. */
static bool same_scale(const json_t *value, const struct model_config *config)
{
    return is_factor(value, config->rule.scale);
}

/* Whether value is the number of groups of experts. 0 counts as 1. */
static bool same_groups(const json_t *value, const struct model_config *config)
{
    return is_factor(value, (float)config->rule.groups);
}

/* Whether value is the number of groups from which a token may choose. 0 counts as 1. */
static bool same_top_groups(const json_t *value, const struct model_config *config)
{
    return is_factor(value, (float)config->rule.top_groups);
}

/* Whether use_grouped_topk agrees. If the rule limits no groups, either value does. */
static bool same_use_of_groups(const json_t *value, const struct model_config *config)
{
    return is_number(value, true) || !limits_groups(config);
}

/* Whether a flag agrees with the presence of a selection bias. */
static bool same_use_of_bias(const json_t *value, const struct model_config *config)
{
    return is_number(value, (config->traits & TRAIT_SELECTION_BIAS) != 0);
}

/* Whether DeepSeek's topk_method agrees. noaux_tc adds a selection bias. greedy and
 * group_limited_greedy have no bias, and the latter ranks a group by its best expert. */
static bool same_method(const json_t *value, const struct model_config *config)
{
    const char *method = text_of(value);

    if (config->traits & TRAIT_SELECTION_BIAS)
        return strcmp(method, "noaux_tc") == 0;
    if (limits_groups(config))
        return strcmp(method, "group_limited_greedy") == 0 && config->rule.group_best == 1;
    return is_among(method, "greedy group_limited_greedy");
}

/* Whether a flag agrees on the routing weights multiplying the experts' input, not their output. */
static bool same_weighting(const json_t *value, const struct model_config *config)
{
    return is_number(value, (config->traits & TRAIT_SCALES_INPUT) != 0);
}

/* Whether an activation's name agrees. Configs name two functions loosely: gpt-oss's clamped SwiGLU
 * goes by "silu" or "swigluoai", and Gemma's tanh GELU by "gelu". */
static bool same_function(const json_t *value, const struct model_config *config)
{
    const char *name = text_of(value);
    struct moed_activation named;

    if (config->activation.up_offset != 0)
        return is_among(name, "silu swish swigluoai");
    if (config->activation.function == MOED_GELU_TANH && strcmp(name, "gelu") == 0)
        return true;
    return activation_by_name(name, &named) && named.function == config->activation.function &&
           named.beta == config->activation.beta;
}

/* Whether value, or each entry of a list, is the activation's beta. */
static bool same_beta(const json_t *value, const struct model_config *config)
{
    return is_everywhere(value, config->activation.beta);
}

/* Whether value, or each entry of a list, is the offset that the activation adds to up. */
static bool same_up_offset(const json_t *value, const struct model_config *config)
{
    return is_everywhere(value, config->activation.up_offset);
}

/* Whether a clamp, or a list with a clamp for each layer, agrees with that of the routed or the
 * shared experts in every layer that is served. */
static bool has_limits(const json_t *value, const struct model_config *config, bool shared)
{
    for (unsigned i = 0; i < config->layers; i++)
        if (config->servable[i] &&
            !is_in_layer(value, i, model_config_activation(config, i, shared).limit))
            return false;
    return true;
}

/* has_limits for the routed experts. */
static bool same_limits(const json_t *value, const struct model_config *config)
{
    return has_limits(value, config, false);
}

/* has_limits for the shared expert. */
static bool same_shared_limits(const json_t *value, const struct model_config *config)
{
    return has_limits(value, config, true);
}

/* Whether value, or each entry of a list, is the activation's soft cap on the gate. */
static bool same_gate_soft_cap(const json_t *value, const struct model_config *config)
{
    return is_everywhere(value, config->activation.gate_soft_cap);
}

/* Whether value, or each entry of a list, is the activation's soft cap on up. */
static bool same_up_soft_cap(const json_t *value, const struct model_config *config)
{
    return is_everywhere(value, config->activation.up_soft_cap);
}

/* Whether value, or each entry of a list, is d_latent, which is 0 without a latent space. */
static bool same_latent_width(const json_t *value, const struct model_config *config)
{
    return is_everywhere(value, (float)config->d_latent);
}

/* Whether a count of leading layers that route by token id agrees. */
static bool same_hash_layers(const json_t *value, const struct model_config *config)
{
    for (unsigned i = 0; i < config->layers; i++)
        if (config->by_layer[i].by_token_id != (i < json_number_value(value)))
            return false;
    return json_is_number(value) || json_is_false(value);
}

/* Whether enable_moe_block is true if the block is Gemma 4's mixture, and false otherwise. */
static bool same_use_of_experts(const json_t *value, const struct model_config *config)
{
    return is_number(value, (config->traits & TRAIT_BESIDE_DENSE) != 0);
}

/* For a feature that moed always has: the key must be true or 1. */
static bool is_on(const json_t *value, const struct model_config *config)
{
    (void)config;
    return is_number(value, true);
}

/* For a feature that moed lacks: the key must be 0 or false, in every layer. */
static bool is_off(const json_t *value, const struct model_config *config)
{
    (void)config;
    return is_everywhere(value, 0);
}

struct known_keys {
    agreement *agrees;
    const char *keys;
};

/* Each row lists the spellings of transformers, vLLM and llama.cpp's converter, and then those of
 * GGUF files. */
// clang-format off
static const struct known_keys routing_keys[] = {
    {same_top_k,          "num_experts_per_tok num_experts_per_token top_k_experts moe_topk "
                          "moe_top_k moe_k"},
    {same_score,          "scoring_func score_func score_function router_score_func "
                          "router_score_function moe_router_activation moe_router_activation_func "
                          "expert_selection_fn"},
    {same_use_of_sigmoid, "moe_router_use_sigmoid"},
    {same_gating,         "expert_gating_func"},
    {same_normalizing,    "norm_topk_prob route_norm moe_renormalize norm_expert_weight "
                          "expert_weights_norm"},
    {same_scale,          "routed_scaling_factor route_scale router_scaling_factor "
                          "moe_routed_scaling_factor moe_router_scaling_factor"},
    {same_groups,         "n_group num_expert_group num_expert_groups expert_group_count"},
    {same_top_groups,     "topk_group num_limited_groups expert_group_used_count"},
    {same_use_of_groups,  "use_grouped_topk"},
    {same_use_of_bias,    "use_routing_bias use_expert_bias moe_router_enable_expert_bias "
                          "use_moe_router_bias"},
    {same_method,         "topk_method"},
    {same_weighting,      "moe_apply_router_weight_on_input"},
    {is_on,               "use_moe gate_temp"},
    {same_hash_layers,    "num_hash_layers hash_layer_count"},
    {same_latent_width,   "moe_latent_size routed_expert_hidden_size expert_latent_length"},
    {is_off,              "moe_router_logit_softcapping router_logit_softcapping "
                          "zero_expert_num expert_group_scale"},
    {0},
};

static const struct known_keys activation_keys[] = {
    {same_function,       "hidden_act hidden_activation mlp_hidden_act"},
    {same_beta,           "swiglu_alpha"},
    {same_up_offset,      "swiglu_beta"},
    {same_limits,         "swiglu_limit swiglu_limits expert_swiglu_limit_list swiglu_clamp "
                          "swiglu_clamp_exp"},
    {same_shared_limits,  "swiglu_limits_shared share_expert_swiglu_limit_list swiglu_clamp_shexp"},
    {same_gate_soft_cap,  "mlp_gate_softcap activation.situ_beta"},
    {same_up_soft_cap,    "mlp_up_softcap activation.situ_linear_beta"},
    {same_use_of_experts, "enable_moe_block"},
    {is_off,              "activation_sparsity_pattern use_double_wide_mlp"},
    {0},
};
// clang-format on

/* The config that the keys are compared with, and the reader that takes a refusal. */
struct audit {
    struct reader *reader;
    const struct model_config *config;
    const char *overridden;
};

/* Refuses the model, showing the key and its value. place is "", or where the key is nested. */
static void refuse_key(const struct audit *a, const char *key, const json_t *value,
                       const char *place)
{
    char shown[64] = "";
    size_t flags = JSON_ENCODE_ANY | JSON_REAL_PRECISION(6);

    if (json_is_number(value))
        snprintf(shown, sizeof shown, "%g", json_number_value(value));
    else if (json_dumpb(value, shown, sizeof shown - 1, flags) >= sizeof shown)
        snprintf(shown, sizeof shown, "%s", json_is_array(value) ? "a list" : "a long value");
    reader_refuse(a->reader,
                  "%s%s is %s, which moed does not apply to %s models, and ignoring it could give "
                  "wrong results",
                  key, place, shown, a->config->model_type);
}

/* Compares each key of the table known that the object settings has, and refuses any that
 * disagrees. The family's overridden keys are skipped. */
static void check_keys(const struct audit *a, json_t *settings, const char *place,
                       const struct known_keys *known)
{
    const struct reader source = {.json = settings, .prefix = a->reader->prefix};

    for (; known->keys; known++) {
        for (const char *word = known->keys; word; word = next_word(word)) {
            char key[48];
            snprintf(key, sizeof key, "%.*s", (int)strcspn(word, " "), word);
            const json_t *value = reader_get(&source, key);
            if (value && !is_among(key, a->overridden) && !known->agrees(value, a->config))
                refuse_key(a, key, value, place);
        }
    }
}

/* Checks the routing and activation keys of one JSON object. A dense model's routing keys are
 * skipped: it may keep those of a mixture that shares its config class. */
static void check_settings(const struct audit *a, json_t *settings, const char *place)
{
    if (!(a->config->traits & TRAIT_DENSE))
        check_keys(a, settings, place, routing_keys);
    check_keys(a, settings, place, activation_keys);
}

void refuse_unapplied_keys(struct reader *r, const struct model_config *config,
                           const char *overridden)
{
    const struct audit audit = {r, config, overridden};
    json_t *by_layer = reader_get(r, "per_layer_config"), *blocks = reader_get(r, "block_configs");

    check_settings(&audit, r->json, "");
    for (void *at = json_object_iter(by_layer); at; at = json_object_iter_next(by_layer, at))
        check_settings(&audit, json_object_iter_value(at), " in per_layer_config");
    for (size_t i = 0; i < json_array_size(blocks); i++)
        check_settings(&audit, json_array_get(blocks, i), " in block_configs");
}
