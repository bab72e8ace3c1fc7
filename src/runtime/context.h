/* Contexts: everything that a run changes. */
#ifndef TN_RUNTIME_CONTEXT_H
#define TN_RUNTIME_CONTEXT_H

#include "base/cancel.h"
#include "runtime/program.h"

/* An array that grows to the largest request and is kept, so that a warm run does not allocate. */
#define TN_KEPT_ARRAY(type) \
    struct {                \
        type *items;        \
        size_t capacity;    \
    }

/* Makes room for `count` items, keeping the old ones and zeroing the new. */
#define TN_RESERVE(array, count, error) \
    tn_reserve_items(&(array)->items, &(array)->capacity, (size_t)(count), sizeof *(array)->items, error)
tenon_status tn_reserve_items(void *items_pointer, size_t *capacity, size_t count, size_t item_size,
                              tenon_error *error);

typedef struct tn_slot {
    tn_block *block;
    size_t wanted_bytes;
} tn_slot;

/* One output of the run in progress. */
typedef struct tn_pending_output {
    tenon_tensor *wanted; /* the caller's, or a state's; NULL until a call asks for it, and once that ends */
    bool is_claimed;      /* a call has asked for it */
    tenon_tensor made;    /* where it is computed */
    int64_t shape[TN_MAX_RANK];
    bool placed;
    tn_block *block;     /* that holds it, unless the caller's memory does */
    tenon_tensor result; /* for the caller, if Tenon allocates it */
} tn_pending_output;

/* Memory for a state, with room for `capacity` along `axis`; or, if that is -1, for just its elements. */
typedef struct tn_room {
    tn_block *block;
    int axis;
    int64_t capacity;
} tn_room;

typedef struct tn_state {
    tn_room room; /* has no block until a run has succeeded */
    tenon_tensor value;
    int64_t shape[TN_MAX_RANK], strides[TN_MAX_RANK];

    /* The run in progress. */
    tenon_tensor wanted;
    tn_room next; /* has a block if the state is moving */
    int64_t next_length;
} tn_state;

/* For a caller whose memory for an output can be had only once its shape is known. `supply` is asked for each
 * output that has none, but for strings. If it gives NULL, Tenon allocates the output after all. */
typedef struct tn_output_supplier {
    tenon_status (*supply)(void *closure, int index, const tenon_tensor *like, void **out_memory,
                           tenon_error *error);
    void *closure;
} tn_output_supplier;

struct tenon_context {
    tenon_program *program;
    tn_device *device;
    tn_stream *stream;
    void *foreign_stream;
    tn_output_supplier output_supplier;
    const char *warning;
    tn_state *states; /* as the program lists them */
    uint64_t seed;    /* of the next run's random numbers */
    bool evaluates;   /* see tn_builder */
    bool ignores_cancelling;
    bool profiles;
    struct tn_profile *profile; /* NULL until a run is profiled */

    TN_KEPT_ARRAY(const tenon_tensor *) matched_inputs;
    TN_KEPT_ARRAY(int) matched_outputs;
    TN_KEPT_ARRAY(int) gradient_indices;
    TN_KEPT_ARRAY(int) gradient_places; /* their inverse, by output and then by input */
    TN_KEPT_ARRAY(const void *) dense_inputs;
    TN_KEPT_ARRAY(tn_binding) binding_table;
    TN_KEPT_ARRAY(void *) buffers;
    TN_KEPT_ARRAY(tn_slot) slots;
    TN_KEPT_ARRAY(tn_pending_output) pending;

    /* The run in progress. */
    tn_request request;
    tn_variant *variant;  /* a reference */
    size_t counted_bytes; /* towards the memory limit */
    tn_bindings bindings;
    tn_block *held; /* a list of blocks to give back once the run is over */
    int pending_count;
    int next_step;    /* in the plan's body */
    bool is_left_off; /* between tenon_forward() and the next run */
    bool has_seeds;
};

/* ---- run.c. A run is one call of the API, or a forward call and the backward ones that follow it. ---- */

/* Drops a run that was left off, matches the inputs, and begins the first call. */
tenon_status tn_begin_run(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                          size_t seed_count, size_t result_count, tenon_error *error);
tenon_status tn_begin_call(tenon_context *context, tenon_error *error);

/* Matches the outputs, finds or compiles the variant, and gives its buffers memory. */
tenon_status tn_start_variant(tenon_context *context, tenon_tensor *outputs, size_t output_count,
                              tenon_error *error);

/* Once the steps are queued: completes the outputs that this call wants, the profile and the warning. */
tenon_status tn_finish_outputs(tenon_context *context, tenon_error *error);

/* Hands over those outputs, or frees them, and returns `status`. The run ends unless that is TENON_OK and it
 * `may_go_on`. */
tenon_status tn_end_call(tenon_context *context, tenon_status status, bool may_go_on);

/* Gives back what the run held. The device must be idle. */
void tn_end_run(tenon_context *context);

/* tenon_run(), for inputs and outputs that are all tensors. */
tenon_status tn_run_tensors(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                            tenon_tensor *outputs, size_t output_count, tenon_error *error);

/* TENON_CANCELLED if the caller wants the run to end. */
static inline tenon_status tn_may_go_on(const tenon_context *context, tenon_error *error)
{
    return context->ignores_cancelling ? TENON_OK : tn_check_cancelled(error);
}

/* ---- selection.c ---- */

/* Finds or compiles the variant that serves the request, and binds its symbols. */
tenon_status tn_choose_variant(tenon_context *context, tenon_error *error);

/* ---- budget.c: the pools, as a run uses them ---- */

/* Starts a run's count with what the context has kept from earlier ones. */
void tn_count_kept_bytes(tenon_context *context);

/* A block, unless that would take the run past its memory limit. */
tenon_status tn_take_block(tenon_context *context, tn_pool *pool, size_t bytes, tn_block **out_block,
                           tenon_error *error);

/* For a block that goes back before the run ends. */
void tn_give_back_block(tenon_context *context, tn_block *block);

/* Under a limit, empties each slot that is not the size that this run wants, so that earlier runs take none
 * of its room. */
void tn_fit_slots(tenon_context *context);

/* An arena for work on the host, which has the room that is left. */
tn_arena tn_arena_within_limit(const tenon_context *context);

/* ---- containers.c: the caller's side of onnx/interface.c ---- */

typedef TN_LIST(tenon_tensor) tn_tensors;

/* The inputs with each container replaced by its parts, and those that are absent left out. It raises. */
tn_tensors tn_take_inputs_apart(tn_arena *arena, const tenon_program *program, const tenon_tensor *inputs,
                                size_t count);

tenon_status tn_run_with_parts(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                               tenon_tensor *outputs, size_t output_count, tenon_error *error);

/* ---- transfer.c: moving tensors into and out of a run ---- */

/* Memory that lasts until the run ends. */
tenon_status tn_borrow(tenon_context *context, tenon_memory memory, size_t bytes, void **out_memory,
                       tenon_error *error);
void tn_hold(tenon_context *context, tn_block *block);

/* Has dense strings on the host point at copies that last as long. */
tenon_status tn_hold_strings(tenon_context *context, const tenon_tensor *strings, tenon_error *error);

/* Waits for the device, and turns an index that it found out of range into an error. */
tenon_status tn_wait(tenon_context *context, tenon_error *error);

/* Copies any tensor to dense memory. Unless both are on the host, this takes effect by the next wait. */
tenon_status tn_copy(tenon_context *context, const tenon_tensor *from, void *to, tenon_memory to_memory,
                     tenon_error *error);

/* The same as a call of its own, outside any run, which returns once the copy is made. */
tenon_status tn_copy_now(tenon_context *context, const tenon_tensor *from, void *to, tenon_memory to_memory,
                         tenon_error *error);

/* Fills in dense_inputs[index], with a copy if the input is not already dense and on the device. */
tenon_status tn_stage_input(tenon_context *context, int index, tenon_error *error);

/* Finds memory on the device for an output, whose sizes must be bound. */
tenon_status tn_place_output(tenon_context *context, int index, tn_value value, tenon_error *error);

/* Moves the outputs that this call wants to where it wants them, and waits. */
tenon_status tn_collect_outputs(tenon_context *context, tenon_error *error);

/* ---- state.c, in the order of a run ---- */

/* Puts the states' values among the request's inputs, and their next values after its outputs. */
void tn_offer_states(tenon_context *context);
void tn_request_states(tenon_context *context);

/* Stages each state that the variant appends to, with enough room. */
tenon_status tn_grow_states(tenon_context *context, tenon_error *error);

/* Once the device is idle: takes on the next values, or drops them. */
void tn_settle_states(tenon_context *context, bool succeeded);

/* ---- profile.c, in the order of a run ---- */

/* Drops the last run's events. */
void tn_reset_profile(tenon_context *context);

/* These go around a step that the device or the host runs, and only if the context profiles. */
tenon_status tn_begin_event(tenon_context *context, const tn_step *step, tenon_error *error);
tenon_status tn_end_event(tenon_context *context, tenon_error *error);

/* Once the device is idle: reads the times, and makes the events public. */
tenon_status tn_publish_events(tenon_context *context, tenon_error *error);

void tn_free_profile(tenon_context *context);

/* ---- execute.c ---- */

/* Gives memory to all but the buffers that wait for their steps; and to the inputs that have come since. */
tenon_status tn_place_buffers(tenon_context *context, tenon_error *error);
tenon_status tn_place_inputs(tenon_context *context, tenon_error *error);

/* Runs the variant up to the step `end` of its body, or to its last. Every output that this call wants is
 * then placed, though perhaps still queued. */
tenon_status tn_execute(tenon_context *context, int end, tenon_error *error);

#endif
