#include "device/gpu/library_epilogue.h"

typedef struct matcher {
    tn_sizes *sizes;
    const tn_kernel *kernel;
    tn_size columns;
    tn_gpu_library_epilogue *epilogue;
    bool has_product;
} matcher;

static bool is_bias(const matcher *m, const tn_access *access)
{
    int last = m->kernel->loop_count - 1;
    if (last < 0 || !tn_size_equal(m->sizes, m->kernel->extents[last], m->columns))
        return false;
    for (int loop = 0; loop <= last; loop++)
        if (!tn_size_is(m->sizes, access->position.strides[loop], loop == last))
            return false;
    return true;
}

static bool is_residual(const matcher *m, const tn_access *access)
{
    for (int loop = 0; loop < m->kernel->loop_count; loop++)
        if (!tn_size_equal(m->sizes, access->position.strides[loop],
                           m->epilogue->result.position.strides[loop]))
            return false;
    return true;
}

static bool match_load(matcher *m, const tn_instruction *load)
{
    const tn_access *access = &m->kernel->accesses[load->access];
    if (load->operand_count > 0 || load->dtype != m->epilogue->result_dtype)
        return false;
    if (!m->epilogue->bias && is_bias(m, access))
        m->epilogue->bias = access;
    else if (!m->epilogue->residual && is_residual(m, access))
        m->epilogue->residual = access;
    else
        return false;
    return true;
}

/* Matches a sum, in any order, of the product, a bias and a residual, each at most once. */
static bool match_sum(matcher *m, int index)
{
    const tn_instruction *instruction = &m->kernel->instructions[index];
    /* The library sums in one type, and nothing on the way may round to less or compute in more. */
    if (tn_compute_dtype(instruction->dtype) != tn_compute_dtype(m->epilogue->result_dtype))
        return false;
    if (instruction->kind == TN_DO_LOAD)
        return match_load(m, instruction);
    if (instruction->kind == TN_DO_RESULT && !m->has_product)
        return m->has_product = true;
    if (instruction->kind != TN_DO_FUNCTION)
        return false;
    if (instruction->function == TN_CAST)
        return !tn_is_half(instruction->dtype) && match_sum(m, instruction->operands[0]);
    return instruction->function == TN_ADD && match_sum(m, instruction->operands[0]) &&
           match_sum(m, instruction->operands[1]);
}

static bool is_function(const tn_instruction *instruction, tn_function function)
{
    return instruction->kind == TN_DO_FUNCTION && instruction->function == function;
}

/* A last cast rounds as the store would have. */
static int beneath_last_cast(const tn_kernel *kernel, int index, tn_dtype stored)
{
    const tn_instruction *last = &kernel->instructions[index];
    return is_function(last, TN_CAST) && last->dtype == stored ? last->operands[0] : index;
}

/* The operand of max(x, 0), or -1. */
static int beneath_relu(const tn_kernel *kernel, int index)
{
    const tn_instruction *relu = &kernel->instructions[index];
    for (int side = 0; side < 2 && is_function(relu, TN_MAX) && tn_is_float(relu->dtype); side++) {
        const tn_instruction *bound = &kernel->instructions[relu->operands[side]];
        if (bound->kind == TN_DO_CONSTANT && bound->constant.real == 0)
            return relu->operands[!side];
    }
    return -1;
}

bool tn_gpu_match_library_epilogue(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel,
                                   tn_gpu_library_epilogue *out)
{
    *out = (tn_gpu_library_epilogue){heavy->node->dtype, {heavy->result, {.offset = plan->sizes->zero}}};
    if (!kernel)
        return true;
    const tn_instruction *store = NULL;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        if (instruction->kind == TN_DO_INDEX || (instruction->kind == TN_DO_STORE && store))
            return false;
        if (instruction->kind == TN_DO_STORE)
            store = instruction;
    }
    tn_dtype operand_dtype = heavy->node->inputs[0]->dtype;
    if (!store || (store->dtype != operand_dtype && store->dtype != tn_compute_dtype(operand_dtype)))
        return false;
    *out = (tn_gpu_library_epilogue){store->dtype, kernel->accesses[store->access]};

    /* A ReLU gives the same before rounding as after. */
    int sum = beneath_last_cast(kernel, store->operands[0], store->dtype),
        rectified = beneath_relu(kernel, sum);
    out->has_relu = rectified >= 0;
    if (out->has_relu)
        sum = beneath_last_cast(kernel, rectified, store->dtype);
    matcher m = {plan->sizes, kernel, heavy->node->dims[heavy->node->rank - 1], out};
    return match_sum(&m, sum) && m.has_product;
}

tn_gpu_library_addresses tn_gpu_locate_library_epilogue(const tn_gpu_library_epilogue *epilogue,
                                                        const tn_frame *frame, int64_t column)
{
    tn_dtype dtype = epilogue->result_dtype;
    CUdeviceptr skipped = (CUdeviceptr)column * tenon_dtype_size(dtype);
    const tn_access *residual = epilogue->residual ? epilogue->residual : &epilogue->result;
    return (tn_gpu_library_addresses){
        epilogue->bias ? tn_gpu_access_address(frame, epilogue->bias, dtype) + skipped : 0,
        tn_gpu_access_address(frame, residual, dtype) + skipped,
        tn_gpu_access_address(frame, &epilogue->result, dtype) + skipped};
}

const char *tn_gpu_describe_library_epilogue(tn_arena *arena, const tn_gpu_library_epilogue *epilogue)
{
    return tn_format(arena, "%s%s%s", epilogue->bias ? " + bias" : "",
                     epilogue->residual ? " + residual" : "", epilogue->has_relu ? ", ReLU" : "");
}
