/* What the tests on a GPU share: the device, memory on it, and programs. Without a GPU each test skips. */
#ifndef TN_TESTS_CUDA_SUPPORT_H
#define TN_TESTS_CUDA_SUPPORT_H

#include "device/gpu/gpu.h"
#include "onnx_writer.h"

static tenon_error error;

static inline void assert_ok(tenon_status status)
{
    if (status != TENON_OK)
        fail_msg("%s", error.message);
}

/* Its context is current until close_gpu(). */
static inline tn_gpu *open_gpu(void)
{
    if (tenon_cuda_device_count() == 0)
        skip();
    tenon_device *device;
    assert_ok(tenon_device_open("cuda", NULL, &device, &error));
    assert_ok(tn_gpu_enter((tn_gpu *)device, &error));
    return (tn_gpu *)device;
}

static inline void close_gpu(tn_gpu *gpu)
{
    tn_gpu_leave(gpu);
    tenon_device_free(&gpu->device);
}

static inline void *upload(tn_gpu *gpu, const void *bytes, size_t size)
{
    void *memory = gpu->device.methods->allocate(&gpu->device, size);
    assert_non_null(memory);
    assert_ok(gpu->device.methods->upload_weight(&gpu->device, memory, bytes, size, &error));
    return memory;
}

/* The copy is in scratch memory. */
static inline void *download(tn_gpu *gpu, const void *memory, size_t size)
{
    void *copy = scratch(size);
    assert_int_equal(gpu->cuda.cuMemcpyDtoHAsync_v2(copy, tn_cuda_address(memory), size, gpu->upload_queue),
                     0);
    assert_int_equal(gpu->cuda.cuStreamSynchronize(gpu->upload_queue), 0);
    return copy;
}

static inline void release(tn_gpu *gpu, void *memory)
{
    gpu->device.methods->free(&gpu->device, memory);
}

/* An input of [rows, length]. */
static inline message matrix_input(const char *name, tenon_dtype dtype)
{
    message shape = JOIN(nested(1, text(2, "rows")), nested(1, text(2, "length")));
    return nested(11, JOIN(text(1, name), nested(2, nested(1, JOIN(integer(1, dtype), nested(2, shape))))));
}

static inline tenon_context *context_for(tn_gpu *gpu, message graph)
{
    message file = model_of(graph);
    tenon_model *model;
    tenon_program *program;
    tenon_context *context;
    assert_ok(tenon_model_load_bytes(file.bytes, file.size, NULL, &model, &error));
    assert_ok(tenon_compile(model, &gpu->device, NULL, &program, &error));
    assert_ok(tenon_context_create(program, &context, &error));
    tenon_program_free(program);
    tenon_model_free(model);
    return context;
}

#endif
