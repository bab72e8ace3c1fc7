#include "runtime/program.h"

#include "runtime/options.h"

#define STATE_PREFIX "state:"

static tenon_status read_disabled_passes(const char *list, unsigned *out_passes, tenon_error *error)
{
    static const char *const names[] = {"simplify", "recognise", "fuse",
                                        "graphs",   "cudnn",     "winograd"}; /* in the order of their bits */
    for (size_t length; list && *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        int pass = 0;
        while (pass < TN_COUNT_OF(names) &&
               (strlen(names[pass]) != length || strncmp(list, names[pass], length) != 0))
            pass++;
        if (pass == TN_COUNT_OF(names))
            return tn_error(error, TENON_INVALID_ARGUMENT,
                            "there is no pass \"%.*s\" to disable; choose from simplify, recognise, fuse, "
                            "graphs, cudnn and winograd",
                            (int)length, list);
        *out_passes |= 1u << pass;
    }
    return TENON_OK;
}

static tenon_status read_flag(const char *key, const char *value, bool *out_flag, tenon_error *error)
{
    *out_flag = value && strcmp(value, "true") == 0;
    if (!value || *out_flag || strcmp(value, "false") == 0)
        return TENON_OK;
    return tn_error(error, TENON_INVALID_ARGUMENT, "\"%s\" must be \"true\" or \"false\", not \"%.100s\"",
                    key, value);
}

static tenon_status read_precision(tenon_program *program, const char *name, tenon_error *error)
{
    if (!name || strcmp(name, "fp32") == 0)
        return TENON_OK;
    program->allows_tf32 = strcmp(name, "tf32") == 0;
    program->rounded_dtype = strcmp(name, "bf16") == 0   ? TN_BF16
                             : strcmp(name, "fp16") == 0 ? TN_F16
                                                         : TENON_UNDEFINED;
    if (program->allows_tf32 || program->rounded_dtype)
        return TENON_OK;
    return tn_error(error, TENON_INVALID_ARGUMENT,
                    "there is no precision \"%.100s\"; choose \"fp32\", \"tf32\", \"bf16\" or \"fp16\"",
                    name);
}

static tenon_status add_state(tenon_program *program, const char *input_name, const char *output_name,
                              tenon_error *error)
{
    const tn_onnx_graph *graph = &program->model->graph;
    tn_state_pair pair;
    TN_CHECK(tn_find_value(program, true, input_name, &pair.input, error));
    TN_CHECK(tn_find_value(program, false, output_name, &pair.output, error));
    const tn_onnx_value *input = &graph->inputs[pair.input], *output = &graph->outputs[pair.output];
    if (tn_has_parts(input) || tn_has_parts(output))
        return tn_error(
            error, TENON_UNSUPPORTED,
            "input \"%.200s\" or output \"%.200s\" is not a tensor, which a state must be; feed it in "
            "each run",
            input_name, output_name);
    if (input->info.dtype && output->info.dtype && input->info.dtype != output->info.dtype)
        return tn_error(
            error, TENON_INVALID_ARGUMENT,
            "input \"%.200s\" is %s and output \"%.200s\" is %s; a state must pair two of one type",
            input_name, tenon_dtype_name(input->info.dtype), output_name,
            tenon_dtype_name(output->info.dtype));
    for (int i = 0; i < program->state_count; i++) {
        if (program->states[i].input == pair.input)
            return tn_error(error, TENON_INVALID_ARGUMENT,
                            "input \"%.200s\" is made a state twice; pair it with one output", input_name);
    }
    program->states[program->state_count++] = pair;
    return TENON_OK;
}

static tenon_status read_options(tenon_program *program, const tenon_option *options, tenon_error *error)
{
    enum { STRICT, DISABLE, PRECISION, RECOMPUTE, MEMORY_LIMIT, TUNE, STATE, OPTION_COUNT };
    const char *values[OPTION_COUNT];
    TN_CHECK(tn_read_options(options,
                             (const char *[]){"strict", "disable", "precision", "recompute", "memory_limit",
                                              "tune", (STATE_PREFIX "INPUT")},
                             OPTION_COUNT, values, error));
    TN_CHECK(read_flag("strict", values[STRICT], &program->strict, error));
    TN_CHECK(read_flag("tune", values[TUNE], &program->tunes, error));
    program->recomputes_blocks = values[RECOMPUTE] && strcmp(values[RECOMPUTE], "blocks") == 0;
    if (values[RECOMPUTE] && !program->recomputes_blocks && strcmp(values[RECOMPUTE], "cheap") != 0)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "\"recompute\" must be \"cheap\" or \"blocks\", not \"%.100s\"", values[RECOMPUTE]);
    program->memory_limit = SIZE_MAX;
    if (values[MEMORY_LIMIT] && !tn_parse_bytes(values[MEMORY_LIMIT], &program->memory_limit))
        return tn_error(
            error, TENON_INVALID_ARGUMENT,
            "\"memory_limit\" must be a positive number of bytes, or like \"512MB\" or \"2GB\", not "
            "\"%.100s\"",
            values[MEMORY_LIMIT]);
    for (; options && options->key; options++) {
        if (strncmp(options->key, STATE_PREFIX, strlen(STATE_PREFIX)) == 0)
            TN_CHECK(add_state(program, options->key + strlen(STATE_PREFIX),
                               options->value ? options->value : "", error));
    }
    TN_CHECK(read_precision(program, values[PRECISION], error));
    return read_disabled_passes(values[DISABLE], &program->disabled_passes, error);
}

static void index_names(void *argument)
{
    tenon_program *program = argument;
    const tn_onnx_graph *graph = &program->model->graph;
    program->states = TN_NEW(&program->arena, tn_state_pair, graph->input_count);
    for (int i = 0; i < graph->input_count; i++)
        tn_map_put_name(&program->arena, &program->input_names, graph->inputs[i].info.name,
                        &graph->inputs[i]);
    for (int i = 0; i < graph->output_count; i++)
        tn_map_put_name(&program->arena, &program->output_names, graph->outputs[i].info.name,
                        &graph->outputs[i]);
}

tenon_status tn_create_program(tenon_model *model, tenon_device *device, const tenon_option *options,
                               tenon_program **out_program, tenon_error *error)
{
    tenon_program *program = tn_allocate_zeroed(sizeof *program);
    if (!program)
        return tn_out_of_memory(error);
    program->references = 1;
    program->model = tn_model_retain(model);
    program->device = program->weights.device = tn_device_retain(device);
    tn_mutex_start(&program->compiling, TN_MUTEX_LONG);
    tn_cache_start(&program->variants);

    tenon_status status = tn_try(&program->arena, index_names, program, error);
    if (status == TENON_OK)
        status = read_options(program, options, error);
    if (status == TENON_OK)
        *out_program = program;
    else
        tenon_program_free(program);
    return status;
}

tenon_status tenon_compile(tenon_model *model, tenon_device *device, const tenon_option *options,
                           tenon_program **out_program, tenon_error *error)
{
    if (out_program)
        *out_program = NULL;
    if (!model || !device || !out_program)
        return tn_null_argument(error, __func__);
    TN_CHECK(tn_check_support(model, error));
    return tn_create_program(model, device, options, out_program, error);
}

tenon_program *tn_program_retain(tenon_program *program)
{
    program->references++;
    return program;
}

void tenon_program_free(tenon_program *program)
{
    if (!program || --program->references > 0)
        return;
    tn_cache_finish(&program->variants);
    tn_weights_free(&program->weights);
    tn_arena_free(&program->arena);
    tn_mutex_finish(&program->compiling);
    tenon_device_free(program->device);
    tenon_model_free(program->model);
    tn_free(program);
}

size_t tenon_program_variant_count(tenon_program *program)
{
    return (size_t)program->variants.added_count;
}

void tenon_program_trim(tenon_program *program)
{
    tn_cache_clear(&program->variants);
    if (tn_lock_within(&program->compiling, 0) == 0) {
        if (program->live_variant_count == 0)
            tn_weights_free(&program->weights);
        tn_unlock(&program->compiling);
    }
    tn_device *device = program->device;
    if (device->methods->trim)
        device->methods->trim(device);
    tn_pool_drop_spares(&device->pool);
    tn_pool_drop_spares(&device->host_pool);
}
