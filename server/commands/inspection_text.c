/* inspection_text.c - the report of `moed inspect`, for people to read. */
#include <stdio.h>

#include "base/resources.h"
#include "base/text.h"
#include "server/commands/inspection.h"

/* Goes on with a fact on a further line, past the column of labels. */
#define NEXT_LINE "\n             "

struct number_text {
    char text[32];
};

/* A number with commas between its thousands, such as "2,096,640". */
static struct number_text grouped(size_t n)
{
    struct number_text out = {""};
    size_t unit = 1;

    while (n / unit >= 1000)
        unit *= 1000;
    char *at = out.text + sprintf(out.text, "%zu", n / unit);
    while (unit /= 1000)
        at += sprintf(at, ",%03zu", n / unit % 1000);
    return out;
}

struct line {
    char text[160];
};

/* Puts a fact about the report's layer i into words. The text is empty if there is nothing to say.
 */
typedef struct line layer_line(const struct inspection *report, size_t i);

/* Prints a fact that may differ between layers, such as their format. Each different text names its
 * layers unless it holds for all. `between` goes between two texts. */
static void print_by_layer(const struct inspection *report, layer_line *line_of,
                           const char *between)
{
    const struct checkpoint *c = report->checkpoint;
    bool printed[MOED_MAX_LAYERS] = {0};
    unsigned indexes[MOED_MAX_LAYERS];
    const char *before = "";

    for (size_t first = 0; first < c->layer_count; first++) {
        const struct line line = line_of(report, first);
        size_t count = 0;
        if (printed[first] || !*line.text)
            continue;
        for (size_t i = first; i < c->layer_count; i++) {
            if (strcmp(line_of(report, i).text, line.text) == 0) {
                indexes[count++] = c->layers[i].index;
                printed[i] = true;
            }
        }
        printf("%s%s", before, line.text);
        if (count < c->layer_count)
            printf(" in layers %s", layer_ranges(indexes, count).text);
        before = between;
    }
}

/* The limit on the activation in the report's layer i, such as ", clamped at 7". */
static struct line clamp_line(const struct inspection *report, size_t i)
{
    const float limit = report->checkpoint->layers[i].experts->activation.limit;
    struct line line = {""};

    if (limit != 0)
        snprintf(line.text, sizeof line.text, ", clamped at %g", limit);
    return line;
}

/* Prints the lines on the routed and shared experts. The first layer stands for all, except in its
 * clamp. */
static void print_experts(const struct inspection *report)
{
    const struct stored_layer *layer = report->checkpoint->layers;
    const struct stored_expert *e = layer->experts;

    printf("experts      %u in a layer, %s wide, %s", layer->rule.experts,
           grouped(e->up.matrix.rows).text, activation_name(e));
    if (e->activation.function == MOED_SWISH && e->activation.beta != 1)
        printf(", beta %g", e->activation.beta);
    if (e->activation.gate_soft_cap != 0)
        printf(", soft caps %g and %g", e->activation.gate_soft_cap, e->activation.up_soft_cap);
    print_by_layer(report, clamp_line, "");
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

/* The formats of the routed experts in the report's layer i, such as "q4_k+q6_k". */
static struct line format_line(const struct inspection *report, size_t i)
{
    struct line line;

    snprintf(line.text, sizeof line.text, "%s", report->stored->layers[i].format);
    return line;
}

/* The number and shape of the experts in the report's layer i. In an experts-only model, each layer
 * may have its own. */
static struct line shape_line(const struct inspection *report, size_t i)
{
    const struct moed_layer_info *layer = &report->stored->layers[i];
    const struct stored_expert *e = report->checkpoint->layers[i].experts;
    struct line line;

    snprintf(line.text, sizeof line.text, "%u in a layer, %s wide, on tokens of %s, %s%s%s",
             layer->experts, grouped(layer->d_hidden).text, grouped(layer->d_model).text,
             layer->gated ? "gated" : "not gated", has_biases(e) ? ", with biases" : "",
             has_scales(e) ? ", with scales" : "");
    return line;
}

/* Prints the lines on the experts and their routing, or why the routing is unknown. */
static void print_block(const struct inspection *report)
{
    const struct checkpoint *c = report->checkpoint;

    if (c->experts_only) {
        printf("experts      ");
        print_by_layer(report, shape_line, NEXT_LINE);
        printf("\nactivation   unknown\nrouting      unknown: %s\n", c->experts_only);
    } else {
        print_experts(report);
        print_routing(c->layers);
    }
}

/* Prints the table of memory for each --weights choice, and whether that fits on this machine. If
 * only some layers are chosen, a last column scales their memory up to the whole model. */
static void print_memory(const struct inspection *report)
{
    const struct checkpoint *c = report->checkpoint;
    struct memory_limit limit = usable_memory("");
    bool partial = c->layer_count < c->servable_count;

    printf("\n%-12s %10s %10s  fits", "--weights", "memory", "to serve");
    if (partial)
        printf("  all %zu layers", c->servable_count);
    putchar('\n');
    for (enum moed_weights w = 0; w < MOED_WEIGHTS_COUNT; w++) {
        size_t bytes = report->weight_bytes[w];
        printf("%-12s %10s %10s  %4s", moed_weights_names[w], size_text(bytes).text,
               size_text(report->needed_bytes[w]).text,
               report->needed_bytes[w] <= limit.bytes ? "yes" : "no");
        if (partial)
            printf("  about %s",
                   size_text(bytes / max_size(c->layer_count, 1) * c->servable_count).text);
        putchar('\n');
    }
    printf("\nServing adds scratch and buffers, and %s has %s.\n", limit.owner,
           size_text(limit.bytes).text);
}

void inspection_print_text(const struct inspection *report)
{
    const struct checkpoint *c = report->checkpoint;
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t i = 0; i < c->layer_count; i++)
        indexes[i] = c->layers[i].index;
    printf("model        %s\nfamily       %s\n", c->name, c->model_type);
    printf("d_model      %s\n", grouped(c->d_model).text);
    printf("layers       %s", layer_ranges(indexes, c->layer_count).text);
    if (c->layer_count < c->servable_count)
        printf(" (of %s)", layer_ranges(c->servable, c->servable_count).text);
    putchar('\n');
    print_block(report);
    printf("format       ");
    print_by_layer(report, format_line, c->random_weights ? ", random" NEXT_LINE : NEXT_LINE);
    printf("%s\n", c->random_weights ? ", random" : "");
    printf("parameters   %s in total", grouped(report->parameters.total).text);
    if (!report->parameters.active_unknown)
        printf(", %s active for a token", grouped(report->parameters.active).text);
    putchar('\n');
    print_memory(report);
}
