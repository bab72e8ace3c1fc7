/* tenon_explain(): rounds of compiling, until the examples fit the model. */
#include "explain/explain.h"

#include "runtime/options.h"

#define DIM_PREFIX "dim:"

/* Sizes usually settle in two rounds. Each guess at an input's elements takes one more. */
#define MOST_ROUNDS 40

typedef struct owned_report {
    tenon_report report;
    tn_arena arena;
} owned_report;

typedef struct job {
    tn_explanation e;
    tenon_model *model;
    tenon_device *device;
    const tenon_option *options;
    const tenon_tensor *inputs;
    size_t input_count;
    tenon_report *report;
    int rounds_left;
    bool is_done;
} job;

static void play_round(void *argument)
{
    job *j = argument;
    tn_explanation *e = &j->e;
    tn_survey(e);
    const tn_round *round = &e->round;
    if (j->rounds_left > 0 && round->sizes_moved)
        return;
    if (j->rounds_left > 0 && round->has_failed && round->guessed.count) {
        /* Once every guess has failed, the first is played again, for the report. */
        j->rounds_left = tn_guess_again(e) ? j->rounds_left : 1;
        return;
    }
    tn_write_report(e, j->report);
    j->is_done = true;
}

static void explain(void *argument)
{
    job *j = argument;
    tn_explanation *e = &j->e;
    TN_LIST(tenon_option) lists[2] = {{0}}; /* the program's options, and the sizes */
    for (const tenon_option *option = j->options; option && option->key; option++) {
        bool is_dim = strncmp(option->key, DIM_PREFIX, strlen(DIM_PREFIX)) == 0;
        TN_PUSH(e->arena, &lists[is_dim],
                (tenon_option){option->key + (is_dim ? strlen(DIM_PREFIX) : 0), option->value});
    }
    for (int i = 0; i < 2; i++)
        TN_PUSH(e->arena, &lists[i], (tenon_option){0});
    tenon_error error;
    if (tn_create_program(j->model, j->device, lists[0].items, &e->program, &error) != TENON_OK)
        tn_raise_error(e->arena, &error);
    tn_make_examples(e, tn_take_inputs_apart(e->arena, e->program, j->inputs, j->input_count),
                     lists[1].items);
    for (size_t i = 0; i < j->input_count; i++) {
        if (j->inputs[i].dtype == TENON_UNDEFINED)
            tn_leave_out_example(e, j->inputs[i].name);
    }
    tn_list_nodes(e);
    for (j->rounds_left = MOST_ROUNDS; !j->is_done; j->rounds_left--) {
        tn_arena_free(&e->round.arena);
        e->round = (tn_round){0};
        if (tn_try(&e->round.arena, play_round, j, &error) != TENON_OK)
            tn_raise_error(e->arena, &error);
    }
}

tenon_status tenon_explain(tenon_model *model, const char *device, const tenon_option *options,
                           const tenon_tensor *inputs, size_t input_count, tenon_report **out_report,
                           tenon_error *error)
{
    if (out_report)
        *out_report = NULL;
    if (!model || !device || (input_count && !inputs) || !out_report)
        return tn_null_argument(error, __func__);
    owned_report *owned = tn_allocate_zeroed(sizeof *owned);
    if (!owned)
        return tn_out_of_memory(error);
    job j = {{&owned->arena}, model, NULL, options, inputs, input_count, &owned->report};
    tenon_status status = tn_describe_device(device, &j.device, error);
    if (status == TENON_OK)
        status = tn_try(&owned->arena, explain, &j, error);
    tn_arena_free(&j.e.round.arena);
    tenon_program_free(j.e.program);
    tenon_device_free(j.device);
    if (status == TENON_OK)
        *out_report = &owned->report;
    else
        tenon_report_free(&owned->report);
    return status;
}

void tenon_report_free(tenon_report *report)
{
    if (report)
        tn_arena_free(&((owned_report *)report)->arena);
    tn_free(report);
}
