/* A routing or activation key is applied or refused by name, and published configs still load.
 *
 * What an applied key computes is for test_fixtures.c to check.
 */
#include <stdio.h>

#include "base/text.h"
#include "experts/checkpoint/family.h"
#include "experts/checkpoint/gguf_content.h"
#include "experts/checkpoint/model_config.h"
#include "tests/support/test.h"

struct sample {
    const char *type, *keys; /* keys are JSON members, with single quotes for double */
    const char *says;        /* part of the refusal, if there is one */
};

static json_t *parse_members(const char *members)
{
    char text[1024];

    snprintf(text, sizeof text, "{%s}", members);
    for (char *quote = strchr(text, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
    json_t *json = json_loads(text, JSON_DECODE_INT_AS_REAL, NULL);
    assert_non_null(json);
    return json;
}

/* A model of 4 layers. The model config's model_type does not outlast the call. */
static enum status read_config(const struct sample *s, struct model_config *b, struct error *err)
{
    json_t *config = parse_members("'hidden_size': 8, 'num_hidden_layers': 4");

    json_object_set_new(config, "model_type", json_string(s->type));
    json_object_update_new(config, parse_members(s->keys));
    enum status status = model_config_from_json("config.json", config, true, b, err);
    json_decref(config);
    return status;
}

static enum status read_gguf(const struct sample *s, struct model_config *b, struct error *err)
{
    json_t *keys = parse_members("'embedding_length': 8, 'feed_forward_length': 8, "
                                 "'block_count': 2, 'expert_count': 8, 'expert_used_count': 2");
    json_t *metadata = json_pack("{s:s}", "general.architecture", s->type);

    json_object_update_new(keys, parse_members(s->keys));
    for (void *at = json_object_iter(keys); at; at = json_object_iter_next(keys, at)) {
        const char *key = json_object_iter_key(at);
        char prefixed[128];
        snprintf(prefixed, sizeof prefixed, "%s.%s", s->type, key);
        json_object_set(metadata, starts_with(key, "general.") ? key : prefixed,
                        json_object_iter_value(at));
    }
    enum status status = gguf_check_content("model.gguf", metadata, err);
    if (status == OK)
        status = model_config_from_gguf("model.gguf", metadata, b, err);
    json_decref(metadata);
    json_decref(keys);
    return status;
}

typedef enum status sample_reader(const struct sample *s, struct model_config *b,
                                  struct error *err);

static void check_samples(sample_reader *read, const struct sample *samples, size_t count)
{
    for (const struct sample *s = samples; s < samples + count; s++) {
        struct model_config b;
        struct error err;
        bool loads = read(s, &b, &err) == OK;

        if (s->says ? loads || !strstr(err.message, s->says) : !loads)
            fail_msg("%s with %s: %s", s->type, s->keys, loads ? "it loads" : err.message);
    }
}

// clang-format off
static const struct sample unapplied[] = {
    {"phimoe", "'num_experts_per_tok': 3", "num_experts_per_tok is 3,"},
    {"qwen3_moe", "'moe_topk': [8, 8, 4, 8]", "moe_topk"},
    {"mixtral", "'scoring_func': 'sigmoid'", "scoring_func is \"sigmoid\""},
    {"glm4_moe", "'scoring_func': 'softmax'", "scoring_func"},
    {"deepseek_v3", "'scoring_func': 'tanh'", "scoring_func"},
    {"afmoe", "'score_func': 'softmax'", "score_func"},
    {"hy_v3", "'moe_router_use_sigmoid': false", "moe_router_use_sigmoid"},
    {"mixtral", "'norm_topk_prob': false", "norm_topk_prob is false"},
    {"jamba", "'route_norm': true", "route_norm"},
    {"kimi_linear", "'moe_renormalize': true, 'norm_topk_prob': false", "norm_topk_prob"},
    {"olmoe", "'routed_scaling_factor': 2.5", "routed_scaling_factor is 2.5"},
    {"deepseek_v3", "'route_scale': 1", "route_scale"},
    {"mellum", "'n_group': 4, 'topk_group': 1", "n_group"},
    {"afmoe", "'n_group': 4, 'topk_group': 2, 'num_limited_groups': 3", "num_limited_groups"},
    {"kimi_linear", "'num_expert_group': 4, 'use_grouped_topk': false", "use_grouped_topk"},
    {"minimax_m2", "'use_routing_bias': false", "use_routing_bias"},
    {"deepseek_v3", "'topk_method': 'greedy'", "topk_method"},
    {"qwen3_moe", "'topk_method': 'noaux_tc'", "topk_method"},
    {"mistral4", "'n_group': 4, 'topk_method': 'group_limited_greedy'", "topk_method"},
    {"mixtral", "'moe_apply_router_weight_on_input': true", "moe_apply_router_weight_on_input"},
    {"ernie4_5_moe", "'use_moe': false", "use_moe"},
    {"minimax_m2", "'moe_router_logit_softcapping': 30", "moe_router_logit_softcapping"},
    {"glm4_moe", "'moe_latent_size': 4", "moe_latent_size"},
    {"kimi_linear", "'routed_expert_hidden_size': 4", "routed_expert_hidden_size"},
    {"lfm2_moe", "'hidden_act': 'gelu'", "hidden_act"},
    {"gpt_oss", "'hidden_act': 'relu'", "hidden_act"},
    {"gemma", "'hidden_activation': 'relu'", "hidden_activation"},
    {"llama", "'hidden_activation': 'quick_gelu'", "hidden_activation"},
    {"mixtral", "'swiglu_alpha': 1.702", "swiglu_alpha"},
    {"minimax_m3_vl", "'swiglu_beta': 0", "swiglu_beta"},
    {"deepseek_v3", "'swiglu_limit': 10", "swiglu_limit is 10"},
    {"llama", "'swiglu_limits': [0, 0, 0, 7]", "swiglu_limits"},
    {"exaone_moe", "'swiglu_limits': [0, 0, 0, 7], 'swiglu_limits_shared': [0, 0, 0, 16]",
     "swiglu_limits_shared"},
    {"exaone_moe", "'swiglu_limits': [0, 0, 7]", "none for layer 3"},
    {"exaone_moe", "'swiglu_limits': [0, 0, 7, -1]", "swiglu_limits must be 0 or more"},
    {"gpt_oss", "'swiglu_limit': 0", "swiglu_limit must be above 0"},
    {"gemma3_text", "'activation_sparsity_pattern': [0.95, 0, 0, 0]", "activation_sparsity_pattern"},
    {"qwen3_moe", "'per_layer_config': {'2': {'num_experts_per_tok': 4}}",
     "num_experts_per_tok in per_layer_config"},
    {"nemotron_h", "'block_configs': [{}, {'num_experts_per_tok': 4}]", "in block_configs"},
    {"qwen3_vl_moe", "'text_config': {'hidden_size': 8, 'num_hidden_layers': 1, 'swiglu_limit': 7}",
     "swiglu_limit"},
};

/* Keys of released models that restate what the family does anyway. */
static const struct sample restated[] = {
    {"deepseek_v2", .keys = "'num_experts_per_tok': 6, 'scoring_func': 'softmax', 'n_group': 1, "
     "'topk_group': 1, 'topk_method': 'greedy', 'norm_topk_prob': false, 'moe_layer_freq': 1"},
    {"deepseek_v2", .keys = "'num_experts_per_tok': 6, 'topk_method': 'greedy', 'n_group': 8, "
     "'topk_group': 3"},
    {"deepseek_v3", .keys = "'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc', "
     "'moe_layer_freq': 1"},
    {"dots1", .keys = "'n_routed_experts': 128, 'num_experts_per_tok': 6, "
     "'scoring_func': 'noaux_tc'"},
    {"glm4_moe_lite", .keys = "'topk_method': 'noaux_tc', 'routed_scaling_factor': 1.8"},
    {"mimo_v2_flash", .keys = "'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc', "
     "'routed_scaling_factor': null, 'moe_layer_freq': [0, 1, 1, 1]"},
    {"kimi_linear", .keys = "'moe_router_activation_func': 'sigmoid', 'use_grouped_topk': true, "
     "'num_expert_group': 1, 'moe_layer_freq': 1"},
    {"minimax_m2", .keys = "'scoring_func': 'sigmoid', 'use_routing_bias': true"},
    {"minimax_m3_vl", .keys = "'hidden_act': 'swigluoai', 'swiglu_beta': 1, "
     "'scoring_func': 'sigmoid', 'use_routing_bias': true"},
    {"gpt_oss", .keys = "'hidden_act': 'silu', 'swiglu_limit': 7.0, 'experts_per_token': 4"},
    {"hunyuan_v1_moe", .keys = "'num_experts': 64, 'moe_topk': [8, 8, 8, 8], 'n_group': false, "
     "'topk_group': null, 'routed_scaling_factor': false, 'norm_topk_prob': true"},
    {"hy_v3", .keys = "'route_norm': true, 'moe_router_use_sigmoid': true, "
     "'moe_router_enable_expert_bias': true"},
    {"afmoe", .keys = "'score_func': 'sigmoid', 'route_norm': true, 'num_expert_groups': 1, "
     "'num_limited_groups': 1"},
    {"gemma", .keys = "'hidden_act': 'gelu', 'hidden_activation': 'gelu_pytorch_tanh'"},
    {"gemma2", .keys = "'hidden_act': 'gelu_pytorch_tanh'"},
    {"gemma4_text", .keys = "'enable_moe_block': false, 'top_k_experts': null, "
     "'per_layer_config': {'3': {'head_dim': 512}}"},
    {"granitemoehybrid", .keys = "'num_local_experts': 0, 'num_experts_per_tok': 0"},
    {"exaone_moe", .keys = "'swiglu_limits': [0, 0, 7, 7, 0], 'scoring_func': 'sigmoid'"},
};

#define MODELOPT(keys) "'quantization_config': {'quant_method': 'modelopt', " keys "}"

static const struct sample quantizations[] = {
    {"llama", .keys = MODELOPT("'quantization': {'quant_algo': 'FP8'}")},
    {"llama", .keys = MODELOPT("'quant_algo': 'FP8_PER_CHANNEL_PER_TOKEN'")},
    {"llama", MODELOPT("'quant_algo': 'NVFP4_AWQ'"), "quant_algo \"NVFP4_AWQ\""},
    {"llama", MODELOPT("'quant_algo': 'W4A8_AWQ'"), "quant_algo \"W4A8_AWQ\""},
    {"llama", MODELOPT("'ignore': []"), "no quant_algo"},
};

static const struct sample gguf_keys[] = {
    {"qwen3moe", "'expert_gating_func': 2", "expert_gating_func"},
    {"llama4", "'expert_gating_func': 1", "expert_gating_func"},
    {"olmoe", "'expert_gating_func': 3", "expert_gating_func"},
    {"olmoe", "'expert_weights_norm': true", "expert_weights_norm"},
    {"llama", "'expert_group_count': 4, 'expert_group_used_count': 2", "expert_group_count"},
    {"glm4moe", "'swiglu_clamp_exp': [0, 7]", "swiglu_clamp_exp"},
    {"deepseek2", "'swiglu_clamp_shexp': [7, 7]", "swiglu_clamp_shexp"},
    {"qwen3", "'hidden_activation': 'gelu'", "hidden_activation"},
    {"qwen3moe", "'expert_used_count': [2, 0]", "expert_used_count[1] is 0"},
    {"qwen3moe", "'expert_used_count': [2]", "expert_used_count[1] is missing"},
    {"qwen3moe", .keys = "'expert_used_count': [2, 4]"},
    {"qwen3moe", .keys = "'expert_gating_func': 1, 'expert_weights_norm': true, "
     "'expert_group_count': 0, 'expert_group_used_count': 0"},
    {"gpt-oss", .keys = "'expert_gating_func': 3, 'swiglu_clamp_exp': [7, 7]"},
};

static const struct sample gguf_contents[] = {
    {"llama", "'general.type': 'adapter'", "LoRA adapter"},
    {"clip", "'general.type': 'mmproj'", "projector"},
    {"clip", "", "the model's own"},
    {"", "'general.type': 'imatrix'", "importance matrix"},
    {"", "", "general.architecture is missing"},
    {"controlvector", "", "control vector"},
    {"llama", .keys = "'general.type': 'model'"},
};
// clang-format on

static void a_key_that_is_not_applied_is_refused_by_name(void **state)
{
    (void)state;
    check_samples(read_config, unapplied, COUNT_OF(unapplied));
}

static void a_key_that_restates_the_family_loads(void **state)
{
    (void)state;
    check_samples(read_config, restated, COUNT_OF(restated));
}

static void modelopt_is_judged_by_its_algorithm(void **state)
{
    (void)state;
    check_samples(read_config, quantizations, COUNT_OF(quantizations));
}

static void gguf_keys_are_guarded_too(void **state)
{
    (void)state;
    check_samples(read_gguf, gguf_keys, COUNT_OF(gguf_keys));
}

static void a_gguf_that_is_no_model_is_called_what_it_is(void **state)
{
    (void)state;
    check_samples(read_gguf, gguf_contents, COUNT_OF(gguf_contents));
}

/* layers has an E for each layer with experts. */
static void expect_schedule(const char *type, const char *keys, const char *layers)
{
    struct model_config b;
    struct error err;

    assert_ok(read_config(&(struct sample){type, .keys = keys}, &b, &err));
    for (unsigned i = 0; i < b.layers; i++)
        if (b.servable[i] != (layers[i] == 'E'))
            fail_msg("%s with %s: layer %u is not as in %s", type, keys, i, layers);
}

static void layers_have_experts_where_vllm_and_llama_cpp_put_them(void **state)
{
    (void)state;
    expect_schedule("deepseek_v3", "'first_k_dense_replace': 0, 'moe_layer_freq': 2", "E-E-");
    expect_schedule("glm4_moe_lite", "'first_k_dense_replace': 2", "--EE");
    expect_schedule("hy_v3", "'first_k_dense_replace': 0", "EEEE");
    expect_schedule("mimo_v2_flash", "'moe_layer_freq': [1, 0, 0, 1]", "E--E");
    expect_schedule("exaone_moe", "'first_last_k_dense_replace': 3", "---E");
}

/* The engine would give that gate the router's normalized input. */
static void no_family_has_both_a_router_norm_and_a_shared_gate(UNUSED void **state)
{
    const struct family *const tables[] = {config_families, gguf_families};

    for (size_t t = 0; t < COUNT_OF(tables); t++) {
        for (const struct family *f = tables[t]; f->types; f++) {
            const unsigned traits = f->traits | f->flag_traits;
            if (traits & TRAIT_BESIDE_DENSE && traits & TRAIT_SHARED_GATE)
                fail_msg("%s has both", f->types);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_that_is_not_applied_is_refused_by_name),
        cmocka_unit_test(a_key_that_restates_the_family_loads),
        cmocka_unit_test(modelopt_is_judged_by_its_algorithm),
        cmocka_unit_test(no_family_has_both_a_router_norm_and_a_shared_gate),
        cmocka_unit_test(gguf_keys_are_guarded_too),
        cmocka_unit_test(a_gguf_that_is_no_model_is_called_what_it_is),
        cmocka_unit_test(layers_have_experts_where_vllm_and_llama_cpp_put_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
