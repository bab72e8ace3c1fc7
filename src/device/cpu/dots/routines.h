/* This extension's routines. device/cpu/heavy.h has their contracts. */
#ifndef TN_DEVICE_CPU_DOTS_ROUTINES_H
#define TN_DEVICE_CPU_DOTS_ROUTINES_H

#include "device/cpu/dots/dots.h"
#include "device/cpu/heavy.h"

#define tn_packed_bytes_size TN_FOR_DOTS(tn_packed_bytes_size)
#define tn_pack_bytes TN_FOR_DOTS(tn_pack_bytes)
#define tn_multiply_bytes TN_FOR_DOTS(tn_multiply_bytes)
#define tn_packed_byte_filter_size TN_FOR_DOTS(tn_packed_byte_filter_size)
#define tn_pack_byte_filter TN_FOR_DOTS(tn_pack_byte_filter)
#define tn_convolve_bytes_directly TN_FOR_DOTS(tn_convolve_bytes_directly)
#define tn_multiply_rounded TN_FOR_DOTS(tn_multiply_rounded)
#define tn_multiply_bf16 TN_FOR_DOTS(tn_multiply_bf16)

size_t tn_packed_bytes_size(const tn_gemm *gemm);
void tn_pack_bytes(const tn_gemm *gemm, void *packed, tn_thread_pool *pool);
bool tn_multiply_bytes(const tn_gemm *gemm, tn_team *team);

size_t tn_packed_byte_filter_size(const tn_convolution *convolution);
void tn_pack_byte_filter(const tn_convolution *convolution, void *packed, tn_thread_pool *pool);
bool tn_convolve_bytes_directly(const tn_convolution *convolution, tn_team *team);

bool tn_multiply_rounded(const tn_block_gemm *gemm, tn_team *team);
bool tn_multiply_bf16(const tn_gemm *gemm, tn_team *team);

#endif
