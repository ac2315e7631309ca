/* inference.h - the Open Inference Protocol of KServe and Triton, in which layer n is the model
 * "layer-n". inference_request.c and inference_reply.c have its bodies.
 *
 * A body is a JSON object, and then the bytes of those tensors that the object does not spell out.
 * request->notes holds that object's length, if the header gave one, and later all its members but
 * "inputs".
 */
#pragma once

#include "server/body/body.h"

#define JSON_LENGTH_HEADER "Inference-Header-Content-Length"
#define MODEL_VERSION      "1"

/* The most JSON that jansson is given for any one member. */
enum { MAX_MEMBER_BYTES = 4096 };

/* The protocol's names for the types that moed takes, and NULL for the others. */
extern const char *const datatype_names[DTYPE_OTHER];

extern const struct body_format inference_format;

/* This format's body_reply_bytes: the most bytes that inference_encode can write. */
size_t inference_reply_bytes(const struct request *request);
/* This format's body_encode. Writes the outputs that were asked for into reply->buffer: the JSON,
 * and then the bytes of the binary outputs. If any is binary, the reply becomes an octet-stream,
 * with the JSON's length in a header. */
MUST_CHECK enum status inference_encode(const struct request *request, struct reply *reply,
                                        struct error *err);

/* A member of the "parameters" of a request, an input or an output; NULL if it is absent. */
static inline json_t *parameter_of(const json_t *owner, const char *name)
{
    return json_object_get(json_object_get(owner, "parameters"), name);
}

/* The text of an object's member; NULL if it is absent or is not a string. */
static inline const char *text_of(const json_t *owner, const char *name)
{
    return json_string_value(json_object_get(owner, name));
}
