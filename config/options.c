#include "config/options.h"

#include "base/log.h"
#include "base/text.h"
#include "config/settings.h"

enum { DAY = 86400, MAX_NAME_BYTES = 255 };

#define AT(member) offsetof(struct options, member)

enum {
    SERVE = COMMAND_SERVE,
    INSPECT = COMMAND_INSPECT,
    BENCH = COMMAND_BENCH,
    ALL = SERVE | INSPECT | BENCH,
};

// clang-format off
static const struct option rows[] = {
    {"model", "MODEL", ALL, NULL, NULL, TEXT(engine.model)},
    {"layers", "LIST", ALL, NULL,
     "such as 0-15,31, or all (default: all; of random weights, one)", TEXT(engine.layers)},
    {"weights", "FORMAT", ALL, "stored",
     "stored, or convert: f32, bf16, bf16-plain, q8 or q4", CHOICE(engine.weights, moed_weights_names)},
    {"random-weights", "", ALL, NULL,
     "seeded random weights in the shape of any config.json", SWITCH(engine.random_weights)},
    {"threads", "N", SERVE | INSPECT, NULL,
     "compute threads (default: the cores that moed may use, less 1 in 16)", NUMBER(threads, 1, MOED_MAX_THREADS)},
    {"threads", "LIST", BENCH, NULL,
     "compute threads; several counts, such as 1,2,4, show the scaling",
     NUMBERS(thread_counts, 1, MOED_MAX_THREADS)},
    {"no-numa", "", SERVE | BENCH, NULL,
     "do not share each matrix among the NUMA nodes", SWITCH(engine.no_numa)},
    {"isa", "NAME", ALL, "auto",
     "cap on the instruction set: portable, avx2, avx512, neon, ...", TEXT(engine.isa)},
    {"max-batch-tokens", "N", SERVE | INSPECT, NULL,
     "tokens in one pass over the weights (default: 512 to 2048)",
     NUMBER(max_batch_tokens, 1, MOED_MAX_BATCH_TOKENS)},
    {"no-look-ahead", "", SERVE, NULL,
     "do not read a stream's likely next experts while it pauses", SWITCH(no_look_ahead)},

    {"name", "NAME", SERVE, NULL, "what to call the model (default: from MODEL)", TEXT(name)},
    {"host", "ADDRESS", SERVE, "127.0.0.1", "IPv4 or IPv6 address to listen on", TEXT(host)},
    {"port", "N", SERVE, "8080", "port to listen on; 0 picks a free one", NUMBER(port, 0, 65535)},
    {"unix", "PATH", SERVE, NULL, "listen on a Unix socket instead", TEXT(unix_path)},
    {"tls-cert", "FILE", SERVE, NULL, "serve HTTPS with this PEM certificate", TEXT(tls_cert)},
    {"tls-key", "FILE", SERVE, NULL, "the certificate's PEM private key", TEXT(tls_key)},
    {"api-key", "KEY", SERVE, NULL, NULL, TEXT(api_key)}, /* any user can read a process's flags */
    {"api-key-file", "FILE", SERVE, NULL,
     "require a key from this file, which may change while moed runs", TEXT(api_key_file)},
    {"no-auth", "", SERVE, NULL, "with no key, serve other machines and any Host", SWITCH(no_auth)},

    {"max-body-mb", "MIB", SERVE, NULL,
     "largest request body (default: 512, or less if memory is short)",
     NUMBER(max_body_mb, 1, 1 << 14)},
    {"max-queue-tokens", "N", SERVE, "32768",
     "most tokens waiting to run", NUMBER(max_queue_tokens, 1, 1 << 24)},
    {"max-buffer-mb", "MIB", SERVE, NULL,
     "memory for all bodies and replies (default: 4 largest bodies)",
     NUMBER(max_buffer_mb, 4, 1 << 20)},
    {"max-connections", "N", SERVE, NULL,
     "open connections (default: 8192, or fewer if memory is short)",
     NUMBER(max_connections, 16, 1 << 20)},
    {"header-seconds", "S", SERVE, "10",
     "time for a request's headers to arrive", NUMBER(header_seconds, 1, DAY)},
    {"transfer-seconds", "S", SERVE, "120",
     "time for a body to arrive, or a reply to leave", NUMBER(transfer_seconds, 1, DAY)},
    {"idle-seconds", "S", SERVE, "120",
     "time for which an unused connection stays open", NUMBER(idle_seconds, 1, DAY)},
    {"drain-seconds", "S", SERVE, "8",
     "time that queued work may take after SIGTERM", NUMBER(drain_seconds, 0, DAY)},

    {"tokens", "LIST", BENCH, "1,8,64,512",
     "batch sizes to time", NUMBERS(tokens, 1, MOED_MAX_BATCH_TOKENS)},
    {"seconds", "S", BENCH, "1", "time to spend on each", REAL(seconds, 0, DAY)},
    {"same-experts", "", BENCH, NULL, "send a batch's tokens to the same experts", SWITCH(same_experts)},
    {"nodes", "N", INSPECT, NULL, "share the layers among N machines", NUMBER(nodes, 1, 1 << 16)},
    {"node-gb", "GIB", INSPECT, NULL,
     "share them among the fewest machines of this much memory", REAL(node_gb, 0, 1 << 20)},
    {"haproxy", "", INSPECT, NULL, "print HAProxy's configuration for those machines", SWITCH(haproxy)},
    {"hosts", "LIST", INSPECT, NULL,
     "their addresses, such as a+b,c+d for two shards of two replicas", TEXT(hosts)},
    {"json", "", INSPECT | BENCH, NULL, "print JSON", SWITCH(json)},

    {"log-format", "FORMAT", SERVE, "text", "text or json", CHOICE(log_format, log_format_names)},
    {"log-requests", "", SERVE, NULL, "log every call, not only errors", SWITCH(log_requests)},
    {"config", "FILE", ALL, NULL, "JSON object with any of these options", TEXT(config)},
};
// clang-format on

static const struct exclusion exclusions[] = {
    {"unix", "host"},
    {"unix", "port"},
    {"api-key", "api-key-file"},
    {"api-key-file", "api-key"},
};

static const struct option_table table = {rows, COUNT_OF(rows), exclusions, COUNT_OF(exclusions)};

/* Whether text is one line of printable UTF-8, of at most MAX_NAME_BYTES, and so can stand in JSON,
 * a log line and a metric's label. */
static bool is_name(const char *text)
{
    char printable[MAX_NAME_BYTES + 1];

    snprintf(printable, sizeof printable, "%s", text);
    make_printable(printable);
    return strcmp(printable, text) == 0;
}

/* The engine's default, less one core in 16, and at most 8, which are left to the HTTP threads. */
static unsigned default_threads(void)
{
    const unsigned cores = moed_default_threads();

    return cores - (unsigned)min_size(cores / 16, 8);
}

enum status options_parse(enum command command, char *const *arguments, char *const *environment,
                          struct options *options, struct error *err)
{
    *options = (struct options){0};
    TRY(settings_parse(&table, command, arguments, environment, options, &options->file, err));

    if (options->api_key && options->api_key_file)
        return fail(err, ERR_USAGE, "give an API key or a key file, not both");
    if (!options->tls_cert != !options->tls_key)
        return fail(err, ERR_USAGE, "--tls-cert and --tls-key go together");
    if (options->name && !is_name(options->name))
        return fail(err, ERR_USAGE, "--name takes one line of UTF-8, of at most %d bytes",
                    MAX_NAME_BYTES);
    if (options->thread_counts.count)
        options->threads = options->thread_counts.largest;
    if (!options->threads)
        options->threads = default_threads();
    return OK;
}

void options_release(struct options *options)
{
    json_decref(options->file);
}

void options_describe(enum command command, FILE *out)
{
    settings_describe(&table, command, out);
}
