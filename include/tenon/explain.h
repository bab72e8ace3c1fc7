/* What Tenon can run, where and why. The answers come from the compiler itself: there is no other list. */
#ifndef TENON_EXPLAIN_H
#define TENON_EXPLAIN_H

#include "tenon/tenon.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add fields at the end of each struct here. */

/* ---- Operators ---- */

typedef struct tenon_operator {
    const char *domain; /* "" for ONNX's default */
    const char *name;
    const char *family;
    int32_t first_opset; /* it is served from this version of its domain on */
    const char *on_host; /* NULL if a GPU runs it all; otherwise when not, as in "always" or "for strings" */
} tenon_operator;

/* The operators of the lowering table, by domain and then by name; NULL if `index` is past the last. Whether
 * one runs in a given model also depends on its types and attributes, which tenon_explain() looks at. */
TENON_API const tenon_operator *tenon_operator_at(size_t index);

/* ---- Reports. Every name in them is the model's own text, and may hold any byte but zero. ---- */

typedef enum tenon_placement {
    TENON_UNUSED = 0,  /* no output needs it */
    TENON_FOLDED = 1,  /* it leaves no work for a run */
    TENON_FUSED = 2,   /* the device computes it, within its `steps` */
    TENON_CONTROL = 3, /* the host steers the device through its subgraphs */
    TENON_ON_HOST = 4, /* a part of it is plain C, which only a CPU runs */
    TENON_REFUSED = 5,
    TENON_UNDECIDED = 6 /* the answer needs example inputs, or a type that a refused node would have given */
} tenon_placement;

typedef struct tenon_report_value {
    const char *name;
    const char *type; /* as inferred, such as "float32[batch, 2*seq]"; "" if it is not known */
} tenon_report_value;

typedef struct tenon_report_node {
    const char *name; /* or its first output's */
    const char *op_type;
    const char *domain;
    int32_t opset;
    int32_t parent; /* the index of the node whose subgraph holds it, or -1. A function's call is one node */
    tenon_placement placement;
    const char *reason, *remedy; /* either may be "" */
    size_t input_count, output_count, step_count;
    const char *const *inputs; /* "" where one is left out */
    const tenon_report_value *const *outputs;
    const int32_t *steps; /* indices among the report's */
} tenon_report_node;

/* One launch on the device, or one call on the host. */
typedef struct tenon_report_step {
    int32_t number;      /* in the plan, as in tenon_event */
    const char *kind;    /* likewise */
    const char *summary; /* with the functions that are fused into it */
    size_t node_count;
    const int32_t *nodes;
} tenon_report_step;

/* Why the model cannot run. */
typedef struct tenon_report_refusal {
    int32_t node; /* or -1, if it is about an input, an output or the whole model */
    tenon_status status;
    const char *message; /* as compiling or running would give it */
} tenon_report_refusal;

/* Something that the sizes of the inputs must satisfy. */
typedef struct tenon_report_requirement {
    int32_t node;
    const char *relation; /* as in "total = past + seq" */
    const char *demand;   /* the same in the operator's words */
} tenon_report_requirement;

/* A copy between a GPU and the host in the middle of a run, for which the run waits. */
typedef struct tenon_report_copy {
    int32_t node;
    tenon_memory to;
    const char *type;
    const char *reason;
} tenon_report_copy;

typedef enum tenon_verdict {
    TENON_RUNS = 0,
    TENON_CANNOT_RUN = 1, /* there are refusals */
    TENON_MAY_RUN = 2     /* there are none, but some nodes are undecided */
} tenon_verdict;

typedef struct tenon_report {
    tenon_verdict verdict;
    const char *summary; /* the verdict as one line */
    const char *device;  /* "cpu" or "cuda" */

    size_t input_count, output_count, node_count, step_count;
    const tenon_report_value *const *inputs, *const *outputs;
    const tenon_report_node *const *nodes; /* in an order that can run, each before those of its subgraphs */
    const tenon_report_step *const *steps;

    size_t refusal_count, requirement_count, copy_count;
    const tenon_report_refusal *const *refusals;
    const tenon_report_requirement *const *requirements;
    const tenon_report_copy *const *copies;

    /* Sentences on what the report assumed: other sizes or values would get a plan of their own. */
    size_t assumption_count;
    const char *const *assumptions;
} tenon_report;

/* Lowers and plans `model` for a kind of device: "cpu", "cuda" or "auto". It opens no device, compiles no
 * kernel and reads no large weight, and it goes on past a refusal. A model that cannot run is no failure
 * here.
 *
 * `options` are those of tenon_compile(), and "dim:NAME", which gives the size of a named axis. `inputs` are
 * examples, on the host, for any of the model's inputs or for none; one with no `data` gives only a type and
 * a shape. Axes that are given neither way are taken as large and unrelated, but for what the model requires.
 *
 * Free `*out_report` with tenon_report_free(). It may outlive the model. */
TENON_API tenon_status tenon_explain(tenon_model *model, const char *device, const tenon_option *options,
                                     const tenon_tensor *inputs, size_t input_count,
                                     tenon_report **out_report, tenon_error *error);

/* Writes the report out as "text"; as "brief" text, which lists no steps or nodes; as "json"; or as one
 * self-contained "html" page. The text's form may change. Free `*out_text` with tenon_text_free(). */
TENON_API tenon_status tenon_report_text(const tenon_report *report, const char *format, char **out_text,
                                         tenon_error *error);

TENON_API void tenon_report_free(tenon_report *report);

#ifdef __cplusplus
}
#endif
#endif
