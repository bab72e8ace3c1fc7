/* Launching a loop kernel: finding the code of the form that the run needs, and queueing it. */
#include <assert.h>

#include "base/integer.h"
#include "base/tensor.h"
#include "device/gpu/commands.h"
#include "device/gpu/late_kernels.h"
#include "device/gpu/loop_source.h"
#include "device/gpu/loops.h"

/* Any further forms are printed again for each launch, though still compiled only once. */
#define REMEMBERED_FORMS 8

/* Threads share these. One claims an entry by setting its key, and then sets the function. */
struct tn_gpu_found_form {
    _Atomic uint64_t key;
    _Atomic(CUfunction) function;
};

/* As `row_split` in kernels/rows.cuh. */
typedef struct row_split {
    uint32_t parts_log2, busy_log2;
    int64_t phase;
    CUdeviceptr partials;
} row_split;

/* A kernel with nothing reduced takes only the parameters. */
typedef struct arguments {
    tn_gpu_team team;
    row_split split;
    uint64_t parameters[TN_GPU_MAX_PARAMETERS];
} arguments;

tn_gpu_loops *tn_gpu_print_loops(tn_arena *arena, const tn_kernel *kernel, int architecture)
{
    tn_gpu_loops *loops = TN_NEW(arena, tn_gpu_loops, 1);
    tn_gpu_nest nest = tn_gpu_measure_nest(kernel, NULL);
    loops->study = tn_gpu_study_loops(arena, kernel);
    loops->parameters.kernel = kernel;
    loops->form = tn_gpu_choose_form(loops->study, &nest, architecture, NULL);
    loops->code.source = tn_gpu_print_form(arena, loops->study, loops->form, &loops->parameters);
    loops->found = TN_NEW(arena, struct tn_gpu_found_form, REMEMBERED_FORMS);
    return loops;
}

/* ---- Finding a form's code ---- */

/* Never 0. */
static uint64_t key_of(tn_gpu_form form, tn_index_width width)
{
    return (uint64_t)form.out_of_step << 32 | form.method << 3 | width << 2 | form.is_peeled << 1 | 1u;
}

typedef struct wanted_form {
    const tn_gpu_loops *loops;
    tn_gpu_form form;
} wanted_form;

static const char *print_another_form(tn_arena *arena, const void *closure)
{
    const wanted_form *wanted = closure;
    tn_gpu_parameters parameters = wanted->loops->parameters;
    parameters.fields.capacity = parameters.fields.count; /* other threads are reading the list */
    const char *source = tn_gpu_print_form(arena, wanted->loops->study, wanted->form, &parameters);
    assert(parameters.fields.count == wanted->loops->parameters.fields.count);
    return source;
}

static tenon_status find_form(tn_gpu_stream *stream, const tn_gpu_loops *loops, tn_gpu_form form,
                              tn_index_width width, CUfunction *out_function, tenon_error *error)
{
    uint64_t key = key_of(form, width);
    if (key == key_of(loops->form, TN_INDEX_32) && (*out_function = loops->code.function))
        return TENON_OK;

    struct tn_gpu_found_form *entry = NULL;
    for (int i = 0; i < REMEMBERED_FORMS && !entry; i++) {
        uint64_t held = 0;
        if (atomic_compare_exchange_strong(&loops->found[i].key, &held, key) || held == key)
            entry = &loops->found[i];
    }
    if (entry && (*out_function = atomic_load(&entry->function)))
        return TENON_OK;
    TN_CHECK(tn_gpu_print_and_load(stream, print_another_form, &(wanted_form){loops, form}, width, 0,
                                   out_function, error));
    if (entry)
        atomic_store(&entry->function, *out_function);
    return TENON_OK;
}

/* ---- Launching ---- */

static tenon_status queue_rows(tn_gpu_stream *stream, const tn_gpu_study *study, const tn_gpu_nest *nest,
                               tn_gpu_method method, CUfunction function, arguments *given, size_t bytes,
                               tenon_error *error)
{
    tn_gpu_sharing sharing = tn_gpu_share_rows(stream->gpu, study, nest, method);
    bool is_split = method == TN_STREAMED && sharing.parts_log2 > 0;
    given->team = sharing.team;
    for (int phase = 0; phase < (is_split ? study->phase_count : 1); phase++) {
        uint32_t busy_log2 = is_split && !study->has_pass[phase] ? 0 : sharing.parts_log2;
        given->split = (row_split){sharing.parts_log2, busy_log2, phase, tn_cuda_address(stream->scratch)};
        tn_gpu_grid grid = tn_gpu_grid_for_rows(stream->gpu, nest, sharing.team, busy_log2);
        TN_CHECK(tn_gpu_queue_kernel(stream, function, grid, given, offsetof(arguments, parameters) + bytes,
                                     error));
    }
    return TENON_OK;
}

tenon_status tn_gpu_launch_loops(tn_gpu_stream *stream, const tn_gpu_loops *loops, const tn_frame *frame,
                                 tenon_error *error)
{
    const tn_gpu_study *study = loops->study;
    bool has_rows = study->kernel->reduced_count > 0;
    tn_gpu_nest nest = tn_gpu_measure_nest(study->kernel, frame);
    if (nest.rows == 0 || (!has_rows && nest.length == 0))
        return TENON_OK;
    if (nest.rows < 0 || nest.length < 0 ||
        (!has_rows && tn_saturating_multiply(nest.rows, nest.length) > TN_MAX_ELEMENTS))
        return tn_size_error(error, NULL);

    tn_gpu_form form = tn_gpu_choose_form(study, &nest, stream->gpu->architecture, frame);
    tn_index_width width = tn_gpu_fits_32_bits(study->kernel, frame->bindings) ? TN_INDEX_32 : TN_INDEX_64;
    CUfunction function;
    TN_CHECK(find_form(stream, loops, form, width, &function, error));

    arguments given;
    size_t bytes = sizeof(uint64_t) *
                   (size_t)tn_gpu_fill_parameters(stream, &loops->parameters, frame, given.parameters);
    if (has_rows)
        return queue_rows(stream, study, &nest, form.method, function, &given, bytes, error);
    return tn_gpu_queue_kernel(stream, function, tn_gpu_grid_for_points(study, &nest, form), given.parameters,
                               bytes, error);
}
