/* moed.h - the moed engine: the feed-forward layers of mixture-of-experts models, on CPUs.
 *
 *     moed_open -> moed_describe -> moed_load --.
 *                                                +-> moed_run        with a workspace,
 *     moed_pack -> moed_layer_create -----------'                    which holds the scratch
 *               '----------------------------------> moed_multiply   memory of a team of threads
 *
 * A function that can fail returns MOED_OK or another enum moed_status. On failure it writes a line
 * for the user into `error`, which has room for MOED_ERROR_BYTES. The library never prints or
 * exits. Outside its handles it keeps only the machine's topology. Its threads are OpenMP's.
 *
 * Any number of threads may use a loaded model, a layer or packed matrices at once. A workspace
 * serves one call at a time. Every function that ends in _close or _destroy ignores NULL.
 *
 * For one build, instruction set and weight format, a token's result is the same to the bit,
 * whatever else is in its batch and however many threads run.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum moed_status {
    MOED_OK,
    MOED_ERR_USAGE,     /* an option or an argument is wrong */
    MOED_ERR_INVALID,   /* a checkpoint or a tensor is damaged, or is not understood */
    MOED_ERR_SYSTEM,    /* a system call failed */
    MOED_ERR_MEMORY,    /* there is not enough memory */
    MOED_ERR_NOT_FOUND, /* a file or a layer is not there */
    MOED_ERR_TOO_LARGE, /* one of the limits below is passed */
    MOED_ERR_OVERFLOW,  /* a token, or its result, is not finite */
    MOED_ERR_CANCELLED, /* the progress callback ended a load */
};

enum {
    MOED_ERROR_BYTES = 1024,
    MOED_MAX_LAYERS = 1024,
    MOED_MAX_EXPERTS = 4096,  /* in one layer */
    MOED_MAX_WIDTH = 1 << 20, /* the rows, or the columns, of a matrix */
    MOED_MAX_THREADS = 4096,
    MOED_MAX_BATCH_TOKENS = 1 << 16,
    MOED_INTERLUDE_TOKENS = 64, /* see moed_workspace_set_interlude */
};

/* The library's version, such as "0.1.0". */
const char *moed_version(void);

/* The machine -------------------------------------------------------------------------------- */

/* What 0 threads means in every call: one for each core that the process may use, within its
 * cgroup's quota. A hybrid CPU's efficiency cores count only if they are over two thirds of all.
 * The process's affinity is read once, when the library first needs it. */
unsigned moed_default_threads(void);

/* The bytes of last-level cache that so many threads can use between them; 0 if it is not known. */
size_t moed_cache_bytes(unsigned threads);

/* Pins the calling thread, and the OpenMP threads that it leads, for calls with so many threads.
 * A team that takes over three quarters of the cores gets a core for each thread. A smaller one is
 * only spread over the caches or NUMA nodes, so that it can share the machine with other processes.
 * If OMP_PROC_BIND or OMP_PLACES is set, that decides instead. No other call pins a thread. */
void moed_pin_threads(unsigned threads);

/* Lets the calling thread run on all the process's CPUs. A new thread inherits its creator's pin,
 * and OMP_PROC_BIND pins the main thread from the start, so call this before creating threads. */
void moed_unpin_thread(void);

/* Where weights lie. If the threads that load them span several NUMA nodes, each node gets a share
 * of every matrix's rows, in proportion to its threads. So load with as many threads as will run.
 * There is one copy of the weights, and no result changes. A memory policy, such as numactl's
 * --membind or --interleave, is followed instead. */
struct moed_numa {
    unsigned nodes; /* that share the weights, or 1 if they are not shared */
    int refusal;    /* 0, or the errno with which the kernel refused to put shares on their nodes */
};

/* Activations -------------------------------------------------------------------------------- */

enum moed_function {
    MOED_SWISH, /* t * sigmoid(beta * t); SiLU has beta 1 */
    MOED_GELU,
    MOED_GELU_TANH,
    MOED_RELU,
    MOED_RELU_SQUARED,
    MOED_SIGMOID,
    MOED_IDENTITY,
};

enum { MOED_FUNCTION_COUNT = MOED_IDENTITY + 1 };

/* An expert computes down(hidden), where
 *
 *     hidden = function(gate(x)) * (up(x) + up_offset)    if it has a gate matrix
 *     hidden = function(up(x))                            if it has none
 */
struct moed_activation {
    enum moed_function function;
    float beta;  /* only MOED_SWISH reads it */
    float limit; /* unless 0, gate(x) is first capped at limit, and up(x) is kept within +-limit */
    float up_offset;

    /* The limit caps function(gate(x)) instead of gate(x). */
    bool limits_after;

    /* Only for MOED_SWISH with a gate and no limit; 0 means none. A soft cap c turns t into c *
     * tanh(t / c). The gate's applies to the factor t of t * sigmoid(beta * t), and not inside the
     * sigmoid. */
    float gate_soft_cap, up_soft_cap;
};

/* The manual's name for a block with this function, such as "swiglu"; NULL if there is none. */
const char *moed_activation_name(enum moed_function function, bool gated);

/* Models from files -------------------------------------------------------------------------- */

struct moed_model;
struct moed_layer;

/* The format in which a model's experts are kept in memory. Any but the first converts them. */
enum moed_weights {
    MOED_WEIGHTS_STORED,
    MOED_WEIGHTS_F32,
    MOED_WEIGHTS_BF16,
    MOED_WEIGHTS_Q8,
    MOED_WEIGHTS_Q4,
    MOED_WEIGHTS_BF16_PLAIN, /* without the lossless packing into 12 bits that bf16 usually gets */
    MOED_WEIGHTS_COUNT,
};

/* As the --weights option spells them. */
extern const char *const moed_weights_names[MOED_WEIGHTS_COUNT];

/* Every member may be left as zero. */
struct moed_options {
    /* A folder, a config or .gguf file, preset:NAME, or NULL for the demo. If there is no such
     * path, OWNER/NAME or OWNER/NAME:Q4_K_M is looked up in the Hugging Face cache. */
    const char *model;
    const char *layers;  /* such as "0-15,31"; by default all, or one if the weights are random */
    bool random_weights; /* draws seeded weights in the shapes that the config gives */
    enum moed_weights weights;
    const char *isa; /* the best instruction set to use, such as "avx2"; by default the CPU's */
    bool no_numa;    /* leaves it to the kernel which NUMA node holds a weight */
};

/* An expert's three matrices. */
enum moed_projection { MOED_GATE, MOED_UP, MOED_DOWN, MOED_PROJECTION_COUNT };

/* "gate", "up" and "down". */
extern const char *const moed_projection_names[MOED_PROJECTION_COUNT];

/* What moed_fingerprint gives for one projection's tensors in a GGUF; 0 for one that is absent.
 *
 *     NAME.weight   [experts][rows][cols]
 *     NAME.bias     [experts][1][rows]
 *     NAME.scale    [experts][1][1]
 *
 * A fused gate_up tensor counts as two, of half as many rows, whose stride is that of the whole:
 * the gate's data begins at its first row, and the up's at its middle row. Its bias is halved in
 * the same way, and its scale counts whole for both. */
struct moed_fingerprints {
    uint64_t matrix, bias, scale;
};

struct moed_layer_info {
    const struct moed_layer *handle;
    unsigned index;                     /* as the checkpoint numbers its layers */
    unsigned experts, top_k, max_top_k; /* top_k is the model's own, or 1 if it has none */
    size_t d_model, d_hidden;           /* the widths of a token, and of a routed expert */
    size_t shared_d_hidden;             /* 0 if no expert is shared */
    bool gated;                         /* whether the experts have a gate matrix */
    const char *format;                 /* of the routed experts, such as "bf16" or "q4_k+q6_k" */

    /* The width of a routed expert's inputs and outputs. It is d_model, unless the block projects
     * its tokens into a narrower, latent space for those experts. */
    size_t expert_d_model;

    /* What the router needs in a span besides x. */
    size_t vocab_size;   /* if not 0, token_ids, each below this; top_k must be the layer's own */
    bool needs_router_x; /* router_x */

    /* NULL, or why moed knows neither the layer's router nor its activation. MOED_FORWARD and
     * MOED_ROUTE then fail, and MOED_EXPERTS must be given an activation. */
    const char *experts_only;

    /* moed_load sets these three. They do not depend on moed_options.weights. */
    const char *etag;        /* hex digits that stand for all that decides the layer's results */
    const char *fingerprint; /* hex digits: a hash of the first 256 bytes of each matrix */
    struct moed_fingerprints projections[MOED_PROJECTION_COUNT];
};

struct moed_model_info {
    const char *name, *model_type;
    size_t d_model;
    bool random_weights;
    size_t weight_bytes; /* the memory that the weights take once they are loaded */
    size_t open_files;   /* the file descriptors that the model holds until it is closed */

    const char *isa;
    const char *const *kernels; /* those that the experts use, such as "q8_0/avx2"; then NULL */

    const struct moed_layer_info *layers; /* the chosen ones, by ascending index; at least one */
    size_t layer_count;
    const unsigned *servable; /* the indexes of all the layers that could have been chosen */
    size_t servable_count;

    struct moed_numa numa; /* moed_load sets it */
};

/* Makes a model, for moed_close to free. It reads and checks the checkpoint's headers, but none of
 * its weights, so it is quick. options may be NULL. After a failure, *model is NULL. */
int moed_open(const struct moed_options *options, struct moed_model **model, char *error);
void moed_close(struct moed_model *model);

/* The description belongs to the model. */
const struct moed_model_info *moed_describe(const struct moed_model *model);

/* The layer with this index in the checkpoint, or NULL if it was not chosen. */
const struct moed_layer_info *moed_find_layer(const struct moed_model *model, unsigned index);

/* One way in which an open model could be served. */
struct moed_scenario {
    enum moed_weights weights;
    size_t first_layer, layer_count; /* consecutive entries of moed_model_info.layers */
    unsigned threads;                /* these two as for moed_workspace_create */
    size_t batch_tokens;
    bool has_interlude; /* see moed_workspace_set_interlude */
};

struct moed_memory {
    size_t weight_bytes;
    size_t scratch_bytes; /* of one workspace */
    size_t total_bytes;   /* both, and an allowance for bf16 weights that do not fit 12 bits */
};

/* Works out the memory that a scenario would take, without loading anything. */
int moed_estimate(const struct moed_model *model, const struct moed_scenario *scenario,
                  struct moed_memory *memory, char *error);

/* Hears how many of the weight_bytes are done, many times a second, on the thread that called
 * moed_load. Returning false ends the load with MOED_ERR_CANCELLED. */
typedef bool moed_progress(void *context, size_t bytes_done);

/* Reads, checks and packs the weights. 0 threads means moed_default_threads.
 * progress may be NULL. It refuses a second call, weights too large for the process's memory, and
 * files that have changed since moed_open. After a failure, the model can only be closed. */
int moed_load(struct moed_model *model, unsigned threads, moed_progress *progress, void *context,
              char *error);

/* Weights from memory ------------------------------------------------------------------------ */

/* Matrices of one shape, as a GGUF file holds them: [count][rows][cols], outputs by inputs. */
struct moed_tensor {
    const char *name; /* for messages; may be NULL */
    const char *type; /* GGUF's name for it, in either case, such as "F32", "BF16" or "Q4_K" */
    size_t count, rows, cols;
    const void *data;
    size_t stride; /* bytes from one matrix to the next; 0 if there is nothing between them */
};

/* Matrices that have been packed for the kernels, with their exact values. */
struct moed_matrices;

/* Every member may be left as zero. */
struct moed_packing {
    const char *isa;  /* as in moed_options */
    unsigned threads; /* as for moed_load */

    /* Where to put the packed weights: moed_packed_bytes, aligned to 64, which must outlast the
     * matrices. If it is NULL, the matrices own their memory. Pages that have been written before
     * stay on their NUMA nodes. */
    void *memory;

    bool no_numa; /* as in moed_options */

    /* Each matrix holds a gate's rows and then an up's, as moed_layer_create allows. Every NUMA
     * node then gets rows of both. It changes only speed. */
    bool gate_and_up;
};

/* The most memory that packing a tensor takes, or 0 if moed cannot pack its type or shape. The
 * tensor's data is not read. Of bf16, about a quarter of that memory is never touched. */
size_t moed_packed_bytes(const struct moed_tensor *tensor, const char *isa);

/* Checks a tensor, and packs a copy of its matrices for the kernels, with their exact values.
 * Nothing points into the tensor afterwards. packing may be NULL. */
int moed_pack(const struct moed_tensor *tensor, const struct moed_packing *packing,
              struct moed_matrices **matrices, char *error);

/* Where the matrices lie. */
struct moed_numa moed_matrices_numa(const struct moed_matrices *matrices);

/* Frees the matrices, but not any memory that the caller gave in moed_packing. */
void moed_matrices_destroy(struct moed_matrices *matrices);

/* The 64-bit FNV-1a hash of the first 256 bytes (or all, if fewer) of each matrix in turn, or 0 if
 * moed cannot read the tensor. It tells one model's weights from another's at little cost. */
uint64_t moed_fingerprint(const struct moed_tensor *tensor);

/* One projection of every expert. Expert e computes scales[e] * (matrices[e] x) + biases[e]. */
struct moed_linear {
    const struct moed_matrices *matrices;
    const float *biases; /* NULL, or [count][rows] */
    const float *scales; /* NULL, or [count] */
};

/* Makes a layer that has routed experts only. It borrows the matrices, and copies the rest.
 *
 * The gate's matrices are NULL if the experts have no gate. If they are the up's matrices, each
 * holds the gate's rows and then as many of the up's, a multiple of 32, and so does each bias. */
int moed_layer_create(const struct moed_linear projections[MOED_PROJECTION_COUNT],
                      struct moed_layer **layer, char *error);

/* Frees a layer from moed_layer_create, but not the matrices that it borrows. */
void moed_layer_destroy(struct moed_layer *layer);

/* Running ------------------------------------------------------------------------------------ */

struct moed_workspace;

/* 0 threads means moed_default_threads. A batch is one pass over the weights,
 * and has at most batch_tokens; 0 means 512.
 *
 * The workspace starts large enough for the model, so running that model's layers allocates
 * nothing. model may be NULL. The workspace grows when it meets a layer that needs more. */
int moed_workspace_create(const struct moed_model *model, unsigned threads, size_t batch_tokens,
                          struct moed_workspace **workspace, char *error);
void moed_workspace_destroy(struct moed_workspace *workspace);

/* Changes the number of threads for the calls that follow. 0 is as for moed_workspace_create. */
int moed_workspace_set_threads(struct moed_workspace *workspace, unsigned threads, char *error);

enum moed_operation {
    MOED_FORWARD, /* the whole block: routes the tokens, and sums the routed and shared experts */
    MOED_ROUTE,   /* chooses experts and weights, and runs no expert; y is not used */

    /* The given experts alone, with no router and no shared expert. If weights is NULL, nothing is
     * summed, and y is [tokens][top_k][d_model]. Here d_model means the layer's expert_d_model. */
    MOED_EXPERTS,

    /* One matrix of each given expert, without its scale or bias. x is [tokens][its inputs], y is
     * [tokens][top_k][its outputs], and weights is not used. */
    MOED_PROJECT,
};

/* Consecutive tokens from one caller, and what to do with them. */
struct moed_span {
    enum moed_operation operation;
    size_t tokens;
    unsigned top_k; /* the experts for each token; 0 means the model's own number */

    /* y may be x itself, if the two have one shape. If all the spans of a call fit one batch, y may
     * overlap x in any way. But for MOED_PROJECT the two may not overlap at all. */
    const float *x; /* [tokens][d_model] */
    float *y;       /* [tokens][d_model] */

    /* Each is [tokens][top_k]. MOED_FORWARD and MOED_ROUTE write them, heaviest first, unless
     * routed is set. Otherwise they are only read. */
    int32_t *experts;
    float *weights;
    bool routed; /* experts and weights are given, and take the router's place */

    /* These two are only for a span that uses the router, and either may be NULL. An excluded
     * expert is never chosen, and its logit counts as minus infinity in the others' weights. */
    const bool *excluded; /* [experts] */
    float *logits;        /* out: [tokens][experts], before any exclusion; 0 in a dense layer */

    const struct moed_activation *activation; /* NULL, or what replaces the routed experts' own */
    enum moed_projection projection;          /* for MOED_PROJECT */

    /* Read only by a router that needs them, as moed_layer_info tells. */
    const int32_t *token_ids; /* [tokens]: each token's number in the model's vocabulary */
    const float *router_x;    /* [tokens][d_model]: what the router reads in place of x */

    size_t overflow; /* out: the first token that, or whose result, is not finite; else tokens */
};

/* Runs spans of any length. Spans share batches, so that the weights are read once for them all.
 *
 * The spans are checked first, and nothing runs if one is wrong. With MOED_ERR_OVERFLOW, all of
 * them have run, and only the tokens that overflowed have wrong results. */
int moed_run(struct moed_workspace *workspace, const struct moed_layer *layer,
             struct moed_span *spans, size_t span_count, char *error);

/* The largest top_k that the router can fill for every token without the excluded experts, which
 * are as in moed_span. A router that keeps to a few groups may pick those with the fewest left.
 * With NULL, no expert is excluded. */
unsigned moed_max_top_k(const struct moed_layer *layer, const bool *excluded);

/* The span that holds some consecutive tokens of another, whose top_k is not 0. It points into the
 * same buffers. */
struct moed_span moed_slice(const struct moed_layer_info *layer, const struct moed_span *span,
                            size_t first_token, size_t tokens);

/* y[token][i] = matrices[choices[token][i]] x[token], for each i below top_k. */
struct moed_product {
    const struct moed_matrices *matrices;
    size_t tokens;
    unsigned top_k;         /* 0 means 1 */
    const int32_t *choices; /* [tokens][top_k]; may be NULL if there is only one matrix */
    const float *x;         /* [tokens][cols] */
    float *y;               /* [tokens][top_k][rows], which may not overlap x */
};

/* Checks a product's pointers and choices, grows the workspace if need be, and computes y. With
 * MOED_ERR_OVERFLOW, all of y has been written, and some of it is not finite. */
int moed_multiply(struct moed_workspace *workspace, const struct moed_product *product,
                  char *error);

/* Serving streams ---------------------------------------------------------------------------- */

typedef void moed_callback(void *context);

/* Keeps the workspace's threads at hand while body runs on the calling thread.
 *
 * By itself, each call that computes ends an OpenMP region, and so waits for every thread, even for
 * one that the kernel has descheduled. Inside body, a call waits only for its work. An idle thread
 * polls for at most a millisecond, giving way to any other that wants its CPU, and then sleeps.
 * Load models and pack matrices outside body, since OpenMP gives a nested region only one thread.
 */
void moed_hold_team(struct moed_workspace *workspace, moed_callback *body, void *context);

/* Starts waking a held team, because work is coming. Any thread may call this at any time. */
void moed_wake_team(struct moed_workspace *workspace);

/* Lets short calls run in the middle of a long batch. During a batch of more than 8 tokens, the
 * calling thread calls the interlude every 5 to 100 microseconds, so it must return at once if it
 * has nothing to do. It may call moed_run and moed_multiply on this same workspace, with any layer.
 * Those run in batches of up to MOED_INTERLUDE_TOKENS, on the whole team and in scratch memory of
 * their own. No result changes. NULL removes the interlude. */
int moed_workspace_set_interlude(struct moed_workspace *workspace, moed_callback *interlude,
                                 void *context, char *error);

typedef bool moed_stop(void *context);

/* Reads some experts' weights, in the order given, into the caches of the threads that would use
 * them for one token. The number after the last routed expert's stands for the shared expert. The
 * threads offer their CPUs to others as they go. Unless it is NULL, stop is called on the calling
 * thread every few microseconds, and ends the reading by returning true. */
int moed_warm(struct moed_workspace *workspace, const struct moed_layer *layer,
              const int32_t *experts, size_t count, moed_stop *stop, void *context, char *error);

#ifdef __cplusplus
}
#endif
