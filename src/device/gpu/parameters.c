#include "device/gpu/parameters.h"

#include "base/integer.h"
#include "base/tensor.h"

const char *tn_gpu_type_name(tn_dtype dtype)
{
    static const char *const names[TN_DTYPE_LIMIT] = {
        [TN_BOOL] = "bool", [TN_I8] = "i8",   [TN_I16] = "i16", [TN_I32] = "i32", [TN_I64] = "i64",
        [TN_U8] = "u8",     [TN_U16] = "u16", [TN_U32] = "u32", [TN_U64] = "u64", [TN_F16] = "f16",
        [TN_BF16] = "bf16", [TN_F32] = "f32", [TN_F64] = "f64",
    };
    return names[dtype];
}

static const char *const kind_names[] = {
    [TN_PASS_SOURCE] = "from", [TN_PASS_DESTINATION] = "to", [TN_PASS_SIZE] = "size",
    [TN_PASS_SITE] = "site",   [TN_PASS_FAULT] = "record",
};

const char *tn_gpu_parameter_name(tn_arena *arena, tn_gpu_parameters *parameters, tn_gpu_parameter wanted)
{
    int index = 0;
    for (; index < parameters->fields.count; index++) {
        const tn_gpu_parameter *known = &parameters->fields.items[index];
        if (known->kind == wanted.kind && known->number == wanted.number && known->dtype == wanted.dtype &&
            known->size == wanted.size)
            break;
    }
    if (index == TN_GPU_MAX_PARAMETERS)
        tn_raise(
            arena, TENON_UNSUPPORTED,
            "a fused kernel has too many dynamic sizes for a GPU; set the option \"disable\" to \"fuse\"");
    if (index == parameters->fields.count)
        TN_PUSH(arena, &parameters->fields, wanted);
    tn_text name = {.arena = arena};
    tn_print(&name, "%s%d", kind_names[wanted.kind], index);
    return tn_text_string(&name);
}

void tn_gpu_declare_parameters(tn_text *text, const tn_gpu_parameters *parameters)
{
    tn_print(text, "struct parameters {\n");
    for (int i = 0; i < parameters->fields.count; i++) {
        const tn_gpu_parameter *field = &parameters->fields.items[i];
        switch (field->kind) {
        case TN_PASS_SOURCE: tn_print(text, "    const %s *", tn_gpu_type_name(field->dtype)); break;
        case TN_PASS_DESTINATION: tn_print(text, "    %s *", tn_gpu_type_name(field->dtype)); break;
        case TN_PASS_SIZE:
        case TN_PASS_SITE: tn_print(text, "    i64 "); break;
        case TN_PASS_FAULT: tn_print(text, "    fault *"); break;
        }
        tn_print(text, "%s%d;\n", kind_names[field->kind], i);
    }
    tn_print(text, "%s};\n", parameters->fields.count ? "" : "    i64 unused;\n");
}

int tn_gpu_fill_parameters(tn_gpu_stream *stream, const tn_gpu_parameters *parameters, const tn_frame *frame,
                           uint64_t *out_words)
{
    out_words[0] = 0;
    for (int i = 0; i < parameters->fields.count; i++) {
        const tn_gpu_parameter *field = &parameters->fields.items[i];
        switch (field->kind) {
        case TN_PASS_SOURCE:
        case TN_PASS_DESTINATION:
            out_words[i] =
                tn_gpu_access_address(frame, &parameters->kernel->accesses[field->number], field->dtype);
            break;
        case TN_PASS_SIZE: out_words[i] = (uint64_t)tn_size_value(frame->bindings, field->size); break;
        case TN_PASS_SITE: out_words[i] = (uint64_t)field->number; break;
        case TN_PASS_FAULT:
            out_words[i] = tn_cuda_address(stream->fault);
            stream->may_have_fault = true;
            break;
        }
    }
    return (int)tn_max(parameters->fields.count, 1);
}

bool tn_gpu_fits_32_bits(const tn_kernel *kernel, tn_bindings *bindings)
{
    int64_t extents[TN_MAX_LOOPS];
    tn_size_values(bindings, kernel->extents, kernel->loop_count, extents);
    int parallel_count = kernel->loop_count - kernel->reduced_count;
    int64_t rows = tn_element_count(parallel_count, extents),
            length = tn_element_count(kernel->reduced_count, extents + parallel_count);
    int64_t largest = rows < 0 || length < 0 ? INT64_MAX : tn_max(rows, length);
    for (int access = 0; access < kernel->access_count; access++) {
        int64_t reach = 0;
        for (int loop = 0; loop < kernel->loop_count; loop++) {
            int64_t stride = tn_size_value(bindings, kernel->accesses[access].position.strides[loop]);
            int64_t magnitude = stride < 0 ? tn_saturating_multiply(stride, -1) : stride;
            if (extents[loop] > 1)
                reach = tn_saturating_add(reach, tn_saturating_multiply(magnitude, extents[loop] - 1));
        }
        largest = tn_max(largest, reach);
    }
    return largest <= INT32_MAX;
}
