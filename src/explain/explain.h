/* The state that the parts of a report share.
 *
 * The compiler answers questions about sizes from examples, and a report has none. So it makes some up
 * (examples.c), and compiles in *rounds* until they satisfy all that the model requires (fit_sizes.c). Each
 * node is lowered under a watch, which notes a refusal and goes on with a stand-in (survey.c). The last
 * round's plan then says where each node runs (report.c). */
#ifndef TN_EXPLAIN_EXPLAIN_H
#define TN_EXPLAIN_EXPLAIN_H

#include "runtime/context.h"
#include "tenon/explain.h"

/* A dynamic axis of the inputs, or all that share a name. */
typedef struct tn_free_axis {
    int64_t size, first_size;
    bool is_given;
    int input, axis; /* where it first appears */
} tn_free_axis;

typedef struct tn_example {
    tenon_tensor tensor; /* has no type if the model declares too little */
    int64_t shape[TN_MAX_RANK];
    tn_free_axis *axes[TN_MAX_RANK]; /* NULL where the size is fixed */
    int guess;                       /* which of a few patterns its elements follow, if they are made up */
    bool is_given;
} tn_example;

/* What a round found out about a node. */
typedef struct tn_finding {
    bool was_reached;
    bool is_put_off;      /* its failure is one only of the runs that reach it */
    tenon_error *failure; /* or NULL. Its status may be TN_UNDECIDED */
    const tn_value *outputs;
} tn_finding;

typedef struct tn_node_entry {
    const tn_onnx_node *node;
    const tn_onnx_graph *graph;
    int index, parent, end; /* its subgraphs' nodes come before the index `end` */
    tenon_error *refusal;   /* by the table of operators, or NULL */
} tn_node_entry;

typedef struct tn_size_relation {
    tn_comparison comparison;
    tn_size difference; /* must be 0, or at most 0 */
} tn_size_relation;

/* All that lies in a round's own arena. */
typedef struct tn_round {
    tn_arena arena;
    tn_study study;
    tn_builder *builder; /* NULL until a node is reached */
    tn_finding *findings;
    tenon_error failure; /* outside any node, unless its status is TENON_OK */
    tn_values kept;      /* the operands of nodes that failed, which must still be planned */
    tn_map hints;        /* by a graph's address, a map of its declarations */
    tn_map named_sizes;
    TN_LIST(tn_size_relation) relations;
    TN_LIST(int) guessed; /* the inputs whose elements were made up, in order */
    int first_guard;      /* past those that only say what an input's axis is */
    int stand_in_count;
    bool sizes_moved, sizes_misfit, must_restart, has_failed;
} tn_round;

typedef struct tn_explanation {
    tn_arena *arena; /* the report's */
    tenon_program *program;
    tn_example *examples; /* by input */
    TN_LIST(tn_free_axis *) free_axes;
    bool has_pinned_axis;  /* a free one has been given the size 1, and is a constant since */
    bool has_guessed_rank; /* of the tensors in a sequence */
    TN_LIST(tn_node_entry *) nodes;
    tn_map entries; /* by the node's address */
    TN_LIST(const tenon_report_requirement *) requirements;
    tn_map required; /* their relations */
    tn_round round;
} tn_explanation;

static inline const tn_node_entry *tn_entry_of(const tn_explanation *e, const void *node)
{
    return tn_map_get(&e->entries, (const void *)&node, sizeof node);
}

/* The index of the node that a primitive came from, or -1. */
static inline int tn_node_index(const tn_explanation *e, const tn_origin *origin)
{
    return origin ? tn_entry_of(e, origin->source)->index : -1;
}

/* ---- examples.c ---- */

/* From the caller's inputs, which have been taken apart, and the options "dim:NAME". */
void tn_make_examples(tn_explanation *e, tn_tensors given, const tenon_option *dims);

/* For an optional input that the caller's examples give as absent. */
void tn_leave_out_example(tn_explanation *e, const char *name);

/* A request for every output, with the examples as they now are. */
tn_request tn_example_request(tn_explanation *e);

/* Moves on to other elements for the inputs that the round guessed. False if all have been tried. */
bool tn_guess_again(tn_explanation *e);

/* ---- fit_sizes.c ---- */

/* See tn_builder.note_requirement. If the examples break it, this moves one so that they do not. */
void tn_meet_requirement(void *explanation, tn_comparison comparison, tn_size left, tn_size right,
                         const char *demand);

/* Whether the round has tied the plan to the size that was made up for this axis, or for any, as it does when
 * that size decides a rank. */
bool tn_is_fixed_by_chance(const tn_explanation *e, const tn_free_axis *axis);
bool tn_has_fixed_made_up_size(const tn_explanation *e);

/* Keeps the sizes at which a round ended, for the next one. */
void tn_keep_moved_sizes(tn_explanation *e);

/* ---- survey.c ---- */

void tn_list_nodes(tn_explanation *e);

/* Compiles once, in the round's arena. */
void tn_survey(tn_explanation *e);

/* ---- assumptions.c ---- */

typedef TN_LIST(const char *) tn_sentences;

/* What the last round took for granted, in the report's arena. */
tn_sentences tn_list_assumptions(const tn_explanation *e);

/* ---- report.c ---- */

void tn_write_report(tn_explanation *e, tenon_report *report);

#endif
