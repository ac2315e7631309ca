#include "server/http/etag.h"

#include <string.h>

#include "base/text.h"

struct etag etag_of(const struct moed_layer_info *layer)
{
    struct etag etag;

    snprintf(etag.text, sizeof etag.text, "\"%s\"", layer->etag);
    return etag;
}

/* The length of the first tag in an If-Match list. A comma or a space ends it, except in quotes. */
static size_t member_length(const char *list)
{
    size_t length = 0;

    for (bool quoted = false; list[length] && (quoted || !strchr(", \t", list[length])); length++)
        quoted ^= list[length] == '"';
    return length;
}

/* Whether a list such as `"a", W/"b"` has the tag, or a star. If-Match compares strongly, so a weak
 * tag, which is one that begins with W/, never matches. */
static bool list_matches(const char *list, const char *tag)
{
    for (size_t length; *(list += strspn(list, ", \t")); list += length) {
        length = member_length(list);
        if ((length == 1 && *list == '*') || (length == strlen(tag) && starts_with(list, tag)))
            return true;
    }
    return false;
}

enum status etag_check_if_match(const struct call *call, struct error *err)
{
    const char *first = call_header(call, "If-Match"), *list;

    if (!first)
        return OK;

    struct etag etag = etag_of(call->layer);
    for (size_t i = 0; (list = call_nth_header(call, "If-Match", i)); i++)
        if (list_matches(list, etag.text))
            return OK;

    bool misspelled = !strchr(first, '"') || strstr(first, call->layer->etag);
    return fail(err, ERR_INVALID, "layer %u has the ETag %s, but If-Match is %.200s; %s",
                call->layer->index, etag.text, *first ? first : "empty",
                misspelled ? "send a tag with its quotes, and without W/"
                           : "this server has other weights, routing or activation");
}
