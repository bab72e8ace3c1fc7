/* The CPU as a device, with the best instruction set that it has. */
#include <stdio.h>

#include "device/cpu/cpu.h"
#include "device/cpu/instruction_sets.h"

static tenon_status choose_instruction_set(const char *name, tn_instruction_set *out_set, tenon_error *error)
{
    tn_instruction_set sets[TN_MAX_INSTRUCTION_SETS];
    int count = tn_find_instruction_sets(sets);
    for (int i = 0; i < count; i++) {
        if (!name || !*name || strcmp(name, sets[i].name) == 0) {
            *out_set = sets[i];
            return TENON_OK;
        }
    }
    tn_error(error, TENON_INVALID_ARGUMENT,
             "this CPU has no instruction set \"%.100s\"; set \"isa\" or TENON_ISA to", name);
    for (int i = 0; i < count; i++)
        tn_error_append(error, " \"%s\"%s", sets[i].name, i + 1 < count ? " or" : "");
    return TENON_INVALID_ARGUMENT;
}

static void close_device(tn_device *device)
{
    tn_thread_pool_free(((tn_cpu *)device)->pool);
    tn_free(device);
}

static void prepare(tn_device *device, tn_plan *plan, tn_weights *weights)
{
    const tn_cpu *cpu = (tn_cpu *)device;
    for (int i = 0; i < plan->all_steps.count; i++) {
        tn_step *step = plan->all_steps.items[i];
        if (step->kind == TN_STEP_KERNEL)
            step->prepared = tn_cpu_prepare_kernel(cpu, plan->arena, step->kernel);
        else if (step->kind == TN_STEP_HEAVY && tn_is_heavy(step->node))
            step->prepared = tn_cpu_prepare_heavy(cpu, plan, step, weights);
    }
}

static void print_kernels(tn_device *device, const tn_plan *plan, tn_text *text)
{
    (void)device;
    tn_print_plan_kernels(text, plan);
}

static tenon_status open_stream(tn_device *device, tn_stream **out_stream, tenon_error *error)
{
    tn_cpu_stream *stream = tn_allocate(sizeof *stream);
    if (!stream)
        return tn_out_of_memory(error);
    *stream = (tn_cpu_stream){(tn_cpu *)device, {((tn_cpu *)device)->pool}};
    *out_stream = (tn_stream *)stream;
    return TENON_OK;
}

static void close_stream(tn_stream *opaque)
{
    tn_cpu_stream *stream = (tn_cpu_stream *)opaque;
    tn_scratch_free(&stream->team.scratch);
    tn_scratch_free(&stream->kernel_scratch);
    tn_scratch_free(&stream->bias_scratch);
    for (int i = 0; i < TN_COUNT_OF(stream->weight_scratch); i++)
        tn_scratch_free(&stream->weight_scratch[i]);
    tn_free(stream);
}

/* False if there is no memory. */
static bool run_heavy(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame)
{
    switch (step->node->primitive) {
    case TN_SCATTER: tn_cpu_scatter(stream, step, frame); return true;
    case TN_SCAN: tn_cpu_scan(stream, step, frame); return true;
    case TN_SORT: return tn_cpu_sort(stream, step, frame);
    default: return tn_cpu_run_heavy(stream, step, frame);
    }
}

static tenon_status launch(tn_stream *opaque, const tn_step *step, const tn_frame *frame, tenon_error *error)
{
    tn_cpu_stream *stream = (tn_cpu_stream *)opaque;
    tn_start_watch(&stream->team.watch, frame->is_cancellable);
    bool ran = step->kind == TN_STEP_KERNEL ? tn_cpu_run_kernel(stream, step->prepared, frame)
                                            : run_heavy(stream, step, frame);
    return ran ? tn_watch_status(&stream->team.watch, error) : tn_out_of_memory(error);
}

static tenon_status take_fault(tn_stream *opaque, tn_fault *out_fault, tenon_error *error)
{
    (void)error;
    tn_cpu_stream *stream = (tn_cpu_stream *)opaque;
    *out_fault = stream->fault;
    stream->fault = (tn_fault){0};
    return TENON_OK;
}

tenon_status tn_cpu_open(int threads, const char *isa, tn_device **out_device, tenon_error *error)
{
    static const tn_device_methods methods = {.close = close_device,
                                              .prepare = prepare,
                                              .print_kernels = print_kernels,
                                              .open_stream = open_stream,
                                              .close_stream = close_stream,
                                              .launch = launch,
                                              .wait = take_fault,
                                              .clock = &tn_cpu_clock};
    tn_instruction_set set;
    TN_CHECK(choose_instruction_set(isa, &set, error));
    tn_cpu *cpu = tn_allocate(sizeof *cpu);
    if (!cpu)
        return tn_out_of_memory(error);
    *cpu = (tn_cpu){
        {&methods, &tn_cpu_target, TENON_MEMORY_HOST, .name = "cpu"}, set.blocks, set.heavy, set.dots};
    snprintf(cpu->device.description, sizeof cpu->device.description, "%d thread%s, %s", threads,
             threads == 1 ? "" : "s", set.name);
    tenon_status status = tn_thread_pool_create(threads, &cpu->pool, error);
    if (status == TENON_OK)
        *out_device = &cpu->device;
    else
        tn_free(cpu);
    return status;
}
