/* What the passes may ask of the GPU: which heavy steps it keeps, and which operands and epilogues cuBLASLt
 * takes. */
#include <assert.h>

#include "device/gpu/attention.h"
#include "device/gpu/matmul.h"
#include "device/gpu/matvec.h"

static bool keeps(tn_sizes *sizes, tn_value heavy)
{
    if (tn_is_attention(heavy))
        return tn_gpu_keeps_attention(sizes, heavy);
    return heavy->primitive == TN_MATMUL && tn_is_float(heavy->dtype);
}

/* Whether a matrix is made of contiguous lines along the axis `along`, which do not overlap. */
static bool has_lines(tn_sizes *sizes, const tn_operand *operand, int along, int across)
{
    const tn_size *dims = operand->dims, *strides = operand->access.position.strides;
    return (tn_size_is(sizes, dims[along], 1) || tn_size_is(sizes, strides[along], 1)) &&
           (tn_size_is(sizes, dims[across], 1) || tn_size_at_most(sizes, dims[along], strides[across]));
}

static bool reads(tn_sizes *sizes, tn_value heavy, int input, const tn_operand *operand)
{
    int rows = operand->rank - 2, columns = operand->rank - 1;
    if (tn_is_attention(heavy))
        return tn_size_is(sizes, operand->dims[columns], 1) ||
               tn_size_is(sizes, operand->access.position.strides[columns], 1);
    return operand->dtype == heavy->inputs[input]->dtype &&
           (has_lines(sizes, operand, columns, rows) || has_lines(sizes, operand, rows, columns));
}

/* ---- Epilogues ---- */

typedef struct matcher {
    tn_sizes *sizes;
    const tn_kernel *kernel;
    tn_size columns;
    tn_gpu_matmul *matmul;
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
                           m->matmul->result.position.strides[loop]))
            return false;
    return true;
}

static bool match_load(matcher *m, const tn_instruction *load)
{
    const tn_access *access = &m->kernel->accesses[load->access];
    if (load->operand_count > 0 || load->dtype != m->matmul->result_dtype)
        return false;
    if (!m->matmul->bias && is_bias(m, access))
        m->matmul->bias = access;
    else if (!m->matmul->residual && is_residual(m, access))
        m->matmul->residual = access;
    else
        return false;
    return true;
}

/* Matches a sum, in any order, of the product, a bias and a residual, each at most once. */
static bool match_sum(matcher *m, int index)
{
    const tn_instruction *instruction = &m->kernel->instructions[index];
    /* The library sums in one type, and nothing on the way may round to less or compute in more. */
    if (tn_compute_dtype(instruction->dtype) != tn_compute_dtype(m->matmul->result_dtype))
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

/* The library also has ReLU and GELU. It does not promise that its ReLU passes NaN on, and its GELU is the
 * tanh form with no stated accuracy, so neither is used. */
static bool match_epilogue(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel,
                           tn_gpu_matmul *matmul)
{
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
    *matmul = (tn_gpu_matmul){store->dtype, kernel->accesses[store->access]};

    /* A last cast rounds as the store would have. */
    int sum = store->operands[0];
    const tn_instruction *last = &kernel->instructions[sum];
    if (last->kind == TN_DO_FUNCTION && last->function == TN_CAST)
        sum = last->operands[0];
    matcher m = {plan->sizes, kernel, heavy->node->dims[heavy->node->rank - 1], matmul};
    return match_sum(&m, sum) && m.has_product;
}

static bool finishes(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    tn_gpu_matmul matmul;
    return tn_gpu_is_matvec(plan, heavy) ||
           (heavy->node->primitive == TN_MATMUL && match_epilogue(plan, heavy, kernel, &matmul));
}

const tn_target tn_gpu_target = {.keeps = keeps,
                                 .reads = reads,
                                 .finishes = finishes,
                                 .starts = tn_gpu_starts_matvec,
                                 .convolves_channels_last = true,
                                 .merges_siblings = true,
                                 .loss_chunk_rows = 1024,
                                 .training_chunk_rows = 4096,
                                 .loss_class_multiple = 8,
                                 .loss_chunk_elements = 1 << 23};

/* ---- Steps ---- */

static tn_gpu_matmul read_step(const tn_plan *plan, const tn_step *step)
{
    tn_gpu_matmul matmul = {step->node->dtype, {step->result, {.offset = plan->sizes->zero}}};
    bool matched = !step->kernel || match_epilogue(plan, step, step->kernel, &matmul);
    assert(matched && "the target accepted this epilogue");
    (void)matched;
    return matmul;
}

static const tn_kernel *with_zero_product(tn_arena *arena, const tn_kernel *epilogue)
{
    tn_kernel *kernel = TN_COPY(arena, epilogue, 1);
    kernel->instructions = TN_COPY(arena, epilogue->instructions, epilogue->instruction_count);
    for (int i = 0; i < kernel->instruction_count; i++)
        if (kernel->instructions[i].kind == TN_DO_RESULT)
            kernel->instructions[i] = (tn_instruction){TN_DO_CONSTANT, kernel->instructions[i].dtype};
    return kernel;
}

tn_gpu_matmul *tn_gpu_prepare_matmul(const tn_plan *plan, const tn_step *step)
{
    tn_gpu_matmul *matmul = TN_NEW(plan->arena, tn_gpu_matmul, 1);
    *matmul = read_step(plan, step);
    tn_size k = step->operands[0].dims[step->operands[0].rank - 1];
    if ((matmul->bias || matmul->residual) && k->low <= 0)
        matmul->empty_sum = tn_gpu_print_loops(plan->arena, with_zero_product(plan->arena, step->kernel), 0);
    return matmul;
}

void tn_gpu_describe_matmul(tn_text *text, const tn_plan *plan, const tn_step *step)
{
    tn_gpu_matmul matmul = read_step(plan, step);
    tn_print(text, "cuBLASLt, %s product%s%s, stored as %s", tenon_dtype_name(step->operands[0].dtype),
             matmul.bias ? " + bias" : "", matmul.residual ? " + residual" : "",
             tenon_dtype_name(matmul.result_dtype));
}
