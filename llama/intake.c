#include "llama/intake.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/compiler.h"
#include "base/resources.h"
#include "base/text.h"
#include "llama/settings.h"

/* Names ---------------------------------------------------------------------------------------- */

/* Packing is one way, so a tensor that a graph also slices or reads rows from must stay with ggml.
 * llama.cpp's graphs only multiply by these. */
static const char dense_stems[] =
    "attn_q attn_k attn_v attn_qkv attn_output attn_gate attn_q_a attn_q_b attn_kv_a_mqa attn_kv_b "
    "attn_k_b attn_v_b attn_v_exps ssm_in ssm_out shortconv.in_proj shortconv.out_proj "
    "ffn_gate_inp ffn_gate ffn_up ffn_down ffn_gate_shexp ffn_up_shexp ffn_down_shexp "
    "ffn_gate_chexps ffn_up_chexps ffn_down_chexps ffn_latent_up ffn_latent_down";

/* token_embd is offered for a product only as the copy that tied embeddings use as a head. */
static const char head_stems[] = "output token_embd";

/* A model that has tensors named decision.* also reads rows of its head. They are offered after the
 * head, but before anything is loaded, so the head can still keep its bytes. */
static atomic_bool head_is_read;

/* A daemon serves one model. While that is loaded, the experts of others, such as a draft model,
 * are packed here. */
static atomic_bool daemon_is_taken;

/* Of "blk.3.attn_q.weight", the layer is 3 and the stem "attn_q". Only a weight has a stem. */
struct parsed_name {
    unsigned long layer; /* MOED_MAX_LAYERS if there is none */
    char stem[64];
};

/* Splits a tensor's name into its layer and its stem. The stem is empty unless the name ends with
 * ".weight". */
static struct parsed_name parse_name(const char *name)
{
    struct parsed_name parsed = {.layer = MOED_MAX_LAYERS};

    if (starts_with(name, "blk.")) {
        char *end;
        parsed.layer = strtoul(name + strlen("blk."), &end, 10);
        name = end + (*end == '.');
    }
    if (ends_with(name, ".weight"))
        snprintf(parsed.stem, sizeof parsed.stem, "%.*s", (int)(strlen(name) - strlen(".weight")),
                 name);
    return parsed;
}

struct expert_role expert_role_of(const char *name)
{
    static const struct {
        const char *stem;
        enum moed_projection first;
        unsigned count;
    } roles[] = {
        {"ffn_gate_exps", MOED_GATE, 1},
        {"ffn_up_exps", MOED_UP, 1},
        {"ffn_down_exps", MOED_DOWN, 1},
        {"ffn_gate_up_exps", MOED_GATE, 2},
    };
    const struct parsed_name parsed = parse_name(name);

    for (size_t i = 0; i < COUNT_OF(roles) && parsed.layer < MOED_MAX_LAYERS; i++)
        if (strcmp(parsed.stem, roles[i].stem) == 0)
            return (struct expert_role){(unsigned)parsed.layer, roles[i].first, roles[i].count};
    return (struct expert_role){0};
}

/* Whether the plugin wants a tensor, by its name alone. It wants all routed experts, and unless
 * MOED_DENSE=0, the matrices in dense_stems and a head whose rows the model does not read. */
static bool is_wanted(const char *name)
{
    const struct parsed_name parsed = parse_name(name);
    const bool is_dense =
        is_among(parsed.stem, dense_stems) || (is_among(parsed.stem, head_stems) && !head_is_read);

    return expert_role_of(name).count || (plugin_settings.dense && is_dense);
}

enum tensor_destination intake_destination(const struct moed_tensor *tensor)
{
    if (!is_wanted(tensor->name) || !moed_packed_bytes(tensor, plugin_settings.isa))
        return TO_GGML;
    if (plugin_settings.daemon.url && !daemon_is_taken && expert_role_of(tensor->name).count)
        return TO_DAEMON;
    return TO_MEMORY;
}

void intake_release_daemon(void)
{
    daemon_is_taken = false;
}

/* Offers --------------------------------------------------------------------------------------- */

enum verdict { ACCEPTED, LOADED, UNKNOWN_TYPE, NO_ROOM, VERDICT_COUNT };

/* One for each wanted tensor that has been offered since the last report. */
static struct offer {
    struct offer *next;
    char name[64], type[16];
    size_t bytes; /* in this process, once it is packed */
    enum verdict verdict;
    struct moed_numa numa;
} * offers;

static pthread_mutex_t offers_lock = PTHREAD_MUTEX_INITIALIZER;

/* Finds or adds the tensor's entry in offers, and sets its type, its packed size and the verdict.
 * The caller holds offers_lock. Returns NULL if memory has run out. */
static struct offer *note_offer(const struct moed_tensor *tensor, enum verdict verdict)
{
    struct offer *offer = offers;

    while (offer && strcmp(offer->name, tensor->name) != 0)
        offer = offer->next;
    if (!offer) {
        offer = calloc(1, sizeof *offer);
        if (!offer)
            return NULL;
        offer->next = offers;
        offers = offer;
    }
    snprintf(offer->name, sizeof offer->name, "%s", tensor->name);
    snprintf(offer->type, sizeof offer->type, "%s", tensor->type);
    offer->bytes = intake_destination(tensor) == TO_MEMORY
                       ? moed_packed_bytes(tensor, plugin_settings.isa)
                       : 0;
    offer->verdict = verdict;
    return offer;
}

/* Whether the tensors that are accepted but not loaded yet fit in MOED_MAX_MIB, or by default in
 * four fifths of the free memory. Packed weights cannot be paged back in from the file, so they
 * must leave memory for the KV cache, the activations and the rest of the machine. */
static bool accepted_weights_fit(void)
{
    size_t bytes = 0;

    for (const struct offer *offer = offers; offer; offer = offer->next)
        bytes += offer->verdict == ACCEPTED ? offer->bytes : 0;
    return bytes <=
           (plugin_settings.max_bytes ? plugin_settings.max_bytes : available_memory("") / 5 * 4);
}

bool intake_accept(const struct moed_tensor *tensor)
{
    if (starts_with(tensor->name, "decision."))
        head_is_read = true;
    if (!is_wanted(tensor->name))
        return false;

    pthread_mutex_lock(&offers_lock);
    struct offer *offer =
        note_offer(tensor, intake_destination(tensor) == TO_GGML ? UNKNOWN_TYPE : ACCEPTED);
    if (offer && offer->bytes && !accepted_weights_fit())
        offer->verdict = NO_ROOM;
    bool accepted = offer && offer->verdict == ACCEPTED;
    pthread_mutex_unlock(&offers_lock);
    return accepted;
}

void intake_loaded(const struct moed_tensor *tensor, const struct moed_matrices *matrices)
{
    pthread_mutex_lock(&offers_lock);
    struct offer *offer = note_offer(tensor, LOADED);
    if (offer && matrices)
        offer->numa = moed_matrices_numa(matrices);
    pthread_mutex_unlock(&offers_lock);
}

/* The report ----------------------------------------------------------------------------------- */

struct intake_totals {
    size_t tensors[VERDICT_COUNT];
    size_t expert_tensors, bytes; /* of the loaded tensors */
    bool at_daemon;               /* whether the expert tensors are */
    struct moed_numa numa;        /* the first refusal, if there is one */
    char unknown_types[256];      /* each has a space before it */
};

/* Adds an offer to the totals: its verdict, its size and kind if it was loaded, and its type if
 * that is unknown and not listed yet. */
static void count_offer(struct intake_totals *totals, const struct offer *offer)
{
    char *types = totals->unknown_types;

    totals->tensors[offer->verdict]++;
    if (offer->verdict == LOADED) {
        totals->expert_tensors += expert_role_of(offer->name).count > 0;
        totals->bytes += offer->bytes;
        totals->at_daemon |= offer->bytes == 0;
    }
    if (offer->numa.nodes && !totals->numa.refusal)
        totals->numa = offer->numa;
    if (offer->verdict == UNKNOWN_TYPE && !is_among(offer->type, types))
        snprintf(types + strlen(types), sizeof totals->unknown_types - strlen(types), " %s",
                 offer->type);
}

/* Prints one line on stderr: how many tensors the plugin took, in how much memory and where, and
 * how many it left to ggml for their types or for lack of memory. */
static void print_totals(const struct intake_totals *totals)
{
    flockfile(stderr);
    fprintf(stderr, "moed: took %zu expert tensors%s and %zu dense ones, in at most %s",
            totals->expert_tensors, totals->at_daemon ? ", which run at MOED_URL," : "",
            totals->tensors[LOADED] - totals->expert_tensors, size_text(totals->bytes).text);
    if (totals->numa.refusal)
        fprintf(stderr, "; cannot place them on %u NUMA nodes: %s", totals->numa.nodes,
                strerror(totals->numa.refusal));
    else if (totals->numa.nodes > 1)
        fprintf(stderr, ", shared among %u NUMA nodes", totals->numa.nodes);
    if (totals->tensors[UNKNOWN_TYPE])
        fprintf(stderr, "; left %zu to ggml for their types:%s", totals->tensors[UNKNOWN_TYPE],
                totals->unknown_types);
    if (totals->tensors[NO_ROOM])
        fprintf(stderr, "; left %zu to ggml for lack of memory", totals->tensors[NO_ROOM]);
    fputc('\n', stderr);
    funlockfile(stderr);
}

void intake_report(void)
{
    struct intake_totals totals = {0};

    pthread_mutex_lock(&offers_lock);
    while (offers) {
        struct offer *offer = offers;
        count_offer(&totals, offer);
        offers = offer->next;
        free(offer);
    }

    if (totals.at_daemon)
        daemon_is_taken = true;
    head_is_read = false;

    /* Before it loads a model, llama.cpp may offer its tensors once more, to see what fits. Nothing
     * is said then, unless the plugin takes nothing: that looks the same as a real load. */
    const size_t left = totals.tensors[UNKNOWN_TYPE] + totals.tensors[NO_ROOM];
    if (totals.tensors[LOADED] || (left && !totals.tensors[ACCEPTED]))
        print_totals(&totals);
    pthread_mutex_unlock(&offers_lock);
}
