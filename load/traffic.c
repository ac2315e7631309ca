#include "load/traffic.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/normal.h"
#include "load/replay.h"

static const struct array_writer *const writers[WIRE_COUNT] = {
    [WIRE_SAFETENSORS] = &safetensors_writer,
    [WIRE_JSON] = &json_writer,
    [WIRE_NPY] = &npy_writer,
};

/* A new list of the headers for requests in a format, or NULL if memory runs out. An npy reply
 * would not say which experts were chosen, so npy requests accept safetensors. The empty Expect
 * stops libcurl from awaiting "100 Continue" before it sends a large body. */
static struct curl_slist *headers_for(const struct array_writer *sent)
{
    char type[64], accept[64];

    snprintf(type, sizeof type, "Content-Type: %s", sent->media_type);
    snprintf(accept, sizeof accept, "Accept: %s",
             sent->one_array ? SAFETENSORS_TYPE : sent->media_type);
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    if (headers && curl_slist_append(headers, type) && curl_slist_append(headers, accept))
        return headers;
    curl_slist_free_all(headers);
    return NULL;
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

/* Returns the call's rows of an array that has a row of row_bytes for each of the states' tokens.
 * If they do not lie one after another there, they are first copied to room. */
static const void *rows_of(const struct traffic *traffic, struct layer_call call, const void *array,
                           size_t row_bytes, void *room)
{
    size_t rows = traffic->states.token_count, first = call.first % rows;

    if (call.stride == 1 && first + call.tokens <= rows)
        return (const char *)array + first * row_bytes;
    for (size_t t = 0; t < call.tokens; t++)
        memcpy((char *)room + t * row_bytes,
               (const char *)array + (first + t * call.stride) % rows * row_bytes, row_bytes);
    return room;
}

/* The arrays of a request. */
struct request_arrays {
    struct named_array list[3];
    size_t count;
};

static void add_array(struct request_arrays *arrays, const char *name, const void *values,
                      enum dtype dtype, size_t tokens, size_t width)
{
    arrays->list[arrays->count++] = (struct named_array){name, values, dtype, {2, {tokens, width}}};
}

/* Fills traffic->tokens and traffic->token_ids with random tokens that no request has had. */
static void draw_fresh_tokens(struct traffic *traffic, size_t count)
{
    const struct target *target = traffic->target;

    for (size_t t = 0; t < count; t++) {
        size_t nth = traffic->requests_made * count + t;
        normal_row(traffic->token_seed, nth, target->d_model,
                   traffic->tokens + t * target->d_model);
        traffic->token_ids[t] = random_token_id(target, traffic->token_seed, nth);
    }
}

/* Adds the call's "tokens", and if the daemon is to route them, whatever else its router needs. */
static void add_tokens(struct traffic *traffic, struct layer_call call, bool for_router,
                       struct request_arrays *arrays)
{
    const struct target *target = traffic->target;
    const struct hidden_states *states = &traffic->states;
    const struct layer_states *layer = &states->layers[call.layer];
    enum router_input needs =
        for_router ? target->layers[call.layer].router_input : ROUTER_NEEDS_NOTHING;
    size_t d_model = target->d_model, row_bytes = d_model * sizeof(float);
    const void *tokens = traffic->tokens, *router_tokens = tokens, *ids = traffic->token_ids;

    if (states->token_count == 0) {
        draw_fresh_tokens(traffic, call.tokens);
    } else {
        tokens = rows_of(traffic, call, layer->tokens, row_bytes, traffic->tokens);
        if (needs == ROUTER_NEEDS_TOKENS)
            router_tokens =
                rows_of(traffic, call, layer->router_tokens, row_bytes, traffic->router_tokens);
        if (needs == ROUTER_NEEDS_IDS)
            ids = rows_of(traffic, call, states->token_ids, sizeof(int32_t), traffic->token_ids);
    }
    add_array(arrays, "tokens", tokens, DTYPE_F32, call.tokens, d_model);
    if (needs == ROUTER_NEEDS_TOKENS)
        add_array(arrays, "router_tokens", router_tokens, DTYPE_F32, call.tokens, d_model);
    if (needs == ROUTER_NEEDS_IDS)
        add_array(arrays, "token_ids", ids, DTYPE_I32, call.tokens, 1);
}

/* Adds "experts" and "weights", and leaves the experts in message->experts too. With --skew they
 * are drawn by the Zipf law, with equal weights. Otherwise they are the states' own routing. */
static void add_routing(struct traffic *traffic, struct message *message,
                        struct request_arrays *arrays)
{
    struct layer_call call = message->call;
    const struct layer_states *layer = &traffic->states.layers[call.layer];
    size_t top_k = traffic->target->layers[call.layer].top_k;
    const void *weights = traffic->weights;

    if (traffic->zipfs) {
        for (size_t t = 0; t < call.tokens; t++)
            zipf_pick(&traffic->zipfs[call.layer], &traffic->routing, message->experts + t * top_k);
        for (size_t i = 0; i < call.tokens * top_k; i++)
            traffic->weights[i] = 1.0F / (float)top_k;
    } else {
        size_t row_bytes = top_k * sizeof(int32_t);
        memmove(message->experts,
                rows_of(traffic, call, layer->experts, row_bytes, message->experts),
                call.tokens * row_bytes);
        weights = rows_of(traffic, call, layer->weights, top_k * sizeof(float), traffic->weights);
    }
    add_array(arrays, "experts", message->experts, DTYPE_I32, call.tokens, top_k);
    add_array(arrays, "weights", weights, DTYPE_F32, call.tokens, top_k);
}

/* Returns memory of at least so many bytes: the same if *room is enough, or else new memory, with
 * none of the old contents. NULL if there is none. */
static void *enlarge(void *memory, size_t *room, size_t bytes)
{
    if (memory && bytes <= *room)
        return memory;
    free(memory);
    *room = bytes;
    return malloc(bytes);
}

/* Writes the arrays into message->body. */
static enum status encode(const struct array_writer *writer, const struct request_arrays *arrays,
                          struct message *message, struct error *err)
{
    size_t room = writer->room(arrays->list, arrays->count);

    if (!(message->body = enlarge(message->body, &message->body_room, room)))
        return fail(err, ERR_MEMORY, "no memory for another request of %zu bytes", room);
    return writer->write(arrays->list, arrays->count, NULL, message->body, &message->body_bytes,
                         err);
}

enum status traffic_make(struct traffic *traffic, struct layer_call call, struct message *message,
                         struct error *err)
{
    const struct target *target = traffic->target;
    bool names_experts = traffic->zipfs || target->options->call == CALL_EXPERTS;
    struct request_arrays arrays = {.count = 0};

    message->call = call;
    message->experts = enlarge(message->experts, &message->experts_room,
                               call.tokens * target->layers[call.layer].top_k * sizeof(int32_t));
    if (!message->experts)
        return fail(err, ERR_MEMORY, "no memory for another request");
    add_tokens(traffic, call, !names_experts, &arrays);
    if (names_experts)
        add_routing(traffic, message, &arrays);
    traffic->requests_made++;
    return encode(traffic->writer, &arrays, message, err);
}

enum status traffic_make_route(struct traffic *traffic, struct layer_call call,
                               struct message *message, struct error *err)
{
    struct request_arrays arrays = {.count = 0};

    add_tokens(traffic, call, true, &arrays);
    return encode(&safetensors_writer, &arrays, message, err);
}

void message_release(struct message *message)
{
    free(message->body);
    free(message->experts);
}

/* Fills traffic->states from --input, or with random tokens. Drawing those for each request would
 * hold up the streams, and leave no chance to route them beforehand. In the other tests the states
 * stay empty, and every request gets fresh tokens. */
static enum status prepare_states(struct traffic *traffic, struct error *err)
{
    enum { RANDOM_TOKENS = 4096 };
    const struct target *target = traffic->target;
    const struct load_options *options = target->options;

    TRY(states_start(&traffic->states, target, err));
    if (options->input)
        return replay_read(options->input, target, &traffic->states, err);
    if (has_streams(options) || traffic_needs_routes(traffic))
        return states_draw(&traffic->states, target, RANDOM_TOKENS, traffic->token_seed, err);
    return OK;
}

enum status traffic_prepare(const struct target *target, struct traffic *traffic, struct error *err)
{
    const struct load_options *options = target->options;
    size_t tokens = largest_request(options).tokens, top_k = 1;

    for (size_t i = 0; i < target->layer_count; i++)
        top_k = max_size(top_k, target->layers[i].top_k);
    *traffic = (struct traffic){
        .target = target,
        .writer = writers[options->wire],
        .headers = headers_for(writers[options->wire]),
        .route_headers = headers_for(&safetensors_writer),
        .token_seed = random_word(options->seed, 0),
        .routing.seed = random_word(options->seed, 1),
        .timing.seed = random_word(options->seed, 2),
        .tokens = calloc(tokens * target->d_model, sizeof *traffic->tokens),
        .router_tokens = calloc(tokens * target->d_model, sizeof *traffic->router_tokens),
        .weights = calloc(tokens * top_k, sizeof *traffic->weights),
        .token_ids = calloc(tokens, sizeof *traffic->token_ids),
    };
    if (!traffic->headers || !traffic->route_headers || !traffic->tokens ||
        !traffic->router_tokens || !traffic->weights || !traffic->token_ids ||
        (options->skew >= 0 && !add_zipfs(traffic, options->skew)))
        return fail(err, ERR_MEMORY, "out of memory");
    return prepare_states(traffic, err);
}

void traffic_release(struct traffic *traffic)
{
    for (size_t i = 0; traffic->zipfs && i < traffic->target->layer_count; i++)
        free(traffic->zipfs[i].chances);
    free(traffic->zipfs);
    states_release(&traffic->states);
    free(traffic->tokens);
    free(traffic->router_tokens);
    free(traffic->weights);
    free(traffic->token_ids);
    curl_slist_free_all(traffic->headers);
    curl_slist_free_all(traffic->route_headers);
}
