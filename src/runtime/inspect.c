/* Showing a stage of the compiler, for the inputs of a first run. */
#include "runtime/context.h"
#include "runtime/options.h"

typedef struct inspection {
    tn_arena arena;
    tenon_context *context;
    const tenon_tensor *inputs;
    size_t input_count;
    const char *stage;
    char **out_text;
} inspection;

static void inspect(void *argument)
{
    inspection *job = argument;
    tn_arena *arena = &job->arena;
    tenon_context *context = job->context;
    tenon_program *program = context->program;
    tn_tensors inputs = tn_take_inputs_apart(arena, program, job->inputs, job->input_count);
    tenon_error error;
    if (tn_begin_run(context, inputs.items, (size_t)inputs.count, 0,
                     (size_t)program->model->graph.output_count, &error) != TENON_OK)
        tn_raise_error(arena, &error);
    tn_request_all_outputs(program, &context->request);
    tn_request_states(context);
    tenon_status status = tn_show_stage(program, &context->request, job->stage, job->out_text, &error);
    if (tn_end_call(context, status, false) != TENON_OK)
        tn_raise_error(arena, &error);
}

tenon_status tenon_program_inspect(tenon_program *program, const tenon_tensor *inputs, size_t input_count,
                                   const char *stage, char **out_text, tenon_error *error)
{
    if (out_text)
        *out_text = NULL;
    if (!program || (input_count && !inputs) || !stage || !out_text)
        return tn_null_argument(error, __func__);
    inspection job = {.inputs = inputs, .input_count = input_count, .stage = stage, .out_text = out_text};
    TN_CHECK(tenon_context_create(program, &job.context, error));
    tenon_status status = tn_try(&job.arena, inspect, &job, error);
    tenon_context_free(job.context);
    tn_arena_free(&job.arena);
    return status;
}
