/* The table through which the rest of the library reaches this extension's routines. */
#include "device/cpu/dots/routines.h"

const tn_dot_routines TN_FOR_DOTS(tn_dot_routines) = {
    .bytes = {tn_packed_bytes_size, tn_pack_bytes, tn_multiply_bytes, tn_packed_byte_filter_size,
              tn_pack_byte_filter, tn_convolve_bytes_directly},
    .multiply_rounded = tn_multiply_rounded,
#ifdef __AVX512BF16__
    .multiply_bf16 = tn_multiply_bf16,
#endif
};
