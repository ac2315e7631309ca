#include "server/http/service.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

enum status service_check_ready(const struct service *service, struct error *err)
{
    if (service->draining)
        return fail(err, ERR_BUSY, "the server is shutting down");
    if (!service->loaded)
        return fail(err, ERR_BUSY, "the weights are still loading (%zu%%); try again",
                    service->loaded_bytes * 100 / service->model->weight_bytes);
    return OK;
}

/* The indexes of the model's layers as text, in ranges such as "0-3,7". */
static struct ranges loaded_layers(const struct moed_model_info *model)
{
    unsigned indexes[MOED_MAX_LAYERS];

    for (size_t i = 0; i < model->layer_count; i++)
        indexes[i] = model->layers[i].index;
    return layer_ranges(indexes, model->layer_count);
}

enum status service_find_layer(const struct service *service, const char *digits,
                               const struct moed_layer_info **layer, struct error *err)
{
    size_t length = strcspn(digits, "/");
    unsigned long index = strtoul(digits, NULL, 10);
    bool is_number = strspn(digits, "0123456789") == length && index <= UINT_MAX;

    *layer = is_number ? moed_find_layer(service->engine, (unsigned)index) : NULL;
    if (*layer)
        return OK;
    return fail(err, ERR_NOT_FOUND, "there is no layer %.*s here; the layers loaded are %s",
                (int)min_size(length, 40), digits, loaded_layers(service->model).text);
}
