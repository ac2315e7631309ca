/* npy.c - the tokens alone in, and the outputs alone out, as NumPy saves an array. */
#include "wire/npy.h"

#include "server/body/body.h"

/* Makes a .npy body the request's tokens, without copying them. It refuses a call to /experts,
 * which needs a second array. */
static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    struct array_view *tokens;

    if (is_experts_call(request))
        return fail(err, ERR_INVALID,
                    "a .npy body holds only the tokens, and this call needs experts too; send JSON "
                    "or safetensors, with Accept: " NPY_TYPE " for a .npy reply");
    TRY(request_input(request, "tokens", &tokens, err));
    return npy_parse(body, size, BINARY_HINT, tokens, err);
}

const struct body_format npy_format = {.magic = NPY_MAGIC, .decode = decode, .writer = &npy_writer};
