/* inspection_json.c - the report of `moed inspect --json`. */
#include <stdio.h>

#include "base/json.h"
#include "server/commands/inspection.h"

/* A layer's routing rule as JSON, or NULL if the layer has no router. */
static json_t *routing_json(const struct stored_layer *layer)
{
    const struct routing_rule *rule = &layer->rule;

    if (!layer->router.matrix.rows)
        return NULL;
    return json_pack("{s:s, s:b, s:f, s:i, s:i, s:b, s:b, s:b}", "score", score_names[rule->score],
                     "normalize", rule->normalize, "scale", rule->scale, "groups", rule->groups,
                     "top_groups", rule->top_groups, "logit_bias", layer->router.bias.rows != 0,
                     "selection_bias", layer->selection_bias.rows != 0, "scales_input",
                     layer->weights_scale_input);
}

/* The count as a new JSON integer, or JSON's null if it is unknown. */
static json_t *count_or_null(size_t count, bool unknown)
{
    return unknown ? json_null() : json_integer((json_int_t)count);
}

/* A new JSON object with the "total" and "active" counts. "active" is null if it is unknown. */
static json_t *parameters_json(struct parameters p)
{
    return json_pack("{s:I, s:o}", "total", (json_int_t)p.total, "active",
                     count_or_null(p.active, p.active_unknown));
}

/* A layer's entry in the report. What moed does not know of an experts-only layer is null. */
static json_t *layer_json(const struct stored_layer *layer, const struct moed_layer_info *info)
{
    const struct stored_expert *expert = layer->experts;

    // clang-format off
    return json_pack("{s:i, s:i, s:o, s:i, s:i, s:o, s:b, s:s?, s:b, s:b, s:s, s:o?, s:o}",
        "index", info->index,
        "experts", info->experts,
        "top_k", count_or_null(info->top_k, layer->top_k_unknown),
        "d_model", (int)info->d_model,
        "d_hidden", (int)info->d_hidden,
        "d_shared", count_or_null(info->shared_d_hidden, info->experts_only),
        "gated", info->gated,
        "activation", info->experts_only ? NULL : activation_name(expert),
        "bias", has_biases(expert),
        "scale", has_scales(expert),
        "format", info->format,
        "routing", routing_json(layer),
        "parameters", parameters_json(count_parameters(layer)));
    // clang-format on
}

enum status inspection_print_json(const struct inspection *report, struct error *err)
{
    const struct checkpoint *c = report->checkpoint;
    json_t *layers = json_array(), *servable = json_array(), *bytes = json_object();
    json_t *needed = json_object();
    int failed = 0;

    for (size_t i = 0; i < c->layer_count; i++)
        layers = json_with(layers, layer_json(&c->layers[i], &report->stored->layers[i]));
    for (size_t i = 0; i < c->servable_count; i++)
        servable = json_with(servable, json_integer(c->servable[i]));
    for (enum moed_weights w = 0; w < MOED_WEIGHTS_COUNT; w++) {
        failed |= json_object_set_new(bytes, moed_weights_names[w],
                                      json_integer((json_int_t)report->weight_bytes[w]));
        failed |= json_object_set_new(needed, moed_weights_names[w],
                                      json_integer((json_int_t)report->needed_bytes[w]));
    }

    json_t *json = json_pack(
        "{s:s, s:s, s:s?, s:i, s:b, s:o, s:o, s:o, s:I, s:o, s:o}", "name", c->name, "model_type",
        c->model_type, "experts_only", c->experts_only, "d_model", (int)c->d_model,
        "random_weights", c->random_weights, "parameters", parameters_json(report->parameters),
        "weight_bytes", bytes, "needed_bytes", needed, "scratch_bytes",
        (json_int_t)report->scratch_bytes, "servable", servable, "layers", layers);
    failed = failed || json_dumpf(json, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(7)) != 0;
    json_decref(json);
    return failed || puts("") < 0 ? fail(err, ERR_SYSTEM, "cannot write the report") : OK;
}
