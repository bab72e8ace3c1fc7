/* Opening a GPU, its memory, and handing each step of a plan to the code that runs its kind. */
#include <stdio.h>
#include <string.h>

#include "device/gpu/attention.h"
#include "device/gpu/choices.h"
#include "device/gpu/commands.h"
#include "device/gpu/convolution.h"
#include "device/gpu/loops.h"
#include "device/gpu/matmul.h"
#include "device/gpu/matvec.h"
#include "device/gpu/modules.h"
#include "device/gpu/routines.h"

tenon_status tn_gpu_enter(tn_gpu *gpu, tenon_error *error)
{
    return tn_cuda_check(&gpu->cuda, gpu->cuda.cuCtxPushCurrent_v2(gpu->context), "use the GPU", error);
}

void tn_gpu_leave(tn_gpu *gpu)
{
    CUcontext left;
    gpu->cuda.cuCtxPopCurrent_v2(&left);
}

static void *allocate(tn_device *device, size_t bytes)
{
    tn_gpu *gpu = (tn_gpu *)device;
    if (tn_gpu_enter(gpu, NULL) != TENON_OK)
        return NULL;
    CUdeviceptr address;
    CUresult result = gpu->cuda.cuMemAlloc_v2(&address, bytes ? bytes : 1);
    tn_gpu_leave(gpu);
    return result == CUDA_SUCCESS ? (void *)(uintptr_t)address : NULL;
}

static void free_memory(tn_device *device, void *memory)
{
    tn_gpu *gpu = (tn_gpu *)device;
    if (!memory || tn_gpu_enter(gpu, NULL) != TENON_OK)
        return;
    gpu->cuda.cuMemFree_v2(tn_cuda_address(memory));
    tn_gpu_leave(gpu);
}

static tenon_status upload_weight(tn_device *device, void *to, const void *from, size_t bytes,
                                  tenon_error *error)
{
    tn_gpu *gpu = (tn_gpu *)device;
    if (bytes == 0)
        return TENON_OK;
    TN_CHECK(tn_gpu_enter(gpu, error));
    CUresult result = gpu->cuda.cuMemcpyHtoDAsync_v2(tn_cuda_address(to), from, bytes, gpu->upload_queue);
    if (result == CUDA_SUCCESS)
        result = gpu->cuda.cuStreamSynchronize(gpu->upload_queue);
    tn_gpu_leave(gpu);
    return tn_cuda_check(&gpu->cuda, result, "copy a weight to the GPU", error);
}

static bool is_attention(const tn_step *step)
{
    return step->kind == TN_STEP_HEAVY && tn_is_attention(step->node);
}

static void prepare(tn_device *device, tn_plan *plan, tn_weights *weights)
{
    (void)weights; /* every weight is read as the model stores it */
    TN_LIST(tn_gpu_kernel *) kernels = {0};
    const int *bias_leaders = tn_gpu_find_bias_leaders(plan->arena, plan);
    for (int i = 0; i < plan->all_steps.count; i++) {
        tn_step *step = plan->all_steps.items[i];
        if (step->kind == TN_STEP_KERNEL) {
            tn_gpu_loops *loops =
                tn_gpu_print_loops(plan->arena, step->kernel, ((tn_gpu *)device)->architecture);
            step->prepared = loops;
            TN_PUSH(plan->arena, &kernels, &loops->code);
        } else if (is_attention(step)) {
            /* These take long to compile, so the methods that the examples do not need wait for a run that
             * does. */
            tn_gpu_attention *attention = tn_gpu_prepare_attention(plan->arena, plan, step, bias_leaders[i]);
            tn_gpu_attention_kernels *likely =
                &attention->methods[tn_gpu_choose_attention((tn_gpu *)device, step, NULL)];
            step->prepared = attention;
            for (int pass = 0; pass < likely->pass_count; pass++)
                TN_PUSH(plan->arena, &kernels, &likely->passes[pass].kernel);
            if (likely->summarise.kernel.source)
                TN_PUSH(plan->arena, &kernels, &likely->summarise.kernel);
            if (likely->summarise_by_keys.kernel.source)
                TN_PUSH(plan->arena, &kernels, &likely->summarise_by_keys.kernel);
        } else if (tn_gpu_is_convolution(step)) {
            tn_gpu_convolution *convolution =
                tn_gpu_prepare_convolution(plan->arena, (tn_gpu *)device, plan, step);
            step->prepared = convolution;
            if (!tn_gpu_convolution_library((tn_gpu *)device, plan, convolution))
                TN_PUSH(plan->arena, &kernels, &convolution->likely);
        } else if (tn_gpu_is_routine(step)) {
            tn_gpu_routine *routine = TN_NEW(plan->arena, tn_gpu_routine, 1);
            *routine = tn_gpu_print_routine(plan->arena, step->node);
            step->prepared = routine;
            TN_PUSH(plan->arena, &kernels, &routine->main);
            if (routine->grouping.source)
                TN_PUSH(plan->arena, &kernels, &routine->grouping);
        } else if (tn_gpu_is_matvec(plan, step)) {
            tn_gpu_matvec *matvec = tn_gpu_print_matvec(plan->arena, (tn_gpu *)device, plan, step);
            step->prepared = TN_COPY(plan->arena, &(tn_gpu_matmul){.matvec = matvec}, 1);
            TN_PUSH(plan->arena, &kernels, &matvec->code);
        } else if (step->kind == TN_STEP_HEAVY) {
            step->prepared = tn_gpu_prepare_matmul(plan, step);
        }
    }
    tenon_error error;
    if (tn_gpu_load_kernels((tn_gpu *)device, plan->arena, kernels.items, kernels.count, TN_INDEX_32,
                            &error) != TENON_OK)
        tn_raise_error(plan->arena, &error);
}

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

static void print_kernels(tn_device *device, const tn_plan *plan, tn_text *text)
{
    tn_map first_users = {0};
    const int *bias_leaders = tn_gpu_find_bias_leaders(text->arena, plan);
    for (int i = 0; i < plan->all_steps.count; i++) {
        const tn_step *step = plan->all_steps.items[i];
        if (is_attention(step)) {
            tn_attention_method method = tn_gpu_choose_attention((tn_gpu *)device, step, NULL);
            const tn_gpu_attention_kernels *likely =
                &tn_gpu_prepare_attention(text->arena, plan, step, bias_leaders[i])->methods[method];
            tn_print(text, "// step %d: %s (%s)", step->id, tn_primitive_name(step->node),
                     tn_attention_method_name(method));
            if (likely->summarise.kernel.source)
                tn_print(text, ", with the bias that step %d summarises", bias_leaders[i]);
            tn_print(text, "\n");
            for (int pass = 0; pass < likely->pass_count; pass++)
                print_source(text, &first_users, step, likely->passes[pass].kernel.source);
        } else if (tn_gpu_is_convolution(step)) {
            tn_gpu_convolution *convolution =
                tn_gpu_prepare_convolution(text->arena, (tn_gpu *)device, plan, step);
            const char *library = tn_gpu_convolution_library((tn_gpu *)device, plan, convolution);
            if (library)
                tn_print(text, "// step %d: %s, convolution%s%s%s\n\n", step->id, library,
                         convolution->for_libraries.bias ? " + bias" : "",
                         convolution->for_libraries.residual ? " + residual" : "",
                         convolution->for_libraries.has_relu ? ", ReLU" : "");
            else
                print_source(text, &first_users, step, convolution->likely.source);
        } else if (tn_gpu_is_routine(step)) {
            print_source(text, &first_users, step, tn_gpu_print_routine(text->arena, step->node).main.source);
        } else if (tn_gpu_is_matvec(plan, step)) {
            print_source(text, &first_users, step,
                         tn_gpu_print_matvec(text->arena, (tn_gpu *)device, plan, step)->code.source);
        } else if (step->kind == TN_STEP_HEAVY) {
            tn_print(text, "// step %d: ", step->id);
            tn_gpu_describe_matmul(text, plan, step);
            tn_print(text, "\n\n");
        } else if (step->kind == TN_STEP_KERNEL) {
            print_source(
                text, &first_users, step,
                tn_gpu_print_loops(text->arena, step->kernel, ((tn_gpu *)device)->architecture)->code.source);
        }
    }
}

static tenon_status queue_step(tn_stream *stream, const tn_step *step, const tn_frame *frame,
                               tenon_error *error)
{
    if (step->kind == TN_STEP_KERNEL)
        return tn_gpu_launch_loops((tn_gpu_stream *)stream, step->prepared, frame, error);
    if (is_attention(step))
        return tn_gpu_launch_attention((tn_gpu_stream *)stream, step, frame, error);
    if (tn_gpu_is_convolution(step))
        return tn_gpu_launch_convolution((tn_gpu_stream *)stream, step, frame, error);
    if (tn_gpu_is_routine(step))
        return tn_gpu_launch_routine((tn_gpu_stream *)stream, step, frame, error);
    const tn_gpu_matmul *matmul = step->prepared;
    if (matmul->matvec)
        return tn_gpu_launch_matvec((tn_gpu_stream *)stream, matmul->matvec, step, frame, error);
    return tn_gpu_launch_matmul((tn_gpu_stream *)stream, step, frame, error);
}

static tenon_status launch(tn_stream *stream, const tn_step *step, const tn_frame *frame, tenon_error *error)
{
    ((tn_gpu_stream *)stream)->plan_arena = frame->plan->arena;
    tenon_status status = queue_step(stream, step, frame, error);
    if (frame->plan->forgoes_graphs)
        tn_gpu_forgo_graph((tn_gpu_stream *)stream);
    return status;
}

static void close_device(tn_device *device)
{
    tn_gpu *gpu = (tn_gpu *)device;
    tn_gpu_close_modules(gpu);
    tn_gpu_close_choices(gpu);
    pthread_mutex_destroy(&gpu->opening_cudnn);
    if (gpu->context && tn_gpu_enter(gpu, NULL) == TENON_OK) {
        if (gpu->blas)
            gpu->cuda.cublasLtDestroy(gpu->blas);
        if (gpu->upload_queue)
            gpu->cuda.cuStreamDestroy_v2(gpu->upload_queue);
        tn_gpu_leave(gpu);
    }
    if (gpu->context)
        gpu->cuda.cuDevicePrimaryCtxRelease_v2(gpu->handle);
    tn_free(gpu);
}

static const tn_device_methods methods = {
    .close = close_device,
    .allocate = allocate,
    .free = free_memory,
    .upload_weight = upload_weight,
    .prepare = prepare,
    .forget = tn_gpu_forget,
    .trim = tn_gpu_trim,
    .print_kernels = print_kernels,
    .open_stream = tn_gpu_open_stream,
    .close_stream = tn_gpu_close_stream,
    .begin = tn_gpu_begin,
    .end = tn_gpu_end,
    .launch = launch,
    .wait = tn_gpu_wait,
    .copy = tn_gpu_copy,
    .copy_lines = tn_gpu_copy_lines,
    .clock = &tn_gpu_clock,
};

static tenon_status find_gpu(tn_gpu *gpu, int index, tenon_error *error)
{
    const tn_cuda *cuda = &gpu->cuda;
    int count;
    TN_CHECK(tn_cuda_check(cuda, cuda->cuDeviceGetCount(&count), "count the GPUs", error));
    if (index < 0 || index >= count)
        return tn_error(
            error, TENON_DEVICE_ERROR,
            "there is no GPU %d: the NVIDIA driver finds %d, numbered from 0; check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES",
            index, count);
    return tn_cuda_check(cuda, cuda->cuDeviceGet(&gpu->handle, index), "find the GPU", error);
}

static tenon_status read_properties(tn_gpu *gpu, tenon_error *error)
{
    const tn_cuda *cuda = &gpu->cuda;
    const char *action = "read the GPU's properties";
    int major, minor;
    const struct {
        CUdevice_attribute attribute;
        int *value;
    } wanted[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &gpu->processor_count},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, &gpu->warp_threads},
    };
    for (int i = 0; i < TN_COUNT_OF(wanted); i++)
        TN_CHECK(tn_cuda_check(cuda,
                               cuda->cuDeviceGetAttribute(wanted[i].value, wanted[i].attribute, gpu->handle),
                               action, error));
    gpu->own_architecture = gpu->architecture = 10 * major + minor;

    char model[100];
    size_t bytes;
    TN_CHECK(tn_cuda_check(cuda, cuda->cuDeviceGetName(model, sizeof model, gpu->handle), action, error));
    TN_CHECK(tn_cuda_check(cuda, cuda->cuDeviceTotalMem_v2(&bytes, gpu->handle), action, error));
    snprintf(gpu->device.description, sizeof gpu->device.description,
             "%s, %zu MiB, compute capability %d.%d, driver for CUDA %d.%d", model, bytes >> 20, major, minor,
             cuda->driver_version / 1000, cuda->driver_version % 1000 / 10);
    return TENON_OK;
}

static tenon_status choose_architecture(tn_gpu *gpu, const char *isa, tenon_error *error)
{
    if (!isa)
        return TENON_OK;
    int named, length = 0;
    if (sscanf(isa, "sm_%3d%n", &named, &length) != 1 || isa[length] || named < 10 ||
        named > gpu->architecture)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "this GPU has no instruction set \"%.100s\"; set \"isa\" or TENON_ISA to \"sm_%d\" "
                        "or an older one",
                        isa, gpu->architecture);
    gpu->architecture = named;
    size_t used = strlen(gpu->device.description);
    snprintf(gpu->device.description + used, sizeof gpu->device.description - used, ", code for sm_%d",
             named);
    return TENON_OK;
}

static tenon_status start_context(tn_gpu *gpu, tenon_error *error)
{
    const tn_cuda *cuda = &gpu->cuda;
    CUcontext context;
    TN_CHECK(
        tn_cuda_check(cuda, cuda->cuDevicePrimaryCtxRetain(&context, gpu->handle), "start the GPU", error));
    gpu->context = context;
    TN_CHECK(tn_gpu_enter(gpu, error));
    tenon_status status = tn_cuda_check(
        cuda, cuda->cuStreamCreate(&gpu->upload_queue, CU_STREAM_NON_BLOCKING), "create a stream", error);
    if (status == TENON_OK)
        status = tn_blas_check(cuda, cuda->cublasLtCreate(&gpu->blas), "start cuBLASLt", error);
    tn_gpu_leave(gpu);
    return status;
}

static tenon_status start(tn_gpu *gpu, int index, const char *isa, tenon_error *error)
{
    TN_CHECK(tn_cuda_load_driver(&gpu->cuda, error));
    TN_CHECK(find_gpu(gpu, index, error));
    TN_CHECK(read_properties(gpu, error));
    TN_CHECK(choose_architecture(gpu, isa, error));
    TN_CHECK(tn_cuda_load_toolkit(&gpu->cuda, gpu->architecture, error));
    TN_CHECK(start_context(gpu, error));
    TN_CHECK(tn_gpu_open_choices(gpu, error));
    return tn_gpu_open_modules(gpu, error);
}

tenon_status tn_cuda_open(int index, const char *isa, tn_device **out_device, tenon_error *error)
{
    *out_device = NULL;
    tn_gpu *gpu = tn_allocate_zeroed(sizeof *gpu);
    if (!gpu)
        return tn_out_of_memory(error);
    pthread_mutex_init(&gpu->opening_cudnn, NULL);
    tn_device *device = &gpu->device;
    device->methods = &methods;
    device->target = &tn_gpu_target;
    device->memory = TENON_MEMORY_CUDA;
    device->index = index;
    snprintf(device->name, sizeof device->name, "cuda:%u", (unsigned)index);

    tenon_status status = start(gpu, index, isa, error);
    if (status == TENON_OK)
        *out_device = device;
    else
        close_device(device);
    return status;
}
