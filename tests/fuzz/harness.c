#include "tests/fuzz/harness.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "server/body/prepare.h"

enum { WIDTH = 2, HIDDEN = 3, EXPERTS = 4, MAX_TOKENS = 40, MAX_UNMERGED_PAIRS = 60 };

static struct moed_layer_info layer = {
    .d_model = WIDTH, .d_hidden = HIDDEN, .experts = EXPERTS, .top_k = 2, .max_top_k = EXPERTS};

/* Gives the layer a handle, which the check of a request's exclude needs. No token runs on it. */
static void create_handle(void)
{
    static const float zeros[EXPERTS * HIDDEN * WIDTH];
    const struct moed_tensor up = {NULL, "F32", EXPERTS, HIDDEN, WIDTH, .data = zeros};
    const struct moed_tensor down = {NULL, "F32", EXPERTS, WIDTH, HIDDEN, .data = zeros};
    static struct moed_matrices *ups, *downs;
    struct moed_layer *handle = NULL;
    char error[MOED_ERROR_BYTES];

    require(!moed_pack(&up, NULL, &ups, error) && !moed_pack(&down, NULL, &downs, error));
    const struct moed_linear projections[] = {{0}, {.matrices = ups}, {.matrices = downs}};
    require(!moed_layer_create(projections, &handle, error));
    layer.handle = handle;
}

/* Stands in for the engine: checks that the span is valid, and writes its results. */
static void run(const struct moed_span *span)
{
    require(span->tokens <= MAX_TOKENS && span->top_k >= 1 && span->top_k <= EXPERTS);
    if (!span->weights) {
        size_t pairs = span->tokens * span->top_k;
        require(span->routed && pairs <= MAX_UNMERGED_PAIRS);
        memset(span->y, 0,
               pairs * (span->operation == MOED_PROJECT ? HIDDEN : WIDTH) * sizeof *span->y);
    }
    for (size_t t = 0; t < span->tokens; t++) {
        unsigned seen = 0;
        for (size_t i = t * WIDTH; i < (t + 1) * WIDTH; i++)
            require(isfinite(span->x[i]));
        for (size_t k = 0, i = t * span->top_k; k < span->top_k; k++, i++) {
            if (!span->routed) {
                span->experts[i] = (int32_t)k;
                span->weights[i] = span->x[t * WIDTH];
            }
            require(span->experts[i] >= 0 && span->experts[i] < EXPERTS);
            require(!span->weights || isfinite(span->weights[i]));
            require(span->operation == MOED_PROJECT || !(seen >> span->experts[i] & 1));
            seen |= 1U << span->experts[i];
        }
    }
}

static void encode(const struct body_format *format, const struct request *request)
{
    struct reply reply = {0};
    struct error err;

    require(buffer_take(&reply.buffer, request->budget, body_reply_bytes(format, request), &err) ==
            OK);
    require(body_encode(format, request, &reply, &err) == OK);
    require(reply.size <= body_reply_bytes(format, request));
    if (format == &json_format || !format->writer) { /* in /v2, tensors may follow the JSON */
        size_t flags = format->writer ? 0 : JSON_DISABLE_EOF_CHECK;
        json_t *json = json_loadb(reply.buffer.bytes, reply.size, flags, NULL);
        require(json);
        json_decref(json);
    }
    buffer_release(&reply.buffer);
}

static bool try_as(enum moed_operation operation, const struct body_format *format,
                   const uint8_t *data, size_t size)
{
    static struct budget *budget;
    static struct batcher *batcher;
    struct error err;

    if (!budget) {
        budget = budget_create(4 << 20);
        batcher = batcher_create(&(struct moed_model_info){.layers = &layer, .layer_count = 1},
                                 MAX_TOKENS, 1, clock_now);
        create_handle();
    }

    struct request request = {&layer,
                              budget,
                              batcher,
                              .max_tokens = MAX_TOKENS,
                              .max_unmerged_pairs = MAX_UNMERGED_PAIRS,
                              .operation = operation,
                              .projection = MOED_UP};
    enum status status = format->decode((const char *)data, size, &request, &err);
    if (status == OK)
        status = request_prepare(&request, &err);
    require(status == OK || status == ERR_INVALID || status == ERR_TOO_LARGE);
    if (status == OK) {
        run(&request.span);
        encode(format, &request);
        encode(&json_format, &request);
    }
    request_release(&request);
    require(budget_used(budget) == 0);
    return status == OK;
}

bool fuzz_body(const struct body_format *format, const uint8_t *data, size_t size)
{
    bool accepted = try_as(MOED_FORWARD, format, data, size);

    if (format->writer) { /* the inference protocol has no call for the experts alone */
        accepted |= try_as(MOED_EXPERTS, format, data, size);
        accepted |= try_as(MOED_PROJECT, format, data, size);
    }
    return accepted;
}
