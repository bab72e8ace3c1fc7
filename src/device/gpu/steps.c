/* Handing each step of a plan to the code for its kind: once to prepare it, and in each run to launch it. */
#include "device/gpu/attention.h"
#include "device/gpu/commands.h"
#include "device/gpu/convolution.h"
#include "device/gpu/loops.h"
#include "device/gpu/matmul.h"
#include "device/gpu/matvec.h"
#include "device/gpu/quantized_matmul.h"
#include "device/gpu/routines.h"

static bool is_attention(const tn_step *step)
{
    return step->kind == TN_STEP_HEAVY && tn_is_attention(step->node);
}

/* ---- Preparing ---- */

/* A plan's kernels are shown by preparing its steps again, so what is shown is what runs. */
typedef struct preparation {
    tn_arena *arena;
    tn_gpu *gpu;
    const tn_plan *plan;
    const int *bias_leaders;
    TN_LIST(tn_gpu_kernel *) kernels; /* those that the plan's examples need */
    const char *note;                 /* on the last step, of what its kernels do not show */
} preparation;

static void need(preparation *job, tn_gpu_kernel *kernel)
{
    if (kernel->source)
        TN_PUSH(job->arena, &job->kernels, kernel);
}

static void *prepare_loops(preparation *job, const tn_step *step)
{
    tn_gpu_loops *loops = tn_gpu_print_loops(job->arena, step->kernel, job->gpu->architecture);
    need(job, &loops->code);
    return loops;
}

/* These take long to compile, so the methods that the examples do not need wait for a run that does. */
static void *prepare_attention(preparation *job, const tn_step *step)
{
    int leader = job->bias_leaders[step->id];
    tn_gpu_attention *attention = tn_gpu_prepare_attention(job->arena, job->plan, step, leader);
    tn_attention_method method = tn_gpu_choose_attention(job->gpu, step, NULL);
    tn_gpu_attention_kernels *likely = &attention->methods[method];
    for (int pass = 0; pass < likely->pass_count; pass++)
        need(job, &likely->passes[pass].kernel);
    need(job, &likely->summarise.kernel);
    need(job, &likely->summarise_by_keys.kernel);
    job->note =
        tn_format(job->arena, "%s (%s)", tn_primitive_name(step->node), tn_attention_method_name(method));
    if (likely->summarise.kernel.source)
        job->note = tn_format(job->arena, "%s, with the bias that step %d summarises", job->note, leader);
    return attention;
}

static void *prepare_convolution(preparation *job, const tn_step *step)
{
    tn_gpu_convolution *convolution = tn_gpu_prepare_convolution(job->arena, job->gpu, job->plan, step);
    const char *library = tn_gpu_convolution_library(job->gpu, job->plan, convolution);
    if (library)
        job->note = tn_format(job->arena, "%s, convolution%s", library,
                              tn_gpu_describe_library_epilogue(job->arena, &convolution->for_libraries));
    else
        need(job, &convolution->likely);
    return convolution;
}

static void *prepare_routine(preparation *job, const tn_step *step)
{
    tn_gpu_routine *routine = TN_NEW(job->arena, tn_gpu_routine, 1);
    *routine = tn_gpu_print_routine(job->arena, step->node);
    need(job, &routine->main.kernel);
    need(job, &routine->grouping.kernel);
    return routine;
}

static void *prepare_matvec(preparation *job, const tn_step *step)
{
    tn_gpu_matvec *matvec = tn_gpu_print_matvec(job->arena, job->gpu, job->plan, step);
    need(job, &matvec->code.kernel);
    return TN_COPY(job->arena, &(tn_gpu_matmul){.matvec = matvec}, 1);
}

static void *prepare_matmul(preparation *job, const tn_step *step)
{
    tn_gpu_matmul *matmul = tn_gpu_prepare_matmul(job->arena, job->plan, step);
    job->note = tn_format(job->arena, "cuBLASLt, %s product%s, stored as %s",
                          tenon_dtype_name(step->operands[0].dtype),
                          tn_gpu_describe_library_epilogue(job->arena, &matmul->epilogue),
                          tenon_dtype_name(matmul->epilogue.result_dtype));
    return matmul;
}

static void *prepare_quantized_matmul(preparation *job, const tn_step *step)
{
    tn_gpu_quantized_matmul *matmul = tn_gpu_prepare_quantized_matmul(job->arena, job->gpu, job->plan, step);
    need(job, &matmul->likely->kernel);
    if (matmul->likely == &matmul->dequantize)
        job->note = tn_format(job->arena, "cuBLASLt, product by dequantized columns%s",
                              tn_gpu_describe_library_epilogue(job->arena, &matmul->for_library));
    return matmul;
}

/* NULL for a step that the runtime runs. */
static void *prepare_step(preparation *job, const tn_step *step)
{
    job->note = NULL;
    if (step->kind != TN_STEP_HEAVY)
        return step->kind == TN_STEP_KERNEL ? prepare_loops(job, step) : NULL;
    if (is_attention(step))
        return prepare_attention(job, step);
    if (tn_gpu_is_convolution(step))
        return prepare_convolution(job, step);
    if (tn_gpu_is_routine(step))
        return prepare_routine(job, step);
    if (tn_gpu_is_quantized_matmul(step))
        return prepare_quantized_matmul(job, step);
    return tn_gpu_is_matvec(job->plan, step) ? prepare_matvec(job, step) : prepare_matmul(job, step);
}

static preparation start_preparing(tn_arena *arena, tn_device *device, const tn_plan *plan)
{
    return (preparation){arena, (tn_gpu *)device, plan, tn_gpu_find_bias_leaders(arena, plan)};
}

void tn_gpu_prepare(tn_device *device, tn_plan *plan, tn_weights *weights)
{
    (void)weights; /* every weight is read as the model stores it */
    preparation job = start_preparing(plan->arena, device, plan);
    for (int i = 0; i < plan->all_steps.count; i++)
        plan->all_steps.items[i]->prepared = prepare_step(&job, plan->all_steps.items[i]);
    tenon_error error;
    if (tn_gpu_load_kernels(job.gpu, plan->arena, job.kernels.items, job.kernels.count, TN_INDEX_32,
                            &error) != TENON_OK)
        tn_raise_error(plan->arena, &error);
}

/* ---- Showing ---- */

static void print_source(tn_text *text, tn_map *first_users, const tn_step *step, const char *source)
{
    const tn_step *first_user = tn_map_get_name(first_users, source);
    if (first_user) {
        tn_print(text, "// step %d: the kernel of step %d\n\n", step->id, first_user->id);
    } else {
        tn_map_put_name(text->arena, first_users, source, step);
        tn_print(text, "// step %d\n%s\n", step->id, source);
    }
}

void tn_gpu_print_kernels(tn_device *device, const tn_plan *plan, tn_text *text)
{
    tn_map first_users = {0};
    preparation job = start_preparing(text->arena, device, plan);
    for (int i = 0; i < plan->all_steps.count; i++) {
        const tn_step *step = plan->all_steps.items[i];
        job.kernels.count = 0;
        prepare_step(&job, step);
        if (job.note)
            tn_print(text, "// step %d: %s\n%s", step->id, job.note, job.kernels.count ? "" : "\n");
        for (int k = 0; k < job.kernels.count; k++)
            print_source(text, &first_users, step, job.kernels.items[k]->source);
    }
}

/* ---- Launching ---- */

static tenon_status queue_step(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                               tenon_error *error)
{
    if (step->kind == TN_STEP_KERNEL)
        return tn_gpu_launch_loops(stream, step->prepared, frame, error);
    if (is_attention(step))
        return tn_gpu_launch_attention(stream, step, frame, error);
    if (tn_gpu_is_convolution(step))
        return tn_gpu_launch_convolution(stream, step, frame, error);
    if (tn_gpu_is_routine(step))
        return tn_gpu_launch_routine(stream, step, frame, error);
    if (tn_gpu_is_quantized_matmul(step))
        return tn_gpu_launch_quantized_matmul(stream, step, frame, error);
    const tn_gpu_matmul *matmul = step->prepared;
    if (matmul->matvec)
        return tn_gpu_launch_matvec(stream, matmul->matvec, step, frame, error);
    return tn_gpu_launch_matmul(stream, step, frame, error);
}

tenon_status tn_gpu_launch(tn_stream *handle, const tn_step *step, const tn_frame *frame, tenon_error *error)
{
    tn_gpu_stream *stream = (tn_gpu_stream *)handle;
    stream->plan_arena = frame->plan->arena;
    tenon_status status = queue_step(stream, step, frame, error);
    if (frame->plan->forgoes_graphs)
        tn_gpu_forgo_graph(stream);
    return status;
}
