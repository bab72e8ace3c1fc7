/* A plan: what a variant does in a run, as steps over buffers. It knows nothing of ONNX. */
#ifndef TN_PASSES_PLAN_H
#define TN_PASSES_PLAN_H

#include "passes/kernel.h"

typedef enum tn_buffer_kind {
    TN_BUFFER_INPUT,     /* `index` among the model's inputs */
    TN_BUFFER_CONSTANT,  /* `value` is a constant, or is precomputed */
    TN_BUFFER_OUTPUT,    /* `index` among the plan's outputs */
    TN_BUFFER_TEMPORARY, /* `index` is its slot in the workspace */
    TN_BUFFER_UNUSED     /* fused away */
} tn_buffer_kind;

/* Dense storage for the elements of `value`, in row-major order. */
typedef struct tn_buffer {
    tn_buffer_kind kind;
    int index;
    tn_value value;
    tn_size count;
    bool sized_by_data;
    bool is_resized;  /* by steps that do nothing else, as a loop's value that changes its size is */
    bool is_gradient; /* an output that gets its memory no sooner than it is written */
    int read_count;   /* by steps, less those that read it in a form of their own */
} tn_buffer;

/* A strided window on a buffer, with a stride for each of its own axes. */
typedef struct tn_operand {
    tn_dtype dtype;
    int rank;
    tn_size dims[TN_MAX_RANK];
    tn_access access;
} tn_operand;

typedef enum tn_step_kind {
    /* Run by the device. */
    TN_STEP_KERNEL,
    TN_STEP_HEAVY, /* `node` is a heavy primitive that the target keeps, or a routine */

    /* Run by the runtime. */
    TN_STEP_HOST,   /* dense operands */
    TN_STEP_EFFECT, /* a read-back has one dense operand */
    TN_STEP_RESIZE, /* makes room in `result` for the elements of `node`, and keeps its first `kept_count` */
    TN_STEP_IF,     /* the operand is the condition; `blocks`: then, else */
    TN_STEP_LOOP    /* `blocks[0]` is the body */
} tn_step_kind;

typedef TN_LIST(struct tn_step *) tn_steps;

typedef struct tn_step {
    int id;
    tn_step_kind kind;
    tn_value node; /* what it computes, with the attributes and the origin */

    /* A heavy step's operands are its node's inputs. Attention's k and v may have fewer heads than q:
     * each then serves a group of neighbouring query heads, though their gradients are for each query head. A
     * scatter has its updates and its rows, both dense, and finds its base in `result`. */
    int operand_count;
    tn_operand *operands;

    /* The dense buffer for a heavy or host step's result, or -1 if `kernel` is its epilogue. */
    int result;
    tn_size kept_count;

    /* An epilogue has no reduced loops, and its points, in order, are the elements of the result. A routine
     * and attention's gradient never have one. */
    tn_kernel *kernel;

    /* NULL, or a kernel whose one store fills the buffer of the first operand, in order. The step keeps
     * those elements to itself, so that buffer has no memory. */
    tn_kernel *prologue;

    /* Attention's bias, or NULL: a kernel whose last instruction is the float32 value, and which stores
     * nothing. Its points, in order, are the elements of `bias_dims`: [batch, head, query, key], with a
     * size of 1 on each axis but the last along which the bias does not change. */
    tn_kernel *bias;
    tn_size bias_dims[4];

    tn_steps blocks[2];

    TN_LIST(int)
    placed; /* the gradients, and buffers sized by data, that get their memory just before this step */
    void *prepared; /* the device's own */
} tn_step;

typedef struct tn_plan {
    tn_arena *arena;
    tn_sizes *sizes;
    TN_LIST(tn_buffer) buffers;
    tn_steps body;
    tn_steps all_steps;                     /* those of every block, by id */
    TN_LIST(const tn_origin *) check_sites; /* by tn_index_check.site */
    int slot_count;
    int output_count;
    int *outputs; /* buffers: an input's, for a state that grows in place */
    TN_LIST(int) input_buffers;

    /* As places in the body: the first step that reads a seed, or the end; for each output, just after the
     * last step that writes it; and for each of the model's inputs, just after the last that reads it. */
    int first_seed_reader;
    int *output_ends, *input_ends;

    bool forgoes_graphs; /* so that a GPU launches each kernel itself */
    bool forgoes_cudnn, forgoes_winograd;
    bool allows_tf32; /* in float32 matmuls and convolutions */
    bool tunes;       /* a GPU times the methods for each heavy step, and takes the fastest */
} tn_plan;

/* What the passes need to know of a device. */
typedef struct tn_target {
    /* Whether it runs this heavy node itself. Those that it does not are decomposed, down to loop kernels
     * if need be: a convolution becomes a matmul over windows, and attention two matmuls and a softmax. */
    bool (*keeps)(tn_sizes *sizes, tn_value heavy);

    /* Whether it can read an input of `heavy` with these strides; if not, a dense copy is made. */
    bool (*reads)(tn_sizes *sizes, tn_value heavy, int input, const tn_operand *operand);

    /* Whether it can run `kernel` as the epilogue of a heavy step. */
    bool (*finishes)(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel);

    /* Whether it can run `kernel` as the prologue of a heavy step. NULL if it never can. */
    bool (*starts)(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel);

    /* Whether a float32 matmul can read 16-bit operands, so that casts of weights need no copy. */
    bool widens_operands;

    /* Whether a product of bytes is quicker than one of floats. */
    bool multiplies_bytes;

    /* Whether a pointwise convolution is not to become a matmul, which would take fewer epilogues. */
    bool keeps_pointwise_convolutions;

    /* Whether fewer, wider matmuls repay joining their weights. */
    bool merges_siblings;

    /* The logits of a linear layer and its loss exist for this many rows at a time, or for more rows if those
     * have fewer than this many elements. Training may want more rows, as each chunk also rewrites the
     * layer's whole gradient. */
    int64_t loss_chunk_rows, training_chunk_rows, loss_chunk_elements;

    /* If not 0, that layer's classes are padded to a multiple of this, so that the rows of its logits are
     * aligned. */
    int64_t loss_class_multiple;
} tn_target;

/* Calls `visit` for each buffer that the step itself reads or writes, once for each use. */
void tn_visit_buffers(const tn_step *step, void (*visit)(void *closure, int buffer, bool written),
                      void *closure);

/* The same, and then for the steps in its blocks. */
void tn_visit_nested_buffers(const tn_step *step, void (*visit)(void *closure, int buffer, bool written),
                             void *closure);

/* Whether a kernel does the same before the step as after it, and the step too. */
bool tn_can_change_places(const tn_step *step, const tn_kernel *kernel);

/* Whether the buffer `target` may have the very memory of `source`, whose elements are then lost. */
bool tn_may_overwrite(const tn_plan *plan, int source, int target);

/* Whether an operand is all of its dims in row-major order, from some offset. */
bool tn_operand_is_dense(tn_sizes *sizes, const tn_operand *operand);

/* "kernel", or the primitive; and that with the functions that are fused into it. */
const char *tn_step_name(const tn_step *step);
void tn_print_step(tn_text *text, const tn_step *step);

/* The buffers and the steps; and the steps with the instructions of their kernels. */
void tn_print_plan(tn_text *text, const tn_plan *plan);
void tn_print_plan_kernels(tn_text *text, const tn_plan *plan);

#endif
