/* plugin.c - the entry points of libggml-moed.so, and the tables through which ggml calls it.
 *
 * llama.cpp offers each weight to a device of the type ACCEL first, and puts those that it supports
 * into that device's buffer type. A backend's activations normally go there too, and ggml then
 * copies them at every change of backend. So the backend names a twin of the device, whose buffer
 * type is the CPU's: moed and ggml read and write the same activations.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "llama/buffer.h"
#include "llama/claims.h"
#include "llama/compatibility.h"
#include "llama/pattern.h"
#include "llama/runner.h"
#include "llama/settings.h"

static const char plugin_name[] = "MOED", plugin_description[] = "moed's CPU experts";
static struct ggml_backend_device weights_device, activations_device;

/* With a wrong setting, the plugin takes nothing and lets no model start. Stepping aside instead
 * would quietly run a model here whose experts were meant for MOED_URL. */
static bool settings_are_valid;

/* Makes err's message printable, and prints it on stderr after "moed: " and prefix. llama.cpp's
 * tools hide ggml's log by default. */
static void complain(const char *prefix, struct error *err)
{
    make_printable(err->message);
    fprintf(stderr, "moed: %s%s\n", prefix, err->message);
}

/* The backend -------------------------------------------------------------------------------- */

static const char *backend_name(ggml_backend_t backend)
{
    (void)backend;
    return plugin_name;
}

/* Frees the backend and its runner. */
static void backend_free(ggml_backend_t backend)
{
    runner_destroy(backend->context);
    free(backend);
}

/* Computes a graph with the backend's runner, and prints the reason on stderr if that fails. */
static enum ggml_status backend_compute(ggml_backend_t backend, struct ggml_cgraph *graph)
{
    struct error err;

    if (runner_compute(backend->context, graph, &err) == OK)
        return GGML_STATUS_SUCCESS;
    complain("", &err);
    return GGML_STATUS_FAILED;
}

static void backend_set_threads(ggml_backend_t backend, int threads)
{
    runner_set_threads(backend->context, threads);
}

/* The device --------------------------------------------------------------------------------- */

/* Reports what the plugin took of the model, and makes a backend with a new runner. Returns NULL if
 * the settings are invalid or the runner cannot start. llama.cpp makes a backend for each context,
 * once its model has been loaded. */
static ggml_backend_t device_init_backend(ggml_backend_dev_t device, const char *params)
{
    static ggml_guid guid = "moed for ggml";
    struct runner *runner;
    struct error err;

    (void)device, (void)params;
    if (!settings_are_valid)
        return NULL;
    intake_report();
    if (runner_create(&runner, &err) != OK) {
        complain("", &err);
        return NULL;
    }
    struct ggml_backend *backend = malloc(sizeof *backend);
    if (!backend) {
        runner_destroy(runner);
        return NULL;
    }
    *backend = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = backend_name, .free = backend_free, .graph_compute = backend_compute},
        .device = &activations_device,
        .context = runner,
    };
    return backend;
}

/* The weight that a node offers to the plugin, or NULL for a node of a real graph. To offer a
 * weight, llama.cpp puts it into an empty buffer and asks about a made-up node. */
static const struct ggml_tensor *offered_weight(const struct ggml_tensor *node)
{
    for (int i = 0; i < GGML_MAX_SRC && node->src[i]; i++) {
        ggml_backend_buffer_t buffer = node->src[i]->buffer;
        if (buffer && buffer->buft == &weights_buffer_type && buffer->size == 0 &&
            buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY)
            return node->src[i];
    }
    return NULL;
}

/* Answers two questions of llama.cpp's. For a node of a real graph, it is claims_node. For a node
 * that offers a weight, it is whether to take the weight: the settings must be valid, the node must
 * be a product, and intake_accept, which records the offer, must agree. */
static bool device_supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node)
{
    const struct ggml_tensor *weight = offered_weight(node);

    (void)device;
    if (!weight)
        return claims_node(node);
    const struct moed_tensor shape = as_moed_tensor(weight, NULL);
    return settings_are_valid && is_product(node) && intake_accept(&shape);
}

/* The plugin can use its own buffers, and any in host memory. */
static bool device_supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type)
{
    (void)device;
    return type == &weights_buffer_type || ggml_backend_buft_is_host(type);
}

/* The plugin's buffer type for the weights' device, and the CPU's for its twin. */
static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device)
{
    return device == &weights_device ? &weights_buffer_type : ggml_backend_cpu_buffer_type();
}

static const char *device_name(ggml_backend_dev_t device)
{
    (void)device;
    return plugin_name;
}

static const char *device_description(ggml_backend_dev_t device)
{
    (void)device;
    return plugin_description;
}

/* Reports 0 bytes, free and in all, because the memory is the CPU's. */
static void device_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes)
{
    (void)device;
    *free_bytes = *total_bytes = 0;
}

/* Always ACCEL, the type to which llama.cpp offers each weight first. */
static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device)
{
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

/* Gives the plugin's name, description and type, with no memory and no capabilities. */
static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties)
{
    *properties = (struct ggml_backend_dev_props){
        .name = plugin_name, .description = plugin_description, .type = device_type(device)};
}

/* The registry ------------------------------------------------------------------------------- */

static const char *registry_name(ggml_backend_reg_t registry)
{
    (void)registry;
    return plugin_name;
}

/* Always 1: the twin device for activations is not listed. */
static size_t registry_device_count(ggml_backend_reg_t registry)
{
    (void)registry;
    return 1;
}

/* The weights' device, whatever the index. */
static ggml_backend_dev_t registry_device(ggml_backend_reg_t registry, size_t index)
{
    (void)registry, (void)index;
    return &weights_device;
}

/* Looks up an optional function by its name in ggml. The plugin has only
 * ggml_backend_set_n_threads, and returns NULL for any other. */
static void *registry_function(ggml_backend_reg_t registry, const char *name)
{
    (void)registry;
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)backend_set_threads : NULL;
}

static struct ggml_backend_reg plugin_registry = {
    .api_version = GGML_BACKEND_API_VERSION,
    .iface = {.get_name = registry_name,
              .get_device_count = registry_device_count,
              .get_device = registry_device,
              .get_proc_address = registry_function},
};

/* Entry points ------------------------------------------------------------------------------- */

/* Returns 1 if the running ggml is the one that the plugin was built for. Otherwise it says why not
 * on stderr, and returns 0. ggml calls this first, and goes on without the plugin after a 0. */
int ggml_backend_score(void);

/* Reads the plugin's settings, sets up both devices, and returns the registry. A wrong setting is
 * reported on stderr, and the registry is still returned: see settings_are_valid. */
ggml_backend_reg_t ggml_backend_init(void);

int ggml_backend_score(void)
{
    struct error err;

    if (check_host_ggml(&err) == OK)
        return 1;
    complain("not in use: ", &err);
    return 0;
}

ggml_backend_reg_t ggml_backend_init(void)
{
    struct error err;

    settings_are_valid = plugin_settings_read(&err) == OK;
    if (!settings_are_valid)
        complain("", &err);
    weights_device = activations_device = (struct ggml_backend_device){
        .iface = {.get_name = device_name,
                  .get_description = device_description,
                  .get_memory = device_memory,
                  .get_type = device_type,
                  .get_props = device_properties,
                  .init_backend = device_init_backend,
                  .get_buffer_type = device_buffer_type,
                  .supports_op = device_supports_op,
                  .supports_buft = device_supports_buffer_type},
        .reg = &plugin_registry,
    };
    weights_buffer_type.device = &weights_device;
    return &plugin_registry;
}
