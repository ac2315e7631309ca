/* main.c - moed-load: reads the options, tests one rate or sweeps several, and reports. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/api_key.h"
#include "base/text.h"
#include "base/version.h"
#include "config/settings.h"
#include "load/report.h"

enum { EXIT_USAGE = 2, LOAD = 1, DAY = 86400 };

#define AT(member) offsetof(struct load_options, member)

// clang-format off
static const struct option rows[] = {
    {"url", "URL", LOAD, NULL, NULL, TEXT(endpoint.url)},
    {"layer", "N", LOAD, "all", "one layer, or all in turn", TEXT(layer)},
    {"tokens", "N", LOAD, "1", "tokens in each request", NUMBER(tokens, 1, 1 << 20)},
    {"format", "FORMAT", LOAD, "safetensors", "safetensors, json or npy", CHOICE(wire, wire_names)},
    {"input", "FILE", LOAD, NULL,
     "replay hidden states from npy or safetensors, not random tokens", TEXT(input)},
    {"skew", "S", LOAD, NULL,
     "bypass the router: load expert e in proportion to 1/(e+1)^S", REAL(skew, 0, MAX_SKEW)},
    {"seed", "N", LOAD, "1", "for tokens, routing and arrivals", NUMBER(seed, 0, UINT32_MAX)},

    {"concurrency", "N", LOAD, NULL,
     "requests in flight (default: 8; with --rate or --sweep, up to 256)",
     NUMBER(concurrency, 1, 1 << 16)},
    {"rate", "R", LOAD, NULL,
     "requests a second, as Poisson arrivals (default: flat out)", REAL(rate, 0, 1000000)},
    {"duration", "S", LOAD, NULL,
     "seconds of sending (default: 10; for each step of a sweep, 5)", REAL(duration, 0, DAY)},
    {"timeout", "S", LOAD, "60", "seconds before a request fails; 0 is never",
     REAL(endpoint.timeout, 0, DAY)},
    {"sweep", "", LOAD, NULL, "find the highest rate that meets --p99-ms", SWITCH(sweep)},
    {"p99-ms", "MS", LOAD, NULL,
     "a sweep's target for 99% of requests (default: 100)", REAL(p99_ms, 0, 1000 * DAY)},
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

/* Refuses a missing URL, a malformed --layer, a --duration or --p99-ms of 0, and options that do
 * not go together: --sweep with --rate, --p99-ms without --sweep, and --skew with npy. */
static enum status check_options(const struct load_options *o, struct error *err)
{
    if (!o->endpoint.url && !o->endpoint.unix_path)
        return fail(err, ERR_USAGE, "no URL given; try `moed-load localhost:8080`, or --help");
    if (strcmp(o->layer, "all") != 0 && o->layer[strspn(o->layer, "0123456789")])
        return fail(err, ERR_USAGE, "--layer takes a number or all, not \"%s\"", o->layer);
    if (o->duration == 0 || o->p99_ms == 0)
        return fail(err, ERR_USAGE, "--%s must be above 0", o->duration ? "p99-ms" : "duration");
    if (o->sweep && o->rate > 0)
        return fail(err, ERR_USAGE, "--sweep chooses the rates itself; leave out --rate");
    if (!o->sweep && o->p99_ms > 0)
        return fail(err, ERR_USAGE, "--p99-ms is the target of a --sweep");
    if (o->skew >= 0 && o->wire == WIRE_NPY)
        return fail(err, ERR_USAGE, "--skew needs safetensors or json: npy holds only tokens");
    return OK;
}

/* Reads and checks the flags and MOED_* variables, resolves the endpoint, and fills in the defaults
 * of --duration, --p99-ms and --concurrency. */
static enum status read_options(char *const *arguments, struct load_options *o, struct error *err)
{
    /* The tokens that --rate and --sweep may keep in flight by default: a quarter of what the
     * daemon queues by default. */
    enum { PACED_TOKENS = 8192 };

    *o = (struct load_options){.skew = -1, .duration = -1, .p99_ms = -1};
    TRY(settings_parse(&table, LOAD, arguments, environ, o, NULL, err));
    TRY(check_options(o, err));

    o->endpoint = endpoint_resolve(o->endpoint);
    if (o->duration < 0)
        o->duration = o->sweep ? 5 : 10;
    if (o->p99_ms < 0)
        o->p99_ms = 100;
    if (!o->concurrency && (o->sweep || o->rate > 0))
        o->concurrency = (unsigned)max_size(8, min_size(256, PACED_TOKENS / o->tokens));
    if (!o->concurrency)
        o->concurrency = 8;
    return OK;
}

/* Runs one test at --rate, and prints its report as JSON or text. Then fails if any request failed
 * or all were refused. The text is left out if there were failures but no answer or timeout. */
static enum status test_once(struct traffic *traffic, struct error *err)
{
    const struct load_options *options = traffic->target->options;
    struct tally tally;

    enum status status = run_load(traffic, options->rate, &tally, err);
    if (status == OK && options->json)
        status = print_run_json(&tally, err);
    else if (status == OK && (tally.answered || tally.timed_out || !tally.failed))
        print_run(&tally);
    if (status == OK)
        status = tally_judge(&tally, err);
    tally_release(&tally);
    return status;
}

/* Runs a sweep, and prints it as text step by step, or as JSON at the end. Then fails if the sweep
 * was abandoned. */
static enum status test_sweep(struct traffic *traffic, struct error *err)
{
    bool json = traffic->target->options->json;
    struct rate_sweep sweep;

    if (!json)
        print_sweep_heading(traffic->target);
    enum status status = sweep_run(traffic, json ? NULL : print_sweep_step, &sweep, err);
    if (status == OK && json)
        status = print_sweep_json(&sweep, err);
    else if (status == OK)
        print_sweep_verdict(&sweep);
    if (status == OK && sweep.abandoned)
        status = fail(err, ERR_SYSTEM, "the sweep did not finish: %s", sweep.reason.message);
    sweep_release(&sweep);
    return status;
}

/* Makes the first Ctrl-C end the test with a report, and a second end the program. Also ignores
 * SIGPIPE, and raises the limit on open files, since each connection takes one. */
static void prepare_process(void)
{
    struct rlimit files;

    signal(SIGPIPE, SIG_IGN);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = run_interrupt, .sa_flags = SA_RESETHAND},
              NULL);
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

/* Asks the daemon what it serves, prepares the traffic and the process, and runs and reports a
 * sweep or a single test. */
static enum status test(const struct load_options *options, struct error *err)
{
    struct target target;
    struct traffic traffic = {0};

    enum status status = target_discover(options, &target, err);
    if (status == OK)
        status = traffic_prepare(&target, &traffic, err);
    if (status == OK) {
        prepare_process();
        status = options->sweep ? test_sweep(&traffic, err) : test_once(&traffic, err);
    }
    traffic_release(&traffic);
    target_release(&target);
    return status;
}

/* Prints the version or the help if asked to. Otherwise it reads the options and the API key, and
 * runs the test. */
static enum status run(char *const *arguments, struct error *err)
{
    struct load_options options;
    struct api_key key;

    if (mentions(arguments, "--version")) {
        puts("moed-load " MOED_VERSION);
        return OK;
    }
    if (mentions(arguments, "--help") || mentions(arguments, "-h")) {
        puts("Usage: moed-load URL [OPTION]...\n\nLoad-tests a running moed, and reports its "
             "throughput, its latency and each expert's load.\n");
        settings_describe(&table, LOAD, stdout);
        return OK;
    }
    TRY(read_options(arguments, &options, err));
    TRY(api_key_read(&key, options.endpoint.api_key, options.api_key_file, err));
    options.endpoint.api_key = key.length ? key.text : NULL;
    return test(&options, err);
}

/* Runs moed-load, and prints any failure on stderr. Exits with 2 for wrong usage, and with 1 for
 * any other failure. */
int main(int count, char **arguments)
{
    struct error err;

    enum status status = run(arguments + (count > 0), &err);
    if (status == OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = fail(&err, ERR_SYSTEM, "cannot write the report");
    if (status == OK)
        return EXIT_SUCCESS;
    make_printable(err.message);
    fflush(stdout);
    fprintf(stderr, "moed-load: %s\n", err.message);
    return status == ERR_USAGE ? EXIT_USAGE : EXIT_FAILURE;
}
