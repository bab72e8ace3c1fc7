/* What an operator's lowering is given, and the tables that list the lowerings. */
#ifndef TN_ONNX_LOWERING_H
#define TN_ONNX_LOWERING_H

#include "ir/bundle.h"
#include "onnx/model.h"

/* One ONNX node, with its inputs already lowered. */
typedef struct tn_operation {
    const tn_onnx_node *node;
    int opset;
    int variant; /* that of the table row */
    int input_count, output_count;
    const tn_value *inputs; /* NULL where an optional one is left out */
    tn_value *outputs;
    tn_dtype moved_dtype; /* the coded type that the row's `moves` took away, or TENON_UNDEFINED */
    struct tn_scope *scope;
} tn_operation;

#define TN_ANY_COUNT INT32_MAX

/* A row serves its operator from opset `since` until a row with a later one takes over. */
typedef struct tn_onnx_op {
    const char *name;
    int since;
    struct {
        int least, most;
    } inputs;
    void (*lower)(tn_builder *b, const tn_operation *op);
    int variant;        /* for operators that share one lowering */
    const char *domain; /* NULL for the default domain */

    /* Inputs are plain tensors, unless one of these says otherwise. */
    enum { TN_TAKES_PLAIN, TN_TAKES_CODED, TN_TAKES_ANYTHING } takes;

    /* The inputs whose elements the outputs are made of, unchanged, with zeros for any others. If those are
     * coded, the lowering gets their codes and gives codes, and so serves every type. */
    uint32_t moves;

    /* For people: when it runs a host primitive, as in "always" or "for strings". NULL if it never does. */
    const char *on_host;
} tn_onnx_op;

/* For `moves`. The last bit stands for all later inputs too. */
#define TN_INPUT_BIT(index) ((uint32_t)1 << (index))
#define TN_EVERY_INPUT UINT32_MAX

/* Each file of ops/ has a table that ends in a zeroed row. ops/registry.c lists them, and ends likewise. */
typedef struct tn_onnx_family {
    const char *name;
    const tn_onnx_op *rows;
} tn_onnx_family;

extern const tn_onnx_family tn_onnx_families[];

/* The row that serves `node`, or NULL. */
const tn_onnx_op *tn_find_onnx_op(const tn_onnx_node *node);

/* Lowers the operation by its row, or as a call of its function. */
void tn_lower_operation(tn_builder *b, tn_operation *op);

/* An input that must be there, and one that gives NULL if it is not. */
tn_value tn_input(tn_builder *b, const tn_operation *op, int index);
tn_value tn_optional_input(const tn_operation *op, int index);

/* Setting an output that the node does not have does nothing. */
bool tn_wants_output(const tn_operation *op, int index);
void tn_set_output(const tn_operation *op, int index, tn_value value);

const tn_onnx_attribute *tn_find_attribute(const tn_onnx_attribute *attributes, int count, const char *name);

/* NULL if the attribute is absent. One of another kind is an error. */
const tn_onnx_attribute *tn_attribute(tn_builder *b, const tn_operation *op, const char *name,
                                      tn_onnx_attribute_kind kind);
const tn_onnx_attribute *tn_required_attribute(tn_builder *b, const tn_operation *op, const char *name,
                                               tn_onnx_attribute_kind kind);
int64_t tn_attribute_int(tn_builder *b, const tn_operation *op, const char *name, int64_t otherwise);
float tn_attribute_float(tn_builder *b, const tn_operation *op, const char *name, float otherwise);
const char *tn_attribute_string(tn_builder *b, const tn_operation *op, const char *name,
                                const char *otherwise);

/* An axis from -rank to rank - 1, counted from the front. */
int tn_checked_axis(tn_builder *b, int64_t axis, int rank);

/* From its ONNX number: a type that kernels compute with; and one that may also be coded. */
tn_dtype tn_checked_dtype(tn_builder *b, int64_t number);
tn_dtype tn_checked_element_dtype(tn_builder *b, int64_t number);

/* A constant of strings that live as long as the model. */
tn_value tn_string_constant(tn_builder *b, int rank, const int64_t *shape, const char *const *strings);

tn_value tn_lower_tensor(tn_builder *b, const tn_onnx_tensor *tensor);

/* Lowers a graph attribute in place, given a value for each of its inputs. */
void tn_lower_subgraph(tn_builder *b, const tn_operation *op, const tn_onnx_graph *graph,
                       const tn_value *inputs, tn_value *outputs);

/* Lowers the nodes beside `op` that lead to the value `target`, given the values of some `names`: one for
 * each of the operation's inputs. They may read nothing else but initializers, so `b` may build another
 * graph. */
tn_value tn_lower_part(tn_builder *b, const tn_operation *op, const char *const *names,
                       const tn_value *values, const char *target);

#endif
