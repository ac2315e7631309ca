/* families.c - one row for each family of Hugging Face models. family.h explains the fields.
 *
 * Keys and defaults are those of transformers 5, with the keys that only vLLM or llama.cpp read.
 * Where a setting has two spellings, the one that takes precedence is first. A routing or
 * activation key that a row does not read must agree with the row, or known_keys.c refuses the
 * model.
 */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/family.h"
#include "experts/checkpoint/function_names.h"

/* Drops the groups of experts if topk_method is "greedy", the default, as DeepSeek-V2 does.
 * "group_limited_greedy" keeps them, and any other method is refused. */
static void amend_deepseek_v2(struct reader *r, struct model_config *config)
{
    const char *method = reader_text(r, "topk_method", "greedy");

    if (strcmp(method, "greedy") == 0)
        config->rule.groups = config->rule.top_groups = 1;
    else if (strcmp(method, "group_limited_greedy") != 0)
        reader_refuse(r, "topk_method is \"%s\"; moed knows greedy and group_limited_greedy",
                      method);
}

/* Reads the vocabulary's size, and marks DeepSeek-V4's layers that route by token id: those that
 * mlp_layer_types calls "hash_moe", or else the first num_hash_layers (3 by default; 0 in V4.1). */
static void amend_deepseek_v4(struct reader *r, struct model_config *config)
{
    const json_t *kinds = reader_get(r, "mlp_layer_types");
    bool is_v41 = starts_with(config->model_type, "deepseek_v41");

    config->vocab_size = reader_count(r, (struct setting){"vocab_size", 129280}, 1, MAX_VOCAB_SIZE);
    if (!kinds)
        read_hash_layers(r, (struct setting){"num_hash_layers", is_v41 ? 0 : 3}, config);
    for (unsigned i = 0; kinds && i < config->layers; i++) {
        const char *kind = json_string_value(json_array_get(kinds, i));
        config->by_layer[i].by_token_id = kind && strcmp(kind, "hash_moe") == 0;
    }
}

/* Reads the epsilon of the RMS norm of Gemma 4's router. */
static void amend_gemma4(struct reader *r, struct model_config *config)
{
    config->router_norm_epsilon = reader_real(r, (struct setting){"rms_norm_eps", 1e-6});
}

/* Makes exactly the layers in moe_layers_enum servable, if that is one string such as "3,4,5", as
 * Step-3.5 is published. Does nothing if the config has mlp_layer_types. Refuses a string that is
 * no list of numbers. */
static void amend_step(struct reader *r, struct model_config *config)
{
    const char *list = json_string_value(reader_get(r, "moe_layers_enum"));

    if (!list || reader_get(r, "mlp_layer_types"))
        return;
    memset(config->servable, 0, sizeof config->servable);
    for (char *end; *(list += strspn(list, ", ")); list = end) {
        unsigned long layer = strtoul(list, &end, 10);
        if (end == list) {
            reader_refuse(r, "moe_layers_enum must list layer numbers");
            return;
        }
        if (layer < config->layers)
            config->servable[layer] = true;
    }
}

/* Cohere's softmax is over the chosen experts, so it is always normalized. Its shared experts are
 * averaged with the routed ones, unless the config says to add them. Any other strategy is
 * refused. */
static void amend_cohere(struct reader *r, struct model_config *config)
{
    const char *strategy = reader_text(r, "shared_expert_combination_strategy", "average");

    config->rule.normalize |= config->rule.score == SCORE_SOFTMAX;
    if (strcmp(strategy, "average") == 0)
        config->traits |= TRAIT_AVERAGES_SHARED;
    else if (strcmp(strategy, "sum") != 0)
        reader_refuse(r, "shared_expert_combination_strategy is \"%s\"; moed knows average and sum",
                      strategy);
}

/* Takes the first two layers as dense, and so not servable, unless the config has
 * mlp_only_layers. */
static void amend_two_dense(struct reader *r, struct model_config *config)
{
    if (!reader_get(r, "mlp_only_layers"))
        config->servable[0] = config->servable[1] = false;
}

/* Multiplies d_shared by n_shared_experts, since dots3's config gives the width of each one.
 * Refuses a total above MOED_MAX_WIDTH. */
static void amend_dots3(struct reader *r, struct model_config *config)
{
    config->d_shared *= reader_count(r, (struct setting){"n_shared_experts", 1}, 0, MAX_EXPERTS);
    if (config->d_shared > MOED_MAX_WIDTH)
        reader_refuse(r, "its shared experts are wider than the limit of %d", MOED_MAX_WIDTH);
}

/* Makes one layer of every expert_layer_period servable, starting at expert_layer_offset. Jamba's
 * other layers have no experts. */
static void amend_jamba(struct reader *r, struct model_config *config)
{
    unsigned period =
        reader_count(r, (struct setting){"expert_layer_period", 2}, 1, MOED_MAX_LAYERS);
    unsigned offset =
        reader_count(r, (struct setting){"expert_layer_offset", 1}, 0, MOED_MAX_LAYERS);

    for (unsigned i = 0; i < config->layers; i++)
        config->servable[i] = i % period == offset;
}

/* Makes the layers after moe_layer_end_index, which have no experts, not servable. Also refuses a
 * moe_norm_min above 1e-12: it is a floor on the sum that normalizes the routing weights, and moed
 * has no such floor. */
static void amend_ernie(struct reader *r, struct model_config *config)
{
    double last = reader_real(r, (struct setting){"moe_layer_end_index", -1});

    if (reader_real(r, (struct setting){"moe_norm_min", 0}) > 1e-12F)
        reader_refuse(r, "moed does not serve models whose moe_norm_min is above 1e-12");
    for (unsigned i = 0; i < config->layers; i++)
        config->servable[i] &= last < 0 || i <= last;
}

/* Makes "gelu" mean the tanh form. Gemma 1 was published with that name, but trained with tanh. */
static void amend_gemma(struct reader *r, struct model_config *config)
{
    if (strcmp(reader_text(r, "hidden_act", ""), "gelu") == 0)
        config->activation.function = MOED_GELU_TANH;
}

/* Reads T5's activation and gating, and adds its decoder's layers unless it is a T5EncoderModel.
 * feed_forward_proj is a name such as "relu" or "gated-gelu"; the latter means the tanh form of
 * GELU. dense_act_fn and is_gated_act override it. */
static void amend_t5(struct reader *r, struct model_config *config)
{
    const char *kind = reader_text(r, "feed_forward_proj", "relu");
    bool gated = starts_with(kind, "gated-");
    const char *function = gated ? kind + strlen("gated-") : kind;

    if (strcmp(kind, "gated-gelu") == 0)
        function = "gelu_new";
    if (reader_get(r, "dense_act_fn"))
        read_activation_name(r, "dense_act_fn", NULL, config);
    else if (!activation_by_name(function, &config->activation))
        reader_refuse(r, "feed_forward_proj is the unknown activation \"%s\"", kind);
    if (!reader_flag(r, (struct setting){"is_gated_act", gated}))
        config->traits |= TRAIT_UNGATED;

    const char *class = json_string_value(json_array_get(reader_get(r, "architectures"), 0));
    if (!class || strcmp(class, "T5EncoderModel") != 0)
        add_decoder(r, "num_decoder_layers", config);
}

// clang-format off
#define ALWAYS {NULL, true}

#define EXPERTS(keys, count, k) .experts = {keys, count}, .top_k = {"num_experts_per_tok", k}
#define WIDTH(n)                .d_hidden = {"intermediate_size", n}
#define MOE_WIDTH(n)            .d_hidden = {"moe_intermediate_size", n}
#define NORMALIZE(on)           .normalize = {"norm_topk_prob", on}
#define SCALE(factor)           .scale = {"routed_scaling_factor", factor}
#define SHARED(count)           .shared_count = {"n_shared_experts", count}
#define FIRST_MOE(layer)        .first_moe = {"first_k_dense_replace", layer}
#define LAYER_KINDS             .kind_list = "mlp_layer_types"
#define LAYER_FREQ              .moe_period = {"moe_layer_freq", 1}
#define SCORING_FUNC            .score_key = "scoring_func"
#define HIDDEN_ACT              .activation_key = "hidden_act"
#define BIAS_IF(key, biases)    .flag = {key, false}, .flag_traits = (biases)

#define GROUPS(count, top, best) \
    .groups = {"n_group", count}, .top_groups = {"topk_group", top}, .group_best = (best)
#define BIASED_SIGMOID .score = SCORE_SIGMOID, .traits = TRAIT_SELECTION_BIAS
#define V3_ROUTER(factor) BIASED_SIGMOID, GROUPS(1, 1, 2), NORMALIZE(true), SCALE(factor)
#define CLAMPED_SWIGLU .beta = {"swiglu_alpha", 1.702}, .limit = {"swiglu_limit", 7}, .up_offset = 1
#define QWEN_LAYERS .moe_step = {"decoder_sparse_step", 1}, .dense_list = "mlp_only_layers"
#define SHARED_WIDTH(n) .d_shared = {"shared_expert_intermediate_size", n}
#define QWEN_SHARED(n)  SHARED_WIDTH(n), .traits = TRAIT_SHARED_GATE
#define KOLIBRI \
    EXPERTS(LOCAL, 384, 6), MOE_WIDTH(512), HIDDEN_ACT, BIASED_SIGMOID, .biases_logits = true, \
    NORMALIZE(false), SHARED_WIDTH(512)
#define HY_V4(width) \
    EXPERTS(ROUTED, 256, 8), MOE_WIDTH(width), V3_ROUTER(2.827), SHARED(1), FIRST_MOE(1), \
    LAYER_KINDS, .limit = {"swiglu_limit", 10}, .shared_limit = {"swiglu_limits_shared", 0}

#define LOCAL      "num_experts num_local_experts"
#define UNPREFIXED "num_local_experts num_experts"
#define ROUTED     "num_local_experts n_routed_experts"

const struct family config_families[] = {
    {"mixtral minimax",
     EXPERTS(LOCAL, 8, 2), WIDTH(14336), HIDDEN_ACT, .normalize = ALWAYS},
    {"phimoe",
     .experts = {"num_local_experts", 16}, .top_k = {NULL, 2}, WIDTH(6400), HIDDEN_ACT,
     .score = SCORE_SPARSEMIXER, .jitter = {"router_jitter_noise", 0.01}},
    {"olmoe",
     EXPERTS(UNPREFIXED, 64, 8), WIDTH(2048), HIDDEN_ACT, NORMALIZE(false)},
    {"flex_olmo",
     EXPERTS(UNPREFIXED, 7, 5), WIDTH(11008), HIDDEN_ACT, NORMALIZE(false)},
    {"jamba",
     EXPERTS(UNPREFIXED, 16, 2), WIDTH(14336), HIDDEN_ACT, .amend = amend_jamba},

    {"qwen2_moe",
     EXPERTS("num_experts", 60, 4), MOE_WIDTH(1408), HIDDEN_ACT, NORMALIZE(false),
     QWEN_SHARED(5632), QWEN_LAYERS},
    {"qwen3_moe",
     EXPERTS(UNPREFIXED, 128, 8), MOE_WIDTH(768), HIDDEN_ACT, NORMALIZE(false), QWEN_LAYERS},
    {"qwen3_vl_moe qwen3_vl_moe_text",
     EXPERTS(UNPREFIXED, 60, 4), MOE_WIDTH(1408), HIDDEN_ACT, NORMALIZE(true), QWEN_LAYERS,
     .traits = TRAIT_MAYBE_TRANSPOSED},
    {"qwen3_omni_moe qwen3_omni_moe_thinker qwen3_omni_moe_text",
     EXPERTS("num_experts", 128, 8), MOE_WIDTH(768), HIDDEN_ACT, NORMALIZE(true), QWEN_LAYERS},
    {"qwen3_next",
     EXPERTS("num_experts", 512, 10), MOE_WIDTH(512), HIDDEN_ACT, NORMALIZE(true),
     QWEN_SHARED(512), QWEN_LAYERS},
    {"qwen3_5_moe qwen3_5_moe_text",
     EXPERTS("num_experts", 256, 8), MOE_WIDTH(512), HIDDEN_ACT, NORMALIZE(true), QWEN_SHARED(512)},
    {"qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text",
     EXPERTS("num_experts", 512, 10), MOE_WIDTH(512), HIDDEN_ACT, NORMALIZE(true),
     QWEN_SHARED(512)},
    {"mellum",
     EXPERTS(UNPREFIXED, 64, 8), MOE_WIDTH(896), HIDDEN_ACT, NORMALIZE(true), LAYER_KINDS},

    {"granitemoe",
     EXPERTS("num_local_experts", 8, 2), WIDTH(11008), HIDDEN_ACT, .normalize = ALWAYS},
    {"granitemoeshared granitemoe_swa",
     EXPERTS("num_local_experts", 8, 2), WIDTH(11008), HIDDEN_ACT, .normalize = ALWAYS,
     .d_shared = {"shared_intermediate_size", 0}},
    {"granitemoehybrid",
     EXPERTS("num_local_experts", 8, 2), WIDTH(11008), HIDDEN_ACT, .normalize = ALWAYS,
     .d_shared = {"shared_intermediate_size", 1024}},
    {"granitemoehybrid",
     .d_hidden = {"shared_intermediate_size", 1024}, HIDDEN_ACT},

    {"deepseek_v2",
     EXPERTS("num_experts n_routed_experts", 64, 0), MOE_WIDTH(1407), HIDDEN_ACT, GROUPS(1, 1, 1),
     SCORING_FUNC, NORMALIZE(false), SCALE(1), SHARED(2), FIRST_MOE(0), LAYER_FREQ,
     BIAS_IF("mlp_bias", TRAIT_SHARED_BIAS), .overridden = "n_group topk_group",
     .amend = amend_deepseek_v2},
    {"deepseek_v3 deepseek_v32 kimi_k2 kimi_k25",
     EXPERTS(ROUTED " num_experts", 256, 8), MOE_WIDTH(2048), HIDDEN_ACT, BIASED_SIGMOID,
     SCORING_FUNC, GROUPS(8, 4, 2), NORMALIZE(true), SCALE(2.5), SHARED(1), FIRST_MOE(3),
     LAYER_FREQ, LAYER_KINDS},
    {"deepseek_v4 deepseek_v41 deepseek_v41_text",
     EXPERTS(ROUTED, 256, 6), .d_hidden = {"intermediate_size moe_intermediate_size", 2048},
     HIDDEN_ACT, .score = SCORE_SQRT_SOFTPLUS, SCORING_FUNC, .traits = TRAIT_SELECTION_BIAS,
     .normalize = ALWAYS, SCALE(1.5), .shared_count = {NULL, 1}, .limit = {"swiglu_limit", 10},
     LAYER_KINDS, BIAS_IF("mlp_bias", TRAIT_SHARED_BIAS), .amend = amend_deepseek_v4},
    {"deepseek_ocr2 deepseek_ocr2_text",
     EXPERTS("num_experts n_routed_experts", 64, 0), MOE_WIDTH(1407), HIDDEN_ACT, GROUPS(1, 1, 1),
     SCALE(1), SHARED(2), FIRST_MOE(0), LAYER_KINDS, .overridden = "n_group topk_group",
     .amend = amend_deepseek_v2},
    {"unlimited_ocr unlimited_ocr_text",
     EXPERTS("num_experts n_routed_experts", 64, 6), MOE_WIDTH(896), HIDDEN_ACT, GROUPS(1, 1, 1),
     SCALE(1), SHARED(2), FIRST_MOE(1), LAYER_KINDS, .overridden = "n_group topk_group",
     .amend = amend_deepseek_v2},
    {"glm4_moe glm4v_moe glm4v_moe_text",
     EXPERTS(ROUTED, 128, 8), MOE_WIDTH(1408), HIDDEN_ACT, V3_ROUTER(1), SHARED(1), FIRST_MOE(1)},
    {"glm4_moe_lite",
     EXPERTS(ROUTED, 64, 4), MOE_WIDTH(1536), HIDDEN_ACT, V3_ROUTER(1.8), SHARED(1), FIRST_MOE(1),
     LAYER_FREQ, LAYER_KINDS},
    {"glm_moe_dsa",
     EXPERTS(ROUTED " num_experts", 256, 8), MOE_WIDTH(2048), HIDDEN_ACT, V3_ROUTER(2.5),
     SCORING_FUNC, SHARED(1), FIRST_MOE(3), LAYER_FREQ, LAYER_KINDS},
    {"glm5_next glm5_next_text",
     EXPERTS(ROUTED, 288, 8), MOE_WIDTH(2048), HIDDEN_ACT, V3_ROUTER(2.5), SCORING_FUNC, SHARED(1),
     .limit = {"swiglu_limit", 10}, .first_moe = {NULL, 3}, LAYER_KINDS},
    {"solar_open",
     EXPERTS(ROUTED, 128, 8), MOE_WIDTH(1280), HIDDEN_ACT, V3_ROUTER(1), SHARED(1)},
    {"mimo_v2_flash",
     EXPERTS(ROUTED, 256, 8), MOE_WIDTH(2048), HIDDEN_ACT, V3_ROUTER(1), .first_moe = {NULL, 1},
     .kind_list = "mlp_layer_types moe_layer_freq"},
    {"exaone_moe",
     EXPERTS("num_experts", 64, 8), MOE_WIDTH(1024), HIDDEN_ACT, V3_ROUTER(2.5),
     .shared_count = {"num_shared_experts", 1}, .limit = {"swiglu_limits", 0},
     .first_moe = {"first_k_dense_replace first_last_k_dense_replace", 1}, LAYER_KINDS},
    {"dots1",
     EXPERTS(ROUTED, 0, 0), MOE_WIDTH(1408), HIDDEN_ACT, BIASED_SIGMOID, GROUPS(1, 1, 2),
     NORMALIZE(false), SCALE(1), SHARED(0), FIRST_MOE(0)},
    {"kimi_linear",
     .experts = {LOCAL, 256}, .top_k = {"num_experts_per_token num_experts_per_tok", 8},
     MOE_WIDTH(1024), HIDDEN_ACT, BIASED_SIGMOID, .groups = {"num_expert_group n_group", 1},
     .top_groups = {"topk_group", 1}, .group_best = 2, SCALE(2.446),
     .normalize = {"moe_renormalize norm_topk_prob", true}, FIRST_MOE(1), LAYER_KINDS,
     LAYER_FREQ, .score_key = "moe_router_activation_func",
     .shared_count = {"num_shared_experts n_shared_experts", 1}},
    {"mistral4",
     EXPERTS(ROUTED, 128, 4), MOE_WIDTH(2048), HIDDEN_ACT, GROUPS(1, 1, 2), NORMALIZE(true),
     SCALE(1), SHARED(1), FIRST_MOE(0)},
    {"mistral_large4 mistral_large4_text",
     EXPERTS("num_experts " ROUTED, 128, 4), MOE_WIDTH(6144), HIDDEN_ACT, GROUPS(1, 1, 2),
     .normalize = ALWAYS, SCALE(1), SHARED(1), FIRST_MOE(1), LAYER_KINDS},
    {"axk2",
     EXPERTS(ROUTED, 128, 8), MOE_WIDTH(512), HIDDEN_ACT, V3_ROUTER(2.5), SHARED(1), FIRST_MOE(1),
     LAYER_FREQ, LAYER_KINDS},
    {"minicpm5_moe",
     EXPERTS(ROUTED, 160, 16), MOE_WIDTH(512), HIDDEN_ACT, V3_ROUTER(3.66), SHARED(1), FIRST_MOE(1),
     LAYER_KINDS},
    {"dots3_note dots3_note_text",
     EXPERTS(ROUTED, 256, 8), MOE_WIDTH(1536), HIDDEN_ACT, V3_ROUTER(1), FIRST_MOE(1), LAYER_FREQ,
     LAYER_KINDS, .d_shared = {"shared_experts_intermediate_size", 1536}, .amend = amend_dots3},
    {"beam",
     EXPERTS("num_experts", 256, 8), MOE_WIDTH(2560), HIDDEN_ACT, BIASED_SIGMOID, GROUPS(8, 4, 2),
     NORMALIZE(true), SCALE(2.5), .first_moe = {NULL, 3}, LAYER_KINDS},
    {"hy_v4",
     HY_V4(768)},
    {"hy_v4_vl hy_v4_vl_text",
     HY_V4(2048)},
    {"bailing_hybrid",
     .experts = {LOCAL, 512}, .top_k = {"num_experts_per_token num_experts_per_tok", 8},
     MOE_WIDTH(768), HIDDEN_ACT, BIASED_SIGMOID, .groups = {"num_expert_group n_group", 8},
     .top_groups = {"topk_group", 4}, .group_best = 2, SCALE(2.5), FIRST_MOE(2), LAYER_KINDS,
     .normalize = {"moe_renormalize norm_topk_prob", true}, .limits_after = true,
     .shared_count = {"num_shared_experts n_shared_experts", 1},
     .limit = {"expert_swiglu_limit_list swiglu_limits", 0},
     .shared_limit = {"share_expert_swiglu_limit_list swiglu_limits_shared", 0}},
    {"nemotron_h",
     EXPERTS(ROUTED, 8, 2), MOE_WIDTH(7688), .activation_key = "mlp_hidden_act",
     .activation = "relu2", .traits = TRAIT_SELECTION_BIAS | TRAIT_UNGATED, .score = SCORE_SIGMOID,
     GROUPS(1, 1, 2), NORMALIZE(true), SCALE(1), BIAS_IF("mlp_bias", TRAIT_SHARED_BIAS),
     .d_shared = {"moe_shared_expert_intermediate_size", 7688}, .d_latent = {"moe_latent_size", 0},
     .kind_list = "layers_block_type hybrid_override_pattern"},

    {"gpt_oss",
     EXPERTS(LOCAL, 128, 4), WIDTH(2880), .normalize = ALWAYS, CLAMPED_SWIGLU,
     .traits = TRAIT_ROUTER_BIAS | TRAIT_EXPERT_BIAS | TRAIT_TRANSPOSED | TRAIT_INTERLEAVED},
    {"llama4 llama4_text",
     EXPERTS("num_local_experts", 16, 1), WIDTH(8192), HIDDEN_ACT, .score = SCORE_SIGMOID,
     .shared_count = {NULL, 1}, .traits = TRAIT_SCALES_INPUT | TRAIT_TRANSPOSED,
     .moe_list = "moe_layers", .moe_step = {"interleave_moe_layer_step", 1}},
    {"minimax_m2",
     EXPERTS(LOCAL, 256, 8), WIDTH(1536), HIDDEN_ACT, BIASED_SIGMOID, SCORING_FUNC,
     .normalize = ALWAYS},
    {"minimax_m3_vl minimax_m3_vl_text",
     EXPERTS(LOCAL, 128, 4), WIDTH(3072), BIASED_SIGMOID, .normalize = ALWAYS, SCALE(2),
     .d_shared = {"shared_intermediate_size", 3072}, .kind_list = "mlp_layer_types moe_layer_freq",
     CLAMPED_SWIGLU},
    {"hunyuan_v1_moe",
     .experts = {UNPREFIXED, 1}, .top_k = {"num_experts_per_tok moe_topk", 1}, WIDTH(11008),
     HIDDEN_ACT, .normalize = ALWAYS, .shared_count = {NULL, 1}},
    {"hy_v3",
     EXPERTS(UNPREFIXED, 192, 8), .d_hidden = {"moe_intermediate_size expert_hidden_dim", 1536},
     HIDDEN_ACT, BIASED_SIGMOID, .normalize = {"route_norm", true},
     .scale = {"router_scaling_factor", 2.826}, .shared_count = {"num_shared_experts", 1},
     FIRST_MOE(1), LAYER_KINDS, BIAS_IF("mlp_bias", TRAIT_SHARED_BIAS)},
    {"afmoe",
     EXPERTS("num_experts", 64, 6), MOE_WIDTH(1408), HIDDEN_ACT, BIASED_SIGMOID, GROUPS(1, 1, 2),
     .normalize = {"route_norm", true}, .scale = {"route_scale", 1},
     .shared_count = {"num_shared_experts", 2}, .first_moe = {"num_dense_layers", 1}},
    {"lfm2_moe",
     EXPERTS("num_experts", 32, 4), MOE_WIDTH(1792), .score = SCORE_SIGMOID, NORMALIZE(true),
     SCALE(1), .flag = {"use_expert_bias", true}, .flag_traits = TRAIT_SELECTION_BIAS,
     .epsilon = 1e-6F, .first_moe = {"num_dense_layers", 2}},
    {"ernie4_5_moe",
     .experts = {"num_experts moe_num_experts", 64}, .top_k = {"num_experts_per_tok moe_k", 6},
     MOE_WIDTH(1536), HIDDEN_ACT, .traits = TRAIT_SELECTION_BIAS, .normalize = ALWAYS,
     .shared_count = {"moe_num_shared_experts", 2}, BIAS_IF("use_bias", TRAIT_SHARED_BIAS),
     .first_moe = {"moe_layer_start_index", 1}, .moe_step = {"moe_layer_interval", 1},
     .amend = amend_ernie},
    {"step3p5 step3p7",
     .experts = {"moe_num_experts " ROUTED, 288}, .top_k = {"moe_top_k num_experts_per_tok", 8},
     MOE_WIDTH(1280), HIDDEN_ACT, BIASED_SIGMOID, .normalize = ALWAYS,
     .scale = {"moe_router_scaling_factor", 1}, .first_moe = {NULL, 3}, LAYER_KINDS,
     .d_shared = {"share_expert_dims share_expert_dim", 1280}, .limits_after = true,
     .limit = {"swiglu_limits", 0}, .shared_limit = {"swiglu_limits_shared", 0},
     .amend = amend_step},
    {"laguna",
     EXPERTS("num_experts", 256, 8), MOE_WIDTH(512), HIDDEN_ACT, BIASED_SIGMOID, .normalize = ALWAYS,
     .scale = {"moe_routed_scaling_factor", 1}, SHARED_WIDTH(512), .first_moe = {NULL, 1},
     LAYER_KINDS},
    {"cohere2_moe",
     EXPERTS("num_experts", 8, 2), WIDTH(22528), HIDDEN_ACT, .score_key = "expert_selection_fn",
     NORMALIZE(true), .shared_count = {"num_shared_experts", 0}, FIRST_MOE(0), LAYER_KINDS,
     .overridden = "norm_topk_prob", .amend = amend_cohere},
    {"flint",
     EXPERTS("num_experts", 256, 6), MOE_WIDTH(512), HIDDEN_ACT, .score = SCORE_SIGMOID,
     NORMALIZE(true), SHARED_WIDTH(1024), QWEN_LAYERS, .amend = amend_two_dense},
    {"lara_mini",
     EXPERTS("num_experts", 128, 4), MOE_WIDTH(512), HIDDEN_ACT, NORMALIZE(true), SHARED_WIDTH(512)},
    {"kolibri1",
     KOLIBRI},
    {"kolibri1_1",
     KOLIBRI, .dense_list = "mlp_only_layers", .amend = amend_two_dense},
    {"inkling2 inkling2_text",
     EXPERTS(ROUTED, 384, 8), .d_hidden = {"intermediate_size moe_intermediate_size", 2304},
     BIASED_SIGMOID, SCORING_FUNC, .normalize = ALWAYS,
     .scale = {"routed_scaling_factor route_scale", 8},
     .gate_soft_cap = {"mlp_gate_softcap", 4}, .up_soft_cap = {"mlp_up_softcap", 25}},
    {"gemma4 gemma4_text",
     .enabled_by = "enable_moe_block", .experts = {"num_experts", 0}, .top_k = {"top_k_experts", 0},
     .d_hidden = {"moe_intermediate_size expert_intermediate_size", 0}, .normalize = ALWAYS,
     .activation_key = "hidden_activation", .activation = "gelu_pytorch_tanh",
     .traits = TRAIT_BESIDE_DENSE, .overridden = "use_double_wide_mlp", .amend = amend_gemma4},

    {"llama granite",
     WIDTH(11008), HIDDEN_ACT, BIAS_IF("mlp_bias", TRAIT_EXPERT_BIAS)},
    {"mistral ministral ministral3 qwen2 qwen3 qwen3_5 qwen3_5_text olmo2 phi3 glm4",
     WIDTH(0), HIDDEN_ACT},
    {"gemma",
     WIDTH(24576), HIDDEN_ACT, .activation = "gelu_pytorch_tanh", .amend = amend_gemma},
    {"gemma2 gemma3 gemma3_text gemma4 gemma4_text",
     WIDTH(9216), .activation_key = "hidden_activation", .activation = "gelu_pytorch_tanh"},
    {"t5",
     .d_hidden = {"d_ff", 2048}, .amend = amend_t5},
    {0},
};
// clang-format on
