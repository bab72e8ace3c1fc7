/* What the files that load models and tensors share. Functions that take a reader raise on its arena. */
#ifndef TN_ONNX_READER_H
#define TN_ONNX_READER_H

#include "base/map.h"
#include "onnx/model.h"
#include "onnx/wire.h"

/* The deepest that graphs may nest, which bounds every recursion over a model. */
#define TN_MAX_GRAPH_DEPTH 32

typedef struct tn_reader {
    tn_arena *arena;
    bool mapped;        /* the message lies in a mapped file */
    const char *path;   /* of that file, or NULL */
    const char *folder; /* where external data is, or NULL */
    tn_files *files;    /* takes each file that is mapped, for the caller to unmap */
    bool may_lack_weights;
    const tenon_error *missing_weights; /* see tenon_model */
    tn_map external_files;
    tn_map external_tensors; /* see tenon_model */
    tn_map opsets;           /* from a domain to its version, an int */
    tn_map function_opsets;  /* those that override it in the function being read */
    tn_map functions;        /* see read_function.c */
    TN_LIST(struct tn_function_entry *) called;
    int64_t ir_version;
    int graph_depth;
    int node_count;
    const char *node_name; /* of the node being read, to name a tensor that has no name */
    size_t densified_bytes;
} tn_reader;

/* read_tensor.c */

tn_onnx_tensor tn_read_tensor(tn_reader *reader, tn_wire message);
tn_onnx_tensor tn_read_sparse_tensor(tn_reader *reader, tn_wire message);
tn_dtype tn_read_dtype(const tn_wire_field *field);

/* A key and a value, as in metadata. */
tenon_option tn_read_entry(const tn_wire_field *field);

/* Raises a message that goes on from `tensor "name" `. */
TN_PRINTF(4)
_Noreturn void tn_refuse_tensor(tn_reader *reader, const tn_onnx_tensor *tensor, tenon_status status,
                                const char *format, ...);

/* external_data.c */

/* The folder part of `path`. */
const char *tn_folder_of(tn_arena *arena, const char *path);

/* Maps a file, and adds it to the reader's list. */
tenon_status tn_reader_map(tn_reader *reader, const char *path, tn_file *out_file, tenon_error *error);

/* Finds the `size` bytes of `tensor` in the file that its message names. */
const void *tn_read_external_data(tn_reader *reader, const tn_onnx_tensor *tensor, tn_wire message,
                                  size_t size);

/* read_graph.c */

/* Reads a graph, with its nodes in the file's order and its names not yet checked. */
tn_onnx_graph tn_read_graph(tn_reader *reader, tn_wire message);

/* Room for a graph's nodes, unless the file then has too many. */
tn_onnx_node *tn_new_nodes(tn_reader *reader, int count);

tn_onnx_node tn_read_node(tn_reader *reader, tn_wire message);
tn_onnx_attribute tn_read_attribute(tn_reader *reader, tn_wire message);

/* Adds an imported version to `opsets`. */
void tn_read_opset(tn_reader *reader, tn_wire message, tn_map *opsets);

/* "" for either spelling of the default domain. */
const char *tn_read_domain(const tn_wire_field *field);

/* read_value.c */

tn_onnx_value tn_read_value(tn_arena *arena, tn_wire message);

/* read_function.c */

/* Notes a function's name. This comes before any graph is read. */
void tn_declare_function(tn_reader *reader, tn_wire message);

/* The function that a node calls, or NULL. It is empty until tn_read_called_functions(). */
const tn_onnx_function *tn_call_function(tn_reader *reader, const tn_onnx_node *node, const char *overload);

void tn_read_called_functions(tn_reader *reader);

/* interface.c */

/* Adds the hidden inputs and outputs. */
void tn_add_parts(tenon_model *model);

/* order.c */

/* Checks the names of a graph and its subgraphs, and moves their nodes into an order that can run. */
tenon_status tn_order_graph(tn_onnx_graph *graph, tenon_error *error);

/* other_formats.c */

typedef struct tn_other_format {
    const char *name;   /* as in "a gzip archive" */
    const char *remedy; /* for one who wanted a model */
    bool is_wrapping;   /* it holds or stands for the right file, so the remedy serves for a tensor too */
} tn_other_format;

/* What the file is, if it begins like one that people mistake for a model or a tensor; otherwise NULL. */
const tn_other_format *tn_find_other_format(tn_file file);

/* The same, but only for what a failed download leaves, which no weights could be taken for. */
const tn_other_format *tn_find_placeholder(tn_file file);

bool tn_is_pytorch_archive(tn_file file);

#endif
