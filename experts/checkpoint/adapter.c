#include "experts/checkpoint/adapter.h"

#include "base/text.h"
#include "experts/checkpoint/model_file.h"
#include "experts/checkpoint/names.h"

#define PEFT_WEIGHTS "adapter_model.safetensors"
#define MLX_WEIGHTS  "adapters.safetensors"

/* Modules that no family has in its feed-forward block. */
#define OTHER_MODULES                                                                    \
    "q k v o q_proj k_proj v_proj o_proj qkv_proj q_a_proj q_b_proj kv_a_proj_with_mqa " \
    "kv_b_proj in_proj out_proj self_attn embed_tokens lm_head score classifier norm "   \
    "input_layernorm post_attention_layernorm"

bool is_adapter_file(const char *file)
{
    return is_among(file, ADAPTER_CONFIG " " PEFT_WEIGHTS " " MLX_WEIGHTS " adapter_model.bin");
}

enum status adapter_refuse_alone(const char *path, struct error *err)
{
    return fail(err, ERR_INVALID,
                "%s: this is a LoRA or other adapter, without the weights of its base "
                "model; " MERGE_ADAPTER,
                path);
}

/* Fails with a message that begins "this adapter VERB WHAT", and names both ways out. */
static enum status refuse(const char *config_path, const char *verb, const char *what,
                          struct error *err)
{
    return fail(err, ERR_INVALID,
                "%s: this adapter %s %s, and moed cannot tell whether the weights beside it "
                "include that change; if they do, or to serve the base model, move " ADAPTER_CONFIG
                " out of the folder; otherwise " MERGE_ADAPTER,
                config_path, verb, what);
}

/* Fails if the adapter has a tensor in the feed-forward block of a chosen layer. */
static enum status check_tensors(struct catalog *adapter, const char *config_path,
                                 const struct model_config *config,
                                 const bool chosen[MOED_MAX_LAYERS], struct error *err)
{
    for (unsigned layer = 0; layer < config->layers; layer++) {
        const struct tensor *t = chosen[layer] ? first_in_block(adapter, config, layer) : NULL;
        if (t)
            return refuse(config_path, "changes a feed-forward block with", t->name, err);
    }
    return OK;
}

/* Whether an adapter's target is known to lie outside the feed-forward block. A target is the end
 * of a module's path, such as "q_proj" or "self_attn.q_proj". */
static bool is_other_module(const char *target)
{
    const char *dot = strrchr(target, '.');
    return is_among(dot ? dot + 1 : target, OTHER_MODULES);
}

/* Fails unless the adapter's settings list only targets outside the feed-forward block. A string in
 * place of a list is a regular expression or "all-linear", and with no targets PEFT chooses them.
 * Either could reach a feed-forward block, so both fail. */
static enum status check_targets(const char *config_path, const json_t *settings, struct error *err)
{
    static const char *const keys[] = {"target_modules", "target_parameters", "modules_to_save"};
    const char *verb = "may change the feed-forward blocks through its";

    if (!json_is_array(json_object_get(settings, keys[0])))
        return refuse(config_path, verb, keys[0], err);
    for (size_t k = 0; k < COUNT_OF(keys); k++) {
        const json_t *targets = json_object_get(settings, keys[k]);
        for (size_t i = 0; i < json_array_size(targets); i++) {
            const char *target = json_string_value(json_array_get(targets, i));
            if (!target || !is_other_module(target))
                return refuse(config_path, verb, keys[k], err);
        }
    }
    return OK;
}

/* Fills the empty catalog adapter from the safetensors file folder/file, ready for lookups. False
 * if the file is absent, is unreadable or has no tensors. */
static bool read_tensors(struct catalog *adapter, const char *folder, const char *file)
{
    struct error ignored;

    adapter->path = path_join(adapter->arena, folder, file);
    return catalog_add_file(adapter, adapter->path, NULL, &ignored) == OK &&
           catalog_sort(adapter, &ignored) == OK;
}

enum status adapter_check(struct arena *arena, const char *folder,
                          const struct model_config *config, const bool chosen[MOED_MAX_LAYERS],
                          struct error *err)
{
    const char *config_path = path_join(arena, folder, ADAPTER_CONFIG);
    json_auto_t *settings = NULL;

    if (!config_path)
        return no_memory_to_open(err);
    if (!path_exists(config_path)) /* transformers knows an adapter by this file alone */
        return OK;
    TRY(file_parse(config_path, file_parse_json, &settings, NULL, err));
    if (json_array_size(json_object_get(settings, "layer_replication")))
        return refuse(config_path, "renumbers the layers through its", "layer_replication", err);

    /* The tensors' names say exactly what the adapter changes. If the tensors are in a pickle, or
     * were not downloaded, the settings say what it could change. */
    struct catalog adapter = {.arena = arena};
    bool has_tensors = read_tensors(
        &adapter, folder, json_object_get(settings, "peft_type") ? PEFT_WEIGHTS : MLX_WEIGHTS);
    enum status status = has_tensors ? check_tensors(&adapter, config_path, config, chosen, err)
                                     : check_targets(config_path, settings, err);
    catalog_close(&adapter);
    return status;
}
