/* logits MODEL OUT [LORA] - runs fixed tokens through llama.cpp, first as a prompt and then one at
 * a time, and writes every position's logits to OUT as f32. The plugin is used if GGML_BACKEND_PATH
 * names it. Of llama.cpp's log, only errors and the plugin's lines are printed. */
#include <stdio.h>
#include <string.h>

#include "llama.h"

enum { PROMPT_TOKENS = 40, SINGLE_TOKENS = 4, TOKENS = PROMPT_TOKENS + SINGLE_TOKENS };

static void print_log(enum ggml_log_level level, const char *text, void *context)
{
    (void)context;
    if (level == GGML_LOG_LEVEL_ERROR || strncmp(text, "moed:", strlen("moed:")) == 0)
        fputs(text, stderr);
}

static bool decode(struct llama_context *context, int first, int count, FILE *out)
{
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch_ext *batch = llama_batch_ext_init(context);

    for (llama_pos at = first; at < first + count; at++) {
        int32_t entry = llama_batch_ext_add_token(batch, 0, (37 * at + 11) % vocabulary);
        llama_batch_ext_set_pos(batch, entry, &at);
        llama_batch_ext_set_output_logits(batch, entry, true);
    }
    bool ok = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
    for (int i = 0; ok && i < count; i++)
        ok = fwrite(llama_get_logits_ith(context, i), sizeof(float) * (size_t)vocabulary, 1, out);
    llama_batch_ext_free(batch);
    return ok;
}

static bool apply_lora(struct llama_model *model, struct llama_context *context, const char *path)
{
    struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, path);

    return adapter && llama_set_adapters_lora(context, &adapter, 1, &(float){1}) == 0;
}

int main(int argc, char **argv)
{
    struct llama_context_params params = llama_context_default_params();
    FILE *out = argc > 2 ? fopen(argv[2], "wb") : NULL;

    if (!out)
        return 2;
    llama_log_set(print_log, NULL);
    ggml_backend_load_all();
    params.n_threads = params.n_threads_batch = 2;
    params.n_ctx = 256;
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;

    bool ok = context && (argc < 4 || apply_lora(model, context, argv[3])) &&
              decode(context, 0, PROMPT_TOKENS, out);
    for (int at = PROMPT_TOKENS; ok && at < TOKENS; at++)
        ok = decode(context, at, 1, out);
    llama_free(context);
    llama_model_free(model);
    return fclose(out) != 0 || !ok;
}
