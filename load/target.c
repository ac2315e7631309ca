#include "load/target.h"

#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "experts/moed.h"

/* How long to wait for the port of a daemon that has only just been started. */
static const double opening_seconds = 1;

/* Performs the prepared GET. It tries again for opening_seconds while the port is closed, and for
 * busy_seconds while the answer is 503, which a daemon gives as it loads its weights. */
static enum status get(struct http_client *client, double busy_seconds, struct error *err)
{
    double start = clock_now();
    bool told = false;

    for (;;) {
        enum status status = client_perform(client, err);
        double waited = clock_now() - start;
        if (!(client->code == CURLE_COULDNT_CONNECT && waited < opening_seconds) &&
            !(status == ERR_BUSY && waited < busy_seconds))
            return status;

        if (status == ERR_BUSY && !told && isatty(STDERR_FILENO))
            told = fputs("waiting for the daemon to be ready\n", stderr) >= 0;
        usleep((unsigned)(1e6 * fmin(0.05 + waited / 2, 1)));
    }
}

/* GETs a path, retrying as get does, and parses the reply into *reply, which the caller owns. A
 * failure's message begins with the URL. */
static enum status get_json(const struct target *target, struct http_client *client,
                            const char *path, double busy_seconds, json_t **reply,
                            struct error *err)
{
    TRY(client_prepare(client, path, NULL, NULL, 0, err));
    enum status status = get(client, busy_seconds, err);
    if (status == OK && !(*reply = json_loadb(client->reply, client->reply_bytes, 0, NULL)))
        status = fail(err, ERR_INVALID, "the reply is not JSON; is this moed?");
    if (status != OK)
        error_set(err, "%s%s: %s", target->url, path, err->message);
    return status;
}

/* Sets what the layer's router reads besides the tokens, from the layer's description. Refuses
 * --format npy if that is anything. */
static enum status read_router_input(struct target *target, struct target_layer *layer,
                                     const json_t *description, struct error *err)
{
    const char *key = json_string_value(json_object_get(description, "router_input"));
    json_int_t vocab_size = json_integer_value(json_object_get(description, "vocab_size"));

    if (!key || target->options->skew >= 0)
        return OK;
    if (target->options->wire == WIRE_NPY)
        return fail(err, ERR_USAGE,
                    "layer %u needs %s, but npy holds only tokens; use another "
                    "--format",
                    layer->index, key);
    layer->router_input = strcmp(key, "token_ids") == 0 ? ROUTER_NEEDS_IDS : ROUTER_NEEDS_TOKENS;
    if (vocab_size > 0 && vocab_size <= INT32_MAX)
        target->vocab_size = (size_t)vocab_size;
    return OK;
}

/* The place of a layer's index in the list of the model's layers. */
static size_t position_in(const json_t *servable, json_int_t index)
{
    size_t position = 0;

    while (position + 1 < json_array_size(servable) &&
           json_integer_value(json_array_get(servable, position)) != index)
        position++;
    return position;
}

/* Appends a layer to the target, from the reply to /v1/layers/{n}, and sets the target's d_model.
 * Refuses a malformed description, a layer that has no /forward, and one whose width differs from
 * the earlier layers', or with --call experts from its experts'. */
static enum status add_layer(struct target *target, const json_t *servable, json_t *description,
                             struct error *err)
{
    unsigned call = target->options->call;
    json_int_t index, experts, top_k, d_model, expert_d_model = 0;

    if (json_unpack(description, "{sI sI sI sI s?I}", "index", &index, "experts", &experts, "top_k",
                    &top_k, "d_model", &d_model, "expert_d_model", &expert_d_model) != 0 ||
        d_model < 1 || d_model > MOED_MAX_WIDTH || index < 0 || index > INT_MAX || top_k < 1 ||
        top_k > experts || experts > MOED_MAX_EXPERTS)
        return fail(err, ERR_INVALID, "%s describes a layer as moed would not", target->url);
    const char *experts_only = json_string_value(json_object_get(description, "experts_only"));
    if (experts_only)
        return fail(err, ERR_USAGE, "layer %lld has no /forward to test: %s", index, experts_only);
    if (target->layer_count > 0 && (size_t)d_model != target->d_model)
        return fail(err, ERR_USAGE, "the layers differ in width; choose one with --layer");
    if (call == CALL_EXPERTS && expert_d_model != d_model)
        return fail(err, ERR_USAGE,
                    "layer %lld's experts take %lld values, not the %lld of a "
                    "hidden state; use --call forward",
                    index, expert_d_model, d_model);

    target->d_model = (size_t)d_model;
    struct target_layer *layer = &target->layers[target->layer_count++];
    *layer = (struct target_layer){(unsigned)index, (unsigned)experts, (unsigned)top_k,
                                   .position = position_in(servable, index)};
    snprintf(layer->path, sizeof layer->path, "/v1/layers/%u/%s", layer->index, call_names[call]);
    return read_router_input(target, layer, description, err);
}

/* GETs /v1/layers/{index} as JSON, which the caller owns. It does not wait out a 503. */
static enum status get_layer(const struct target *target, struct http_client *client,
                             json_int_t index, json_t **description, struct error *err)
{
    char path[32];

    snprintf(path, sizeof path, "/v1/layers/%lld", index);
    return get_json(target, client, path, 0, description, err);
}

/* Fetches a layer's description from the daemon, and appends the layer to the target. */
static enum status ask_for_layer(struct target *target, struct http_client *client,
                                 const json_t *servable, json_int_t index, struct error *err)
{
    json_t *description;

    TRY(get_layer(target, client, index, &description, err));
    enum status status = add_layer(target, servable, description, err);
    json_decref(description);
    return status;
}

/* Allocates and fills target->layers: with the layer that --layer names, or for "all", with each
 * layer in servable that the URL serves. servable lists every layer of the checkpoint, and a daemon
 * answers 404 for one that it has not loaded. Fails if no layer is served. */
static enum status find_layers(struct target *target, struct http_client *client, json_t *servable,
                               struct error *err)
{
    target->layers = calloc(json_array_size(servable) + 1, sizeof *target->layers);
    if (!target->layers)
        return fail(err, ERR_MEMORY, "out of memory");
    if (strcmp(target->options->layer, "all") != 0)
        return ask_for_layer(target, client, servable, strtoll(target->options->layer, NULL, 10),
                             err);

    for (size_t i = 0; i < json_array_size(servable); i++) {
        json_int_t index = json_integer_value(json_array_get(servable, i));
        enum status status = ask_for_layer(target, client, servable, index, err);
        if (status != OK && status != ERR_NOT_FOUND)
            return status;
    }
    return target->layer_count ? OK : fail(err, ERR_NOT_FOUND, "%s serves no layer", target->url);
}

/* Takes the model's name from the reply to /v1/model, checks the size of the requests, and finds
 * the layers. */
static enum status read_model(struct target *target, struct http_client *client, json_t *model,
                              struct error *err)
{
    const char *name;
    json_int_t most_tokens;
    json_t *servable;

    if (json_unpack(model, "{ss sI so}", "name", &name, "max_request_tokens", &most_tokens,
                    "servable_layers", &servable) != 0)
        return fail(err, ERR_INVALID, "%s/v1/model describes no model; is this moed?", target->url);
    struct largest_request largest = largest_request(target->options);
    if (largest.tokens > most_tokens)
        return fail(err, ERR_USAGE, "%s is %u, but %s takes at most %lld tokens in a request",
                    largest.flag, largest.tokens, target->url, most_tokens);

    target->max_request_tokens = (size_t)most_tokens;
    target->model_layers = json_array_size(servable);
    if (!(target->name = strdup(name)))
        return fail(err, ERR_MEMORY, "out of memory");
    make_printable(target->name);
    return find_layers(target, client, servable, err);
}

enum status target_discover(const struct load_options *options, struct target *target,
                            struct error *err)
{
    const struct endpoint *endpoint = &options->endpoint;
    size_t length = strlen(endpoint->url);

    while (length > 0 && endpoint->url[length - 1] == '/')
        length--;
    *target = (struct target){.options = options, .url = strndup(endpoint->url, length)};
    if (!target->url)
        return fail(err, ERR_MEMORY, "out of memory");

    struct http_client client;
    json_t *model = NULL;
    double loading_seconds = endpoint->timeout > 0 ? endpoint->timeout : INFINITY;
    TRY(client_open(&client, endpoint, err));
    enum status status = get_json(target, &client, "/v1/model", loading_seconds, &model, err);
    if (status == OK)
        status = read_model(target, &client, model, err);
    json_decref(model);
    client_close(&client);
    return status;
}

enum status target_check_alive(const struct target *target, struct error *err)
{
    struct http_client client;
    enum status status = client_open(&client, &target->options->endpoint, err);

    for (size_t i = 0; status == OK && i < target->layer_count; i++) {
        json_auto_t *description = NULL;
        status = get_layer(target, &client, target->layers[i].index, &description, err);
    }
    client_close(&client);
    return status;
}

struct batch_counts target_batch_counts(const struct target *target)
{
    struct endpoint endpoint = target->options->endpoint;
    struct batch_counts counts = {NAN, NAN};
    json_auto_t *stats = NULL;
    struct http_client client;
    struct error unused;

    endpoint.timeout = 2; /* a daemon that has frozen must not hold up the report */
    if (client_open(&client, &endpoint, &unused) == OK &&
        client_prepare(&client, "/v1/stats", NULL, NULL, 0, &unused) == OK &&
        client_perform(&client, &unused) == OK)
        stats = json_loadb(client.reply, client.reply_bytes, 0, NULL);
    json_unpack(stats, "{s{sF sF}}", "batch_requests", "count", &counts.batches, "sum",
                &counts.requests);
    client_close(&client);
    return counts;
}

void target_release(struct target *target)
{
    free(target->layers);
    free(target->name);
    free(target->url);
}
