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
};

struct parameters {
    size_t total, active;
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

static size_t count_projection(const struct stored_projection *p)
{
    return count_values(&p->matrix) + count_values(&p->bias);
}

static size_t count_expert(const struct stored_expert *e)
{
    return count_projection(&e->gate) + count_projection(&e->up) + count_projection(&e->down);
}

static struct parameters count_layer(const struct stored_layer *layer)
{
    size_t always = count_projection(&layer->router) + count_values(&layer->selection_bias) +
                    count_expert(&layer->shared) + count_projection(&layer->shared_gate);
    size_t each = count_expert(layer->experts);

    return (struct parameters){always + each * layer->rule.experts,
                               always + each * layer->rule.top_k};
}

static const char *activation_name(const struct stored_expert *e)
{
    return moed_activation_name(e->activation.function, e->gate.matrix.rows != 0);
}

static enum status measure(const struct options *options, struct report *r, struct error *err)
{
    const struct checkpoint *c = r->checkpoint;
    struct moed_scenario scenario = scenario_for(options, r->stored, 0, c->layer_count);

    for (size_t i = 0; i < c->layer_count; i++) {
        r->parameters.total += count_layer(&c->layers[i]).total;
        r->parameters.active += count_layer(&c->layers[i]).active;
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

static json_t *parameters_json(struct parameters p)
{
    return json_pack("{s:I, s:I}", "total", (json_int_t)p.total, "active", (json_int_t)p.active);
}

static json_t *layer_json(const struct stored_layer *layer, const char *format)
{
    const struct stored_expert *expert = layer->experts;

    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:s, s:b, s:s, s:o?, s:o}", "index", layer->index,
                     "experts", layer->rule.experts, "top_k", layer->rule.top_k, "d_hidden",
                     (int)expert->up.matrix.rows, "d_shared", (int)layer->shared.up.matrix.rows,
                     "activation", activation_name(expert), "bias", expert->up.bias.rows != 0,
                     "format", format, "routing", routing_json(layer), "parameters",
                     parameters_json(count_layer(layer)));
}

static enum status print_json(const struct report *r, struct error *err)
{
    const struct checkpoint *c = r->checkpoint;
    json_t *layers = json_array(), *servable = json_array(), *bytes = json_object();
    json_t *needed = json_object();
    int failed = 0;

    for (size_t i = 0; i < c->layer_count; i++)
        failed |=
            json_array_append_new(layers, layer_json(&c->layers[i], r->stored->layers[i].format));
    for (size_t i = 0; i < c->servable_count; i++)
        failed |= json_array_append_new(servable, json_integer(c->servable[i]));
    for (enum moed_weights w = 0; w < MOED_WEIGHTS_COUNT; w++) {
        failed |= json_object_set_new(bytes, moed_weights_names[w],
                                      json_integer((json_int_t)r->weight_bytes[w]));
        failed |= json_object_set_new(needed, moed_weights_names[w],
                                      json_integer((json_int_t)r->needed_bytes[w]));
    }

    json_t *json = json_pack(
        "{s:s, s:s, s:i, s:b, s:o, s:o, s:o, s:I, s:o, s:o}", "name", c->name, "model_type",
        c->model_type, "d_model", (int)c->d_model, "random_weights", c->random_weights,
        "parameters", parameters_json(r->parameters), "weight_bytes", bytes, "needed_bytes", needed,
        "scratch_bytes", (json_int_t)r->scratch_bytes, "servable", servable, "layers", layers);
    failed = failed || json_dumpf(json, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(7)) != 0;
    json_decref(json);
    return failed || puts("") < 0 ? fail(err, ERR_SYSTEM, "cannot write the report") : OK;
}

struct digits {
    char text[32];
};

/* Such as "2,096,640". */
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

/* Each limit on the activation, with its layers unless it has them all. */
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

static void print_experts(const struct checkpoint *c)
{
    const struct stored_layer *layer = c->layers;
    const struct stored_expert *e = layer->experts;

    printf("experts      %u in a layer, %s wide, %s", layer->rule.experts,
           grouped(e->up.matrix.rows).text, activation_name(e));
    if (e->activation.function == MOED_SWISH && e->activation.beta != 1)
        printf(", beta %g", e->activation.beta);
    print_clamps(c);
    puts(e->up.bias.rows ? ", with biases" : "");
    if (layer->shared.up.matrix.rows)
        printf("shared       %s wide%s\n", grouped(layer->shared.up.matrix.rows).text,
               layer->shared_gate.matrix.rows ? ", behind a sigmoid gate" : "");
}

static void print_routing(const struct stored_layer *layer)
{
    const struct routing_rule *rule = &layer->rule;

    if (!layer->router.matrix.rows) {
        puts("routing      none: the model is dense");
        return;
    }
    printf("routing      top %u by %s", rule->top_k, score_names[rule->score]);
    if (layer->selection_bias.rows)
        printf(" plus a selection bias");
    if (rule->groups > 1)
        printf(", in the best %u of %u groups", rule->top_groups, rule->groups);
    printf(rule->normalize ? ", renormalized" : ", not renormalized");
    if (rule->scale != 1)
        printf(", times %g", rule->scale);
    puts(layer->weights_scale_input ? ", applied to the input" : "");
}

/* A line for each format, with its layers unless it has them all. */
static void print_formats(const struct model *model)
{
    bool printed[MOED_MAX_LAYERS] = {0};
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t first = 0; first < model->layer_count; first++) {
        const char *format = model->layers[first].format;
        size_t count = 0;
        if (printed[first])
            continue;
        for (size_t i = first; i < model->layer_count; i++) {
            if (strcmp(model->layers[i].format, format) == 0) {
                indexes[count++] = model->layers[i].index;
                printed[i] = true;
            }
        }
        printf("%-12s %s", first ? "" : "format", format);
        if (count < model->layer_count)
            printf(" in layers %s", layer_ranges(indexes, count).text);
        puts(model->checkpoint->random_weights ? ", random" : "");
    }
}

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
    print_experts(c);
    print_routing(c->layers);
    print_formats(r->stored->model);
    printf("parameters   %s in total, %s active for a token\n", grouped(r->parameters.total).text,
           grouped(r->parameters.active).text);
    print_memory(r);
}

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
