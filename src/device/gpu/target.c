/* What the passes may ask of the GPU: which heavy steps it keeps, and with which operands and epilogues. */
#include "device/gpu/attention.h"
#include "device/gpu/convolution.h"
#include "device/gpu/library_epilogue.h"
#include "device/gpu/matvec.h"
#include "device/gpu/quantized_matmul.h"

static bool keeps(tn_sizes *sizes, tn_value heavy)
{
    if (tn_is_attention(heavy))
        return tn_gpu_keeps_attention(sizes, heavy);
    if (heavy->primitive == TN_CONVOLUTION)
        return tn_gpu_keeps_convolution(sizes, heavy);
    if (heavy->primitive == TN_BLOCK_MATMUL)
        return tn_gpu_keeps_quantized_matmul(sizes, heavy);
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
    if (heavy->primitive == TN_CONVOLUTION)
        return tn_gpu_convolution_reads(sizes, input, operand);
    if (heavy->primitive == TN_BLOCK_MATMUL)
        return input == 0 ? has_lines(sizes, operand, columns, rows) : tn_operand_is_dense(sizes, operand);
    if (tn_is_attention(heavy))
        return tn_size_is(sizes, operand->dims[columns], 1) ||
               tn_size_is(sizes, operand->access.position.strides[columns], 1);
    return operand->dtype == heavy->inputs[input]->dtype &&
           (has_lines(sizes, operand, columns, rows) || has_lines(sizes, operand, rows, columns));
}

/* cuBLASLt also has ReLU and GELU. It does not promise that its ReLU passes NaN on, and its GELU is the tanh
 * form with no stated accuracy, so neither is used. */
static bool finishes(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    bool is_quantized = tn_gpu_is_quantized_matmul(heavy);
    if (tn_gpu_is_convolution(heavy) || tn_gpu_is_matvec(plan, heavy) ||
        (is_quantized && tn_gpu_always_multiplies_directly(plan, heavy)))
        return true;
    tn_gpu_library_epilogue epilogue;
    return (is_quantized || heavy->node->primitive == TN_MATMUL) &&
           tn_gpu_match_library_epilogue(plan, heavy, kernel, &epilogue) && !epilogue.has_relu;
}

static bool starts(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    return (tn_gpu_is_quantized_matmul(heavy) ? tn_gpu_starts_quantized_matmul
                                              : tn_gpu_starts_matvec)(plan, heavy, kernel);
}

const tn_target tn_gpu_target = {.keeps = keeps,
                                 .reads = reads,
                                 .finishes = finishes,
                                 .starts = starts,
                                 .keeps_pointwise_convolutions = true,
                                 .merges_siblings = true,
                                 .loss_chunk_rows = 1024,
                                 .training_chunk_rows = 4096,
                                 .loss_class_multiple = 8,
                                 .loss_chunk_elements = 1 << 23};
