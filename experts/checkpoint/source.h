/* source.h - from the MODEL that a user names to its config and its list of tensors. */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/model_config.h"

/* It starts as zeros, and must not be moved. The arena holds every string. */
struct model_source {
    struct arena arena;
    struct catalog catalog; /* it has no tensors if the weights are random */
    json_t *json;           /* the config.json, or a GGUF's metadata */
    struct model_config config;

    const char *given;    /* MODEL, as the user wrote it */
    const char *name;     /* what to call the model; valid UTF-8 */
    const char *hub_name; /* OWNER/NAME or OWNER/NAME:TAG, if the model was named so */
    const char *folder;   /* of the safetensors files, or NULL if none are read */
    const char *config_path, *index_path; /* files that any choice of layers needs, or NULL */
    bool is_gguf_model;                   /* it is a GGUF with a sound header, and holds a model */
    bool random_weights;
    enum storage random_type;
};

/* Opens a preset, a folder, a GGUF or a config file, or else a repository in the Hugging Face
 * cache. NULL is the demo. It refuses an adapter, a bare safetensors file and a GGUF that was cut
 * into pieces. If a GGUF's config is all that fails, is_gguf_model is set and the catalog is
 * complete. Call source_close afterwards, whatever the result. */
MUST_CHECK enum status source_open(struct model_source *s, const char *model, bool random_weights,
                                   struct error *err);

/* Closes the source's files, and frees all that it holds. */
void source_close(struct model_source *s);
