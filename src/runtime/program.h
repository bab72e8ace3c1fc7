/* Programs and their variants: everything that threads share. */
#ifndef TN_RUNTIME_PROGRAM_H
#define TN_RUNTIME_PROGRAM_H

#include "device/weights.h"
#include "onnx/import.h"
#include "passes/passes.h"
#include "runtime/cache.h"

enum {
    TN_PASS_SIMPLIFY = 1,
    TN_PASS_RECOGNISE = 2,
    TN_PASS_FUSE = 4,
    TN_PASS_GRAPHS = 8,
    TN_PASS_CUDNN = 16,
    TN_PASS_WINOGRAD = 32
};

/* The gradient of some outputs, each weighted by a *seed*, with respect to some inputs, the *variables*. */
typedef struct tn_gradient_request {
    bool is_made;
    bool seeds_come_late;
    int seeded_count, variable_count;
    const int *indices; /* among the model's outputs, and then among its inputs */
} tn_gradient_request;

/* What one run asks of a program. */
typedef struct tn_request {
    const tenon_tensor **inputs; /* for each input of the model, then each seed; NULL if it is not fed */
    int *outputs;                /* indices among the model's outputs: the caller's, then each state's */
    int output_count;
    tn_gradient_request gradients;
    bool evaluates; /* see tn_builder */
    bool ignores_cancelling;

    /* Copies a small input's elements to dense host memory. */
    tenon_status (*read_input)(void *closure, int index, void *elements, tenon_error *error);
    void *closure;
} tn_request;

/* What a variant expects of one input. */
typedef struct tn_expected_input {
    bool fed;
    tn_dtype dtype;
    int rank;
    tn_size *symbols;     /* for each axis; NULL where the model fixes its size */
    const void *elements; /* if the variant is guarded by them */
} tn_expected_input;

/* One compilation of the model, which serves every run whose request matches and whose guards hold. It
 * lies in its own arena. Once it is published, only its atomic fields change. */
typedef struct tn_variant {
    tn_arena *arena;
    tenon_program *program; /* which outlives it */
    atomic_int references;
    uint64_t serial; /* see cache.h */
    _Atomic uint64_t last_use;
    tn_sizes *sizes;
    tn_expected_input *inputs;
    const int *outputs;
    int output_count;
    const tn_dtype *output_dtypes; /* a result has their codes, if they are coded */
    tn_gradient_request gradients;
    bool evaluates;
    int *gradient_results; /* by variable: its place among the results, after the outputs; or -1 */
    tn_size random_key;
    const tn_graph *lowered; /* whose last results are the seeded outputs */
    const tn_graph *graph;   /* not optimised, if there is no plan */
    tn_plan *plan;           /* NULL on the reference device */
    void **constants;        /* by buffer */
    tn_growth *growths;      /* by state */
    const char *warning;
} tn_variant;

typedef struct tn_state_pair {
    int input, output;
} tn_state_pair;

struct tenon_program {
    atomic_int references;
    tenon_model *model;
    tn_device *device;
    bool strict, tunes;
    unsigned disabled_passes;
    tn_dtype rounded_dtype; /* for the operands of heavy float32 primitives, or TENON_UNDEFINED */
    bool allows_tf32;
    bool recomputes_blocks;
    size_t memory_limit; /* of one run, or SIZE_MAX */
    int state_count;
    tn_state_pair *states;
    tn_arena arena;
    tn_map input_names, output_names; /* to their tn_onnx_value */

    tn_mutex compiling; /* guards `weights`, and publishing a variant */
    tn_weights weights;
    tn_variant_cache variants;
    atomic_int live_variant_count; /* those that have left the cache included */
    atomic_bool has_warned;
    char warning[sizeof(tenon_error)]; /* a copy, as its variant may be dropped */
    atomic_uint context_count;         /* ever made, so that each has random numbers of its own */
};

/* tenon_compile(), refusing no operator. */
tenon_status tn_create_program(tenon_model *model, tenon_device *device, const tenon_option *options,
                               tenon_program **out_program, tenon_error *error);

tenon_program *tn_program_retain(tenon_program *program);

/* Check the caller's tensors against the model's declarations, and fill in the request. An input that it
 * already has is a state's, and stays unless the caller feeds it. */
tenon_status tn_match_inputs(const tenon_program *program, const tenon_tensor *inputs, size_t count,
                             tn_request *request, tenon_error *error);
tenon_status tn_match_outputs(const tenon_program *program, const tenon_tensor *outputs, size_t count,
                              tn_request *request, tenon_error *error);

tenon_status tn_check_input(const tenon_value_info *declared, const tenon_tensor *input, tenon_error *error);

/* Asks for every output that is not a state's. */
void tn_request_all_outputs(const tenon_program *program, tn_request *request);

/* Check what every tensor must be; and one that says where a result goes, and may have no memory yet. */
tenon_status tn_check_tensor(const tn_device *device, const char *role, const tenon_tensor *tensor,
                             tenon_error *error);
tenon_status tn_check_destination(const tn_device *device, const char *role, const tenon_tensor *tensor,
                                  tenon_error *error);

/* The index of an input or an output that a caller may name, as the hidden parts of a container are not. */
tenon_status tn_find_value(const tenon_program *program, bool is_input, const char *name, int *out_index,
                           tenon_error *error);

/* Says that the model has no such input or output, and lists those that it has. */
tenon_status tn_unknown_name(const char *role, const char *name, const tn_onnx_value *values, int count,
                             tenon_error *error);

/* Compiles a variant for the request, with one reference; the caller holds `compiling`. */
tenon_status tn_compile_variant(tenon_program *program, const tn_request *request, tn_variant **out_variant,
                                tenon_error *error);
tn_variant *tn_variant_retain(tn_variant *variant);
void tn_variant_release(tn_variant *variant); /* accepts NULL */

/* A compilation that only a report sees. It stops before any kernel is compiled or any weight is placed, and
 * an input that is missing from the request is taken as unknown. */
typedef struct tn_study {
    void (*watch)(tn_builder *b, tn_operation *op, void *closure); /* see tn_import_job */
    void (*note_requirement)(void *closure, tn_comparison comparison, tn_size left, tn_size right,
                             const char *demand);          /* see tn_builder */
    bool (*finish_lowering)(tn_builder *b, void *closure); /* says whether to go on */
    void *closure;
    tn_variant *variant; /* is set at once, and filled in as the compilation goes */
} tn_study;

/* Raises in `arena`. */
void tn_study_variant(tn_arena *arena, tenon_program *program, const tn_request *request, tn_study *study);

/* Words what a host step means on a GPU. Returns TENON_UNSUPPORTED if the program is strict. */
tenon_status tn_judge_host_step(const tenon_program *program, const tn_step *step, tenon_error *message);

/* A device that has a name and a target, and nothing else: see device.c. */
tenon_status tn_describe_device(const char *name, tenon_device **out_device, tenon_error *error);

/* Compiles as far as `stage`, and returns its text, which the caller frees. */
tenon_status tn_show_stage(tenon_program *program, const tn_request *request, const char *stage,
                           char **out_text, tenon_error *error);

#endif
