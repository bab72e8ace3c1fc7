/* Prints a loop kernel as CUDA C, in one of its forms. */
#ifndef TN_DEVICE_GPU_LOOP_SOURCE_H
#define TN_DEVICE_GPU_LOOP_SOURCE_H

#include "device/gpu/loop_form.h"
#include "device/gpu/printer.h"

/* Adds to `parameters`. Every form of a kernel uses the same ones. */
const char *tn_gpu_print_form(tn_arena *arena, const tn_gpu_study *study, tn_gpu_form form,
                              tn_gpu_parameters *parameters);

/* ---- Between loop_source.c and loop_rows.c ---- */

/* A pass that is being printed. In the source, x3 holds packs of the load that is instruction 3. */
typedef struct tn_gpu_pass {
    tn_gpu_printer *printer;
    const tn_gpu_study *study;
    tn_gpu_form form;
    int phase;
    bool is_last_use; /* of what it reads and writes, as far as the caches should know */
} tn_gpu_pass;

/* The expression that loads the pack of instruction `index` at the current coordinates. */
const char *tn_gpu_pack_load(const tn_gpu_pass *pass, int index);

/* The pass's work on the one point, or on the pack, at the current coordinates. Early loads of a pack are
 * taken from x[k]. */
void tn_gpu_print_point(const tn_gpu_pass *pass);
void tn_gpu_print_pack(const tn_gpu_pass *pass);

/* The function that a reduction combines with. */
const char *tn_gpu_combiner(const tn_instruction *reduction);

void tn_gpu_print_rows(tn_gpu_printer *p, const tn_gpu_study *study, tn_gpu_form form);

#endif
