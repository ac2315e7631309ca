/* inference_request.c - reads the body of an infer request. As Triton does, it passes over the keys
 * and parameters that it does not know, since clients add their own. */
#include <string.h>

#include "base/text.h"
#include "server/body/inference.h"
#include "server/body/json_read.h"

const char *const datatype_names[DTYPE_OTHER] = {
    [DTYPE_F64] = "FP64",  [DTYPE_F32] = "FP32",  [DTYPE_F16] = "FP16",
    [DTYPE_BF16] = "BF16", [DTYPE_I64] = "INT64", [DTYPE_I32] = "INT32",
};

struct inference_body {
    struct request *request;
    const char *binary, *end; /* the bytes after the JSON that no input has taken yet */
};

/* An input's members come in any order, so its numbers are read last. */
struct input_entry {
    json_t *members;
    struct json_cursor data; /* exactly over its list, if it has one */
};

/* Reads a member's value, and stores it in object if its key is one of the words in known. Other
 * members and nulls are skipped, so that no body can make the object large. Any value longer than
 * MAX_MEMBER_BYTES is refused. */
static enum status keep_member(json_t *object, const char *known, const char *key,
                               struct json_cursor *cursor, struct error *err)
{
    json_t *value;

    if (cursor_value(cursor, MAX_MEMBER_BYTES, &value, err) != OK)
        return fail(err, ERR_INVALID, "\"%.100s\" is malformed JSON, or longer than %d bytes", key,
                    MAX_MEMBER_BYTES);
    if (json_is_null(value) || !is_among(key, known)) {
        json_decref(value);
        return OK;
    }
    return json_object_set_new(object, key, value) == 0 ? OK : out_of_memory(err);
}

/* Moves the cursor past a list of numbers without parsing it, and sets *data to the list's text.
 * The list ends at the last ] before the next key or the object's end. */
static enum status skip_data(struct json_cursor *cursor, struct json_cursor *data,
                             struct error *err)
{
    if (cursor_peek(cursor) != '[')
        return cursor_expected(cursor, "a list for data", err);

    const char *key = memchr(cursor->at, '"', cursor_left(cursor));
    size_t size = key ? (size_t)(key - cursor->at) : cursor_left(cursor);
    const char *brace = memchr(cursor->at, '}', size);
    const char *last = memrchr(cursor->at, ']', brace ? (size_t)(brace - cursor->at) : size);
    if (!last)
        return cursor_expected(cursor, "a whole list of numbers for data", err);
    *data = (struct json_cursor){cursor->start, cursor->at, last + 1};
    cursor->at = data->end;
    return OK;
}

/* Reads one member of an entry of "inputs", and keeps it if it is the name, datatype, shape or
 * parameters. Of "data", it only notes where the text is. */
static enum status read_entry_member(void *context, const char *key, struct json_cursor *cursor,
                                     struct error *err)
{
    struct input_entry *entry = context;

    if (strcmp(key, "data") != 0)
        return keep_member(entry->members, "name datatype shape parameters", key, cursor, err);
    return cursor_take(cursor, "null") ? OK : skip_data(cursor, &entry->data, err);
}

/* Sets input->dtype from the protocol's name for it, such as "FP32". Fails if name is NULL or is
 * not in datatype_names. */
static enum status read_datatype(const char *name, struct array_view *input, struct error *err)
{
    for (input->dtype = 0; name && input->dtype < DTYPE_OTHER; input->dtype++)
        if (datatype_names[input->dtype] && strcmp(name, datatype_names[input->dtype]) == 0)
            return OK;
    return fail(err, ERR_INVALID, "%s needs the datatype FP32, BF16, FP16, FP64, INT32 or INT64",
                input->name);
}

/* Sets input->shape from a JSON list, which must hold at most MAX_RANK integers, none negative. */
static enum status read_shape(const json_t *list, struct array_view *input, struct error *err)
{
    struct shape *shape = &input->shape;
    bool valid = json_is_array(list) && json_array_size(list) <= MAX_RANK;

    for (shape->rank = 0; valid && shape->rank < json_array_size(list); shape->rank++) {
        const json_t *length = json_array_get(list, shape->rank);
        valid = json_is_integer(length) && json_integer_value(length) >= 0;
        shape->lengths[shape->rank] = (size_t)json_integer_value(length);
    }
    if (!valid)
        return fail(err, ERR_INVALID, "%s needs a shape: a list of up to %d lengths, none negative",
                    input->name, MAX_RANK);
    return OK;
}

/* Reads an input's JSON data, which must be one flat list, or be nested as its shape declares. */
static enum status read_data(struct request *request, struct json_cursor *data,
                             struct array_view *input, struct error *err)
{
    struct shape declared = input->shape, *found = &input->shape;

    TRY(read_numbers(data, request, input, false, err));
    TRY(cursor_end(data, "the end of data", err));
    if (found->rank == 1 ? found->lengths[0] != shape_values(&declared)
                         : !same_shape(*found, declared))
        return fail(err, ERR_INVALID, "%s has shape [%s], but its data has [%s]", input->name,
                    shape_text(&declared).text, shape_text(found).text);
    input->shape = declared;
    return OK;
}

/* Points an input to the next size bytes of the body's binary data. The size must fit its shape. */
static enum status take_bytes(struct inference_body *reading, json_int_t size,
                              struct array_view *input, struct error *err)
{
    size_t left = (size_t)(reading->end - reading->binary), width = dtypes[input->dtype].bytes;

    if (size < 0 || (size_t)size % width || (size_t)size / width != shape_values(&input->shape))
        return fail(err, ERR_INVALID, "%s has %lld bytes, which is not the size of %s [%s]",
                    input->name, size, datatype_names[input->dtype],
                    shape_text(&input->shape).text);
    if ((size_t)size > left)
        return fail(err, ERR_INVALID,
                    "%s has %lld bytes, but the body has only %zu more; check %s (" BINARY_HINT ")",
                    input->name, size, left, JSON_LENGTH_HEADER);
    input->data = reading->binary;
    reading->binary += size;
    return OK;
}

/* Makes an entry of "inputs" the request's input of that name, with its JSON or binary data. */
static enum status take_entry(struct inference_body *reading, struct input_entry *entry,
                              struct error *err)
{
    const char *name = text_of(entry->members, "name");
    const json_t *size = parameter_of(entry->members, "binary_data_size");
    struct array_view *input;

    if (!name)
        return fail(err, ERR_INVALID, "an input has no name");
    TRY(request_input(reading->request, name, &input, err));
    TRY(read_datatype(text_of(entry->members, "datatype"), input, err));
    TRY(read_shape(json_object_get(entry->members, "shape"), input, err));
    if (entry->data.at && !size)
        return read_data(reading->request, &entry->data, input, err);
    if (!entry->data.at && json_is_integer(size))
        return take_bytes(reading, json_integer_value(size), input, err);
    return fail(err, ERR_INVALID,
                "%s needs either data or a binary_data_size; shared memory is not supported", name);
}

/* Reads the entry of "inputs" that is at the cursor, and makes it one of the request's inputs. */
static enum status read_input(struct inference_body *reading, struct json_cursor *cursor,
                              struct error *err)
{
    struct input_entry entry = {.members = json_object()};
    enum status status = cursor_object(cursor, read_entry_member, &entry, err);

    if (status == OK)
        status = take_entry(reading, &entry, err);
    json_decref(entry.members);
    return status;
}

/* Reads one member of the body's object. "inputs" goes into the request's inputs, and "id",
 * "parameters" and "outputs" into its notes. Other members are skipped. */
static enum status read_member(void *context, const char *key, struct json_cursor *cursor,
                               struct error *err)
{
    struct inference_body *reading = context;

    if (strcmp(key, "inputs") != 0)
        return keep_member(reading->request->notes, "id parameters outputs", key, cursor, err);
    if (!cursor_take(cursor, "["))
        return cursor_expected(cursor, "a list of inputs", err);
    do {
        TRY(read_input(reading, cursor, err));
    } while (cursor_take(cursor, ","));
    return cursor_take(cursor, "]") ? OK : cursor_expected(cursor, "a comma or a ]", err);
}

/* Checks the "parameters" of a request or an output. The parameter named flag must be a boolean if
 * it is there. It refuses shared memory and classification, and also top_k, which belongs in the
 * inputs. */
static enum status check_parameters(const json_t *owner, const char *flag, struct error *err)
{
    const json_t *parameters = json_object_get(owner, "parameters");
    const json_t *value = parameter_of(owner, flag);

    if (parameters && !json_is_null(parameters) && !json_is_object(parameters))
        return fail(err, ERR_INVALID, "parameters must be an object");
    if (value && !json_is_boolean(value))
        return fail(err, ERR_INVALID, "%s must be true or false", flag);
    if (parameter_of(owner, "shared_memory_region") || parameter_of(owner, "classification"))
        return fail(err, ERR_INVALID, "shared memory and classification are not supported");
    if (parameter_of(owner, "top_k"))
        return fail(err, ERR_INVALID, "top_k is an input of one INT32, not a parameter");
    return OK;
}

/* Checks the outputs that the client asks for: "outputs", "experts" or "weights", each at most
 * once. Sets the request's operation, which is MOED_ROUTE if only the routing is asked for, so that
 * no expert runs. */
static enum status check_outputs(struct request *request, struct error *err)
{
    const json_t *asked = json_object_get(request->notes, "outputs");

    if (asked && !json_is_array(asked))
        return fail(err, ERR_INVALID, "outputs must be a list");
    request->operation = json_array_size(asked) > 0 ? MOED_ROUTE : MOED_FORWARD;
    for (size_t i = 0; i < json_array_size(asked); i++) {
        const char *name = text_of(json_array_get(asked, i), "name");
        if (!name || !is_among(name, "outputs experts weights"))
            return fail(err, ERR_INVALID, "outputs[%zu] must be named outputs, experts or weights",
                        i);
        for (size_t j = 0; j < i; j++)
            if (strcmp(name, text_of(json_array_get(asked, j), "name")) == 0)
                return fail(err, ERR_INVALID, "%s is asked for twice", name);
        TRY(check_parameters(json_array_get(asked, i), "binary_data", err));
        if (strcmp(name, "outputs") == 0)
            request->operation = MOED_FORWARD;
    }
    return OK;
}

/* Reads the body's JSON into the request's inputs and notes, checks them, and sets the request's
 * operation. The inputs must include tokens, and must use up all the binary data that follows. */
static enum status read_json(struct inference_body *reading, struct json_cursor cursor,
                             struct error *err)
{
    const json_t *notes = reading->request->notes;

    TRY(cursor_object(&cursor, read_member, reading, err));
    TRY(cursor_end(&cursor, "the end of the JSON", err));
    if (!reading->request->inputs[INPUT_TOKENS].data)
        return fail(
            err, ERR_INVALID,
            "tokens is missing from inputs; send {\"inputs\": [{\"name\": \"tokens\", ...}]}");
    if (reading->binary < reading->end)
        return fail(err, ERR_INVALID, "the body's last %td bytes belong to no input",
                    reading->end - reading->binary);
    if (json_object_get(notes, "id") && !text_of(notes, "id"))
        return fail(err, ERR_INVALID, "id must be a string");
    TRY(check_parameters(notes, "binary_data_output", err));
    return check_outputs(reading->request, err);
}

/* Reads a body with no JSON at all, which is the tokens in FP32. Its reply is binary too. */
static enum status read_raw(struct inference_body *reading, struct error *err)
{
    struct request *request = reading->request;
    size_t size = (size_t)(reading->end - reading->binary), width = request->layer->d_model;
    struct array_view *tokens;

    if (json_object_set_new(request->notes, "parameters",
                            json_pack("{sb}", "binary_data_output", true)) != 0)
        return out_of_memory(err);
    TRY(request_input(request, "tokens", &tokens, err));
    tokens->dtype = DTYPE_F32;
    tokens->shape = (struct shape){2, {size / sizeof(float) / width, width}};
    return take_bytes(reading, (json_int_t)size, tokens, err);
}

/* Reads an infer request's body into the request: the JSON, and then the binary tensors. Without a
 * length from JSON_LENGTH_HEADER the whole body is JSON, and with a length of 0 it is raw FP32
 * tokens. An empty body is refused. The route has put that length into request->notes, and checked
 * it against the body's size. */
static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    const json_t *stated = json_object_get(request->notes, JSON_LENGTH_HEADER);
    size_t json_size = stated ? (size_t)json_integer_value(stated) : size;
    struct inference_body reading = {request, body + json_size, body + size};

    if (size == 0)
        return fail(err, ERR_INVALID, "the body is empty; send {\"inputs\": [...]}");
    request->notes = request->notes ? request->notes : json_object();
    if (!request->notes)
        return out_of_memory(err);
    if (json_size == 0)
        return read_raw(&reading, err);
    return read_json(&reading, cursor_over(body, json_size), err);
}

const struct body_format inference_format = {.decode = decode};
