#include "llama/compatibility.h"

#include <string.h>

#include "ggml-backend-impl.h"

/* Whether the running ggml lays out its private structures as this build does. Each check hands
 * ggml one of its structures, laid out as this build knows them, and asks for a member that follows
 * the table of functions. The second element is room for a longer table. */
static bool structures_match(void)
{
    static struct ggml_backend_reg reg;
    static struct ggml_backend_device device[2] = {{.reg = &reg}};
    static struct ggml_backend_buffer_type type[2] = {{.device = device}};
    static struct ggml_backend_buffer buffer[2] = {{.buft = type}};
    static struct ggml_backend backend[2] = {{.device = device}};
    static struct ggml_tensor tensor;

    return ggml_backend_dev_backend_reg(device) == &reg &&
           ggml_backend_buft_get_device(type) == device &&
           ggml_backend_buffer_get_type(buffer) == type &&
           ggml_backend_get_device(backend) == device && ggml_get_name(&tensor) == tensor.name;
}

#define SAME_OP(name)  (strcmp(ggml_op_name(GGML_OP_##name), #name) == 0)
#define SAME_GLU(name) (strcmp(ggml_glu_op_name(GGML_GLU_OP_##name), #name) == 0)

/* Whether the running ggml numbers its operations as this build does. A new operation moves the
 * numbers of all that follow it, so a few checks cover them all. */
static bool operations_match(void)
{
    return SAME_OP(MUL) && SAME_OP(MUL_MAT_ID) && SAME_OP(GET_ROWS) && SAME_OP(UNARY) &&
           SAME_OP(GLU) && SAME_GLU(SWIGLU_OAI) && SAME_GLU(SWIGLU_CLAMP) &&
           strcmp(ggml_unary_op_name(GGML_UNARY_OP_SILU), "SILU") == 0;
}

enum status check_host_ggml(struct error *err)
{
    const bool same_version = strcmp(ggml_version(), BUILT_FOR_GGML) == 0;

    if (same_version && structures_match() && operations_match())
        return OK;
    return fail(err, ERR_USAGE,
                "the plugin was built for ggml " BUILT_FOR_GGML ", and this llama.cpp has %s%s. "
                "Build it for this one, with make llama-plugin LLAMA_CPP=ITS_SOURCE",
                same_version ? "another revision of " : "", ggml_version());
}
