/* npy.c - the tokens alone in, and the outputs alone out, as NumPy saves an array. */
#include "wire/npy.h"

#include "server/body/body.h"

static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    struct array_view *tokens;

    TRY(request_input(request, "tokens", &tokens, err));
    return npy_parse(body, size, BINARY_HINT, tokens, err);
}

const struct body_format npy_format = {.magic = NPY_MAGIC, .decode = decode, .writer = &npy_writer};
