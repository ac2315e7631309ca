/* inspect.c - `moed inspect`: what a model would serve and in how much memory, from its headers. */
#include <stdlib.h>
#include <string.h>

#include "base/resources.h"
#include "base/text.h"
#include "experts/api/handles.h"
#include "server/commands/commands.h"
#include "server/commands/shards.h"
#include "server/work/limits.h"

static const char *const score_names[] = {
    [SCORE_SOFTMAX] = "softmax",
    [SCORE_SIGMOID] = "sigmoid",
    [SCORE_SPARSEMIXER] = "sparsemixer",
    [SCORE_SQRT_SOFTPLUS] = "sqrtsoftplus",
};

/* Counts of weights: all of them, and those that one token uses. */
struct parameters {
    size_t total, active;
    bool active_unknown; /* the file does not say how many experts a token uses */
};

struct report {
    const struct moed_model *stored; /* opened with --weights stored */
    const struct checkpoint *checkpoint;
    struct parameters parameters;
    size_t weight_bytes[MOED_WEIGHTS_COUNT], needed_bytes[MOED_WEIGHTS_COUNT], scratch_bytes;
};

static size_t count_values(const struct stored *stored)
{
    return stored->rows * stored->cols;
}

/* The number of values in a projection's matrix, bias and scale. */
static size_t count_projection(const struct stored_projection *p)
{
    return count_values(&p->matrix) + count_values(&p->bias) + count_values(&p->scale);
}

/* The number of values in an expert's three projections, with their biases and scales. */
static size_t count_expert(const struct stored_expert *e)
{
    return count_projection(&e->gate) + count_projection(&e->up) + count_projection(&e->down);
}

/* Counts a layer's weights: all of them, and those that one token uses, which are top_k routed
 * experts and everything outside the routed experts. */
static struct parameters count_layer(const struct stored_layer *layer)
{
    size_t always = count_projection(&layer->router) + count_values(&layer->selection_bias) +
                    count_expert(&layer->shared) + count_projection(&layer->shared_gate) +
                    count_projection(&layer->latent_in) + count_projection(&layer->latent_out) +
                    count_values(&layer->router_norm) + count_values(&layer->weight_factors);
    size_t each = count_expert(layer->experts);

    return (struct parameters){always + each * layer->rule.experts,
                               always + each * layer->rule.top_k, layer->top_k_unknown};
}

/* The manual's name for an expert's activation and gating, such as "swiglu". */
static const char *activation_name(const struct stored_expert *e)
{
    return moed_activation_name(e->activation.function, e->gate.matrix.rows != 0);
}

static bool has_biases(const struct stored_expert *e)
{
    return e->gate.bias.rows || e->up.bias.rows || e->down.bias.rows;
}

static bool has_scales(const struct stored_expert *e)
{
    return e->gate.scale.rows || e->up.scale.rows || e->down.scale.rows;
}

/* Fills in the report's parameter counts, and its memory figures for every --weights choice. */
static enum status measure(const struct options *options, struct report *r, struct error *err)
{
    const struct checkpoint *c = r->checkpoint;
    struct moed_scenario scenario = scenario_for(options, r->stored, 0, c->layer_count);

    for (size_t i = 0; i < c->layer_count; i++) {
        struct parameters layer = count_layer(&c->layers[i]);
        r->parameters.total += layer.total;
        r->parameters.active += layer.active;
        r->parameters.active_unknown |= layer.active_unknown;
    }
    for (scenario.weights = 0; scenario.weights < MOED_WEIGHTS_COUNT; scenario.weights++) {
        struct moed_memory memory;
        TRY(moed_estimate(r->stored, &scenario, &memory, err->message));
        r->weight_bytes[scenario.weights] = memory.weight_bytes;
        r->needed_bytes[scenario.weights] = memory_needed(options, memory);
        if (scenario.weights == options->engine.weights)
            r->scratch_bytes = memory.scratch_bytes;
    }
    return OK;
}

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
        "parameters", parameters_json(count_layer(layer)));
    // clang-format on
}

/* Prints the report to stdout as one JSON document: the model, its parameter counts, its memory for
 * each --weights choice, and an entry for each layer. */
static enum status print_json(const struct report *r, struct error *err)
{
    const struct checkpoint *c = r->checkpoint;
    json_t *layers = json_array(), *servable = json_array(), *bytes = json_object();
    json_t *needed = json_object();
    int failed = 0;

    for (size_t i = 0; i < c->layer_count; i++)
        failed |= json_array_append_new(layers, layer_json(&c->layers[i], &r->stored->layers[i]));
    for (size_t i = 0; i < c->servable_count; i++)
        failed |= json_array_append_new(servable, json_integer(c->servable[i]));
    for (enum moed_weights w = 0; w < MOED_WEIGHTS_COUNT; w++) {
        failed |= json_object_set_new(bytes, moed_weights_names[w],
                                      json_integer((json_int_t)r->weight_bytes[w]));
        failed |= json_object_set_new(needed, moed_weights_names[w],
                                      json_integer((json_int_t)r->needed_bytes[w]));
    }

    json_t *json = json_pack("{s:s, s:s, s:s?, s:i, s:b, s:o, s:o, s:o, s:I, s:o, s:o}", "name",
                             c->name, "model_type", c->model_type, "experts_only", c->experts_only,
                             "d_model", (int)c->d_model, "random_weights", c->random_weights,
                             "parameters", parameters_json(r->parameters), "weight_bytes", bytes,
                             "needed_bytes", needed, "scratch_bytes", (json_int_t)r->scratch_bytes,
                             "servable", servable, "layers", layers);
    failed = failed || json_dumpf(json, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(7)) != 0;
    json_decref(json);
    return failed || puts("") < 0 ? fail(err, ERR_SYSTEM, "cannot write the report") : OK;
}

struct digits {
    char text[32];
};

/* A number with commas between its thousands, such as "2,096,640". */
static struct digits grouped(size_t n)
{
    struct digits out = {""};
    size_t unit = 1;

    while (n / unit >= 1000)
        unit *= 1000;
    char *at = out.text + sprintf(out.text, "%zu", n / unit);
    while (unit /= 1000)
        at += sprintf(at, ",%03zu", n / unit % 1000);
    return out;
}

/* Prints ", clamped at L" for each different limit on the activation, and names its layers unless
 * every layer has that limit. */
static void print_clamps(const struct checkpoint *c)
{
    bool printed[MOED_MAX_LAYERS] = {0};
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t first = 0; first < c->layer_count; first++) {
        const float limit = c->layers[first].experts->activation.limit;
        size_t count = 0;
        if (printed[first] || limit == 0)
            continue;
        for (size_t i = first; i < c->layer_count; i++) {
            if (c->layers[i].experts->activation.limit == limit) {
                indexes[count++] = c->layers[i].index;
                printed[i] = true;
            }
        }
        printf(", clamped at %g", limit);
        if (count < c->layer_count)
            printf(" in layers %s", layer_ranges(indexes, count).text);
    }
}

/* Prints the lines on the routed and shared experts. The first layer stands for all, except in its
 * clamp. */
static void print_experts(const struct checkpoint *c)
{
    const struct stored_layer *layer = c->layers;
    const struct stored_expert *e = layer->experts;

    printf("experts      %u in a layer, %s wide, %s", layer->rule.experts,
           grouped(e->up.matrix.rows).text, activation_name(e));
    if (e->activation.function == MOED_SWISH && e->activation.beta != 1)
        printf(", beta %g", e->activation.beta);
    if (e->activation.gate_soft_cap != 0)
        printf(", soft caps %g and %g", e->activation.gate_soft_cap, e->activation.up_soft_cap);
    print_clamps(c);
    printf("%s%s\n", has_biases(e) ? ", with biases" : "", has_scales(e) ? ", with scales" : "");
    if (layer->latent_in.matrix.rows)
        printf("latent       the experts' tokens are %s wide\n", grouped(e->up.matrix.cols).text);
    if (layer->shared.up.matrix.rows)
        printf("shared       %s wide%s\n", grouped(layer->shared.up.matrix.rows).text,
               layer->shared_gate.matrix.rows ? ", behind a sigmoid gate" : "");
}

/* Prints the line that gives a layer's routing rule in words. */
static void print_routing(const struct stored_layer *layer)
{
    const struct routing_rule *rule = &layer->rule;

    if (!layer->router.matrix.rows) {
        puts("routing      none: the model is dense");
        return;
    }
    printf("routing      top %u by %s", rule->top_k, score_names[rule->score]);
    if (layer->token_experts.rows)
        printf(", chosen by token_ids in the first layers");
    if (layer->router_norm.rows)
        printf(" of router_tokens");
    if (layer->selection_bias.rows)
        printf(" plus a selection bias");
    if (rule->groups > 1)
        printf(", in the best %u of %u groups", rule->top_groups, rule->groups);
    printf(rule->normalize ? ", renormalized" : ", not renormalized");
    if (rule->scale != 1)
        printf(", times %g", rule->scale);
    puts(layer->weights_scale_input ? ", applied to the input" : "");
}

struct line {
    char text[160];
};

typedef struct line layer_line(const struct report *r, size_t i);

/* Prints a fact that may differ between layers, such as their format. Each different result of
 * line_of gets one line, which names its layers unless it holds for all, and ends with ending. */
static void print_by_layer(const struct report *r, const char *label, layer_line *line_of,
                           const char *ending)
{
    const struct checkpoint *c = r->checkpoint;
    bool printed[MOED_MAX_LAYERS] = {0};
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t first = 0; first < c->layer_count; first++) {
        const struct line line = line_of(r, first);
        size_t count = 0;
        if (printed[first])
            continue;
        for (size_t i = first; i < c->layer_count; i++) {
            if (strcmp(line_of(r, i).text, line.text) == 0) {
                indexes[count++] = c->layers[i].index;
                printed[i] = true;
            }
        }
        printf("%-12s %s", first ? "" : label, line.text);
        if (count < c->layer_count)
            printf(" in layers %s", layer_ranges(indexes, count).text);
        puts(ending);
    }
}

/* The formats of the routed experts in the report's layer i, such as "q4_k+q6_k". */
static struct line format_line(const struct report *r, size_t i)
{
    struct line line;

    snprintf(line.text, sizeof line.text, "%s", r->stored->layers[i].format);
    return line;
}

/* The number and shape of the experts in the report's layer i. In an experts-only model, each layer
 * may have its own. */
static struct line shape_line(const struct report *r, size_t i)
{
    const struct moed_layer_info *layer = &r->stored->layers[i];
    const struct stored_expert *e = r->checkpoint->layers[i].experts;
    struct line line;

    snprintf(line.text, sizeof line.text, "%u in a layer, %s wide, on tokens of %s, %s%s%s",
             layer->experts, grouped(layer->d_hidden).text, grouped(layer->d_model).text,
             layer->gated ? "gated" : "not gated", has_biases(e) ? ", with biases" : "",
             has_scales(e) ? ", with scales" : "");
    return line;
}

/* Prints the lines on the experts and their routing, or why the routing is unknown. */
static void print_block(const struct report *r)
{
    const struct checkpoint *c = r->checkpoint;

    if (c->experts_only) {
        print_by_layer(r, "experts", shape_line, "");
        printf("activation   unknown\nrouting      unknown: %s\n", c->experts_only);
    } else {
        print_experts(c);
        print_routing(c->layers);
    }
}

/* Prints the table of memory for each --weights choice, and whether that fits on this machine. If
 * only some layers are chosen, a last column scales their memory up to the whole model. */
static void print_memory(const struct report *r)
{
    const struct checkpoint *c = r->checkpoint;
    struct memory_limit limit = usable_memory("");
    bool partial = c->layer_count < c->servable_count;

    printf("\n%-12s %10s %10s  fits", "--weights", "memory", "to serve");
    if (partial)
        printf("  all %zu layers", c->servable_count);
    putchar('\n');
    for (enum moed_weights w = 0; w < MOED_WEIGHTS_COUNT; w++) {
        size_t bytes = r->weight_bytes[w];
        printf("%-12s %10s %10s  %4s", moed_weights_names[w], size_text(bytes).text,
               size_text(r->needed_bytes[w]).text,
               r->needed_bytes[w] <= limit.bytes ? "yes" : "no");
        if (partial)
            printf("  about %s", size_text(bytes / c->layer_count * c->servable_count).text);
        putchar('\n');
    }
    printf("\nServing adds scratch and buffers, and %s has %s.\n", limit.owner,
           size_text(limit.bytes).text);
}

/* Prints the report for people to read: the model, its layers, experts, routing, formats and
 * parameter counts, and then the table of memory. */
static void print_text(const struct report *r)
{
    const struct checkpoint *c = r->checkpoint;
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t i = 0; i < c->layer_count; i++)
        indexes[i] = c->layers[i].index;
    printf("model        %s\nfamily       %s\n", c->name, c->model_type);
    printf("d_model      %s\n", grouped(c->d_model).text);
    printf("layers       %s", layer_ranges(indexes, c->layer_count).text);
    if (c->layer_count < c->servable_count)
        printf(" (of %s)", layer_ranges(c->servable, c->servable_count).text);
    putchar('\n');
    print_block(r);
    print_by_layer(r, "format", format_line, c->random_weights ? ", random" : "");
    printf("parameters   %s in total", grouped(r->parameters.total).text);
    if (!r->parameters.active_unknown)
        printf(", %s active for a token", grouped(r->parameters.active).text);
    putchar('\n');
    print_memory(r);
}

/* Divides the layers among several machines, and prints that plan or its HAProxy configuration. */
static enum status inspect_cluster(const struct options *options, const struct moed_model *model,
                                   struct error *err)
{
    struct cluster cluster;

    enum status status = cluster_plan(options, model, &cluster, err);
    if (status == OK && options->haproxy)
        status = cluster_print_haproxy(options->hosts, &cluster, err);
    else if (status == OK)
        status = cluster_print(options, &cluster, err);
    free(cluster.shards);
    return status;
}

/* Prints what one daemon would serve and the memory that it needs, as text or JSON. */
static enum status inspect_machine(const struct options *options, const struct moed_model *model,
                                   struct error *err)
{
    struct report report = {.stored = model, .checkpoint = model->checkpoint};

    TRY(measure(options, &report, err));
    if (options->json)
        return print_json(&report, err);
    print_text(&report);
    return OK;
}

enum status inspect(const struct options *options, struct error *err)
{
    const bool cluster = options->nodes || options->node_gb || options->hosts || options->haproxy;
    struct moed_options asked = options->engine;
    struct moed_model *model;

    asked.weights = MOED_WEIGHTS_STORED;
    if (cluster && !asked.layers)
        asked.layers = "all"; /* of a preset too */
    TRY(moed_open(&asked, &model, err->message));
    enum status status = (cluster ? inspect_cluster : inspect_machine)(options, model, err);
    moed_close(model);
    return status;
}
