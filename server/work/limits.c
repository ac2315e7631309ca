#include "server/work/limits.h"

#include "base/decimal.h"
#include "base/text.h"
#include "server/work/budget.h"

#define MIB ((size_t)1 << 20)

static const size_t program_bytes = 64 * MIB; /* code, stacks, and what loading holds at once */
static const size_t least_body = 4 * MIB, usual_body = 512 * MIB, usual_buffers = 256 * MIB;
static const size_t least_connections = 128, usual_connections = 8192;

static size_t clamp(size_t value, size_t least, size_t most)
{
    return min_size(max_size(value, least), most);
}

/* Sets the limits on buffers, bodies and connections. A limit that the options do not give shrinks
 * with the spare bytes of memory: buffers get at most half of them, and connections a quarter. */
static struct limits share_out(const struct options *options, size_t spare)
{
    const size_t bodies = 8 / BODY_EIGHTHS;
    size_t body = options->max_body_mb * MIB, buffers = options->max_buffer_mb * MIB;
    size_t connections = options->max_connections;

    if (!body && buffers)
        body = min_size(buffers / bodies, usual_body);
    if (!body)
        body = clamp(spare / 2 / bodies / MIB * MIB, least_body, usual_body);
    if (!buffers)
        buffers = max_size(bodies * body, clamp(spare / 2, bodies * least_body, usual_buffers));
    if (!connections)
        connections = clamp(spare / 4 / CONNECTION_BYTES, least_connections, usual_connections);
    return (struct limits){.buffer_bytes = buffers, .body_bytes = body, .connections = connections};
}

/* The most memory that buffers and connections can take under these limits. */
static size_t serving_bytes(struct limits limits)
{
    return limits.buffer_bytes + limits.connections * CONNECTION_BYTES;
}

/* The default for --max-batch-tokens: the smallest of 512, 1,024 and 2,048 at which an expert gets
 * 64 tokens on average in every layer, or else 2,048.
 *
 * Up to about 64 tokens for each expert, a longer batch is faster, since it reads the weights only
 * once. But it takes more scratch memory, and keeps a short request waiting longer. */
static size_t batch_tokens(const struct moed_layer_info *layers, size_t count)
{
    size_t tokens = 512;

    for (const struct moed_layer_info *l = layers; l < layers + count; l++)
        while (tokens < 2048 && tokens * l->top_k < 64 * (size_t)l->experts)
            tokens *= 2;
    return tokens;
}

struct moed_scenario scenario_for(const struct options *options, const struct moed_model *model,
                                  size_t first_layer, size_t layer_count)
{
    size_t tokens = options->max_batch_tokens;

    if (!tokens)
        tokens = batch_tokens(moed_describe(model)->layers + first_layer, layer_count);
    return (struct moed_scenario){options->engine.weights, first_layer, layer_count,
                                  options->threads,        tokens,      .has_interlude = true};
}

size_t memory_needed(const struct options *options, struct moed_memory engine)
{
    return engine.total_bytes + program_bytes + serving_bytes(share_out(options, 0));
}

/* The memory needed to serve the model's first layer_count layers with weights in the given format;
 * SIZE_MAX if that cannot be estimated. */
static size_t needed_with(const struct options *options, const struct moed_model *model,
                          enum moed_weights weights, size_t layer_count)
{
    struct moed_scenario scenario = scenario_for(options, model, 0, layer_count);
    struct moed_memory engine;
    struct error ignored;

    scenario.weights = weights;
    if (moed_estimate(model, &scenario, &engine, ignored.message) != OK)
        return SIZE_MAX;
    return memory_needed(options, engine);
}

/* Appends advice to err: each --weights, and the largest number of --layers, with which the model
 * would fit in that much memory. */
static void suggest(const struct options *options, const struct moed_model *model, size_t memory,
                    struct error *err)
{
    const size_t layers = moed_describe(model)->layer_count;
    const char *joint = "; it would fit with";

    for (enum moed_weights weights = 0; weights < MOED_WEIGHTS_COUNT; weights++) {
        size_t needed = needed_with(options, model, weights, layers);
        if (needed <= memory && weights != MOED_WEIGHTS_BF16_PLAIN) { /* never smaller than bf16 */
            error_set(err, "%s%s --weights %s (%s)", err->message, joint,
                      moed_weights_names[weights], size_text(needed).text);
            joint = ", or";
        }
    }

    for (size_t fewer = layers - 1; fewer > 0; fewer--) {
        size_t needed = needed_with(options, model, options->engine.weights, fewer);
        if (needed <= memory) {
            error_set(err, "%s%s --layers naming %zu of these %zu (%s)", err->message, joint, fewer,
                      layers, size_text(needed).text);
            return;
        }
    }
    if (*joint == ';')
        error_set(err,
                  "%s; try fewer --layers with --weights q4, or a smaller --max-batch-tokens"
                  " or --max-body-mb",
                  err->message);
}

/* The memory for a row of results: the values, and their text in JSON, the longest format. */
static size_t result_bytes(size_t values)
{
    const size_t brackets = 128;

    return values * (sizeof(float) + DECIMAL_MAX_LENGTH + 1) + brackets;
}

/* The 32-bit values that one token of a forward request has in a layer: its inputs and its routing.
 */
static size_t token_values(const struct moed_layer_info *layer)
{
    return layer->d_model * (1 + layer->needs_router_x) + (layer->vocab_size != 0) +
           2 * (size_t)layer->top_k;
}

/* The most memory that a token takes in any layer. Its outputs overwrite its inputs. */
static size_t token_bytes(const struct moed_model_info *model)
{
    size_t values = 0;

    for (const struct moed_layer_info *l = model->layers; l < model->layers + model->layer_count;
         l++)
        values = max_size(values, token_values(l));
    return result_bytes(values);
}

size_t limits_unmerged_pairs(const struct limits *limits, const struct moed_layer_info *layer)
{
    /* At worst each pair has a row of inputs to itself, and a projection's rows can be d_hidden. */
    size_t width = max_size(layer->d_model, layer->d_hidden);
    size_t pair_bytes = width * sizeof(float) + result_bytes(width);

    return min_size(limits->request_tokens * layer->top_k,
                    limits->buffer_bytes / 8 * REQUEST_EIGHTHS / pair_bytes);
}

size_t limits_tokens_with_logits(const struct limits *limits, const struct moed_layer_info *layer)
{
    size_t bytes = result_bytes(token_values(layer) + layer->experts);

    return min_size(limits->request_tokens, limits->buffer_bytes / 8 * REQUEST_EIGHTHS / bytes);
}

enum status limits_choose(const struct options *options, const struct moed_model *model,
                          struct memory_limit memory, struct limits *limits, struct error *err)
{
    const struct moed_model_info *info = moed_describe(model);
    const struct moed_scenario scenario = scenario_for(options, model, 0, info->layer_count);
    struct moed_memory engine;

    TRY(moed_estimate(model, &scenario, &engine, err->message));
    size_t needed = memory_needed(options, engine);
    if (needed > memory.bytes) {
        error_set(err, "%s needs %s of memory (%s of it for weights), but %s has %s", info->name,
                  size_text(needed).text, size_text(info->weight_bytes).text, memory.owner,
                  size_text(memory.bytes).text);
        suggest(options, model, memory.bytes, err);
        return ERR_MEMORY;
    }

    *limits = share_out(options, memory.bytes - needed);
    if (limits->body_bytes > limits->buffer_bytes / 8 * BODY_EIGHTHS)
        return fail(err, ERR_USAGE, "--max-buffer-mb must be at least %d times --max-body-mb",
                    8 / BODY_EIGHTHS);
    limits->batch_tokens = scenario.batch_tokens;
    limits->request_tokens = min_size(
        options->max_queue_tokens, limits->buffer_bytes / 8 * REQUEST_EIGHTHS / token_bytes(info));
    return OK;
}
