/* main.c - moed-load: reads the options, runs one test or a sweep of them, and reports.
 *
 *     what to send    target -> states (replay, routes) -> traffic
 *     when            arrivals or streams, over run and connections; sweep repeats them
 *     what came back  reply -> tally (histogram, balance) -> compare, report
 */
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "base/api_key.h"
#include "base/text.h"
#include "base/version.h"
#include "config/settings.h"
#include "load/arrivals.h"
#include "load/report.h"
#include "load/routes.h"
#include "load/streams.h"

enum { EXIT_USAGE = 2 };

/* Prints a run's report as JSON or text, with a comparison unless earlier is NULL. The text is left
 * out if there were failures but no answer or timeout. */
static enum status report(const struct traffic *traffic, const struct tally *tally,
                          const struct earlier_report *earlier, struct error *err)
{
    if (traffic->target->options->json)
        return print_run_json(tally, earlier, err);
    if (tally->failed && !tally->answered && !tally->timed_out)
        return OK;
    print_heading(traffic);
    print_run(tally);
    if (earlier && tally->answered)
        print_comparison(earlier, tally);
    return OK;
}

/* Runs one test, and reports it. Then fails if any request failed or all were refused. */
static enum status test_once(struct traffic *traffic, struct error *err)
{
    const struct load_options *options = traffic->target->options;
    struct earlier_report earlier = {0};
    struct tally tally = {0};

    enum status status =
        options->compare ? earlier_read(options->compare, traffic->target, &earlier, err) : OK;
    if (status == OK)
        status = has_streams(options) ? run_streams(traffic, options->streams, &tally, err)
                                      : run_arrivals(traffic, options->rate, &tally, err);
    if (status == OK)
        status = report(traffic, &tally, options->compare ? &earlier : NULL, err);
    if (status == OK)
        status = tally_judge(&tally, err);
    tally_release(&tally);
    earlier_release(&earlier);
    return status;
}

/* Runs a sweep, and prints it as text step by step, or as JSON at the end. Then fails if the sweep
 * was abandoned. */
static enum status test_sweep(struct traffic *traffic, struct error *err)
{
    bool json = traffic->target->options->json;
    struct load_sweep sweep;

    if (!json) {
        print_heading(traffic);
        print_sweep_titles(traffic->target->options);
    }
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
 * SIGPIPE, and raises the limit on open files, since each connection takes one. Linux would let
 * every pause run 50 microseconds over, unless told otherwise. */
static void prepare_process(void)
{
    struct rlimit files;

    prctl(PR_SET_TIMERSLACK, 1UL);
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
    if (status == OK)
        status = routes_fetch(&traffic, err);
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
             "throughput, its latency and each expert's load.\nTo find how many users it holds: "
             "moed-load URL --streams 256 --think-ms 0.5 --sweep\n");
        load_options_describe(stdout);
        return OK;
    }
    TRY(load_options_read(arguments, &options, err));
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
