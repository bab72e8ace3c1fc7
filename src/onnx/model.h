/* An ONNX model as plain structs: what the reader fills in and the importer lowers.
 *
 * Strings end in a zero byte and are never NULL. Nothing here changes after loading, so any number of
 * threads may read it. */
#ifndef TN_ONNX_MODEL_H
#define TN_ONNX_MODEL_H

#include <stdatomic.h>

#include "base/arena.h"
#include "base/dtype.h"
#include "base/file.h"
#include "base/map.h"

/* 26 is the newest of onnx 1.21. */
#define TN_OLDEST_OPSET 1
#define TN_NEWEST_OPSET 26

/* A function's nodes count once for each call, and a loop's each time that its body is built. */
#define TN_MAX_NODES (1 << 20)

typedef struct tn_onnx_graph tn_onnx_graph;
typedef struct tn_onnx_function tn_onnx_function;

typedef struct tn_onnx_tensor {
    const char *name;
    tn_dtype dtype; /* may be one that Tenon lacks; `data` is then NULL */
    int rank;       /* at most TN_MAX_RANK */
    const int64_t *shape;

    /* Exactly the shape's elements, dense, at any byte address. Bools are 0 or 1, strings are pointers, and
     * narrow types are packed: see tn_elements_per_byte(). */
    const void *data;
    bool mapped; /* `data` lies in a mapped file */
} tn_onnx_tensor;

/* The size of its `data`. */
size_t tn_onnx_tensor_bytes(const tn_onnx_tensor *tensor);

/* Numbered as in ONNX. */
typedef enum tn_onnx_attribute_kind {
    TN_ATTRIBUTE_FLOAT = 1,
    TN_ATTRIBUTE_INT = 2,
    TN_ATTRIBUTE_STRING = 3,
    TN_ATTRIBUTE_TENSOR = 4,
    TN_ATTRIBUTE_GRAPH = 5,
    TN_ATTRIBUTE_FLOATS = 6,
    TN_ATTRIBUTE_INTS = 7,
    TN_ATTRIBUTE_STRINGS = 8,
    TN_ATTRIBUTE_SPARSE_TENSOR = 11
} tn_onnx_attribute_kind;

/* The array that `kind` selects holds `count` items: exactly one for the kinds that are not lists. A
 * sparse tensor is made dense, and has the kind TN_ATTRIBUTE_TENSOR. Other kinds hold nothing. */
typedef struct tn_onnx_attribute {
    const char *name;
    tn_onnx_attribute_kind kind;
    int count;
    const float *floats;
    const int64_t *ints;
    const char *const *strings;
    const tn_onnx_tensor *tensor;
    const tn_onnx_graph *graph;
    const char
        *reference; /* in a function: if not NULL, it holds nothing but stands for this one of the call's */
} tn_onnx_attribute;

typedef struct tn_onnx_node {
    const char *name; /* its first output's name, if the file gives it none */
    const char *op_type;
    const char *domain; /* "" for the default domain, however the file spells it */
    int opset;          /* the version of `domain` that the model imports */
    int input_count, output_count, attribute_count;
    const char *const *inputs; /* "" where an optional one is left out */
    const char *const *outputs;
    const tn_onnx_attribute *attributes;
    const struct tn_onnx_op *row; /* for a node that Tenon itself adds; otherwise the tables have its row */
    const tn_onnx_function *function; /* of the model's own, which it calls; or NULL */
} tn_onnx_node;

/* The parts in which a container or an optional crosses the main graph's interface; see interface.c. */
typedef enum tn_interface_part {
    TN_ELEMENTS_PART,
    TN_INDEX_PART,
    TN_NOTE_PART,
    TN_PART_COUNT
} tn_interface_part;

typedef struct tn_onnx_value {
    tenon_value_info info;
    const tn_onnx_tensor *initializer; /* an input's default, or NULL */
    const char *strange_kind;          /* as in "sparse tensor", if it is of a kind that Tenon lacks */
    int item_rank;                     /* of a sequence's tensors, or -1 */

    /* For an input with no declared shape: one that runs will probably give it, or NULL. It binds nobody. */
    const tenon_value_info *likely;

    /* A value that has parts is its own first, and its others are hidden ones at the end of the list. */
    tn_interface_part part;
    int partner; /* the index of its first hidden part; or, for one of those, of the value itself */
} tn_onnx_value;

static inline bool tn_has_parts(const tn_onnx_value *value)
{
    return value->part == TN_ELEMENTS_PART && (value->info.container || value->info.may_be_absent);
}

/* Every name is defined once in its graph, though a subgraph may reuse and so hide an outer name. The nodes
 * are ordered so that each name, those that subgraphs capture included, is defined before it is used.
 * Graphs nest to a small, bounded depth. */
struct tn_onnx_graph {
    const char *name;
    int input_count, output_count, initializer_count, node_count;
    const tn_onnx_value *inputs;
    const tn_onnx_value *outputs;
    const tn_onnx_tensor *initializers;
    const tn_onnx_node *nodes;

    /* For tn_read_hints(): its own bytes; or the hints themselves, if it was not read from a file. */
    tn_file source;
    const tn_map *hints;
};

/* A function that the model defines. Its body's inputs and outputs have only names, and it captures nothing.
 */
struct tn_onnx_function {
    tn_onnx_graph body;
    int default_count;
    const tn_onnx_attribute *defaults;
};

/* Calls `visit` for each node, and after it for those of its subgraphs. */
void tn_visit_nodes(const tn_onnx_graph *graph, void (*visit)(void *closure, const tn_onnx_node *node),
                    void *closure);

/* Maps names to the tn_onnx_value that the graph declares for them: its outputs, and those of its other
 * values that can be read. Real files get these wrong, so only a report uses them, to go on past a refused
 * node. */
void tn_read_hints(tn_arena *arena, const tn_onnx_graph *graph, tn_map *hints);

typedef TN_LIST(tenon_value_info) tn_value_infos;
typedef TN_LIST(tn_file) tn_files;

struct tenon_model {
    atomic_int references;
    tn_arena arena;
    tn_files files;
    void *copy;              /* of a model that was given as bytes */
    tn_file source;          /* the model's own bytes, in one of those */
    tn_map external_tensors; /* from the address of a tensor's message, if its data is in another file */
    tenon_model *parent;     /* whose nodes and weights it shares, or NULL */
    const tenon_error
        *missing_weights; /* NULL, or why zeros stand in for some: it can then only be explained */
    bool has_parts;       /* an input or an output does */

    /* The last ones, which Tenon itself feeds or takes, and errors do not list. */
    int hidden_input_count, hidden_output_count;

    tn_onnx_graph graph;
    tn_value_infos values[TENON_WEIGHT + 1]; /* by role */
    const tenon_option *properties;
    const tenon_option *metadata;
};

/* A model with no graph yet, and one reference. `parent` may be NULL. */
tenon_status tn_model_create(tenon_model *parent, tenon_model **out_model, tenon_error *error);

/* Adds a reference, which tenon_model_free() drops. */
tenon_model *tn_model_retain(tenon_model *model);

#endif
