/* `tenon bench`: times a model's start and its warm runs, and measures its memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli.h"

#define WARM_UP_MS 200.0
#define TIMED_MS 2000.0
#define FEWEST_RUNS 5
#define MOST_RUNS 100000

typedef struct workload {
    cli_session session;
    cli_tensors inputs, names, outputs;
} workload;

static double now_ms(void)
{
    return cli_seconds() * 1e3;
}

/* From inputs on the host to outputs on the host. */
static double time_run(const workload *work)
{
    for (size_t i = 0; i < work->names.count; i++)
        work->outputs.items[i] = work->names.items[i];
    double start = now_ms();
    cli_run_session(&work->session, work->inputs, work->outputs);
    double elapsed = now_ms() - start;
    cli_free_tensors(work->outputs);
    return elapsed;
}

static int compare_times(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double quantile(const double *sorted, size_t count, double share)
{
    double position = share * (double)(count - 1);
    size_t below = (size_t)position, above = below + 1 < count ? below + 1 : below;
    return sorted[below] + (position - (double)below) * (sorted[above] - sorted[below]);
}

/* Whether to go on after `count` runs, which began at `start`. */
static bool wants_run(const cli_arguments *arguments, size_t count, double start)
{
    if (arguments->runs)
        return count < (size_t)arguments->runs;
    return count < FEWEST_RUNS || (count < MOST_RUNS && now_ms() - start < TIMED_MS);
}

static void report_warm_runs(const workload *work, const cli_arguments *arguments)
{
    for (double start = now_ms(); now_ms() - start < WARM_UP_MS;)
        time_run(work);
    size_t count = 0;
    double *times = CLI_NEW(double, arguments->runs ? (size_t)arguments->runs : MOST_RUNS);
    for (double start = now_ms(); wants_run(arguments, count, start);)
        times[count++] = time_run(work);
    qsort(times, count, sizeof *times, compare_times);

    double median = quantile(times, count, 0.5);
    double low = quantile(times, count, 0.1), high = quantile(times, count, 0.9);
    cli_say("median        %s, of %zu runs", cli_time_text(median), count);
    cli_say("spread        %s to %s (10%% to 90%%); fastest %s, slowest %s", cli_time_text(low),
            cli_time_text(high), cli_time_text(times[0]), cli_time_text(times[count - 1]));
    cli_json_integer("runs", (int64_t)count);
    cli_json_real("median_ms", median);
    cli_json_real("p10_ms", low);
    cli_json_real("p90_ms", high);
    cli_json_real("min_ms", times[0]);
    cli_json_real("max_ms", times[count - 1]);
}

static int64_t peak_resident_bytes(void)
{
    /* On Linux, getrusage() also counts the program that started this one, so it is the second choice. */
    long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    if (status) {
        for (char line[256]; !kibibytes && fgets(line, sizeof line, status);)
            sscanf(line, "VmHWM: %ld", &kibibytes);
        fclose(status);
    }
    struct rusage usage;
    if (!kibibytes && getrusage(RUSAGE_SELF, &usage) == 0)
        kibibytes = usage.ru_maxrss;
    return (int64_t)kibibytes * 1024;
}

static void report_memory(tenon_device *device)
{
    int64_t tensors = (int64_t)tenon_device_peak_bytes(device), resident = peak_resident_bytes();
    cli_say("peak memory   %s resident in the process; %s of tensors and weights on the device",
            cli_bytes_text((double)resident), cli_bytes_text((double)tensors));
    cli_json_integer("peak_resident_bytes", resident);
    cli_json_integer("peak_device_bytes", tensors);
}

/* Profiling slows a run, so it has runs of its own. The first only sets it up. */
static void profile_runs(const workload *work, const cli_arguments *arguments)
{
    tenon_context_set_profiling(work->session.context, true);
    time_run(work);
    cli_profile *profile = NULL;
    double start = now_ms();
    for (size_t count = 0; count == 0 || (arguments->profile && wants_run(arguments, count, start));
         count++) {
        time_run(work);
        profile = cli_add_to_profile(profile, work->session.context);
    }
    if (arguments->trace)
        cli_write_trace(arguments->trace, &work->session);
    if (arguments->profile)
        cli_report_profile(profile);
}

int cli_bench(const cli_arguments *arguments)
{
    double start = now_ms();
    tenon_model *model = cli_load_model(arguments);
    workload work = {.session = cli_open_session(model, arguments)};
    double load = now_ms() - start;

    tenon_device *device = work.session.device;
    bool profiles = arguments->profile || arguments->trace;
    if (profiles && strcmp(tenon_device_name(device), "reference") == 0)
        cli_fail(TENON_INVALID_ARGUMENT, "the reference device has no kernels to profile; use cpu or cuda");
    cli_json_text("device", tenon_device_name(device));
    cli_json_text("description", tenon_device_description(device));
    work.inputs = cli_make_inputs(model, arguments);
    work.names = cli_choose_outputs(model, arguments);
    work.outputs = cli_choose_outputs(model, arguments);
    double first_run = time_run(&work);

    cli_say("device        %s: %s", tenon_device_name(device), tenon_device_description(device));
    cli_say("first answer  %s (loading %s, first run %s)", cli_time_text(load + first_run),
            cli_time_text(load), cli_time_text(first_run));
    cli_json_real("first_answer_ms", load + first_run);
    cli_json_real("load_ms", load);
    cli_json_real("first_run_ms", first_run);
    report_warm_runs(&work, arguments);
    report_memory(device);
    if (profiles)
        profile_runs(&work, arguments);

    cli_free_tensors(work.inputs);
    cli_close_session(&work.session);
    tenon_model_free(model);
    return 0;
}
