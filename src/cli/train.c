/* `tenon train`: trains a model on arrays. Its place in the data follows from the trainer's count of batches,
 * so a run that goes on from a checkpoint takes the batches that the first would have. */
#include "train.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

/* A shell's status for a program that a signal ended is this plus the signal's number. */
#define SIGNALLED 128

#define MOST_SKIPS_NOTED 5

typedef struct run {
    cli_training training;
    const tenon_progress *progress;
    cli_meter meter;
    int64_t saved_batches, evaluated_steps; /* when those last happened */
    int64_t skipped_steps;                  /* in this run */
    double loss_sum, loss, evaluation_loss; /* over the pending batches, of the last step, and the last one */
    int64_t loss_count;
} run;

static volatile sig_atomic_t stop_signal;

static void ask_to_stop(int number)
{
    stop_signal = number;
}

/* A second signal ends the program at once, which leaves the last checkpoint whole. */
static void catch_signals(void)
{
    struct sigaction action = {.sa_handler = ask_to_stop, .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    /* A file that outgrows its limit is then an error like a full disk. */
    signal(SIGXFSZ, SIG_IGN);
}

/* ---- Files ---- */

static void save(run *r, const char *path)
{
    if (!path || (r->saved_batches == r->progress->batches && !r->progress->pending_batches))
        return;
    tenon_error error;
    tenon_status status = tenon_trainer_save(r->training.trainer, path, r->training.save_options, &error);
    if (status != TENON_OK)
        cli_clear_meter(&r->meter);
    cli_check(status, &error);
    /* A step that ends early changes the weights with no further batch. */
    r->saved_batches = r->progress->pending_batches ? -1 : r->progress->batches;
}

/* The batch has changed nothing, so what came before it can be kept. */
_Noreturn static void fail_in_batch(run *r, const char *kind, int64_t number, const tenon_error *error)
{
    const char *path = r->progress->steps >= r->meter.first_step ? r->training.flags->checkpoint : NULL;
    cli_clear_meter(&r->meter);
    if (path && tenon_trainer_save(r->training.trainer, path, r->training.save_options, NULL) == TENON_OK)
        cli_note("saved step %" PRId64 " as %s", r->progress->steps, path);
    cli_fail(error->status, "%s %" PRId64 ": %s", kind, number + 1, error->message);
}

/* ---- Steps ---- */

static void pass_on_warning(run *r)
{
    const char *warning = tenon_trainer_warning(r->training.trainer);
    if (warning) {
        cli_clear_meter(&r->meter);
        cli_note("warning: %s", warning);
    }
}

/* The mean over the first `batch_count` batches, each weighted by its rows; NaN if a signal cuts it short. */
static double measure_loss(run *r, int64_t batch_count)
{
    cli_data *data = &r->training.evaluation;
    double sum = 0, rows = 0;
    for (int64_t i = 0; i < batch_count; i++) {
        if (stop_signal)
            return NAN;
        double loss, weight = (double)cli_fill_batch(data, i);
        tenon_error error;
        if (tenon_trainer_evaluate(r->training.trainer, data->batch.items, data->batch.count, NULL, 0, &loss,
                                   &error) != TENON_OK)
            fail_in_batch(r, "evaluation batch", i, &error);
        pass_on_warning(r);
        sum += weight * loss;
        rows += weight;
    }
    return sum / rows;
}

static void evaluate(run *r)
{
    if (!r->training.evaluation.rows || r->evaluated_steps == r->progress->steps)
        return;
    double loss = measure_loss(r, r->training.evaluation.batches_per_epoch);
    if (stop_signal)
        return;
    r->evaluation_loss = loss;
    r->evaluated_steps = r->progress->steps;
    cli_clear_meter(&r->meter);
    cli_say("step %" PRId64 ": evaluation loss %.6g", r->progress->steps, loss);
    cli_flush();
}

static void note_if_skipped(run *r)
{
    if (!r->progress->skipped_last_step || r->progress->scales_loss || ++r->skipped_steps > MOST_SKIPS_NOTED)
        return;
    cli_clear_meter(&r->meter);
    cli_note("warning: step %" PRId64
             " was skipped, as its gradient is not finite; check the data, or lower --lr%s",
             r->progress->steps, r->skipped_steps == MOST_SKIPS_NOTED ? ". Later ones are only counted" : "");
}

static bool is_multiple(int64_t step, int64_t period)
{
    return period && step % period == 0;
}

static void end_step(run *r, bool ends_epoch)
{
    const cli_train_flags *flags = r->training.flags;
    const tenon_progress *now = r->progress;
    r->loss = r->loss_count ? r->loss_sum / (double)r->loss_count : NAN;
    r->loss_sum = 0;
    r->loss_count = 0;
    note_if_skipped(r);
    cli_show_step(&r->meter, now, r->loss);
    if (now->steps == r->training.last_step ||
        (flags->evaluate_every ? is_multiple(now->steps, flags->evaluate_every) : ends_epoch))
        evaluate(r);
    if (is_multiple(now->steps, flags->checkpoint_every))
        save(r, flags->checkpoint);

    cli_json_open(NULL, '{');
    cli_json_integer("step", now->steps);
    cli_json_real("loss", r->loss);
    cli_json_real("learning_rate", now->learning_rate);
    cli_json_real("gradient_norm", now->gradient_norm);
    if (r->evaluated_steps == now->steps)
        cli_json_real("evaluation_loss", r->evaluation_loss);
    cli_json_close('}');
}

static void run_batch(run *r)
{
    cli_data *data = &r->training.data;
    int64_t number = r->progress->batches;
    tenon_error error;
    cli_fill_batch(data, number);
    if (tenon_trainer_step(r->training.trainer, data->batch.items, data->batch.count, &error) != TENON_OK)
        fail_in_batch(r, cli_format("epoch %" PRId64 ", batch", number / data->batches_per_epoch + 1),
                      number % data->batches_per_epoch, &error);
    pass_on_warning(r);
    r->loss_sum += r->progress->loss;
    r->loss_count++;
}

static void run_steps(run *r)
{
    const tenon_progress *now = r->progress;
    int64_t per_epoch = r->training.data.batches_per_epoch;
    int64_t epoch = (now->batches - now->pending_batches) / per_epoch;
    cli_json_open("log", '[');
    while (now->steps < r->training.last_step && !stop_signal) {
        tenon_error error;
        if (now->batches < r->training.last_batch)
            run_batch(r);
        else /* the last step may be short of batches */
            cli_check(tenon_trainer_update(r->training.trainer, &error), &error);
        if (now->pending_batches)
            continue;
        end_step(r, now->batches / per_epoch > epoch);
        epoch = now->batches / per_epoch;
    }
    cli_json_close(']');
    cli_clear_meter(&r->meter);
}

/* ---- The whole run ---- */

static void report_totals(const run *r, double seconds)
{
    const tenon_progress *now = r->progress;
    double peak = (double)tenon_device_peak_bytes(r->training.device);
    if (now->steps >= r->meter.first_step)
        cli_say("step %" PRId64 ": loss %.6g, after %s with at most %s on the device", now->steps, r->loss,
                cli_time_text(seconds * 1e3), cli_bytes_text(peak));
    if (now->skipped_steps)
        cli_say("%" PRId64 " of the steps changed nothing, as their gradient %s", now->skipped_steps,
                now->scales_loss ? "overflowed; the loss scale adapts" : "was not finite");
    cli_json_integer("steps", now->steps);
    cli_json_integer("batches", now->batches);
    cli_json_integer("skipped_steps", now->skipped_steps);
    cli_json_real("loss", r->loss);
    cli_json_real("evaluation_loss", r->evaluation_loss);
    cli_json_real("seconds", seconds);
    cli_json_real("peak_bytes", peak);
}

/* Work is not thrown away for want of a name. */
static const char *spare_checkpoint_path(int64_t step)
{
    const char *path = cli_format("interrupted-step-%" PRId64 ".onnx", step);
    for (int copy = 2; access(path, F_OK) == 0; copy++)
        path = cli_format("interrupted-step-%" PRId64 "-%d.onnx", step, copy);
    return path;
}

static void write_files(run *r, bool is_interrupted)
{
    const cli_train_flags *flags = r->training.flags;
    const char *checkpoint =
        flags->checkpoint || !is_interrupted ? flags->checkpoint : spare_checkpoint_path(r->progress->steps);
    save(r, checkpoint);
    if (checkpoint) {
        cli_say(is_interrupted ? "interrupted; to go on, train the checkpoint %s" : "saved the checkpoint %s",
                checkpoint);
        cli_json_text("checkpoint", checkpoint);
    }
    if (flags->export && !is_interrupted) {
        const tenon_option options[] = {{"external_data", flags->external_data ? "true" : "false"}, {0}};
        tenon_error error;
        cli_check(tenon_trainer_export(r->training.trainer, flags->export, options, &error), &error);
        cli_say("exported %s", flags->export);
        cli_json_text("export", flags->export);
    }
    cli_json_bool("interrupted", is_interrupted);
}

static int train(run *r)
{
    r->progress = tenon_trainer_progress(r->training.trainer);
    r->meter = cli_start_meter(r->progress, r->training.last_step, r->training.data.batches_per_epoch);
    catch_signals();
    cli_flush();
    /* Evaluation data that the model refuses should not wait for the end of an epoch to say so. */
    if (r->training.evaluation.rows)
        measure_loss(r, 1);
    double start = cli_seconds();
    run_steps(r);
    evaluate(r);
    int signal_number = stop_signal;
    report_totals(r, cli_seconds() - start);
    write_files(r, signal_number != 0);
    return signal_number ? SIGNALLED + signal_number : 0;
}

int cli_train(const cli_arguments *arguments)
{
    run r = {cli_set_up_training(arguments), .saved_batches = -1, .evaluated_steps = -1, .loss = NAN,
             .evaluation_loss = NAN};
    int status = arguments->train.list ? 0 : train(&r);
    cli_free_tensors(r.training.data.arrays);
    cli_free_tensors(r.training.evaluation.arrays);
    tenon_trainer_free(r.training.trainer);
    tenon_device_free(r.training.device);
    return status;
}
