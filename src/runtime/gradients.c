/* Runs that give gradients. The forward and the backward pass are one plan, which a context may leave off and
 * take up again: what the backward pass needs simply stays in the workspace, and the sizes stay bound. */
#include "runtime/gradients.h"

#include "base/integer.h"
#include "base/tensor.h"
#include "runtime/context.h"
#include "runtime/options.h"

/* Names, which are `stride` bytes apart so that they may be the fields of tensors. */
typedef struct names {
    const void *first;
    size_t count, stride;
} names;

static const char *name_at(names list, size_t index)
{
    const char *name = *(const char *const *)((const char *)list.first + index * list.stride);
    return name ? name : "";
}

static names names_until_null(const char *const *list)
{
    names all = {list, 0, sizeof *list};
    while (list && list[all.count])
        all.count++;
    return all;
}

static names names_of(const tenon_tensor *tensors, size_t count)
{
    return (names){count ? &tensors->name : NULL, count, sizeof *tensors};
}

/* ---- The request ---- */

/* Where an input or an output stands in the request's list of them, or -1. */
static int *place_of(tenon_context *context, bool is_input, int index)
{
    return &context->gradient_places
                .items[is_input ? context->program->model->graph.output_count + index : index];
}

static tenon_status list_indices(tenon_context *context, bool are_inputs, names list, int *indices,
                                 tenon_error *error)
{
    for (size_t i = 0; i < list.count; i++) {
        TN_CHECK(tn_find_value(context->program, are_inputs, name_at(list, i), &indices[i], error));
        int *place = place_of(context, are_inputs, indices[i]);
        if (*place >= 0)
            return tn_error(error, TENON_INVALID_ARGUMENT, "\"%.200s\" is listed twice; list it once",
                            name_at(list, i));
        *place = (int)i;
    }
    return TENON_OK;
}

static tenon_status request_gradients(tenon_context *context, names of, names by, bool seeds_come_late,
                                      tenon_error *error)
{
    if (context->program->state_count)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "a program with state has no gradients; compile it without the \"state:\" options");
    TN_CHECK(TN_RESERVE(&context->gradient_indices, of.count + by.count, error));
    const tn_onnx_graph *graph = &context->program->model->graph;
    int place_count = graph->output_count + graph->input_count;
    TN_CHECK(TN_RESERVE(&context->gradient_places, place_count, error));
    for (int i = 0; i < place_count; i++)
        context->gradient_places.items[i] = -1;
    int *indices = context->gradient_indices.items;
    context->request.gradients =
        (tn_gradient_request){true, seeds_come_late, (int)of.count, (int)by.count, indices};
    TN_CHECK(list_indices(context, false, of, indices, error));
    TN_CHECK(list_indices(context, true, by, indices + of.count, error));
    for (size_t i = 0; i < by.count; i++) {
        const tenon_tensor *input = context->request.inputs[indices[of.count + i]];
        if (!input || !tn_is_float(input->dtype))
            return tn_error(error, TENON_INVALID_ARGUMENT, "input \"%.200s\" has no gradient, since it %s",
                            name_at(by, i), input ? "is not of a float type" : "is not fed; feed it");
    }
    return TENON_OK;
}

/* ---- Seeds ---- */

static tenon_status check_seed(tenon_context *context, const tenon_tensor *seed, tn_value output,
                               tenon_error *error)
{
    int64_t shape[TN_MAX_RANK];
    tn_size_values(&context->bindings, output->dims, output->rank, shape);
    TN_CHECK(tn_check_tensor(context->device, "the gradient of output", seed, error));
    if (tn_has_type_and_shape(seed, &(tenon_tensor){.dtype = output->dtype, output->rank, shape}))
        return TENON_OK;
    tn_shape_text given, needed;
    return tn_error(error, TENON_INVALID_ARGUMENT,
                    "the gradient of output \"%.200s\" is %s%s, but that output is %s%s; give one like it",
                    seed->name, tenon_dtype_name(seed->dtype),
                    tn_format_shape(&given, seed->rank, seed->shape), tenon_dtype_name(output->dtype),
                    tn_format_shape(&needed, output->rank, shape));
}

/* They become the inputs that follow the model's own. */
static tenon_status accept_seeds(tenon_context *context, const tenon_tensor *seeds, size_t count,
                                 tenon_error *error)
{
    const tn_request *request = &context->request;
    const tenon_tensor **accepted = request->inputs + context->program->model->graph.input_count;
    int expected_count = request->gradients.seeded_count;
    if (count != (size_t)expected_count)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "%zu gradients of outputs are given, but the forward run named %d; give one for each",
                        count, expected_count);
    for (size_t i = 0; i < count; i++) {
        int output = 0;
        TN_CHECK(tn_find_value(context->program, false, name_at(names_of(seeds, count), i), &output, error));
        int place = *place_of(context, false, output);
        if (place < 0 || accepted[place])
            return tn_error(
                error, TENON_INVALID_ARGUMENT,
                "the gradient of output \"%.200s\" is given twice, or the forward run did not name it",
                seeds[i].name);
        tn_value value = context->variant->lowered->body.results.items[request->output_count + place];
        TN_CHECK(check_seed(context, &seeds[i], value, error));
        accepted[place] = &seeds[i];
    }
    context->has_seeds = true;
    return tn_place_inputs(context, error);
}

/* ---- Gradients ---- */

/* Has each gradient go where the caller wants it, and finds how far the plan must run for them all. */
static tenon_status want_gradients(tenon_context *context, tenon_tensor *gradients, size_t count,
                                   int *out_end, tenon_error *error)
{
    const tn_variant *variant = context->variant;
    for (size_t i = 0; i < count; i++) {
        int input = 0;
        TN_CHECK(
            tn_find_value(context->program, true, name_at(names_of(gradients, count), i), &input, error));
        TN_CHECK(tn_check_destination(context->device, "the gradient of input", &gradients[i], error));
        int place = *place_of(context, true, input);
        int result = place < 0 ? -1 : variant->gradient_results[place];
        if (place < 0 || (result >= 0 && context->pending.items[result].is_claimed))
            return tn_error(
                error, TENON_INVALID_ARGUMENT,
                "the gradient of input \"%.200s\" has been taken, or the forward run did not name it",
                gradients[i].name);
        if (result < 0) {
            gradients[i].dtype = TENON_UNDEFINED;
            continue;
        }
        context->pending.items[result].wanted = &gradients[i];
        context->pending.items[result].is_claimed = true;
        /* The caller may update an input as soon as it has its gradient. */
        const tn_plan *plan = variant->plan;
        if (plan)
            *out_end = (int)tn_max(*out_end, tn_max(plan->output_ends[result], plan->input_ends[input]));
    }
    return TENON_OK;
}

/* ---- The passes ---- */

static tenon_status start(tenon_context *context, tenon_tensor *outputs, size_t output_count, names of,
                          names by, bool seeds_come_late, tenon_error *error)
{
    TN_CHECK(request_gradients(context, of, by, seeds_come_late, error));
    return tn_start_variant(context, outputs, output_count, error);
}

static tenon_status run_forward(tenon_context *context, tenon_error *error)
{
    const tn_plan *plan = context->variant->plan;
    TN_CHECK(tn_execute(context, plan ? plan->first_seed_reader : 0, error));
    return tn_finish_outputs(context, error);
}

static tenon_status run_backward(tenon_context *context, const tenon_tensor *seeds, size_t seed_count,
                                 tenon_tensor *gradients, size_t count, int end, tenon_error *error)
{
    if (!context->has_seeds)
        TN_CHECK(accept_seeds(context, seeds, seed_count, error));
    else if (seed_count)
        return tn_error(
            error, TENON_INVALID_ARGUMENT,
            "the gradients of the outputs have been given; give them only in the first backward call");
    TN_CHECK(want_gradients(context, gradients, count, &end, error));
    TN_CHECK(tn_execute(context, end, error));
    return tn_finish_outputs(context, error);
}

tenon_status tenon_forward(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                           tenon_tensor *outputs, size_t output_count, const char *const *of,
                           const char *const *by, tenon_error *error)
{
    if (!context || (input_count && !inputs) || (output_count && !outputs) || !of || !by)
        return tn_null_argument(error, __func__);
    if (context->program->model->has_parts)
        return tn_error(
            error, TENON_UNSUPPORTED,
            "the model has a container or an optional among its inputs or outputs, and a run with "
            "gradients takes only tensors there; export it with tensors");
    names seeded = names_until_null(of), variables = names_until_null(by);
    TN_CHECK(tn_begin_run(context, inputs, input_count, seeded.count, output_count + variables.count, error));
    tenon_status status = start(context, outputs, output_count, seeded, variables, true, error);
    if (status == TENON_OK)
        status = run_forward(context, error);
    return tn_end_call(context, status, true);
}

tenon_status tenon_backward(tenon_context *context, const tenon_tensor *output_gradients, size_t output_count,
                            tenon_tensor *input_gradients, size_t input_count, tenon_error *error)
{
    if (!context || (output_count && !output_gradients) || (input_count && !input_gradients))
        return tn_null_argument(error, __func__);
    if (!context->is_left_off)
        return tn_error(
            error, TENON_INVALID_ARGUMENT,
            "the context holds no forward run; call tenon_forward() first, and nothing else between");
    TN_CHECK(tn_begin_call(context, error));
    tenon_status status =
        run_backward(context, output_gradients, output_count, input_gradients, input_count, 0, error);
    return tn_end_call(context, status, true);
}

tenon_status tn_run_gradients(tenon_context *context, const tn_gradient_run *run, tenon_error *error)
{
    TN_CHECK(tn_begin_run(context, run->inputs, run->input_count, run->seed_count,
                          run->output_count + run->gradient_count, error));
    tenon_status status =
        start(context, run->outputs, run->output_count, names_of(run->seeds, run->seed_count),
              names_of(run->gradients, run->gradient_count), false, error);
    if (status == TENON_OK)
        status = run_backward(context, run->seeds, run->seed_count, run->gradients, run->gradient_count,
                              INT32_MAX, error);
    return tn_end_call(context, status, false);
}

static tenon_status show(tenon_context *context, const tn_gradient_run *run, const char *stage,
                         char **out_text, tenon_error *error)
{
    TN_CHECK(request_gradients(context, names_of(run->seeds, run->seed_count),
                               names_of(run->gradients, run->gradient_count), false, error));
    TN_CHECK(tn_match_outputs(context->program, run->outputs, run->output_count, &context->request, error));
    return tn_show_stage(context->program, &context->request, stage, out_text, error);
}

tenon_status tn_inspect_gradients(tenon_program *program, const tn_gradient_run *run, const char *stage,
                                  char **out_text, tenon_error *error)
{
    tenon_context *context;
    TN_CHECK(tenon_context_create(program, &context, error));
    tenon_status status =
        tn_begin_run(context, run->inputs, run->input_count, run->seed_count, run->output_count, error);
    if (status == TENON_OK)
        status = tn_end_call(context, show(context, run, stage, out_text, error), false);
    tenon_context_free(context);
    return status;
}
