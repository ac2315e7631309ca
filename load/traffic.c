#include "load/traffic.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/normal.h"
#include "load/replay.h"
#include "wire/safetensors.h"

static const struct array_writer *const writers[WIRE_COUNT] = {
    [WIRE_SAFETENSORS] = &safetensors_writer,
    [WIRE_JSON] = &json_writer,
    [WIRE_NPY] = &npy_writer,
};

/* Appends "name: value" to every request's headers. Returns false if memory runs out. */
static bool add_header(struct traffic *traffic, const char *name, const char *value)
{
    char line[64];

    snprintf(line, sizeof line, "%s: %s", name, value);
    struct curl_slist *longer = curl_slist_append(traffic->headers, line);
    traffic->headers = longer ? longer : traffic->headers;
    return longer;
}

/* Adds Content-Type, Accept and Expect, or returns false if memory runs out. An npy reply would not
 * say which experts were chosen, so npy requests accept safetensors. The empty Expect stops libcurl
 * from awaiting "100 Continue" before it sends a large body. */
static bool add_headers(struct traffic *traffic)
{
    const struct array_writer *sent = traffic->writer;
    const struct array_writer *wanted = sent->one_array ? &safetensors_writer : sent;

    return add_header(traffic, "Content-Type", sent->media_type) &&
           add_header(traffic, "Accept", wanted->media_type) && add_header(traffic, "Expect", "");
}

/* Allocates traffic->zipfs, with each layer's chances at this skew. Returns false if memory runs
 * out. */
static bool add_zipfs(struct traffic *traffic, double skew)
{
    const struct target *target = traffic->target;

    traffic->zipfs = calloc(target->layer_count, sizeof *traffic->zipfs);
    for (size_t i = 0; traffic->zipfs && i < target->layer_count; i++) {
        const struct target_layer *layer = &target->layers[i];
        traffic->zipfs[i] =
            (struct zipf){layer->experts, layer->top_k, calloc(layer->experts, sizeof(double))};
        if (!traffic->zipfs[i].chances)
            return false;
        zipf_set(&traffic->zipfs[i], skew);
    }
    return traffic->zipfs;
}

struct sent_arrays {
    struct named_array list[3];
    size_t count;
};

/* Describes a request's arrays, which point into traffic: "tokens", and with --skew also "experts"
 * and "weights". */
static struct sent_arrays arrays_to_send(const struct traffic *traffic, size_t top_k)
{
    size_t tokens = traffic->target->options->tokens;

    return (struct sent_arrays){
        .list = {{"tokens", traffic->tokens, DTYPE_F32, {2, {tokens, traffic->target->d_model}}},
                 {"experts", traffic->experts, DTYPE_I32, {2, {tokens, top_k}}},
                 {"weights", traffic->weights, DTYPE_F32, {2, {tokens, top_k}}}},
        .count = traffic->zipfs ? 3 : 1,
    };
}

enum status traffic_prepare(const struct target *target, struct traffic *traffic, struct error *err)
{
    const struct load_options *options = target->options;
    size_t top_k = 1;

    for (size_t i = 0; i < target->layer_count; i++)
        top_k = max_size(top_k, target->layers[i].top_k);
    *traffic = (struct traffic){
        .target = target,
        .writer = writers[options->wire],
        .token_seed = random_word(options->seed, 0),
        .routing.seed = random_word(options->seed, 1),
        .arrivals.seed = random_word(options->seed, 2),
        .tokens = calloc(options->tokens * target->d_model, sizeof *traffic->tokens),
        .weights = calloc(options->tokens * top_k, sizeof *traffic->weights),
        .experts = calloc(options->tokens * top_k, sizeof *traffic->experts),
    };
    if (!traffic->tokens || !traffic->weights || !traffic->experts || !add_headers(traffic) ||
        (options->skew >= 0 && !add_zipfs(traffic, options->skew)))
        return fail(err, ERR_MEMORY, "out of memory");

    struct sent_arrays largest = arrays_to_send(traffic, top_k);
    traffic->body_room = traffic->writer->room(largest.list, largest.count);
    if (options->input)
        TRY(replay_read(options->input, target->d_model, &traffic->replayed,
                        &traffic->replayed_tokens, err));
    return OK;
}

void traffic_release(struct traffic *traffic)
{
    for (size_t i = 0; traffic->zipfs && i < traffic->target->layer_count; i++)
        free(traffic->zipfs[i].chances);
    free(traffic->zipfs);
    free(traffic->replayed);
    free(traffic->tokens);
    free(traffic->weights);
    free(traffic->experts);
    curl_slist_free_all(traffic->headers);
}

double traffic_pause(struct traffic *traffic)
{
    return -log(1 - random_uniform(&traffic->arrivals));
}

/* Fills traffic->tokens for the next request: with the next rows of --input, which wrap around, or
 * else with seeded normal values. */
static void draw_tokens(struct traffic *traffic)
{
    size_t count = traffic->target->options->tokens, d_model = traffic->target->d_model;

    for (size_t t = 0; t < count; t++) {
        size_t nth = traffic->requests_made * count + t;
        float *token = traffic->tokens + t * d_model;
        if (traffic->replayed)
            memcpy(token, traffic->replayed + nth % traffic->replayed_tokens * d_model,
                   d_model * sizeof *token);
        else
            normal_row(traffic->token_seed, nth, d_model, token);
    }
}

/* Fills traffic->experts with each token's picks by the Zipf law, and sets every weight to 1 /
 * top_k. */
static void draw_routing(struct traffic *traffic, const struct zipf *zipf)
{
    size_t count = traffic->target->options->tokens;

    for (size_t t = 0; t < count; t++)
        zipf_pick(zipf, &traffic->routing, traffic->experts + t * zipf->top_k);
    for (size_t i = 0; i < count * zipf->top_k; i++)
        traffic->weights[i] = 1.0F / (float)zipf->top_k;
}

enum status traffic_next(struct traffic *traffic, struct message *message, struct error *err)
{
    const struct target *target = traffic->target;

    if (!message->body && !(message->body = malloc(traffic->body_room)))
        return fail(err, ERR_MEMORY, "no memory for another request; lower --concurrency");
    message->layer = traffic->requests_made % target->layer_count;
    draw_tokens(traffic);
    if (traffic->zipfs)
        draw_routing(traffic, &traffic->zipfs[message->layer]);
    traffic->requests_made++;

    struct sent_arrays arrays = arrays_to_send(traffic, target->layers[message->layer].top_k);
    return traffic->writer->write(arrays.list, arrays.count, NULL, message->body,
                                  &message->body_bytes, err);
}

/* Reads count integers after the key "experts". It uses no JSON parser, because parsing the outputs
 * would take moed-load longer than making them took the daemon. */
static bool read_json_experts(const char *reply, size_t count, int32_t *experts)
{
    static const char key[] = "\"experts\"";
    const char *p = strstr(reply, key);

    if (!p)
        return false;
    p += strlen(key);
    for (size_t i = 0; i < count; i++) {
        char *end;
        p += strspn(p, ":[], \r\n\t");
        experts[i] = (int32_t)strtol(p, &end, 10);
        if (end == p)
            return false;
        p = end;
    }
    return true;
}

/* A safetensors_visit that copies the entry of the I32 tensor named "experts" to context. */
static enum status find_experts(void *context, const struct safetensor *tensor, struct error *err)
{
    (void)err;
    if (strcmp(tensor->name, "experts") == 0 && tensor->dtype == DTYPE_I32)
        *(struct safetensor *)context = *tensor;
    return OK;
}

/* Copies a safetensors reply's "experts" tensor to experts. Returns false unless the reply is sound
 * and that tensor has exactly count I32 values. */
static bool read_safetensors_experts(const char *reply, size_t bytes, size_t count,
                                     int32_t *experts)
{
    struct safetensor found = {0};
    struct error unused;

    if (safetensors_parse(reply, bytes, find_experts, &found, &unused) != OK ||
        found.bytes != count * sizeof *experts)
        return false;
    memcpy(experts, reply + found.offset, found.bytes);
    return true;
}

enum status traffic_read_reply(struct traffic *traffic, size_t layer, const char *reply,
                               size_t bytes, struct error *err)
{
    const struct load_options *options = traffic->target->options;
    const struct target_layer *shape = &traffic->target->layers[layer];
    size_t count = (size_t)options->tokens * shape->top_k;

    bool sound =
        bytes > 0 && (options->wire == WIRE_JSON
                          ? read_json_experts(reply, count, traffic->experts)
                          : read_safetensors_experts(reply, bytes, count, traffic->experts));
    for (size_t i = 0; sound && i < count; i++)
        sound = (uint32_t)traffic->experts[i] < shape->experts;
    if (!sound)
        return fail(err, ERR_INVALID, "a reply from layer %u does not name %u experts a token",
                    shape->index, shape->top_k);
    return OK;
}
