/* What the passes may ask of the CPU: which heavy steps it keeps, and how it can read their operands. */
#include "device/cpu/cpu.h"

static bool keeps(tn_sizes *sizes, tn_value heavy)
{
    if (tn_is_convolution(heavy) && heavy->rank - 2 > TN_MAX_SPATIAL_RANK)
        return false;
    if (heavy->primitive == TN_BLOCK_MATMUL) {
        int64_t bytes;
        return heavy->dtype == TN_F32 &&
               tn_size_is_constant(sizes, heavy->inputs[TN_BLOCK_CODES]->dims[2], &bytes) &&
               bytes * 8 / heavy->attributes.blocks.bits % TN_BLOCK_SIZE_UNIT == 0;
    }
    return tn_multiplies_bytes(heavy) || tn_compute_dtype(heavy->dtype) == TN_F32;
}

static bool reads(tn_sizes *sizes, tn_value heavy, int input, const tn_operand *operand)
{
    if (tn_is_attention(heavy))
        return input == TN_ATTENTION_RESULT || tn_size_is(sizes, operand->dims[3], 1) ||
               tn_size_is(sizes, operand->access.position.strides[3], 1);
    bool must_be_dense =
        tn_is_convolution(heavy) ? input < 2 : heavy->primitive == TN_BLOCK_MATMUL && input == TN_BLOCK_CODES;
    return !must_be_dense || tn_operand_is_dense(sizes, operand);
}

static bool finishes(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    (void)plan;
    (void)heavy;
    (void)kernel;
    return true;
}

const tn_target tn_cpu_target = {keeps,
                                 reads,
                                 finishes,
                                 .widens_operands = true,
                                 .multiplies_bytes = true,
                                 .loss_chunk_rows = 256,
                                 .training_chunk_rows = 256,
                                 .loss_chunk_elements = 1 << 20};
