/* What the files of `tenon train` share. */
#ifndef TN_CLI_TRAIN_H
#define TN_CLI_TRAIN_H

#include "cli.h"
#include "tenon/train.h"

/* ---- train_data.c: arrays with one example in each row, cut into batches ---- */

typedef struct cli_row cli_row;

typedef struct cli_data {
    cli_tensors arrays;
    const char **paths; /* of each array */
    int64_t rows, batch_size, batches_per_epoch;

    bool shuffles;
    uint64_t seed;
    cli_row *order; /* of the rows in the epoch `ordered_epoch` */
    int64_t ordered_epoch;

    cli_tensors batch;
} cli_data;

/* `files` are NAME=FILE, or files whose arrays are named after inputs and a criterion's `target`. A
 * `batch_size` of 0 takes the one that the model fixes, or a default. */
cli_data cli_load_data(const tenon_model *model, cli_words files, const char *target, int64_t batch_size);

/* Fails unless the arrays are the trainer's inputs, with the types and shapes that it declares. `flag` is
 * what the user writes before NAME=FILE. */
void cli_check_data(const cli_data *data, const tenon_model *model, const tenon_trainer *trainer,
                    const char *flag);

/* Fills `data->batch` with a batch, counted from the start of the first epoch, and returns its rows. */
int64_t cli_fill_batch(cli_data *data, int64_t number);

/* ---- train_setup.c ---- */

typedef struct cli_training {
    const cli_train_flags *flags;
    tenon_device *device;
    tenon_trainer *trainer;
    cli_data data, evaluation;     /* with no rows if there is none */
    int64_t last_batch, last_step; /* the counts at which the run ends */
    const tenon_option *save_options;
} cli_training;

/* Reports what will be trained. */
cli_training cli_set_up_training(const cli_arguments *arguments);

/* ---- train_meter.c: a bar on a terminal, and otherwise a line now and then ---- */

typedef struct cli_meter {
    bool is_terminal, is_drawn;
    int64_t first_step, last_step, batches_per_epoch;
    double first_time, shown_time; /* when the first step ended, and when something was last shown */
    double loss_sum;
    int64_t loss_count; /* the steps since then */
} cli_meter;

cli_meter cli_start_meter(const tenon_progress *progress, int64_t last_step, int64_t batches_per_epoch);

/* Counts a step that had this mean loss. */
void cli_show_step(cli_meter *meter, const tenon_progress *progress, double loss);

/* Clears the bar's line for other text. The next step draws it again. */
void cli_clear_meter(cli_meter *meter);

#endif
