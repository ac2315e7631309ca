/* inspect.c - `moed inspect`: what a model would serve and in how much memory, from its headers. */
#include <stdlib.h>
#include <string.h>

#include "base/resources.h"
#include "base/text.h"
#include "experts/checkpoint/selection.h"
#include "server/commands/commands.h"
#include "server/commands/shards.h"
#include "server/work/limits.h"

static const char *const score_names[] = {
    [SCORE_SOFTMAX] = "softmax",
    [SCORE_SIGMOID] = "sigmoid",
    [SCORE_SPARSEMIXER] = "sparsemixer",
};

/* Ungated, then gated. */
static const char *const activation_names[][2] = {
    [ACTIVATION_SWISH] = {"swish", "swiglu"},
    [ACTIVATION_GELU] = {"gelu", "geglu"},
    [ACTIVATION_GELU_TANH] = {"gelu_tanh", "geglu_tanh"},
    [ACTIVATION_RELU] = {"relu", "reglu"},
    [ACTIVATION_RELU_SQUARED] = {"relu2", "reglu2"},
    [ACTIVATION_SIGMOID] = {"sigmoid", "glu"},
    [ACTIVATION_IDENTITY] = {"linear", "bilinear"},
};

struct parameters {
    size_t total, active;
};

struct report {
    const struct checkpoint *checkpoint;
    struct model *stored; /* the plan for --weights stored */
    struct parameters parameters;
    size_t weight_bytes[WEIGHTS_COUNT], needed_bytes[WEIGHTS_COUNT], scratch_bytes;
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
    return activation_names[e->activation.function][e->gate.matrix.rows != 0];
}

static enum status measure(const struct options *options, struct report *r, struct error *err)
{
    const struct checkpoint *c = r->checkpoint;
    const struct isa *isa;

    for (size_t i = 0; i < c->layer_count; i++) {
        r->parameters.total += count_layer(&c->layers[i]).total;
        r->parameters.active += count_layer(&c->layers[i]).active;
    }
    TRY(isa_choose(options->isa, &isa, err));
    for (enum weights weights = 0; weights < WEIGHTS_COUNT; weights++) {
        struct model *plan;
        TRY(model_plan(c, weights, isa, &plan, err));
        r->weight_bytes[weights] = plan->layout.bytes;
        r->needed_bytes[weights] = memory_needed(options, plan, isa);
        struct workspace_options scratch = workspace_options_for(options, plan, isa);
        if (weights == options->weights)
            r->scratch_bytes = workspace_bytes(&scratch);
        if (weights == WEIGHTS_STORED)
            r->stored = plan;
        else
            model_destroy(plan);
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
    for (enum weights w = 0; w < WEIGHTS_COUNT; w++) {
        failed |= json_object_set_new(bytes, weights_names[w],
                                      json_integer((json_int_t)r->weight_bytes[w]));
        failed |= json_object_set_new(needed, weights_names[w],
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

static void print_experts(const struct stored_layer *layer)
{
    const struct stored_expert *e = layer->experts;

    printf("experts      %u in a layer, %s wide, %s", layer->rule.experts,
           grouped(e->up.matrix.rows).text, activation_name(e));
    if (e->activation.function == ACTIVATION_SWISH && e->activation.beta != 1)
        printf(", beta %g", e->activation.beta);
    if (e->activation.limit != 0)
        printf(", clamped at %g", e->activation.limit);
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
    bool printed[MAX_LAYERS] = {0};
    unsigned indexes[MAX_LAYERS];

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
    for (enum weights w = 0; w < WEIGHTS_COUNT; w++) {
        size_t bytes = r->weight_bytes[w];
        printf("%-12s %10s %10s  %4s", weights_names[w], size_text(bytes).text,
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
    unsigned indexes[MAX_LAYERS];

    for (size_t i = 0; i < c->layer_count; i++)
        indexes[i] = c->layers[i].index;
    printf("model        %s\nfamily       %s\n", c->name, c->model_type);
    printf("d_model      %s\n", grouped(c->d_model).text);
    printf("layers       %s", layer_ranges(indexes, c->layer_count).text);
    if (c->layer_count < c->servable_count)
        printf(" (of %s)", layer_ranges(c->servable, c->servable_count).text);
    putchar('\n');
    print_experts(c->layers);
    print_routing(c->layers);
    print_formats(r->stored);
    printf("parameters   %s in total, %s active for a token\n", grouped(r->parameters.total).text,
           grouped(r->parameters.active).text);
    print_memory(r);
}

static enum status inspect_cluster(const struct options *options, struct error *err)
{
    struct checkpoint_options asked = options->checkpoint;
    struct checkpoint *checkpoint;
    struct cluster cluster;

    asked.layers = asked.layers ? asked.layers : "all"; /* of a preset too */
    TRY(checkpoint_open(&asked, &checkpoint, err));
    enum status status = cluster_plan(options, checkpoint, &cluster, err);
    if (status == OK && options->haproxy)
        status = cluster_print_haproxy(options->hosts, &cluster, err);
    else if (status == OK)
        status = cluster_print(options, &cluster, err);
    free(cluster.shards);
    checkpoint_close(checkpoint);
    return status;
}

enum status inspect(const struct options *options, struct error *err)
{
    struct checkpoint *checkpoint;

    if (options->nodes || options->node_gb || options->hosts || options->haproxy)
        return inspect_cluster(options, err);
    TRY(checkpoint_open(&options->checkpoint, &checkpoint, err));
    struct report report = {.checkpoint = checkpoint};
    enum status status = measure(options, &report, err);
    if (status == OK && options->json)
        status = print_json(&report, err);
    else if (status == OK)
        print_text(&report);
    model_destroy(report.stored);
    checkpoint_close(checkpoint);
    return status;
}
