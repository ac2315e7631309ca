/* gguf_families.c - one row for each GGUF architecture whose whole block moed knows.
 *
 * In the file, each key has the architecture's name and a dot before it. Where llama.cpp routes
 * differently from the original model, the rows follow the original.
 */
#include "experts/checkpoint/family.h"
#include "experts/checkpoint/function_names.h"

/* Sets the scoring function from expert_gating_func, or from fallback if that key is absent.
 * Sigmoid means DeepSeek-V3's router, with a selection bias, and groups ranked by two experts. Any
 * function but sigmoid and softmax is refused. */
static void read_gating(struct reader *r, unsigned fallback, struct model_config *config)
{
    struct setting gating = {"expert_gating_func", fallback};
    bool sigmoid = reader_count(r, gating, GATING_SOFTMAX, GATING_SIGMOID) == GATING_SIGMOID;

    config->rule.score = sigmoid ? SCORE_SIGMOID : SCORE_SOFTMAX;
    config->rule.group_best = sigmoid ? 2 : 1;
    config->traits |= sigmoid ? TRAIT_SELECTION_BIAS : 0;
}

/* read_gating, for a family whose router is DeepSeek-V3's sigmoid one unless the file says
 * softmax. */
static void amend_sigmoid_by_default(struct reader *r, struct model_config *config)
{
    read_gating(r, GATING_SIGMOID, config);
}

/* Reads deepseek2's scoring function and groups. Early conversions leave out those keys, so
 * GLM-4.7-Flash is recognized by its vocabulary's size, and DeepSeek-V2 and V3 by their shapes. A
 * softmax that is only assumed gets TRAIT_SCORE_ASSUMED. */
static void amend_deepseek(struct reader *r, struct model_config *config)
{
    enum { GLM_FLASH_VOCABULARY = 154880 };
    static const struct {
        unsigned d_model, experts, groups, top_groups;
    } grouped[] = {{5120, 160, 8, 3} /* V2 */, {7168, 256, 8, 4} /* V3 and R1 */};

    bool glm = json_number_value(reader_get(r, "vocab_size")) == GLM_FLASH_VOCABULARY;
    read_gating(r, glm ? GATING_SIGMOID : GATING_SOFTMAX, config);
    if (!glm && !reader_get(r, "expert_gating_func"))
        config->traits |= TRAIT_SCORE_ASSUMED;
    for (size_t i = 0; i < COUNT_OF(grouped) && !reader_get(r, "expert_group_count"); i++) {
        if (config->d_model == grouped[i].d_model && config->rule.experts == grouped[i].experts) {
            config->rule.groups = grouped[i].groups;
            config->rule.top_groups = grouped[i].top_groups;
        }
    }
}

/* Makes the first hash_layer_count layers route by token id. */
static void amend_deepseek4(struct reader *r, struct model_config *config)
{
    read_hash_layers(r, (struct setting){"hash_layer_count", 0}, config);
}

/* Reads the epsilon of the RMS norm of Gemma 4's router. */
static void amend_gemma4(struct reader *r, struct model_config *config)
{
    config->router_norm_epsilon =
        reader_real(r, (struct setting){"attention.layer_norm_rms_epsilon", 1e-6});
}

/* Reads Cohere's scoring function, which is sigmoid by default. Its router never has a selection
 * bias, and its softmax is always normalized. */
static void amend_cohere(struct reader *r, struct model_config *config)
{
    read_gating(r, GATING_SIGMOID, config);
    config->traits &= ~(unsigned)TRAIT_SELECTION_BIAS;
    config->rule.normalize |= config->rule.score == SCORE_SOFTMAX;
}

/* Adds the decoder's layers after the encoder's. */
static void amend_t5(struct reader *r, struct model_config *config)
{
    add_decoder(r, "decoder_block_count", config);
}

// clang-format off
#define ALWAYS {NULL, true}
#define EXPERTS                                                        \
    .experts = {"expert_count", 0}, .top_k = {"expert_used_count", 0}, \
    .scale = {"expert_weights_scale", 0}
#define WIDTH .d_hidden = {"feed_forward_length", 0}
#define GROUPS \
    .groups = {"expert_group_count", 1}, .top_groups = {"expert_group_used_count", 1}, .group_best = 2
#define NORMALIZE(on) .normalize = {"expert_weights_norm", on}
#define SHARED        .shared_count = {"expert_shared_count", 0}
#define ALWAYS_SHARED .shared_count = {NULL, 1}
#define FIRST_MOE     .first_moe = {"leading_dense_block_count", 0}
#define AS_STATED     NORMALIZE(false), GROUPS, SHARED, FIRST_MOE
#define QWEN_SHARED   ALWAYS_SHARED, .traits = TRAIT_SHARED_GATE
#define SIGMOID       .score = SCORE_SIGMOID
#define CLAMPS \
    .limit = {"swiglu_clamp_exp", 0}, .shared_limit = {"swiglu_clamp_shexp swiglu_clamp_exp", 0}
#define OWN_CLAMPS .limit = {"swiglu_clamp_exp", 0}, .shared_limit = {"swiglu_clamp_shexp", 0}
#define CLAMPED_SWIGLU .beta = {NULL, 1.702}, .limit = {NULL, 7}, .up_offset = 1

const struct family gguf_families[] = {
    {"llama minimax-01", EXPERTS, WIDTH, .normalize = ALWAYS},
    {"phimoe", EXPERTS, WIDTH, .score = SCORE_SPARSEMIXER, .jitter = {NULL, 0.01}},
    {"olmoe", EXPERTS, WIDTH},
    {"qwen2moe", EXPERTS, QWEN_SHARED},
    {"qwen3moe qwen3vlmoe", EXPERTS, .normalize = ALWAYS},
    {"qwen3next qwen35moe qwen4exp", EXPERTS, .normalize = ALWAYS, QWEN_SHARED},
    {"mellum", EXPERTS, NORMALIZE(true), .traits = TRAIT_LAYERS_AS_STORED},
    {"jamba", EXPERTS, WIDTH, .traits = TRAIT_LAYERS_AS_STORED},
    {"hunyuan-moe", EXPERTS, .normalize = ALWAYS, ALWAYS_SHARED},
    {"ernie4_5-moe", EXPERTS, .normalize = ALWAYS, SHARED,
     .traits = TRAIT_SELECTION_BIAS_AS_STORED | TRAIT_LAYERS_AS_STORED},
    {"granitemoe granitehybrid granite_swa", EXPERTS, WIDTH, .normalize = ALWAYS,
     .d_shared = {"expert_shared_feed_forward_length", 0}},
    {"deepseek2", EXPERTS, AS_STATED, .amend = amend_deepseek},
    {"deepseek deepseek2-ocr bailingmoe mistral4 mistral-large4", EXPERTS, AS_STATED},
    {"glm4moe deepseek32 glm-dsa dots1 dots3note afmoe exaone-moe beam bailingmoe2", EXPERTS,
     AS_STATED, .amend = amend_sigmoid_by_default},
    {"glm5-next", EXPERTS, AS_STATED, CLAMPS, .amend = amend_sigmoid_by_default},
    {"hy_v4", EXPERTS, AS_STATED, OWN_CLAMPS, .amend = amend_sigmoid_by_default},
    {"bailingmoe3", EXPERTS, AS_STATED, OWN_CLAMPS, .limits_after = true,
     .amend = amend_sigmoid_by_default},
    {"deepseek4 deepseek41", EXPERTS, NORMALIZE(false), ALWAYS_SHARED, CLAMPS,
     .score = SCORE_SQRT_SOFTPLUS, .traits = TRAIT_SELECTION_BIAS, .amend = amend_deepseek4},
    {"kimi-linear", EXPERTS, .normalize = ALWAYS, GROUPS, SHARED, FIRST_MOE,
     .amend = amend_sigmoid_by_default},
    {"hy_v3 laguna", EXPERTS, NORMALIZE(false), ALWAYS_SHARED, SIGMOID,
     .traits = TRAIT_SELECTION_BIAS | TRAIT_LAYERS_AS_STORED},
    {"step35", EXPERTS, NORMALIZE(false), ALWAYS_SHARED, SIGMOID, OWN_CLAMPS, .limits_after = true,
     .traits = TRAIT_SELECTION_BIAS | TRAIT_LAYERS_AS_STORED},
    {"mimo2", EXPERTS, .normalize = ALWAYS, GROUPS, SIGMOID,
     .traits = TRAIT_SELECTION_BIAS | TRAIT_LAYERS_AS_STORED},
    {"lfm2moe", EXPERTS, .normalize = ALWAYS, .epsilon = 1e-6F, SIGMOID, FIRST_MOE,
     .traits = TRAIT_SELECTION_BIAS_AS_STORED},
    {"nemotron_h_moe", EXPERTS, NORMALIZE(false), GROUPS, ALWAYS_SHARED, SIGMOID,
     .activation = "relu2", .d_latent = {"moe_latent_size", 0},
     .traits = TRAIT_SELECTION_BIAS | TRAIT_UNGATED | TRAIT_LAYERS_AS_STORED},
    {"flint", EXPERTS, NORMALIZE(false), ALWAYS_SHARED, SIGMOID, FIRST_MOE,
     .traits = TRAIT_SELECTION_BIAS_AS_STORED},
    {"kolibri1", EXPERTS, NORMALIZE(false), ALWAYS_SHARED, SIGMOID, .biases_logits = true,
     .traits = TRAIT_SELECTION_BIAS | TRAIT_LAYERS_AS_STORED},
    {"cohere2moe", EXPERTS, AS_STATED, .traits = TRAIT_AVERAGES_SHARED,
     .overridden = "expert_weights_norm", .amend = amend_cohere},
    {"inkling2", EXPERTS, .normalize = ALWAYS, SIGMOID, .traits = TRAIT_SELECTION_BIAS_AS_STORED,
     .gate_soft_cap = {"activation.situ_beta", 4}, .up_soft_cap = {"activation.situ_linear_beta", 0}},
    {"gemma4", EXPERTS, .normalize = ALWAYS, .activation = "gelu_pytorch_tanh",
     .traits = TRAIT_BESIDE_DENSE, .amend = amend_gemma4},
    {"minimax-m2", EXPERTS, WIDTH, .normalize = ALWAYS, .amend = amend_sigmoid_by_default},
    {"minimax-m3", EXPERTS, AS_STATED, CLAMPED_SWIGLU, .amend = amend_sigmoid_by_default},
    {"gpt-oss gptoss" /* Ollama's name */, EXPERTS, .normalize = ALWAYS,
     .traits = TRAIT_ROUTER_BIAS | TRAIT_EXPERT_BIAS | TRAIT_NEVER_FUSED, CLAMPED_SWIGLU},
    {"llama4", EXPERTS, .score = SCORE_SIGMOID, .traits = TRAIT_SCALES_INPUT,
     ALWAYS_SHARED, .moe_step = {"interleave_moe_layer_step", 1}},

    {"llama granite granitehybrid granite_swa mistral3 qwen2 qwen3 qwen35 olmo2 phi3 glm4",
     .traits = TRAIT_BIAS_AS_STORED},
    {"gemma gemma2 gemma3 gemma4", .activation = "gelu_pytorch_tanh"},
    {"t5encoder", .activation = "gelu_new"},
    {"t5", .activation = "gelu_new", .amend = amend_t5},
    {0},
};
// clang-format on
