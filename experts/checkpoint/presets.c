#include "experts/checkpoint/presets.h"

#include "base/embed.h"

/* One line for each file in experts/checkpoint/presets/. */
#define PRESETS(X)                                  \
    X(deepseek_v2, "deepseek-v2")                   \
    X(deepseek_v2_lite, "deepseek-v2-lite")         \
    X(deepseek_v3, "deepseek-v3")                   \
    X(glm_4_5, "glm-4.5")                           \
    X(glm_4_5_air, "glm-4.5-air")                   \
    X(gpt_oss_20b, "gpt-oss-20b")                   \
    X(gpt_oss_120b, "gpt-oss-120b")                 \
    X(granite_3_1_1b_a400m, "granite-3.1-1b-a400m") \
    X(granite_4_0_h_small, "granite-4.0-h-small")   \
    X(kimi_k2, "kimi-k2")                           \
    X(llama_4_maverick, "llama-4-maverick")         \
    X(llama_4_scout, "llama-4-scout")               \
    X(minimax_m2, "minimax-m2")                     \
    X(mixtral_8x7b, "mixtral-8x7b")                 \
    X(mixtral_8x22b, "mixtral-8x22b")               \
    X(olmoe_1b_7b, "olmoe-1b-7b")                   \
    X(phi_3_5_moe, "phi-3.5-moe")                   \
    X(qwen1_5_moe_a2_7b, "qwen1.5-moe-a2.7b")       \
    X(qwen3_30b_a3b, "qwen3-30b-a3b")               \
    X(qwen3_235b_a22b, "qwen3-235b-a22b")           \
    X(qwen3_next_80b_a3b, "qwen3-next-80b-a3b")     \
    X(qwen3_vl_235b_a22b, "qwen3-vl-235b-a22b")     \
    X(qwen3_5_35b_a3b, "qwen3.5-35b-a3b")           \
    X(qwen3_5_397b_a17b, "qwen3.5-397b-a17b")       \
    X(demo, "demo")

#define EMBED_PRESET(symbol, name) EMBED(symbol, "experts/checkpoint/presets/" name ".json");
#define PRESET_ROW(symbol, name)   {name, symbol},

PRESETS(EMBED_PRESET)

const struct preset presets[] = {PRESETS(PRESET_ROW){0}};
