#include "server/service.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum status service_check_ready(const struct service *service, struct error *err)
{
    if (service->draining)
        return fail(err, ERR_BUSY, "the server is shutting down");
    if (!service->loaded)
        return fail(err, ERR_BUSY, "the weights are still loading (%zu%%); try again",
                    service->loaded_bytes * 100 / service->model->bytes);
    return OK;
}

/* Appends the indexes as --layers takes them. */
static void list_layers(const struct model *model, struct error *err)
{
    const struct layer *layers = model->layers;

    for (size_t first = 0, last; first < model->layer_count; first = last + 1) {
        last = first;
        while (last + 1 < model->layer_count && layers[last + 1].index == layers[last].index + 1)
            last++;
        error_set(err, "%s%c%u", err->message, first ? ',' : ' ', layers[first].index);
        if (last > first)
            error_set(err, "%s-%u", err->message, layers[last].index);
    }
}

enum status service_find_layer(const struct service *service, const char *digits,
                               const struct layer **layer, struct error *err)
{
    size_t length = strcspn(digits, "/");
    unsigned long index = strtoul(digits, NULL, 10);
    bool is_number = strspn(digits, "0123456789") == length && index <= UINT_MAX;

    *layer = is_number ? model_layer(service->model, (unsigned)index) : NULL;
    if (*layer)
        return OK;
    error_set(err, "there is no layer %.*s here; the layers loaded are", (int)min_size(length, 40),
              digits);
    list_layers(service->model, err);
    return ERR_NOT_FOUND;
}
