/* The table through which the rest of the library reaches this instruction set's heavy routines. */
#include "device/cpu/isa/routines.h"

const tn_heavy_routines TN_FOR_ISA(tn_heavy_routines) = {
    .floats = {tn_packed_matrix_bytes, tn_pack_matrix, tn_run_gemm, tn_packed_filter_bytes, tn_pack_filter,
               tn_convolve},
    .block_gemm = tn_run_block_gemm,
    .attend = tn_attend,
    .differentiate_attention = tn_differentiate_attention,
};
