#include "server/body/request.h"

#include <string.h>

static const char *const input_names[INPUT_COUNT] = {
    "tokens", "experts", "weights", "top_k", "exclude", "token_ids", "router_tokens"};

enum status request_input(struct request *request, const char *name, struct array_view **input,
                          struct error *err)
{
    for (size_t i = 0; i < INPUT_COUNT; i++) {
        if (strcmp(name, input_names[i]) != 0)
            continue;
        *input = &request->inputs[i];
        (*input)->name = input_names[i];
        return (*input)->data ? fail(err, ERR_INVALID, "%s is given twice", name) : OK;
    }
    return fail(err, ERR_INVALID,
                "unknown key \"%.100s\"; a request holds tokens, and may hold top_k and exclude, "
                "or experts and weights; some routers need token_ids or router_tokens",
                name);
}

enum status request_hold_input(struct request *request, struct array_view *input, size_t count,
                               float **values, struct error *err)
{
    struct buffer *held = &request->held[input - request->inputs];

    TRY(buffer_take(held, request->budget, count * sizeof **values, err));
    *values = (float *)held->bytes;
    *input = (struct array_view){input->name, held->bytes, DTYPE_F32, .shape = input->shape};
    return OK;
}

void request_release(struct request *request)
{
    for (size_t i = 0; i < INPUT_COUNT; i++)
        buffer_release(&request->held[i]);
    buffer_release(&request->experts);
    buffer_release(&request->weights);
    buffer_release(&request->logits);
    buffer_release(&request->excluded);
    buffer_release(&request->token_ids);
    buffer_release(&request->unmerged);
    json_decref(request->notes);
    request->notes = NULL;
}
