#include "experts/checkpoint/quantization.h"

#include <strings.h>

#include "base/text.h"

#define OTHER_RELEASES "use the model's bf16, FP8, MXFP4, compressed-tensors int4 or GGUF release"

enum { FP8_BLOCK = 128, MX_BLOCK = 32 };

/* Adds a candidate size for scale blocks, unless it is impossible or the list is full. */
static void add_scale_block(struct model_config *config, double rows, double cols)
{
    if (config->scale_block_count < MAX_SCALE_BLOCKS && rows >= 1 && rows <= MOED_MAX_WIDTH &&
        cols >= 1 && cols <= MOED_MAX_WIDTH)
        config->scale_blocks[config->scale_block_count++] =
            (struct scale_block){(size_t)rows, (size_t)cols};
}

/* The same for a JSON list [rows, cols], which may be NULL. */
static void add_scale_block_pair(struct model_config *config, const json_t *pair)
{
    add_scale_block(config, json_number_value(json_array_get(pair, 0)),
                    json_number_value(json_array_get(pair, 1)));
}

/* Refuses a format of NVIDIA's ModelOpt that moed does not read. ModelOpt has one quant_method for
 * all its formats, and quant_algo tells them apart. Under MIXED_PRECISION, each tensor's type
 * decides later. */
static void check_modelopt(struct reader *r, const json_t *quantization)
{
    static const char *const readable[] = {
        "FP8",   "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "W8A16_FP8",
        "MXFP8", "MIXED_PRECISION",
    };
    const json_t *nested = json_object_get(quantization, "quantization");
    const char *algorithm =
        json_string_value(json_object_get(nested ? nested : quantization, "quant_algo"));

    if (!algorithm) {
        reader_refuse(r, "its quantization_config is ModelOpt's, but has no quant_algo");
        return;
    }
    for (size_t i = 0; i < COUNT_OF(readable); i++)
        if (strcasecmp(algorithm, readable[i]) == 0)
            return;
    reader_refuse(r, "moed does not read modelopt weights with quant_algo \"%s\"; " OTHER_RELEASES,
                  algorithm);
}

void read_quantization(struct reader *r, json_t *quantization, struct model_config *config)
{
    const char *method = json_string_value(json_object_get(quantization, "quant_method"));
    json_t *groups = json_object_get(quantization, "config_groups");

    if (method && starts_with(method, "modelopt"))
        check_modelopt(r, quantization);
    else if (method &&
             !is_among(method, "fp8 fbgemm_fp8 mxfp8 mxfp4 gpt_oss_mxfp4 compressed-tensors"))
        reader_refuse(r, "moed does not read weights with quant_method \"%s\"; " OTHER_RELEASES,
                      method);
    if (json_object_size(json_object_get(quantization, "transform_config")))
        reader_refuse(r, "moed does not apply a transform_config; use a release without one");

    add_scale_block_pair(config, json_object_get(quantization, "weight_block_size"));
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        const json_t *weights = json_object_get(json_object_iter_value(at), "weights");
        add_scale_block_pair(config, json_object_get(weights, "block_structure"));
        add_scale_block(config, 1, json_number_value(json_object_get(weights, "group_size")));
    }
    if (!config->scale_block_count) {
        add_scale_block(config, FP8_BLOCK, FP8_BLOCK);
        add_scale_block(config, 1, MX_BLOCK);
    }
}
