#include "llama/buffer.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/pages.h"
#include "llama/block_weights.h"
#include "llama/settings.h"

static struct weight *weights;
static pthread_mutex_t weights_lock = PTHREAD_MUTEX_INITIALIZER;

void weights_visit(bool (*visit)(void *context, const struct weight *weight), void *context)
{
    pthread_mutex_lock(&weights_lock);
    for (const struct weight *weight = weights; weight && visit(context, weight);)
        weight = weight->next;
    pthread_mutex_unlock(&weights_lock);
}

/* Sets the weight's role from the tensor's name, and fingerprints each projection in the tensor. A
 * tensor that holds both gate and up has the gate's rows first, in each expert's matrix. */
static void take_fingerprints(struct weight *weight, struct moed_tensor source, size_t matrix_bytes)
{
    weight->role = expert_role_of(source.name);
    source.stride = matrix_bytes;
    source.rows /= weight->role.count;
    for (unsigned i = 0; i < weight->role.count; i++) {
        weight->fingerprints[weight->role.first + i] = moed_fingerprint(&source);
        source.data = (const char *)source.data + matrix_bytes / weight->role.count;
    }
}

/* Takes over a tensor whose bytes are at data: packs them into the tensor's memory, or only
 * fingerprints them if the daemon has them. The new weight goes into tensor->extra and the list of
 * all weights, and is noted as loaded. Returns false if the tensor is to keep its bytes, as when
 * packing fails, which is reported on stderr. */
static bool take_weight(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data)
{
    const struct moed_tensor source = as_moed_tensor(tensor, data);
    const struct moed_packing packing = {.isa = plugin_settings.isa,
                                         .memory = tensor->data,
                                         .no_numa = plugin_settings.no_numa,
                                         .gate_and_up = expert_role_of(source.name).count == 2};
    const enum tensor_destination destination = intake_destination(&source);
    struct weight *weight = destination == TO_GGML ? NULL : calloc(1, sizeof *weight);
    char error[MOED_ERROR_BYTES];

    if (!weight)
        return false;
    if (destination == TO_DAEMON) {
        take_fingerprints(weight, source, tensor->nb[2]);
    } else if (moed_pack(&source, &packing, &weight->matrices, error) != MOED_OK) {
        fprintf(stderr, "moed: leaving a tensor to ggml: %s\n", error);
        free(weight);
        return false;
    }
    intake_loaded(&source, weight->matrices);
    tensor->extra = weight;
    weight->buffer = buffer;
    weight->may_begin_block = strstr(tensor->name, "ffn_up") ||
                              (strstr(tensor->name, "ffn_gate") && !strstr(tensor->name, "_inp"));

    pthread_mutex_lock(&weights_lock);
    weight->next = weights;
    weights = weight;
    pthread_mutex_unlock(&weights_lock);
    return true;
}

/* Buffers ------------------------------------------------------------------------------------ */

/* The tensor's data. It aborts the program if the plugin has taken the tensor, because ggml's
 * interface gives a read or a write no way to fail. */
static char *bytes_of(const struct ggml_tensor *tensor)
{
    if (weight_of(tensor))
        GGML_ABORT("moed has taken %s, so its bytes cannot be read or changed. Run this without "
                   "the plugin, or with MOED_DENSE=0 if the tensor is not the experts'",
                   tensor->name);
    return tensor->data;
}

/* ggml's write to a tensor. A write of a whole tensor goes to take_weight; any other write, or one
 * that take_weight declines, is a plain copy. Aborts if the tensor is already taken. */
static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size)
{
    char *bytes = bytes_of(tensor);
    const bool whole = !tensor->view_src && size == ggml_nbytes(tensor);

    if (!whole || !take_weight(buffer, tensor, data))
        memcpy(bytes + offset, data, size);
}

/* ggml's read of a tensor's bytes. Aborts if the plugin has taken the tensor. */
static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                       size_t offset, size_t size)
{
    (void)buffer;
    memcpy(data, bytes_of(tensor) + offset, size);
}

/* The address of the buffer's memory. */
static void *get_base(ggml_backend_buffer_t buffer)
{
    return buffer->context;
}

/* Sets every byte of the buffer to value. */
static void clear(ggml_backend_buffer_t buffer, uint8_t value)
{
    memset(buffer->context, value, buffer->size);
}

/* Unlists and frees the buffer's weights, with their matrices and blocks, and unmaps its memory. If
 * the daemon had any of those weights, the next model may use the daemon. */
static void free_buffer(ggml_backend_buffer_t buffer)
{
    pthread_mutex_lock(&weights_lock);
    for (struct weight **link = &weights; *link;) {
        struct weight *weight = *link;
        if (weight->buffer != buffer) {
            link = &weight->next;
            continue;
        }
        *link = weight->next;
        if (!weight->matrices)
            intake_release_daemon();
        block_weights_destroy(weight->block);
        moed_matrices_destroy(weight->matrices);
        free(weight);
    }
    pthread_mutex_unlock(&weights_lock);
    pages_free(buffer->context, buffer->size);
}

/* The buffer type ---------------------------------------------------------------------------- */

/* Makes a buffer of reserved pages, which take memory only once they are written, or returns NULL.
 * ggml wants room even for the experts that a daemon has, but their pages are never touched. */
static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size)
{
    const struct ggml_backend_buffer_i interface = {
        .free_buffer = free_buffer,
        .get_base = get_base,
        .set_tensor = set_tensor,
        .get_tensor = get_tensor,
        .clear = clear,
    };
    void *pages = pages_reserve(size);

    return pages ? ggml_backend_buffer_init(type, interface, pages, size) : NULL;
}

/* The room that a tensor needs in the buffer: its size in ggml, or its packed size if the plugin
 * may take it and that is larger. */
static size_t get_alloc_size(ggml_backend_buffer_type_t type, const struct ggml_tensor *tensor)
{
    const struct moed_tensor shape = as_moed_tensor(tensor, NULL);

    (void)type;
    if (intake_destination(&shape) == TO_GGML)
        return ggml_nbytes(tensor);
    return max_size(ggml_nbytes(tensor), moed_packed_bytes(&shape, plugin_settings.isa));
}

static size_t get_alignment(ggml_backend_buffer_type_t type)
{
    (void)type;
    return CACHE_LINE;
}

static const char *get_name(ggml_backend_buffer_type_t type)
{
    (void)type;
    return "MOED";
}

struct ggml_backend_buffer_type weights_buffer_type = {
    .iface = {.get_name = get_name,
              .alloc_buffer = alloc_buffer,
              .get_alignment = get_alignment,
              .get_alloc_size = get_alloc_size},
};
