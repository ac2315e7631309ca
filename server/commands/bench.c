/* bench.c - `moed bench`: times a model's layers here, at each batch size and count of threads. */
#include "experts/api/handles.h"
#include "server/commands/bench_report.h"
#include "server/commands/commands.h"

/* Times each batch size, and adds its row to the report. */
static enum status time_sizes(const struct timing_setup *setup, struct bench_report *report,
                              struct error *err)
{
    const struct numbers *sizes = &report->options->tokens;

    bench_report_team(report, setup->probe);
    for (size_t i = 0; i < sizes->count; i++) {
        struct timing timing;
        TRY(time_batches(setup, sizes->values[i], &timing, err));
        bench_report_row(report, i, &timing);
    }
    return OK;
}

/* Pins a team of this many threads, as the daemon would, and times the model on it. */
static enum status time_team(const struct model *model, unsigned threads,
                             struct bench_report *report, struct error *err)
{
    const struct options *options = report->options;
    struct workspace_options scratch = {
        layer_demands(model->layers, model->layer_count, model->isa), threads,
        options->tokens.largest, team_create(threads)};
    struct bandwidth_probe probe = {0};
    struct timing_setup setup = {model, NULL, &probe, options->seconds, options->same_experts};

    if (!scratch.team)
        return fail(err, ERR_MEMORY, "out of memory");
    moed_pin_threads(threads);
    enum status status = workspace_create(&scratch, &setup.workspace, err);
    if (status == OK)
        status = probe_create(threads, &probe, err);
    if (status == OK)
        status = time_sizes(&setup, report, err);
    probe_destroy(&probe);
    workspace_destroy(setup.workspace);
    team_destroy(scratch.team);
    return status;
}

/* Loads the open model once, for the largest team, and times it on each team. */
static enum status bench_model(const struct options *options, struct moed_model *engine,
                               struct bench_report *report, struct error *err)
{
    const struct numbers only = {{options->threads}, .count = 1};
    const struct numbers *teams = options->thread_counts.count ? &options->thread_counts : &only;

    moed_pin_threads(options->threads);
    TRY(moed_load(engine, options->threads, NULL, NULL, err->message));
    TRY(bench_report_begin(report, options, engine->model, err));
    for (size_t i = 0; i < teams->count; i++)
        TRY(time_team(engine->model, teams->values[i], report, err));
    bench_report_end(report);
    return OK;
}

enum status bench(const struct options *options, struct error *err)
{
    struct bench_report report = {0};
    struct moed_model *engine;

    TRY(moed_open(&options->engine, &engine, err->message));
    enum status status = bench_model(options, engine, &report, err);
    bench_report_destroy(&report);
    moed_close(engine);
    return status;
}
