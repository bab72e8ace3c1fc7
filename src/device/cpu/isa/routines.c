/* The table through which the rest of the library reaches this instruction set's heavy routines. */
#include "device/cpu/isa/routines.h"

const tn_heavy_routines TN_FOR_ISA(tn_heavy_routines) = {
    .packed_matrix_bytes = tn_packed_matrix_bytes,
    .pack_matrix = tn_pack_matrix,
    .gemm = tn_run_gemm,
    .packed_filter_bytes = tn_packed_filter_bytes,
    .pack_filter = tn_pack_filter,
    .convolve = tn_convolve,
    .attend = tn_attend,
    .differentiate_attention = tn_differentiate_attention,
};
