/* Tenon: an ONNX compiler and runtime.
 *
 *     model  (a parsed file)  ─┐
 *                              ├─ program (compiled; shared by threads) ─ context (one run at a time)
 *     device (a CPU or a GPU) ─┘
 *
 * Each object keeps what it needs of those it was made from, so they may be freed in any order, and
 * every free function accepts NULL. Models, devices and programs may be used by many threads at once.
 *
 * A function that can fail returns a status and, unless `error` is NULL, explains the failure there. It
 * then leaves nothing to free, and its arguments stay usable. The library never prints and never exits. */
#ifndef TENON_H
#define TENON_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define TENON_API __attribute__((visibility("default")))
#else
#define TENON_API
#endif

#define TENON_VERSION "0.1.0"

/* The version of the library that is running, which may be newer than this header's. */
TENON_API const char *tenon_version(void);

/* ---- Errors ---- */

typedef enum tenon_status {
    TENON_OK = 0,
    TENON_INVALID_ARGUMENT = 1, /* a bad option, or inputs that the model cannot take */
    TENON_INVALID_MODEL = 2,    /* a damaged file, or a graph that contradicts itself */
    TENON_UNSUPPORTED = 3,      /* valid ONNX that Tenon cannot run */
    TENON_OUT_OF_MEMORY = 4,
    TENON_FILE_ERROR = 5,
    TENON_DEVICE_ERROR = 6, /* the device is missing, or its driver failed */
    TENON_INTERNAL_ERROR = 7,
    TENON_CANCELLED = 8 /* see tenon_set_cancel_check() */
} tenon_status;

/* The constant's name in lower case and without its prefix, as in "invalid_model". */
TENON_API const char *tenon_status_name(tenon_status status);

typedef struct tenon_error {
    tenon_status status;
    char message[1020]; /* names the node or input, the cause and the remedy; ends in a zero byte */
} tenon_error;

/* Has this thread's later calls that compile, run, train or explain ask `is_cancelled` whether to stop; NULL
 * ends that. It is asked on this thread, before each kernel, every few milliseconds of a CPU's kernel and
 * all through a compilation, so it must be quick. Once it gives anything but 0, the call fails with
 * TENON_CANCELLED, which like any failure changes no state and no weight. A GPU's kernel or an optimizer's
 * update that has begun is finished first. */
TENON_API void tenon_set_cancel_check(int (*is_cancelled)(void *closure), void *closure);

/* ---- Options ---- */

/* Functions take options as an array that ends with a NULL key, or NULL for the defaults. A key that
 * the function does not know is an error. */
typedef struct tenon_option {
    const char *key;
    const char *value;
} tenon_option;

/* ---- Tensors ---- */

/* Element types, numbered as in ONNX. A bool is one byte holding 0 or 1. A type of fewer than 8 bits also
 * takes a byte for each element, which lies in its low bits. */
typedef enum tenon_dtype {
    TENON_UNDEFINED = 0,
    TENON_FLOAT32 = 1,
    TENON_UINT8 = 2,
    TENON_INT8 = 3,
    TENON_UINT16 = 4,
    TENON_INT16 = 5,
    TENON_INT32 = 6,
    TENON_INT64 = 7,
    TENON_STRING = 8, /* each element is a `const char *`: UTF-8 on the host, ending in a zero byte */
    TENON_BOOL = 9,
    TENON_FLOAT16 = 10,
    TENON_FLOAT64 = 11,
    TENON_UINT32 = 12,
    TENON_UINT64 = 13,
    TENON_BFLOAT16 = 16,
    TENON_FLOAT8_E4M3FN = 17,
    TENON_FLOAT8_E4M3FNUZ = 18,
    TENON_FLOAT8_E5M2 = 19,
    TENON_FLOAT8_E5M2FNUZ = 20,
    TENON_UINT4 = 21,
    TENON_INT4 = 22,
    TENON_FLOAT4_E2M1FN = 23,
    TENON_FLOAT8_E8M0FNU = 24,
    TENON_UINT2 = 25,
    TENON_INT2 = 26,

    /* Containers, which have no number in ONNX. Each is a vector of tenon_tensor, wholly on the host. A
     * sequence holds tensors of one type, or maps. A map holds two vectors of one length: keys, then values.
     */
    TENON_SEQUENCE = 256,
    TENON_MAP = 257
} tenon_dtype;

/* NumPy's name for a type, such as "float32". Any number is accepted. */
TENON_API const char *tenon_dtype_name(tenon_dtype dtype);

/* The bytes in one element; or 0 for a container, and for a type that Tenon lacks. */
TENON_API size_t tenon_dtype_size(tenon_dtype dtype);

typedef enum tenon_memory { TENON_MEMORY_HOST = 0, TENON_MEMORY_CUDA = 1 } tenon_memory;

/* A description of elements in memory. Fields left at zero mean a dense tensor on the host. */
typedef struct tenon_tensor {
    const char *name;
    tenon_dtype dtype;
    int32_t rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements, of any sign; NULL for row-major order */
    void *data;             /* the first element */
    tenon_memory memory;
    int32_t device_index; /* which GPU holds TENON_MEMORY_CUDA */
    void *owner;          /* NULL, unless Tenon allocated the tensor */
} tenon_tensor;

/* Frees the name, shape and elements of a tensor that Tenon allocated, and clears it. Such a tensor may
 * outlive every other object, and any thread may free it. It owns its strings, or all that it contains. A
 * tensor with no owner is left alone. */
TENON_API void tenon_tensor_free(tenon_tensor *tensor);

/* Reads a NumPy .npy file or an ONNX TensorProto (.pb), told apart by content. The name is the one that
 * the file holds, or "". A .npz file gives a sequence of its arrays, each with its name. Free `*out_tensor`
 * with tenon_tensor_free(). */
TENON_API tenon_status tenon_tensor_load(const char *path, tenon_tensor *out_tensor, tenon_error *error);

/* Writes a dense host tensor: as a TensorProto if `path` ends in ".pb", otherwise in .npy format. */
TENON_API tenon_status tenon_tensor_save(const char *path, const tenon_tensor *tensor, tenon_error *error);

/* ---- Models ---- */

typedef struct tenon_model tenon_model;

/* Maps an ONNX file, and any external data beside it. The files must not change while the model, or a
 * program made from it, is alive. */
TENON_API tenon_status tenon_model_load(const char *path, tenon_model **out_model, tenon_error *error);

/* The same, for looking at a model whose weights have not been downloaded. If external data is missing, the
 * model can be listed and explained, and compiling it gives the error that tenon_model_load() would have. */
TENON_API tenon_status tenon_model_load_graph(const char *path, tenon_model **out_model, tenon_error *error);

/* Reads a model from a copy of `bytes`. External data is looked for in `folder`, or refused if that is
 * NULL. */
TENON_API tenon_status tenon_model_load_bytes(const void *bytes, size_t size, const char *folder,
                                              tenon_model **out_model, tenon_error *error);

TENON_API void tenon_model_free(tenon_model *model);

typedef enum tenon_role {
    TENON_INPUT = 0,          /* must be fed */
    TENON_OPTIONAL_INPUT = 1, /* has an initializer, which a run may override */
    TENON_OUTPUT = 2,
    TENON_WEIGHT = 3 /* every initializer of the main graph */
} tenon_role;

/* What the file declares about a value. It lives as long as the model. */
typedef struct tenon_value_info {
    const char *name;
    tenon_dtype dtype;            /* for a container, that of its tensors or its values */
    int32_t rank;                 /* -1 if not declared, and for a container */
    const int64_t *shape;         /* -1 for a dynamic axis */
    const char *const *dim_names; /* "" for an axis with no name */
    tenon_dtype container;        /* TENON_SEQUENCE or TENON_MAP; TENON_UNDEFINED for a tensor */
    tenon_dtype key_dtype;        /* of a map, or of the maps in a sequence */
    int32_t may_be_absent;        /* whether it has ONNX's optional type */
} tenon_value_info;

TENON_API size_t tenon_model_value_count(const tenon_model *model, tenon_role role);

/* NULL if `index` is past the count. */
TENON_API const tenon_value_info *tenon_model_value(const tenon_model *model, tenon_role role, size_t index);

/* Reads a file for this input or output: as tenon_tensor_load() does, or, for a sequence or an optional, as a
 * SequenceProto or an OptionalProto. Of a .npz file, a tensor takes the array of its name, or the only one.
 */
TENON_API tenon_status tenon_value_load(const char *path, const tenon_value_info *value,
                                        tenon_tensor *out_tensor, tenon_error *error);

/* Makes a model like `model`, whose outputs also include the named tensors of its main graph. `names` ends
 * with NULL. The two share their weights, and a run computes only the outputs that it asks for. */
TENON_API tenon_status tenon_model_add_outputs(tenon_model *model, const char *const *names,
                                               tenon_model **out_model, tenon_error *error);

/* One of "producer_name", "producer_version", "graph_name", "graph_description", "domain",
 * "description", "version", "ir_version", "opset" and "node_count", as text; NULL for any other key. */
TENON_API const char *tenon_model_property(const tenon_model *model, const char *key);

/* The model's own metadata entries, ending with a NULL key. */
TENON_API const tenon_option *tenon_model_metadata(const tenon_model *model);

/* ---- Devices ---- */

typedef struct tenon_device tenon_device;

/* Opens "cpu", "cuda", "cuda:N", "auto" (the first usable GPU, else the CPU) or "reference" (the slow,
 * plain evaluator that defines the right answer). A GPU that was named and cannot be used gives
 * TENON_DEVICE_ERROR, with what is missing and how to get it.
 *
 * Options: "threads" (default: the cores that affinity and a container's quota allow) and "isa" (default: the
 * TENON_ISA environment variable, else the best that the device has). A CPU takes a name from docs/cpu.md,
 * such as "avx2" or "portable"; and a GPU its own architecture or an older one, as in "sm_80". Each ignores
 * the other's names. */
TENON_API tenon_status tenon_device_open(const char *name, const tenon_option *options,
                                         tenon_device **out_device, tenon_error *error);

TENON_API void tenon_device_free(tenon_device *device);

/* What was opened: "cpu", "cuda:N" or "reference". */
TENON_API const char *tenon_device_name(const tenon_device *device);

/* One line on the hardware, for people. */
TENON_API const char *tenon_device_description(const tenon_device *device);

/* The most bytes that tensors and weights have held on the device at once. */
TENON_API size_t tenon_device_peak_bytes(tenon_device *device);

/* The GPUs that the CUDA driver reports; 0 if there is no driver. */
TENON_API int tenon_cuda_device_count(void);

/* ---- Programs ---- */

typedef struct tenon_program tenon_program;

/* Makes a program of `model` for `device`, refusing operators and types that Tenon lacks. Kernels are
 * planned at the first run, when sizes are known; dynamic axes stay symbolic, so later sizes normally
 * plan nothing.
 *
 * Options:
 *   "strict"       "true" refuses tensor work on the host when the device is a GPU.
 *   "precision"    "fp32" (the default), "tf32", "bf16" or "fp16": how far the float32 operands of matmuls,
 *                  convolutions and attention may be rounded. Everything else stays float32, but that a
 *                  run with gradients rounds their results too.
 *   "recompute"    What a backward pass computes again instead of keeping it: "cheap" values (the default),
 * or whole "blocks" of the model, which saves most of the memory and costs a second forward pass.
 *   "tune"         "true" has a GPU time the methods for each size of matmul and convolution when it first
 *                  meets it. The fastest is kept in the kernel cache, and the same cache gives the same bits.
 *   "state:INPUT"  The name of an output. Each context keeps that output on the device, and gives it to its
 *                  next run as the input INPUT, unless the run feeds that input, as the first one must. It
 *                  changes only in runs that succeed. One that extends its input, as a KV cache does, grows
 *                  in place. Give this option once for each pair.
 *   "memory_limit" The most that one run's tensors may take, in bytes or as in "512MB" or "2GB": its
 *                  workspace, outputs and state, but not the weights. A run that needs more gets
 *                  TENON_OUT_OF_MEMORY.
 *   "disable"      A comma-separated list of what to turn off, to find a fault: the passes "simplify",
 *                  "recognise" and "fuse", CUDA "graphs", "cudnn", and the CPU's "winograd". */
TENON_API tenon_status tenon_compile(tenon_model *model, tenon_device *device, const tenon_option *options,
                                     tenon_program **out_program, tenon_error *error);

TENON_API void tenon_program_free(tenon_program *program);

/* How many plans the program has compiled so far, each for a family of input sizes. */
TENON_API size_t tenon_program_variant_count(tenon_program *program);

/* Frees what the program and its device keep only to be quick: plans, which later runs compile again, spare
 * memory and GPU kernels; and packed or uploaded weights too, unless a run is in progress. Such runs go on
 * unharmed. A context's workspace and CUDA graphs last until it is freed. */
TENON_API void tenon_program_trim(tenon_program *program);

/* Shows what the compiler makes of the model for the inputs of a context's first run. `stage` is "lower",
 * "simplify", "recognise", "arrange" or "decompose" for the graph after that pass, "plan" for the steps and
 * their buffers, or "kernels" for the code that the device would run. Free `*out_text` with
 * tenon_text_free(). The text is for people, and its form may change. */
TENON_API tenon_status tenon_program_inspect(tenon_program *program, const tenon_tensor *inputs,
                                             size_t input_count, const char *stage, char **out_text,
                                             tenon_error *error);

TENON_API void tenon_text_free(char *text);

/* ---- Contexts ---- */

typedef struct tenon_context tenon_context;

/* A context owns a workspace and a stream, and serves one run at a time: give each thread its own. */
TENON_API tenon_status tenon_context_create(tenon_program *program, tenon_context **out_context,
                                            tenon_error *error);

TENON_API void tenon_context_free(tenon_context *context);

/* Makes later runs queue their work on the caller's CUstream; (void *)1 is CUDA's legacy default stream.
 * NULL returns to the context's own. Devices without streams ignore it. */
TENON_API void tenon_context_set_stream(tenon_context *context, void *stream);

/* Chooses the next run's random numbers, as for Dropout. Each run that starts then adds 1 to the seed. The
 * same seed gives the same numbers on every device. */
TENON_API void tenon_context_set_seed(tenon_context *context, uint64_t seed);

/* Runs the model, and returns when the outputs are complete.
 *
 * `inputs` are matched by name. They may be on the host or on the program's device, with any strides.
 *
 * Each of `outputs` names an output of the model and the `memory` to put it in; outputs that nobody
 * names are not computed. Where `data` is NULL, Tenon allocates the tensor and fills in every field: it
 * aliases nothing, and the caller frees it with tenon_tensor_free(). Otherwise it must be dense, of the
 * right type and shape, and may overlap an input. Strings and containers are always allocated, on the host.
 *
 * An input that may be absent can be left out. An output that is absent gets the type TENON_UNDEFINED, and
 * no elements.
 *
 * After a failure, nothing is left to free, memory that the caller supplied for outputs holds
 * unspecified values, and the context is ready for another run. */
TENON_API tenon_status tenon_run(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                                 tenon_tensor *outputs, size_t output_count, tenon_error *error);

/* A warning from the last run, valid until the next one, or NULL. A program gives each warning once. */
TENON_API const char *tenon_context_warning(const tenon_context *context);

/* ---- Gradients ---- */

/* Runs the model as tenon_run() does, and leaves in the context what tenon_backward() needs, until the
 * context's next run. `of` names the outputs whose gradients will be given, and `by` the float inputs whose
 * gradients will be asked for; each list ends with NULL. The elements of the inputs and outputs must stay in
 * place, unchanged, until the last backward call, and may not overlap. A program with state is refused. */
TENON_API tenon_status tenon_forward(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                                     tenon_tensor *outputs, size_t output_count, const char *const *of,
                                     const char *const *by, tenon_error *error);

/* Goes on with a forward run, for as long as it takes to complete `input_gradients`. Those are named after
 * inputs in `by`, and are otherwise like a run's outputs. One that the outputs do not depend on only has its
 * `dtype` set to TENON_UNDEFINED.
 *
 * Gradients may be taken in several calls, each gradient once, and those of the last layers are ready
 * soonest. The first call, and no other, gives `output_gradients`: for each output in `of`, a tensor with its
 * name, type and shape, whose elements must last as the inputs' do. An input whose gradient has been given is
 * not read again, so it may be updated at once. A failure ends the run. */
TENON_API tenon_status tenon_backward(tenon_context *context, const tenon_tensor *output_gradients,
                                      size_t output_count, tenon_tensor *input_gradients, size_t input_count,
                                      tenon_error *error);

/* ---- Profiles ---- */

/* One launch of a kernel. Later versions may add fields at the end. */
typedef struct tenon_event {
    int32_t step;     /* its number in the plan. A step inside a loop has an event for each trip */
    const char *kind; /* "kernel" for fused loops, or a primitive: "matmul", "attention", "host" and others */

    /* The ONNX nodes whose work it does, or a part of it, in the model's order. One with no name goes by that
     * of its first output. */
    size_t node_count;
    const char *const *node_names;
    const char *const *node_types;

    double start, duration; /* in seconds by the device's clock; the run's first event starts at 0 */
    double bytes;           /* counting each input as read once, and each output as written once */
    double operations;      /* the multiplications and additions in a matmul, convolution or attention */
} tenon_event;

/* Makes later runs record events, unless `enabled` is 0. That slows them, most of all on a GPU. */
TENON_API void tenon_context_set_profiling(tenon_context *context, int enabled);

/* The events of the last run, in order and valid until the next run; NULL if `index` is past the last. A run
 * that failed has none, and nor has any on the reference device. */
TENON_API const tenon_event *tenon_context_event(const tenon_context *context, size_t index);

#ifdef __cplusplus
}
#endif
#endif
