/* Prints the instructions of a loop kernel as CUDA C, over the functions of kernels/elementwise.cuh.
 *
 * In the source, v3 is instruction 3, c1 the coordinate of loop 1, and p the parameters. The text is made
 * only of the printer's words and of numbers: nothing that a model says can reach it. */
#ifndef TN_DEVICE_GPU_PRINTER_H
#define TN_DEVICE_GPU_PRINTER_H

#include "device/gpu/parameters.h"

typedef struct tn_gpu_printer {
    tn_arena *arena;
    const tn_kernel *kernel;
    tn_gpu_parameters *parameters; /* gathers those that the text uses */
    tn_text body;
    int depth;
} tn_gpu_printer;

/* ---- Expressions, which live in the printer's arena ---- */

TN_PRINTF(2) const char *tn_gpu_format(tn_gpu_printer *p, const char *format, ...);

/* The type in which a register holds a value. */
const char *tn_gpu_held_type(tn_dtype dtype);

static inline bool tn_is_literally(tn_size size, int64_t value)
{
    return size->is_constant && size->example == value;
}

/* A literal, or a parameter of type i64. */
const char *tn_gpu_size(tn_gpu_printer *p, tn_size size);

/* The number of points in the loops from `first` up to `end`, as a count_t. */
const char *tn_gpu_point_count(tn_gpu_printer *p, int first, int end);

/* Where a load or a store is, at the coordinates of the loops before `loop_end` and 0 in the others. */
const char *tn_gpu_address(tn_gpu_printer *p, const tn_instruction *access, int loop_end);

/* An instruction's value. That of a reduction is the one that it starts from, and TN_DO_RESULT is `result`.
 */
const char *tn_gpu_value(tn_gpu_printer *p, const tn_instruction *instruction);

/* ---- Statements ---- */

/* Lines that end in "{" or start with "}" change the indentation. */
TN_PRINTF(2) void tn_gpu_line(tn_gpu_printer *p, const char *format, ...);

/* Declares an instruction's value, or does its store: only if `store_condition`, unless that is NULL. */
void tn_gpu_print_instruction(tn_gpu_printer *p, int index, const char *store_condition);

/* Declares the coordinates of the loops from `first` up to `end`, at the point whose number is `point`. */
void tn_gpu_print_coordinates(tn_gpu_printer *p, const char *point, int first, int end);

#endif
