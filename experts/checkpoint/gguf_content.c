#include "experts/checkpoint/gguf_content.h"

#include <string.h>

#include "experts/checkpoint/reader.h"

/* Refuses the GGUF files that are not models. llama.cpp's tools write several such kinds, and
 * repositories list them beside the models. */
static void refuse_other_content(struct reader *r, const char *architecture)
{
    const char *type = reader_text(r, "general.type", "model");

    if (strcmp(type, "adapter") == 0)
        reader_refuse(r, "it is a LoRA adapter, not a model; merge it into its base model with "
                         "llama-export-lora, and name the merged file");
    else if (strcmp(type, "mmproj") == 0 || strcmp(architecture, "clip") == 0)
        reader_refuse(r, "it is a vision or audio projector (mmproj), not the language model; "
                         "name the model's own .gguf file");
    else if (strcmp(type, "imatrix") == 0)
        reader_refuse(r, "it is an importance matrix (imatrix) for quantizing, not a model; name "
                         "the model's own .gguf file");
    else if (strcmp(architecture, "controlvector") == 0)
        reader_refuse(r, "it is a control vector, not a model; name the model's own .gguf file");
}

enum status gguf_check_content(const char *path, json_t *metadata, struct error *err)
{
    struct reader r = {.path = path, .json = metadata, .err = err};
    const char *architecture = reader_text(&r, "general.architecture", "");

    refuse_other_content(&r, architecture);
    if (!*architecture)
        reader_refuse(&r, "general.architecture is missing");
    if (reader_get(&r, "prism.hadamard.version"))
        reader_refuse(&r, "prism.hadamard says that its weights expect rotated inputs, and moed "
                          "does not rotate them; use a GGUF without that transform");
    return r.status;
}
