#include "load/reply.h"

#include <stdlib.h>
#include <string.h>

#include "wire/safetensors.h"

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

/* A safetensors_visit whose context is a tensor with only a name and a dtype. It fills in where the
 * data of that tensor lies. */
static enum status locate(void *context, const struct safetensor *tensor, struct error *err)
{
    struct safetensor *wanted = context;

    (void)err;
    if (tensor->dtype == wanted->dtype && strcmp(tensor->name, wanted->name) == 0) {
        wanted->offset = tensor->offset;
        wanted->bytes = tensor->bytes;
    }
    return OK;
}

/* Copies a tensor of a safetensors reply to values. Returns false unless the reply is sound and
 * that tensor has exactly count values of the dtype. */
static bool read_tensor(const char *reply, size_t bytes, const char *name, enum dtype dtype,
                        size_t count, void *values)
{
    struct safetensor wanted = {.name = name, .dtype = dtype};
    struct error unused;

    if (safetensors_parse(reply, bytes, locate, &wanted, &unused) != OK ||
        wanted.bytes != count * dtypes[dtype].bytes)
        return false;
    memcpy(values, reply + wanted.offset, wanted.bytes);
    return true;
}

/* Copies the experts that a reply names to experts[tokens][top_k], and checks their range. The
 * reply is JSON if the request was, and else safetensors. */
static enum status read_experts(const char *reply, size_t bytes, enum wire request,
                                const struct target_layer *layer, size_t tokens, int32_t *experts,
                                struct error *err)
{
    size_t count = tokens * layer->top_k;

    bool sound = bytes > 0 && (request == WIRE_JSON ? read_json_experts(reply, count, experts)
                                                    : read_tensor(reply, bytes, "experts",
                                                                  DTYPE_I32, count, experts));
    for (size_t i = 0; sound && i < count; i++)
        sound = (uint32_t)experts[i] < layer->experts;
    if (!sound)
        return fail(err, ERR_INVALID, "a reply from layer %u does not name %u experts a token",
                    layer->index, layer->top_k);
    return OK;
}

enum status reply_read(const struct target *target, struct message *message, const char *reply,
                       size_t bytes, struct error *err)
{
    const struct target_layer *layer = &target->layers[message->call.layer];
    size_t tokens = message->call.tokens;

    if (target->options->call == CALL_FORWARD)
        return read_experts(reply, bytes, target->options->wire, layer, tokens, message->experts,
                            err);
    /* No format has less than a byte for each output. */
    if (bytes < tokens * target->d_model)
        return fail(err, ERR_INVALID, "a reply from layer %u is too short to hold its outputs",
                    layer->index);
    return OK;
}

enum status reply_read_routing(const char *reply, size_t bytes, const struct target_layer *layer,
                               size_t tokens, int32_t *experts, float *weights, struct error *err)
{
    TRY(read_experts(reply, bytes, WIRE_SAFETENSORS, layer, tokens, experts, err));
    if (!read_tensor(reply, bytes, "weights", DTYPE_F32, tokens * layer->top_k, weights))
        return fail(err, ERR_INVALID, "a reply from layer %u does not give its experts' weights",
                    layer->index);
    return OK;
}
