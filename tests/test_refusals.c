/* Damaged and unsupported checkpoints: each is refused with its file, the cause and what to do. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "experts/checkpoint/checkpoint.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define CONFIG  "config.json"
#define WEIGHTS "model.safetensors"
#define INDEX   "model.safetensors.index.json"
#define SHARD   "model-00002-of-00003.safetensors"
#define GGUF    "model.gguf"
#define PART(n) "model-0000" #n "-of-00003.gguf"
#define POINTER "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 4992706480\n"

enum damage { NONE, REPLACE, OVERWRITE, REMOVE, RENAME, HALVE, BEHEAD };

struct refusal {
    const char *name, *fixture;
    enum damage damage;
    const char *file, *text, *replacement;
    const char *says[3];
    const char *model, *layers; /* a file of the folder, unless the folder itself is meant */
};

// clang-format off
#define EDIT(file, before, after) REPLACE, file, before, after
#define WRITE(file, text)         OVERWRITE, file, text, NULL
#define DO(damage, file)          damage, file, NULL, NULL
#define DESCRIBE(json)            "custom-relu", WRITE(CONFIG, json)

static const struct refusal refusals[] = {
    {"no such path", "mixtral", DO(NONE, ""), .says = {"absent: No such", "preset:NAME"},
     .model = "absent"},
    {"no config", "mixtral", DO(REMOVE, CONFIG), .says = {"no config.json", "name the folder"}},
    {"weights for a model", "mixtral", DO(NONE, ""), .says = {WEIGHTS, "name the folder"},
     .model = WEIGHTS},
    {"broken JSON", "mixtral", EDIT(CONFIG, "\"mixtral\",", "\"mixtral\""),
     .says = {CONFIG, "not valid JSON at line"}},
    {"UTF-16", "mixtral", WRITE(CONFIG, "\xff\xfe{"), .says = {CONFIG, "save it as UTF-8"}},
    {"not an object", "mixtral", WRITE(CONFIG, "[]"), .says = {CONFIG, "JSON object"}},
    {"no model type", "mixtral", WRITE(CONFIG, "{}"), .says = {CONFIG, "model_type"}},
    {"unknown model type", "mixtral", EDIT(CONFIG, "\"mixtral\"", "\"dbrx\""),
     .says = {CONFIG, "model_type \"dbrx\"", "docs/families.md"}},
    {"unknown activation", "mixtral", EDIT(CONFIG, "silu", "mish"),
     .says = {CONFIG, "activation \"mish\"", "silu"}},
    {"unsupported variant", "gemma4_text",
     EDIT(CONFIG, "\"use_double_wide_mlp\": false", "\"use_double_wide_mlp\": true"),
     .says = {CONFIG, "use_double_wide_mlp"}},
    {"no table of experts", "deepseek_v4", EDIT(WEIGHTS, "tid2eid", "tid2eie"),
     .says = {WEIGHTS, "gate.tid2eid", "missing"}},
    {"table of another top_k", "deepseek_v4", EDIT(CONFIG, "per_tok\": 3", "per_tok\": 2"),
     .says = {WEIGHTS, "tid2eid has shape [40, 3]", "[40, 2]"}},
    {"latent space denied", "nemotron_h-latent", EDIT(CONFIG, "latent_size\": 12", "latent_size\": 0"),
     .says = {WEIGHTS, "up_proj.weight has shape [10, 12]"}},
    {"no width", "mixtral", EDIT(CONFIG, "hidden_size", "hidden_sighs"),
     .says = {CONFIG, "hidden_size is missing"}},
    {"width in quotes", "mixtral", EDIT(CONFIG, "size\": 20", "size\": \"20\""),
     .says = {CONFIG, "hidden_size must be one number"}},
    {"absurd width", "mixtral", EDIT(CONFIG, "size\": 20", "size\": 18446744073709551636"),
     .says = {CONFIG, "hidden_size", "from 1 to"}},
    {"infinite scale", "deepseek_v3", EDIT(CONFIG, "factor\": 1.7", "factor\": Infinity"),
     .says = {CONFIG, "routed_scaling_factor", "finite"}},
    {"top_k too large", "mixtral", EDIT(CONFIG, "per_tok\": 2", "per_tok\": 7"),
     .says = {CONFIG, "7 experts", "only 6"}},
    {"uneven groups", "deepseek_v3", EDIT(CONFIG, "n_group\": 3", "n_group\": 2"),
     .says = {CONFIG, "9 experts", "2 equal groups"}},
    {"unknown routing", "deepseek_v2", EDIT(CONFIG, "group_limited_greedy", "noaux_tc"),
     .says = {CONFIG, "noaux_tc"}},
    {"HQQ", "int4", EDIT(CONFIG, "compressed-tensors", "hqq"), .says = {CONFIG, "hqq", "GGUF"}},
    {"GPTQ in 3 bits", "gptq4", EDIT(CONFIG, "bits\": 4", "bits\": 3"),
     .says = {CONFIG, "GPTQ weights of 3 bits"}},
    {"GPTQ for Marlin", "gptq4-v2", EDIT(CONFIG, "gptq_v2", "marlin"), .says = {CONFIG, "marlin"}},
    {"AWQ for GEMV", "awq", EDIT(CONFIG, "GEMM", "GEMV"), .says = {CONFIG, "GEMV"}},
    {"AWQ called GPTQ", "awq", EDIT(CONFIG, "\"awq\"", "\"gptq\""),
     .says = {WEIGHTS, "qweight has shape"}},
    {"GPTQ unstated", "gptq4", EDIT(CONFIG, "quantization_config", "other"),
     .says = {WEIGHTS, "qweight is GPTQ's or AWQ's", "quantization_config"}},
    {"other groups", "awq", EDIT(CONFIG, "group_size\": 64", "group_size\": 16"),
     .says = {WEIGHTS, "scales has shape"}},
    {"missing zero points", "gptq8", EDIT(WEIGHTS, "0.w1.qzeros", "0.w1.qzeroz"),
     .says = {WEIGHTS, "0.w1.qzeros is missing"}},

    {"other width", "mixtral", EDIT(CONFIG, "size\": 14", "size\": 15"),
     .says = {WEIGHTS, "experts.0.w1.weight has shape [14, 20]", "[15, 20]"}},
    {"fewer experts", "mixtral", EDIT(CONFIG, "experts\": 6", "experts\": 5"),
     .says = {WEIGHTS, "gate.weight has shape [6, 20]", "[5, 20]"}},
    {"more layers", "mixtral", EDIT(CONFIG, "layers\": 2", "layers\": 3"),
     .says = {WEIGHTS, "model.layers.2.", "missing"}},
    {"shared expert denied", "deepseek_v3", EDIT(CONFIG, "shared_experts\": 2", "shared_experts\": 0"),
     .says = {WEIGHTS, "shared_experts.down_proj.weight has no place"}},
    {"biases denied", "llama-relu", EDIT(CONFIG, "mlp_bias\": true", "mlp_bias\": false"),
     .says = {WEIGHTS, "down_proj.bias has no place"}},
    {"other tiles", "fp8-shared", EDIT(CONFIG, "      16,", "      8,"),
     .says = {WEIGHTS, "weight_scale_inv has shape"}},
    {"missing expert", "mixtral", EDIT(WEIGHTS, "experts.3.w2", "experts.3.w9"),
     .says = {WEIGHTS, "layers.0.block_sparse_moe.experts.3.w2.weight is missing"}},
    {"missing router", "granitemoe", EDIT(WEIGHTS, "router.layer", "router.lawyr"),
     .says = {WEIGHTS, "layers.0.block_sparse_moe.router.layer.weight", "missing"}},
    {"missing selection bias", "glm4_moe", EDIT(WEIGHTS, "e_score", "f_score"),
     .says = {WEIGHTS, "gate.e_score_correction_bias", "missing"}},
    {"missing scale", "fp8-shared", EDIT(WEIGHTS, "0.up_proj.weight_scale", "0.up_proj.weight_skale"),
     .says = {WEIGHTS, "0.up_proj.weight_scale_inv is missing"}},
    {"unknown storage type", "fp8-shared",
     EDIT(WEIGHTS, "0.up_proj.weight\":{\"dtype\":\"F8_E4M3", "0.up_proj.weight\":{\"dtype\":\"F8_E5M2"),
     .says = {WEIGHTS, "F8_E5M2", "docs/formats.md"}},
    {"length against shape", "mixtral", EDIT(WEIGHTS, "[14,20]", "[14,21]"),
     .says = {WEIGHTS, "disagrees with its shape", "download"}},
    {"overlap", "mixtral", EDIT(WEIGHTS, "[1120,1680]", "[1118,1678]"), .says = {WEIGHTS, "overlap"}},
    {"same name twice", "mixtral", EDIT(WEIGHTS, "experts.3.w2", "experts.4.w2"),
     .says = {WEIGHTS, "experts.4.w2.weight is also in"}},

    {"no weights", "mixtral", DO(REMOVE, WEIGHTS), .says = {"no safetensors", "--random-weights"}},
    {"pickle", "mixtral", RENAME, WEIGHTS, "pytorch_model.bin",
     .says = {"pytorch_model.bin", "pickle", "convert"}},
    {"renamed pickle", "mixtral", WRITE(WEIGHTS, "PK\3\4archive/data.pkl"),
     .says = {WEIGHTS, "pickle", "convert"}},
    {"LFS pointer", "mixtral", WRITE(WEIGHTS, POINTER), .says = {WEIGHTS, "LFS", "git lfs pull"}},
    {"web page", "mixtral", WRITE(WEIGHTS, "<!DOCTYPE html>"), .says = {WEIGHTS, "web page"}},
    {"empty", "mixtral", WRITE(WEIGHTS, ""), .says = {WEIGHTS, "empty", "download"}},
    {"cut in the data", "mixtral", DO(HALVE, WEIGHTS), .says = {WEIGHTS, "truncated", "download"}},
    {"cut in the header", "mixtral", DO(BEHEAD, WEIGHTS), .says = {WEIGHTS, "truncated"}},
    {"missing shard", "mixtral-sharded", DO(REMOVE, SHARD), .says = {SHARD, "missing", "--layers"}},
    {"shard elsewhere", "mixtral-sharded", EDIT(INDEX, SHARD, "../" SHARD),
     .says = {INDEX, "same folder"}},
    {"shard with no name", "mixtral-sharded", EDIT(INDEX, SHARD, ""),
     .says = {INDEX, "same folder"}},
    {"index cut in a name", "mixtral-sharded", WRITE(INDEX, "{\"weight_map\": {\"model.lay"),
     .says = {INDEX, "byte 26", "end of input"}},
    {"index with bad metadata", "mixtral-sharded", EDIT(INDEX, "\"total_size\":", "\"total_size\""),
     .says = {INDEX, "':' expected"}},
    {"index in two minds", "mixtral-sharded",
     WRITE(INDEX, "{\"weight_map\": {\"w\": \"a\", \"w\": \"b\"}}"), .says = {"tensor w is also in"}},
    {"stale index", "mixtral-sharded", EDIT(INDEX, "00001-of", "00002-of"),
     .says = {SHARD, "though the index"}},

    {"GGUF: pointer", "gguf-q8_0", WRITE(GGUF, POINTER), .says = {GGUF, "LFS"}, .model = GGUF},
    {"GGUF: magic", "gguf-q8_0", EDIT(GGUF, "GGUF", "GGML"), .says = {GGUF, "not a GGUF"},
     .model = GGUF},
    {"GGUF: version", "gguf-q8_0", EDIT(GGUF, "GGUF\3", "GGUF\1"), .says = {GGUF, "version 1"},
     .model = GGUF},
    {"GGUF: architecture", "gguf-llama", EDIT(GGUF, "llama", "bloom"),
     .says = {GGUF, "architecture \"bloom\"", "docs/families.md"}, .model = GGUF},
    {"GGUF: tensor", "gguf-q8_0", EDIT(GGUF, "down_exps", "dawn_exps"),
     .says = {GGUF, "blk.0.ffn_down_exps.weight is missing"}, .model = GGUF},
    {"GGUF: storage type", "gguf-q4_k+q5_k+q5_0", EDIT(GGUF, "\x0d", "\x13"),
     .says = {GGUF, "stored as IQ1_S", "docs/formats.md"}, .model = GGUF},
    {"GGUF: cut in the data", "gguf-q8_0", DO(HALVE, GGUF), .says = {GGUF, "truncated", "download"},
     .model = GGUF},
    {"GGUF: cut in the header", "gguf-q8_0", DO(BEHEAD, GGUF), .says = {GGUF, "truncated"},
     .model = GGUF},
    {"GGUF: Ollama's first layout", "refused-gptoss-fused", DO(NONE, ""),
     .says = {GGUF, "ffn_gate_up_exps", "Ollama's first"}, .model = GGUF},
    {"GGUF: missing part", "gguf-split", DO(REMOVE, PART(3)),
     .says = {PART(3), "missing", "--layers"}, .model = PART(1)},
    {"GGUF: renamed part", "gguf-split", RENAME, PART(1), GGUF, .says = {GGUF, "3 parts"},
     .model = GGUF},

    {"misspelt key", DESCRIBE("{\"d_model\": 8, \"multipleof\": 4}"),
     .says = {CONFIG, "\"multipleof\"", "multiple_of"}},
    {"unknown variant", DESCRIBE("{\"d_model\": 8, \"activation\": \"silu\"}"),
     .says = {CONFIG, "\"silu\"", "swiglu"}},
    {"idle beta", DESCRIBE("{\"d_model\": 8, \"activation\": \"geglu\", \"beta\": 2}"),
     .says = {CONFIG, "beta"}},
    {"idle multiple_of", DESCRIBE("{\"d_model\": 8, \"d_hidden\": 30, \"multiple_of\": 8}"),
     .says = {CONFIG, "d_hidden is 30", "multiple_of 8"}},
    {"quoted layer number", DESCRIBE("{\"model_type\": \"qwen3_moe\", \"hidden_size\": 8,"
                                     "\"num_hidden_layers\": 2, \"mlp_only_layers\": [\"1\"]}"),
     .says = {CONFIG, "mlp_only_layers"}},
    {"floor under the scores", DESCRIBE("{\"model_type\": \"ernie4_5_moe\", \"hidden_size\": 8,"
                                        "\"num_hidden_layers\": 2, \"moe_norm_min\": 0.5}"),
     .says = {CONFIG, "moe_norm_min"}},
    {"too many experts", DESCRIBE("{\"d_model\": 8, \"experts\": 4096, \"layers\": 1000}"),
     .says = {"1000 layers of 4096 experts", "--layers"}},

    {"layer past the end", "mixtral", DO(NONE, ""), .says = {"no layer 2", "0-1"}, .layers = "0-2"},
    {"dense layer", "deepseek_v3", DO(NONE, ""), .says = {"layer 0 has no experts"}, .layers = "0,1"},
    {"backward range", "mixtral", DO(NONE, ""), .says = {"0-15,31"}, .layers = "1-0"},
    {"negative layer", "mixtral", DO(NONE, ""), .says = {"0-15,31"}, .layers = "-1"},
    {"stray comma", "mixtral", DO(NONE, ""), .says = {"0-15,31"}, .layers = "0,"},
};
// clang-format on

static void inflict(const struct refusal *r)
{
    char path[256];
    struct stat file;

    snprintf(path, sizeof path, "%s", scratch_path(r->file));
    assert_int_equal(stat(path, &file), 0);
    if (r->damage == REPLACE)
        scratch_replace(r->file, r->text, r->replacement);
    if (r->damage == OVERWRITE)
        scratch_write(r->file, r->text, strlen(r->text));
    if (r->damage == REMOVE)
        assert_int_equal(remove(path), 0);
    if (r->damage == RENAME)
        assert_int_equal(rename(path, scratch_path(r->text)), 0);
    if (r->damage == HALVE || r->damage == BEHEAD)
        assert_int_equal(truncate(path, r->damage == HALVE ? file.st_size / 2 : 100), 0);
}

static void is_refused(void **state)
{
    const struct refusal *r = *state;
    struct checkpoint *checkpoint;
    struct error err;

    scratch_copy_fixture(r->fixture);
    inflict(r);
    struct checkpoint_options options = {.model = scratch_path(r->model ? r->model : ""),
                                         .layers = r->layers};
    enum status status = checkpoint_open(&options, &checkpoint, &err);
    assert_int_not_equal(status, OK);
    assert_int_equal(status == ERR_USAGE, r->layers != NULL);
    for (size_t i = 0; i < COUNT_OF(r->says) && r->says[i]; i++)
        if (!strstr(err.message, r->says[i]))
            fail_msg("\"%s\" is not in: %s", r->says[i], err.message);
}

int main(void)
{
    struct CMUnitTest tests[COUNT_OF(refusals)];

    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        tests[i] = (struct CMUnitTest){refusals[i].name, is_refused, scratch_create, scratch_remove,
                                       (void *)&refusals[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
