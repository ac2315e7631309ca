#include "llama/remote.h"

#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/decimal.h"
#include "llama/connection.h"
#include "llama/settings.h"
#include "llama/staging.h"
#include "wire/safetensors.h"
#include "wire/writer.h"

/* A daemon that is away is tried again after a pause, which doubles from the first to the last. */
enum { FIRST_PAUSE_US = 2000, LAST_PAUSE_US = 250000 };

/* More than the header of any request's body. */
enum { HEADER_BYTES = 512 };

/* What GET /v1/layers/{n} said. */
struct description {
    struct curl_slist *headers; /* for the layer's POSTs, with If-Match; NULL until it is known */
    struct moed_fingerprints fingerprints[MOED_PROJECTION_COUNT];
    json_int_t top_k, max_tokens, max_body_bytes, max_unmerged_pairs;
};

struct remote {
    struct daemon_connection connection;
    struct staging body;
    unsigned
        conversion; /* the daemon's --weights, as an enum moed_weights, when it was last asked */
    struct description layers[MOED_MAX_LAYERS];
};

/* Frees a layer's headers, which marks its description as unknown, to be fetched again. */
static void forget(struct description *layer)
{
    curl_slist_free_all(layer->headers);
    layer->headers = NULL;
}

/* Makes the prepared request about a layer. A failure forgets the layer's description, as the
 * daemon may have been replaced. */
static enum status transfer(struct remote *remote, unsigned layer, int threads, struct error *err)
{
    enum status status = connection_perform(&remote->connection, layer, threads, err);

    if (status != OK)
        forget(&remote->layers[layer]);
    return status;
}

/* Descriptions --------------------------------------------------------------------------------- */

/* The hexadecimal string under key as a number, or 0 if there is none. */
static uint64_t read_fingerprint(const json_t *projection, const char *key)
{
    const char *digits = json_string_value(json_object_get(projection, key));

    return digits ? strtoull(digits, NULL, 16) : 0;
}

/* Says so on stderr if the daemon has a --weights that it did not have before. The fingerprints are
 * those of its file, so they do not show that it has converted the weights. */
static void note_conversion(struct remote *remote, const json_t *reply)
{
    const char *name = json_string_value(json_object_get(reply, "weights"));

    for (unsigned w = 0; name && w < MOED_WEIGHTS_COUNT; w++) {
        if (w == remote->conversion || strcmp(name, moed_weights_names[w]) != 0)
            continue;
        remote->conversion = w;
        if (w != MOED_WEIGHTS_STORED)
            fprintf(stderr,
                    "moed: the daemon at MOED_URL has --weights %s, so the results are those of "
                    "the converted experts\n",
                    name);
    }
}

/* Parses the daemon's last reply into the layer's top_k, limits and fingerprints. Returns false if
 * top_k, a limit or the projections are missing. */
static bool read_description(struct remote *remote, struct description *layer)
{
    const struct http_client *client = &remote->connection.client;
    json_t *reply = json_loadb(client->reply, client->reply_bytes, 0, NULL), *projections;
    bool whole = json_unpack(reply, "{sI sI sI sI so}", "top_k", &layer->top_k,
                             "max_request_tokens", &layer->max_tokens, "max_body_bytes",
                             &layer->max_body_bytes, "max_unmerged_pairs",
                             &layer->max_unmerged_pairs, "projections", &projections) == 0;

    for (enum moed_projection p = 0; whole && p < MOED_PROJECTION_COUNT; p++) {
        const json_t *projection = json_object_get(projections, moed_projection_names[p]);
        layer->fingerprints[p] = (struct moed_fingerprints){
            .matrix = read_fingerprint(projection, "matrix"),
            .bias = read_fingerprint(projection, "bias"),
            .scale = read_fingerprint(projection, "scale"),
        };
    }
    note_conversion(remote, reply);
    json_decref(reply);
    return whole;
}

/* Builds the headers of a layer's POSTs: the safetensors Content-Type, an empty Expect, and
 * If-Match with the etag. */
static enum status make_headers(struct description *layer, const char *etag, struct error *err)
{
    char if_match[128];
    const char *const lines[] = {"Content-Type: " SAFETENSORS_TYPE, "Expect:", if_match};

    snprintf(if_match, sizeof if_match, "If-Match: %s", etag);
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        struct curl_slist *longer = curl_slist_append(layer->headers, lines[i]);
        if (!longer) {
            forget(layer);
            return fail(err, ERR_MEMORY, "out of memory");
        }
        layer->headers = longer;
    }
    return OK;
}

/* Fetches a layer's limits, fingerprints and ETag from the daemon into remote->layers, unless they
 * are known already. Fails if the reply is not a description of moed's. */
static enum status describe(struct remote *remote, unsigned index, struct error *err)
{
    struct description *layer = &remote->layers[index];
    CURL *curl = remote->connection.client.curl;
    struct curl_header *etag;
    char path[32];

    if (layer->headers)
        return OK;
    snprintf(path, sizeof path, "/v1/layers/%u", index);
    TRY(client_prepare(&remote->connection.client, path, NULL, NULL, 0, err));
    TRY(transfer(remote, index, 1, err));
    if (!read_description(remote, layer) ||
        curl_easy_header(curl, "ETag", 0, CURLH_HEADER, -1, &etag) != CURLHE_OK)
        return fail(err, ERR_INVALID, "MOED_URL is not a daemon of moed's that serves /experts");
    return make_headers(layer, etag->value, err);
}

/* Fails with ERR_INVALID, saying that the daemon has other matrices for projection p. It also
 * forgets the layer's description, since the right daemon may be started in the wrong one's
 * place. */
static enum status refuse_matrix(struct remote *remote, unsigned layer, enum moed_projection p,
                                 struct error *err)
{
    forget(&remote->layers[layer]);
    return fail(err, ERR_INVALID,
                "the daemon at MOED_URL has other weights than this model, in the %s matrices of "
                "layer %u. Serve the same file there",
                moed_projection_names[p], layer);
}

enum status remote_check(struct remote *remote, unsigned layer,
                         const uint64_t matrices[MOED_PROJECTION_COUNT], struct error *err)
{
    TRY(describe(remote, layer, err));
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++)
        if (matrices[p] && matrices[p] != remote->layers[layer].fingerprints[p].matrix)
            return refuse_matrix(remote, layer, p, err);
    return OK;
}

/* Checks that the daemon has the job's matrices, and for MOED_EXPERTS its scales and biases too.
 * Other scales or biases are ERR_CANCELLED, or ERR_INVALID if the job has begun to write
 * outputs. */
static enum status check_job(struct remote *remote, const struct remote_job *job, bool begun,
                             struct error *err)
{
    const struct moed_fingerprints *ours = job->fingerprints;
    const uint64_t matrices[] = {ours[MOED_GATE].matrix, ours[MOED_UP].matrix,
                                 ours[MOED_DOWN].matrix};

    TRY(remote_check(remote, job->layer, matrices, err));
    if (job->span.operation == MOED_EXPERTS &&
        memcmp(ours, remote->layers[job->layer].fingerprints, sizeof job->fingerprints) != 0)
        return fail(err, begun ? ERR_INVALID : ERR_CANCELLED,
                    "the scales or biases of layer %u at MOED_URL have changed", job->layer);
    return OK;
}

/* Requests ------------------------------------------------------------------------------------- */

/* Some consecutive tokens of a job, which go in one request. */
struct job_piece {
    const struct remote_job *job;
    size_t first_token, tokens;
    const char *reply;
    bool answered; /* the reply's outputs have been copied to y */
};

/* The rows of y that a token has: 1 if its experts' outputs are summed, and otherwise top_k. */
static size_t rows_per_token(const struct moed_span *span)
{
    return span->weights ? 1 : span->top_k;
}

/* The most tokens of a job that one request may carry, within the daemon's limits on tokens, pairs
 * and body size. It is at least 1: the daemon itself says so if even that is too much. */
static size_t most_tokens(const struct description *layer, const struct remote_job *job)
{
    const size_t token_bytes = (job->inputs + 2 * (size_t)job->span.top_k) * sizeof(float);
    const size_t body_bytes = max_size((size_t)layer->max_body_bytes, HEADER_BYTES) - HEADER_BYTES;
    size_t most = min_size((size_t)layer->max_tokens, body_bytes / token_bytes);

    most = min_size(most, (size_t)(layer->max_tokens * layer->top_k) / job->span.top_k);
    if (!job->span.weights)
        most = min_size(most, (size_t)layer->max_unmerged_pairs / job->span.top_k);
    return max_size(most, 1);
}

/* Encodes a piece's tokens, its experts, and its routing weights if any, as safetensors in
 * remote->body, and sets *bytes to their size. */
static enum status write_body(struct remote *remote, const struct job_piece *piece, size_t *bytes,
                              struct error *err)
{
    const struct moed_span *span = &piece->job->span;
    const size_t inputs = piece->job->inputs, first_pair = piece->first_token * span->top_k;
    const struct shape pairs = {2, {piece->tokens, span->top_k}};
    const struct named_array arrays[] = {
        {"tokens", span->x + piece->first_token * inputs, DTYPE_F32, {2, {piece->tokens, inputs}}},
        {"experts", span->experts + first_pair, DTYPE_I32, pairs},
        {"weights", span->weights ? span->weights + first_pair : NULL, DTYPE_F32, pairs},
    };
    const size_t count = span->weights ? 3 : 2, room = safetensors_writer.room(arrays, count);

    if (!staging_reserve(&remote->body, room))
        return fail(err, ERR_MEMORY, "out of memory");
    return safetensors_writer.write(arrays, count, NULL, remote->body.bytes, bytes, err);
}

/* Writes a number for a query. printf would follow the host program's locale, and may write a
 * comma. */
static const char *print_number(char text[static DECIMAL_ROOM], float value)
{
    *decimal_print(text, value) = '\0';
    return text;
}

/* Writes the path of a job's request, /v1/layers/{n}/experts, with a query that names the single
 * projection, or else the activation and its parameters. */
static void write_path(const struct remote_job *job, char *path, size_t room)
{
    const struct moed_activation *a = job->span.activation;
    char beta[DECIMAL_ROOM], limit[DECIMAL_ROOM], offset[DECIMAL_ROOM];

    if (job->span.operation == MOED_PROJECT)
        snprintf(path, room, "/v1/layers/%u/experts?projection=%s", job->layer,
                 moed_projection_names[job->span.projection]);
    else
        snprintf(path, room, "/v1/layers/%u/experts?activation=%s&beta=%s&limit=%s&up_offset=%s",
                 job->layer,
                 moed_activation_name(a->function, job->fingerprints[MOED_GATE].matrix != 0),
                 print_number(beta, a->beta), print_number(limit, a->limit),
                 print_number(offset, a->up_offset));
}

/* A safetensors_visit that copies the reply's "outputs" into the piece's rows of y, and marks the
 * piece as answered. It ignores a tensor of another name, type or size. */
static enum status take_outputs(void *context, const struct safetensor *tensor, struct error *err)
{
    struct job_piece *piece = context;
    const struct remote_job *job = piece->job;
    const size_t first = piece->first_token * rows_per_token(&job->span);
    const size_t rows = piece->tokens * rows_per_token(&job->span);
    const size_t row_bytes = job->outputs * sizeof(float);

    (void)err;
    if (strcmp(tensor->name, "outputs") != 0 || tensor->dtype != DTYPE_F32 ||
        tensor->bytes != rows * row_bytes)
        return OK;
    for (size_t row = 0; row < rows; row++)
        memcpy(job->span.y + (first + row) * job->y_pitch,
               piece->reply + tensor->offset + row * row_bytes, row_bytes);
    piece->answered = true;
    return OK;
}

/* Checks the daemon's weights, sends one request for the tokens from piece->first_token on, and
 * copies the reply to y. Sets piece->tokens to the number sent: an even share of the tokens left,
 * within the daemon's limits. */
static enum status run_piece(struct remote *remote, struct job_piece *piece, struct error *err)
{
    const struct remote_job *job = piece->job;
    const struct description *layer = &remote->layers[job->layer];
    char path[256];
    size_t bytes;

    TRY(check_job(remote, job, piece->first_token > 0, err));
    piece->tokens = even_share(job->span.tokens - piece->first_token, most_tokens(layer, job));
    TRY(write_body(remote, piece, &bytes, err));
    write_path(job, path, sizeof path);
    TRY(client_prepare(&remote->connection.client, path, layer->headers, remote->body.bytes, bytes,
                       err));
    TRY(transfer(remote, job->layer, job->threads, err));

    piece->reply = remote->connection.client.reply;
    if (safetensors_parse(piece->reply, remote->connection.client.reply_bytes, take_outputs, piece,
                          err) != OK ||
        !piece->answered)
        return fail(err, ERR_INVALID, "layer %u at MOED_URL: the reply lacks the outputs",
                    job->layer);
    return OK;
}

/* Calls run_piece, and repeats it after growing pauses while it returns ERR_BUSY, for up to
 * MOED_WAIT seconds. */
static enum status run_piece_patiently(struct remote *remote, struct job_piece *piece,
                                       struct error *err)
{
    const double deadline = clock_now() + (double)plugin_settings.wait_seconds;

    for (size_t pause = FIRST_PAUSE_US;; pause = min_size(2 * pause, LAST_PAUSE_US)) {
        struct error reason;
        enum status status = run_piece(remote, piece, &reason);

        if (status == OK)
            return OK;
        if (status != ERR_BUSY)
            return fail(err, status, "%s", reason.message);
        if (clock_now() > deadline)
            return fail(err, status, "gave up after %ld s: %.900s", plugin_settings.wait_seconds,
                        reason.message);
        usleep((useconds_t)pause);
    }
}

enum status remote_run(struct remote *remote, const struct remote_job *job, struct error *err)
{
    for (size_t first = 0; first < job->span.tokens;) {
        struct job_piece piece = {job, .first_token = first};

        TRY(run_piece_patiently(remote, &piece, err));
        first += piece.tokens;
    }
    return OK;
}

/* Connections ---------------------------------------------------------------------------------- */

enum status remote_open(struct remote **remote, struct error *err)
{
    struct remote *opened = *remote = calloc(1, sizeof *opened);

    if (!opened)
        return fail(err, ERR_MEMORY, "out of memory");
    return connection_open(&opened->connection, err);
}

void remote_close(struct remote *remote)
{
    if (!remote)
        return;
    connection_close(&remote->connection);
    for (size_t i = 0; i < MOED_MAX_LAYERS; i++)
        forget(&remote->layers[i]);
    free(remote->body.bytes);
    free(remote);
}
