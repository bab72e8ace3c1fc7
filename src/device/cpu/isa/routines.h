/* This instruction set's heavy routines. device/cpu/heavy.h has their contracts. */
#ifndef TN_DEVICE_CPU_ISA_ROUTINES_H
#define TN_DEVICE_CPU_ISA_ROUTINES_H

#include "device/cpu/blocks.h"
#include "device/cpu/heavy.h"
#include "device/cpu/isa/name.h"

#define tn_packed_matrix_bytes TN_FOR_ISA(tn_packed_matrix_bytes)
#define tn_pack_matrix TN_FOR_ISA(tn_pack_matrix)
#define tn_run_gemm TN_FOR_ISA(tn_run_gemm)
#define tn_run_block_gemm TN_FOR_ISA(tn_run_block_gemm)
#define tn_suits_large_gemm TN_FOR_ISA(tn_suits_large_gemm)
#define tn_run_large_gemm TN_FOR_ISA(tn_run_large_gemm)
#define tn_packed_filter_bytes TN_FOR_ISA(tn_packed_filter_bytes)
#define tn_pack_filter TN_FOR_ISA(tn_pack_filter)
#define tn_convolve TN_FOR_ISA(tn_convolve)
#define tn_run_chain TN_FOR_ISA(tn_run_chain)
#define tn_attend TN_FOR_ISA(tn_attend)
#define tn_differentiate_attention TN_FOR_ISA(tn_differentiate_attention)
#define tn_attend_few_queries TN_FOR_ISA(tn_attend_few_queries)

size_t tn_packed_matrix_bytes(const tn_gemm *gemm);
void tn_pack_matrix(const tn_gemm *gemm, void *packed, tn_thread_pool *pool);
bool tn_run_gemm(const tn_gemm *gemm, tn_team *team);
bool tn_run_block_gemm(const tn_block_gemm *gemm, tn_team *team);

size_t tn_packed_filter_bytes(const tn_convolution *convolution);
void tn_pack_filter(const tn_convolution *convolution, void *packed, tn_thread_pool *pool);
bool tn_convolve(const tn_convolution *convolution, tn_team *team);

bool tn_attend(const tn_attention *attention, tn_team *team);
bool tn_differentiate_attention(const tn_attention *attention, const tn_heads *result_gradient,
                                tn_team *team);

tn_chain_runner tn_run_chain;

/* Special cases that the routines above hand over. Their results are not empty. */
bool tn_suits_large_gemm(const tn_gemm *gemm);
bool tn_run_large_gemm(const tn_gemm *gemm, int64_t items, tn_team *team);
bool tn_attend_few_queries(const tn_attention *attention, tn_team *team);

#endif
