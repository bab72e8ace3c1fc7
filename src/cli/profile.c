/* `tenon bench --profile` and `--trace`: the events of profiled runs, summed by step or laid out in time. */
#include <stdlib.h>
#include <string.h>

#include "cli.h"

typedef struct step_total {
    const tenon_event *event; /* one of the step's; NULL if it has not run */
    double calls, seconds, bytes, operations;
} step_total;

/* Every run has the same inputs, and so the same events. */
struct cli_profile {
    size_t run_count, step_count;
    step_total *steps;
};

cli_profile *cli_add_to_profile(cli_profile *profile, const tenon_context *context)
{
    const tenon_event *event;
    if (!profile) {
        profile = CLI_NEW(cli_profile, 1);
        for (size_t i = 0; (event = tenon_context_event(context, i)); i++) {
            if ((size_t)event->step >= profile->step_count)
                profile->step_count = (size_t)event->step + 1;
        }
        profile->steps = CLI_NEW(step_total, profile->step_count);
    }
    for (size_t i = 0; (event = tenon_context_event(context, i)); i++) {
        step_total *total = &profile->steps[event->step];
        *total = (step_total){event, total->calls + 1, total->seconds + event->duration,
                              total->bytes + event->bytes, total->operations + event->operations};
    }
    profile->run_count++;
    return profile;
}

/* Such as `MatMul "fc1", Add, Relu "act"`; or without names, `MatMul, Add, Relu`. */
static const char *nodes_text(const tenon_event *event, bool with_names)
{
    size_t room = 1;
    for (size_t i = 0; i < event->node_count; i++)
        room += strlen(event->node_types[i]) + strlen(event->node_names[i]) + sizeof ",  \"\"";
    char *text = CLI_NEW(char, room), *end = text;
    for (size_t i = 0; i < event->node_count; i++) {
        end = stpcpy(stpcpy(end, i ? ", " : ""), event->node_types[i]);
        if (with_names && *event->node_names[i])
            end = stpcpy(stpcpy(stpcpy(end, " \""), event->node_names[i]), "\"");
    }
    return event->node_count ? text : "(a copy)";
}

/* ---- The table ---- */

static int heaviest_first(const void *left, const void *right)
{
    const step_total *a = left, *b = right;
    if (a->seconds != b->seconds)
        return a->seconds < b->seconds ? 1 : -1;
    return a->event->step - b->event->step;
}

static const char *rate_text(double amount, double seconds, int decimals)
{
    return amount > 0 && seconds > 0 ? cli_format("%.*f", decimals, amount / seconds) : "";
}

static void report_step(const step_total *total, double runs, double all_seconds)
{
    const tenon_event *event = total->event;
    double ms = total->seconds / runs * 1e3;
    cli_say("%10s %5.1f%% %6.0f %8s %8s %5d  %-11s  %s", cli_time_text(ms),
            all_seconds > 0 ? 100 * total->seconds / all_seconds : 0, total->calls / runs,
            rate_text(total->bytes / 1e9, total->seconds, 1),
            rate_text(total->operations / 1e12, total->seconds, 3), (int)event->step, event->kind,
            nodes_text(event, true));

    cli_json_open(NULL, '{');
    cli_json_integer("step", event->step);
    cli_json_text("kind", event->kind);
    cli_json_open("nodes", '[');
    for (size_t i = 0; i < event->node_count; i++) {
        cli_json_open(NULL, '{');
        cli_json_text("name", event->node_names[i]);
        cli_json_text("type", event->node_types[i]);
        cli_json_close('}');
    }
    cli_json_close(']');
    cli_json_word("calls", cli_format("%.0f", total->calls / runs));
    cli_json_real("ms", ms);
    cli_json_word("bytes", cli_format("%.0f", total->bytes / runs));
    cli_json_word("operations", cli_format("%.0f", total->operations / runs));
    cli_json_real("gb_per_s", total->bytes / 1e9 / total->seconds);
    cli_json_real("tflop_per_s", total->operations / 1e12 / total->seconds);
    cli_json_close('}');
}

void cli_report_profile(cli_profile *profile)
{
    size_t count = 0;
    double seconds = 0, calls = 0, runs = (double)profile->run_count;
    step_total *steps = CLI_NEW(step_total, profile->step_count);
    for (size_t i = 0; i < profile->step_count; i++) {
        if (profile->steps[i].event)
            steps[count++] = profile->steps[i];
        seconds += profile->steps[i].seconds;
        calls += profile->steps[i].calls;
    }
    qsort(steps, count, sizeof *steps, heaviest_first);

    cli_say("kernels       %s in %.0f calls, the mean of %zu profiled runs",
            cli_time_text(seconds / runs * 1e3), calls / runs, profile->run_count);
    cli_say("%s", "");
    cli_say("%10s %6s %6s %8s %8s %5s  %-11s  %s", "time", "share", "calls", "GB/s", "TFLOP/s", "step",
            "kind", "ONNX nodes");
    cli_json_open("profile", '[');
    for (size_t i = 0; i < count; i++)
        report_step(&steps[i], runs, seconds);
    cli_json_close(']');
}

/* ---- The trace, whose times are in microseconds ---- */

static void open_trace_event(const char *phase, const char *name)
{
    cli_json_open(NULL, '{');
    cli_json_text("ph", phase);
    cli_json_text("name", name);
    cli_json_integer("pid", 1);
    cli_json_integer("tid", 1);
}

static void name_track(const char *level, const char *name)
{
    open_trace_event("M", level);
    cli_json_open("args", '{');
    cli_json_text("name", name);
    cli_json_close('}');
    cli_json_close('}');
}

/* Perfetto drops a slice that overlaps the one before, as rounding could make it. Returns its end. */
static int64_t write_slice(const tenon_event *event, int64_t earliest_ns)
{
    int64_t start = (int64_t)(event->start * 1e9), duration = (int64_t)(event->duration * 1e9);
    start = start < earliest_ns ? earliest_ns : start;
    open_trace_event("X", nodes_text(event, false));
    cli_json_text("cat", event->kind);
    cli_json_word("ts", cli_format("%.3f", (double)start / 1e3));
    cli_json_word("dur", cli_format("%.3f", (double)duration / 1e3));
    cli_json_open("args", '{');
    cli_json_integer("step", event->step);
    cli_json_text("nodes", nodes_text(event, true));
    cli_json_word("bytes", cli_format("%.0f", event->bytes));
    cli_json_word("operations", cli_format("%.0f", event->operations));
    cli_json_close('}');
    cli_json_close('}');
    return start + duration + 1;
}

void cli_write_trace(const char *path, const cli_session *session)
{
    cli_json_open_file(path);
    cli_json_open("traceEvents", '[');
    name_track("process_name", "tenon");
    name_track("thread_name", tenon_device_name(session->device));
    const tenon_event *event;
    int64_t end = 0;
    for (size_t i = 0; (event = tenon_context_event(session->context, i)); i++)
        end = write_slice(event, end);
    cli_json_close(']');
    cli_json_close_file();
}
