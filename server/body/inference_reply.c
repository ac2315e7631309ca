/* inference_reply.c - writes the reply to an infer request. */
#include <stdio.h>
#include <string.h>

#include "server/body/inference.h"
#include "wire/json_write.h"

enum { MAX_FRAME_BYTES = 2048 }; /* room for a reply's JSON, without the id and the data */

/* The results that were asked for, in the order asked. */
struct outputs {
    size_t count;
    struct output {
        const struct named_array *result;
        bool binary;
    } list[COUNT_OF(((struct request *)0)->results)];
};

/* The request's result of that name, which must exist. */
static const struct named_array *result_named(const struct request *request, const char *name)
{
    const struct named_array *result = request->results;

    while (strcmp(result->name, name) != 0)
        result++;
    return result;
}

/* Lists the results that the request names, or all if it names none, and whether each is wanted in
 * binary. */
static struct outputs choose_outputs(const struct request *request)
{
    const json_t *asked = json_object_get(request->notes, "outputs");
    const json_t *usual = parameter_of(request->notes, "binary_data_output");
    size_t named = json_array_size(asked);
    struct outputs outputs = {.count = named ? named : request->result_count};

    for (size_t i = 0; i < outputs.count; i++) {
        const json_t *entry = json_array_get(asked, i), *own = parameter_of(entry, "binary_data");
        outputs.list[i] = (struct output){
            entry ? result_named(request, text_of(entry, "name")) : &request->results[i],
            json_is_true(own ? own : usual),
        };
    }
    return outputs;
}

/* A result as it is sent in JSON: one flat list, and with 16-bit floats as FP32, because the
 * protocol allows them only in binary. */
static struct named_array as_json_data(const struct named_array *result)
{
    enum dtype dtype = dtype_is_float(result->dtype) ? DTYPE_F32 : result->dtype;

    return (struct named_array){
        result->name, result->values, dtype, {1, {shape_values(&result->shape)}}};
}

size_t inference_reply_bytes(const struct request *request)
{
    struct outputs outputs = choose_outputs(request);
    size_t bytes = MAX_FRAME_BYTES + MAX_MEMBER_BYTES;

    for (const struct output *o = outputs.list; o < outputs.list + outputs.count; o++) {
        struct named_array data = as_json_data(o->result);
        bytes += o->binary ? array_bytes(o->result) : printed_bytes(&data);
    }
    return bytes;
}

/* Prints one entry of "outputs", with its data unless that is binary. Returns the end of the
 * text. */
static char *print_output(char *out, struct output output, struct workers *workers)
{
    const struct named_array *result = output.result;
    struct named_array data = as_json_data(result);

    out += sprintf(out, "{\"name\":\"%s\",\"datatype\":\"%s\",\"shape\":[%s],", result->name,
                   datatype_names[output.binary ? result->dtype : data.dtype],
                   shape_text(&result->shape).text);
    if (output.binary)
        out += sprintf(out, "\"parameters\":{\"binary_data_size\":%zu}", array_bytes(result));
    else
        out = print_numbers(stpcpy(out, "\"data\":"), &data, workers);
    return stpcpy(out, "}");
}

/* Prints the JSON that begins the reply: the model's name and version, the request's id if it had
 * one, and the outputs. Returns the end of the text. */
static char *print_json(char *out, const struct request *request, const struct outputs *outputs)
{
    const json_t *id = json_object_get(request->notes, "id");

    out += sprintf(out, "{\"model_name\":\"layer-%u\",\"model_version\":\"" MODEL_VERSION "\",",
                   request->layer->index);
    if (id) {
        out = stpcpy(out, "\"id\":");
        /* It was read within this limit. */
        out += json_dumpb(id, out, MAX_MEMBER_BYTES, JSON_ENCODE_ANY);
        *out++ = ',';
    }
    for (size_t i = 0; i < outputs->count; i++)
        out = print_output(stpcpy(out, i ? "," : "\"outputs\":["), outputs->list[i],
                           request->workers);
    return stpcpy(out, "]}");
}

enum status inference_encode(const struct request *request, struct reply *reply, struct error *err)
{
    struct outputs outputs = choose_outputs(request);
    char *start = reply->buffer.bytes, *json_end = print_json(start, request, &outputs);
    char *out = json_end;
    bool any_binary = false;

    for (const struct output *o = outputs.list; o < outputs.list + outputs.count; o++) {
        if (!o->binary)
            continue;
        TRY(array_write(o->result, out, request->workers, err));
        out += array_bytes(o->result);
        any_binary = true;
    }
    if (any_binary) {
        reply->type = "application/octet-stream";
        reply_header(reply, JSON_LENGTH_HEADER, "%td", json_end - start);
    }
    reply->size = (size_t)(out - start);
    return OK;
}
