#include "experts/checkpoint/quantization.h"

#include <strings.h>

#include "base/text.h"

#define OTHER_RELEASES "use a GGUF, or a release in one of the formats that docs/formats.md lists"

enum { FP8_BLOCK = 128, MX_BLOCK = 32 };

/* Adds a candidate size for scale blocks, unless it is impossible or listed, or the list is full.
 */
static void add_scale_block(struct model_config *config, double rows, double cols)
{
    for (size_t i = 0; i < config->scale_block_count; i++)
        if ((double)config->scale_blocks[i].rows == rows &&
            (double)config->scale_blocks[i].cols == cols)
            return;
    if (config->scale_block_count < MAX_SCALE_BLOCKS && rows >= 1 && rows <= MOED_MAX_WIDTH &&
        cols >= 1 && cols <= MOED_MAX_WIDTH)
        config->scale_blocks[config->scale_block_count++] =
            (struct scale_block){(size_t)rows, (size_t)cols};
}

/* add_scale_block for a JSON list [rows, cols], which may be NULL. */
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
        "FP8",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_PB_WO",
        "FP8_BLOCK_SCALES",
        "W8A16_FP8",
        "MXFP8",
        "NVFP4",
        "W4A16_NVFP4",
        "MIXED_PRECISION",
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

/* Reads the settings of GPTQ or AWQ into config: the layout, the group sizes as scale blocks, and
 * whether the inputs are in order. Experts then have biases if the tensors are there. Refuses the
 * layouts for particular GPU kernels, and any width but 4 bits, or 8 for GPTQ. */
static void read_qweight_layout(struct reader *r, json_t *quantization, bool awq,
                                struct model_config *config)
{
    struct reader q = {.path = r->path, .json = quantization, .status = r->status, .err = r->err};
    const char *method = awq ? "AWQ" : "GPTQ";
    const char *layout = awq ? reader_text(&q, "version checkpoint_format format", "gemm")
                             : reader_text(&q, "checkpoint_format format", "gptq");
    const float bits = reader_real(&q, (struct setting){"bits w_bit", 4});
    json_t *overrides = reader_get(&q, "dynamic");

    if (reader_flag(&q, (struct setting){"is_marlin_format", false}))
        layout = "marlin";
    if (awq ? strcasecmp(layout, "gemm") != 0 : !is_among(layout, "gptq gptq_v2"))
        reader_refuse(&q, "moed does not read %s weights in the \"%s\" layout; " OTHER_RELEASES,
                      method, layout);
    if (bits != 4 && (awq || bits != 8))
        reader_refuse(&q, "moed does not read %s weights of %g bits; " OTHER_RELEASES, method,
                      bits);
    config->qweight_layout = awq                           ? QWEIGHT_AWQ
                             : strcmp(layout, "gptq") == 0 ? QWEIGHT_GPTQ
                                                           : QWEIGHT_GPTQ_V2;
    config->in_order = json_is_false(reader_get(&q, "desc_act"));
    config->traits |= TRAIT_BIAS_AS_STORED; /* AutoGPTQ saves a bias of zeros with every matrix */

    for (void *at = json_object_iter(overrides); at; at = json_object_iter_next(overrides, at)) {
        const json_t *own = json_object_iter_value(at);
        add_scale_block(config, 1, json_number_value(json_object_get(own, "group_size")));
        config->in_order &= !json_is_true(json_object_get(own, "desc_act"));
    }
    add_scale_block(config, 1, reader_real(&q, (struct setting){"group_size q_group_size", 128}));
    r->status = q.status;
}

void read_quantization(struct reader *r, json_t *quantization, struct model_config *config)
{
    const char *method = json_string_value(json_object_get(quantization, "quant_method"));
    json_t *groups = json_object_get(quantization, "config_groups");

    if (method && starts_with(method, "modelopt"))
        check_modelopt(r, quantization);
    else if (method && is_among(method, "gptq awq"))
        read_qweight_layout(r, quantization, strcmp(method, "awq") == 0, config);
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
