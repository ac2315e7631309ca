/* family.c - readers that both model_config.c and the families' amend functions call. */
#include "experts/checkpoint/family.h"

#include "experts/checkpoint/function_names.h"

void read_activation_name(struct reader *r, const char *key, const char *fallback,
                          struct model_config *config)
{
    const char *name = reader_text(r, key, fallback);

    if (!activation_by_name(name, &config->activation))
        reader_refuse(r,
                      "%s is the unknown activation \"%s\"; moed knows silu, gelu, "
                      "gelu_pytorch_tanh, quick_gelu, relu, relu2, sigmoid and linear",
                      key, name);
}

void add_decoder(struct reader *r, const char *count_key, struct model_config *config)
{
    config->encoder_layers = config->layers;
    config->layers += reader_count(r, (struct setting){count_key, config->layers}, 0,
                                   MOED_MAX_LAYERS - config->layers);
    for (unsigned i = config->encoder_layers; i < config->layers; i++)
        config->servable[i] = true;
}

void read_hash_layers(struct reader *r, struct setting count, struct model_config *config)
{
    unsigned layers = reader_count(r, count, 0, MOED_MAX_LAYERS);

    for (unsigned i = 0; i < layers; i++)
        config->by_layer[i].by_token_id = true;
}
