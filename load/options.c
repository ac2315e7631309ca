#include "load/options.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "config/settings.h"
#include "load/zipf.h"

enum { LOAD = 1, DAY = 86400, MOST_CLIENTS = 1 << 16, MOST_TOKENS = 1 << 20 };

#define AT(member) offsetof(struct load_options, member)

// clang-format off
static const struct option rows[] = {
    {"url", "URL", LOAD, NULL, NULL, TEXT(endpoint.url)},

    {"streams", "N", LOAD, NULL,
     "users who each generate tokens, layer after layer", NUMBER(streams, 0, MOST_CLIENTS)},
    {"think-ms", "MS", LOAD, NULL,
     "their pause after each layer, for attention (default: 0)", REAL(think_ms, 0, 60000)},
    {"turn-ms", "MS", LOAD, "0",
     "further work after each layer, which they do one at a time", REAL(turn_ms, 0, 60000)},
    {"prompt-tokens", "N", LOAD, NULL,
     "begin each reply with a prompt of this length", NUMBER(prompt_tokens, 0, MOST_TOKENS)},
    {"reply-tokens", "N", LOAD, NULL,
     "tokens generated for each prompt (default: 256)", NUMBER(reply_tokens, 1, MOST_TOKENS)},
    {"in-step", "", LOAD, NULL, "send all the streams' tokens in one request", SWITCH(in_step)},
    {"prefills", "N", LOAD, NULL,
     "further clients that send only prompts, back to back", NUMBER(prefills, 0, MOST_CLIENTS)},
    {"prefill-tokens", "N", LOAD, NULL,
     "the length of those prompts (default: 2000)", NUMBER(prefill_tokens, 1, MOST_TOKENS)},

    {"tokens", "N", LOAD, "1",
     "without streams: tokens in each request", NUMBER(tokens, 1, MOST_TOKENS)},
    {"concurrency", "N", LOAD, NULL,
     "requests in flight (default: 8; with --rate or --sweep, up to 256)",
     NUMBER(concurrency, 1, MOST_CLIENTS)},
    {"rate", "R", LOAD, NULL,
     "requests a second, as Poisson arrivals (default: flat out)", REAL(rate, 0, 1000000)},

    {"layer", "N", LOAD, "all", "one layer, or all in turn", TEXT(layer)},
    {"call", "CALL", LOAD, "forward",
     "forward, or experts as llama.cpp's plugin does", CHOICE(call, call_names)},
    {"format", "FORMAT", LOAD, "safetensors", "safetensors, json or npy", CHOICE(wire, wire_names)},
    {"input", "FILE", LOAD, NULL,
     "replay hidden states from npy or safetensors, not random tokens", TEXT(input)},
    {"skew", "S", LOAD, NULL,
     "bypass the router: load expert e in proportion to 1/(e+1)^S", REAL(skew, 0, MAX_SKEW)},
    {"seed", "N", LOAD, "1", "for tokens, routing and timing", NUMBER(seed, 0, UINT32_MAX)},

    {"duration", "S", LOAD, NULL,
     "seconds of sending (default: 10; for each step of a sweep, 5)", REAL(duration, 0, DAY)},
    {"timeout", "S", LOAD, "60", "seconds before a request fails; 0 is never",
     REAL(endpoint.timeout, 0, DAY)},
    {"sweep", "", LOAD, NULL,
     "find the most --streams, or else the highest rate, within --p99-ms", SWITCH(sweep)},
    {"p99-ms", "MS", LOAD, NULL,
     "a sweep's target between tokens, or for a request (default: 100)",
     REAL(p99_ms, 0, 1000 * DAY)},
    {"first-token-ms", "MS", LOAD, NULL,
     "a sweep's target for p99 of the time to the first token",
     REAL(first_token_ms, 0, 1000 * DAY)},
    {"compare", "FILE", LOAD, NULL,
     "show how speed and routing differ from an earlier --json report", TEXT(compare)},
    {"json", "", LOAD, NULL, "report as JSON", SWITCH(json)},

    /* --help leaves this flag out, because any user can read a process's command line. */
    {"api-key", "KEY", LOAD, NULL, NULL, TEXT(endpoint.api_key)},
    {"api-key-file", "FILE", LOAD, NULL,
     "send the key in this file, as MOED_API_KEY does", TEXT(api_key_file)},
    {"unix", "PATH", LOAD, NULL, "connect to a Unix socket; URL may be left out",
     TEXT(endpoint.unix_path)},
    {"ca-file", "FILE", LOAD, NULL, "PEM certificates to trust for HTTPS", TEXT(endpoint.ca_file)},
};
// clang-format on

static const struct exclusion exclusions[] = {{"api-key", "api-key-file"},
                                              {"api-key-file", "api-key"}};
static const struct option_table table = {rows, COUNT_OF(rows), exclusions, COUNT_OF(exclusions)};

/* Refuses a missing URL, a malformed value, and options that do not go together. A real number
 * that was not given is still negative here, and a whole number 0. */
static enum status check(const struct load_options *o, struct error *err)
{
    const bool streams = has_streams(o);
    const struct {
        bool is_broken;
        const char *message;
    } rules[] = {
        {!o->endpoint.url && !o->endpoint.unix_path,
         "no URL given; try `moed-load localhost:8080`, or --help"},
        {o->duration == 0, "--duration must be above 0"},
        {o->p99_ms == 0, "--p99-ms must be above 0"},
        {o->first_token_ms == 0, "--first-token-ms must be above 0"},

        {o->wire == WIRE_NPY && o->skew >= 0,
         "--skew needs safetensors or json: npy holds only tokens"},
        {o->wire == WIRE_NPY && o->call == CALL_EXPERTS,
         "--call experts needs safetensors or json: npy holds only tokens"},

        {streams && o->rate > 0, "streams set their own pace; leave out --rate"},
        {streams && o->concurrency,
         "each stream has one request in flight; leave out --concurrency"},
        {streams && o->tokens > 1,
         "a stream generates one token at a time; for prompts, use --prompt-tokens, not --tokens"},
        {!streams && o->think_ms >= 0, "--think-ms is the pause of --streams"},
        {!streams && o->turn_ms > 0, "--turn-ms is a pause of --streams"},
        {!o->streams && o->in_step, "--in-step needs --streams"},
        {!o->streams && o->prompt_tokens, "--prompt-tokens needs --streams"},
        {o->in_step && o->prompt_tokens,
         "streams with prompts do not stay in step; leave out --in-step or --prompt-tokens"},
        {!o->prompt_tokens && o->reply_tokens, "--reply-tokens needs --prompt-tokens"},
        {!o->prefills && o->prefill_tokens, "--prefill-tokens needs --prefills"},

        {o->sweep && o->rate > 0, "--sweep chooses the rates itself; leave out --rate"},
        {o->sweep && streams && !o->streams, "--sweep needs --streams, as the most to try"},
        {o->sweep && o->compare, "--compare is for one run, not a --sweep"},
        {!o->sweep && o->p99_ms > 0, "--p99-ms is the target of a --sweep"},
        {o->first_token_ms > 0 && !(o->sweep && o->prompt_tokens),
         "--first-token-ms is a target of a --sweep with --prompt-tokens"},
    };

    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (rules[i].is_broken)
            return fail(err, ERR_USAGE, "%s", rules[i].message);
    if (strcmp(o->layer, "all") != 0 && o->layer[strspn(o->layer, "0123456789")])
        return fail(err, ERR_USAGE, "--layer takes a number or all, not \"%s\"", o->layer);
    return OK;
}

/* Sets the options that were not given, and whose defaults are not in the table, because they
 * depend on other options or because check must know whether they were given. */
static void fill_defaults(struct load_options *o)
{
    /* The tokens that --rate and --sweep may keep in flight by default: a quarter of what the
     * daemon queues by default. */
    enum { PACED_TOKENS = 8192 };

    o->think_ms = fmax(o->think_ms, 0);
    if (o->prompt_tokens && !o->reply_tokens)
        o->reply_tokens = 256;
    if (o->prefills && !o->prefill_tokens)
        o->prefill_tokens = 2000;
    if (o->duration < 0)
        o->duration = o->sweep ? 5 : 10;
    if (o->p99_ms < 0)
        o->p99_ms = 100;
    if (o->first_token_ms < 0)
        o->first_token_ms = INFINITY;
    if (!o->concurrency && (o->sweep || o->rate > 0))
        o->concurrency = (unsigned)max_size(8, min_size(256, PACED_TOKENS / o->tokens));
    if (!o->concurrency)
        o->concurrency = 8;
}

enum status load_options_read(char *const *arguments, struct load_options *options,
                              struct error *err)
{
    *options = (struct load_options){
        .skew = -1, .think_ms = -1, .duration = -1, .p99_ms = -1, .first_token_ms = -1};
    TRY(settings_parse(&table, LOAD, arguments, environ, options, NULL, err));
    TRY(check(options, err));
    options->endpoint = endpoint_resolve(options->endpoint);
    fill_defaults(options);
    return OK;
}

void load_options_describe(FILE *out)
{
    settings_describe(&table, LOAD, out);
}

struct largest_request largest_request(const struct load_options *options)
{
    const struct largest_request kinds[] = {
        {options->tokens, "--tokens"},
        {options->in_step ? options->streams : 0, "--streams"},
        {options->prompt_tokens, "--prompt-tokens"},
        {options->prefill_tokens, "--prefill-tokens"},
    };
    struct largest_request largest = kinds[0];

    for (size_t i = 1; i < COUNT_OF(kinds); i++)
        if (kinds[i].tokens > largest.tokens)
            largest = kinds[i];
    return largest;
}
