#include "device/formula.h"

#include "device/weights.h"
#include "passes/passes.h"
#include "passes/precompute.h"

typedef struct computation {
    tn_sizes *formula_sizes;
    tn_value formula;
    void *memory;

    /* Freed at the end, so a GPU keeps the result and not its sources. */
    tn_arena arena;
    tn_weights sources;
    tn_block *temporaries;

    tn_frame frame;
} computation;

static void *place_temporary(computation *c, const tn_buffer *buffer)
{
    tenon_error error;
    tn_block *block;
    if (tn_pool_take_exactly(&c->sources.device->pool, tn_constant_bytes(buffer), &block, &error) != TENON_OK)
        tn_raise_error(&c->arena, &error);
    block->next = c->temporaries;
    c->temporaries = block;
    return block->memory;
}

static void compile(void *argument)
{
    computation *c = argument;
    tn_device *device = c->sources.device;
    tn_builder *b = tn_builder_create(&c->arena, tn_sizes_create(&c->arena));
    tn_value result = tn_copy_formula(b, c->formula_sizes, c->formula);
    tn_close_region(b, &result, 1);
    /* As folding does for small weights: what reads the result may depend on its last bit. */
    b->graph->rounds_every_step = true;
    tn_plan *plan = tn_schedule(b->graph, device->target, true);
    tn_plan_memory(plan);
    device->methods->prepare(device, plan, &c->sources);

    /* Every size is a constant, so the bindings need no table. */
    c->frame = (tn_frame){plan, TN_NEW(&c->arena, tn_bindings, 1), tn_place_constants(&c->sources, plan),
                          c->arena.is_cancellable};
    for (int i = 0; i < plan->buffers.count; i++) {
        if (plan->buffers.items[i].kind == TN_BUFFER_OUTPUT)
            c->frame.buffers[i] = c->memory;
        else if (plan->buffers.items[i].kind == TN_BUFFER_TEMPORARY)
            c->frame.buffers[i] = place_temporary(c, &plan->buffers.items[i]);
    }
}

static tenon_status run(const tn_device_methods *methods, tn_stream *stream, const tn_frame *frame,
                        tenon_error *error)
{
    if (methods->begin)
        TN_CHECK(methods->begin(stream, NULL, error));
    tenon_status status = TENON_OK;
    for (int i = 0; i < frame->plan->body.count && status == TENON_OK; i++)
        status = methods->launch(stream, frame->plan->body.items[i], frame, error);
    tn_fault none; /* a formula has no indices */
    if (status == TENON_OK)
        status = methods->wait(stream, &none, error);
    if (methods->end)
        methods->end(stream);
    return status;
}

tenon_status tn_compute_formula(tn_device *device, const tn_plan *plan, tn_value formula, void *memory,
                                tenon_error *error)
{
    computation c = {plan->sizes, formula, memory, .arena.is_cancellable = plan->arena->is_cancellable,
                     .sources.device = device};
    tn_stream *stream = NULL;
    tenon_status status = tn_try(&c.arena, compile, &c, error);
    if (status == TENON_OK)
        status = device->methods->open_stream(device, &stream, error);
    if (status == TENON_OK) {
        status = run(device->methods, stream, &c.frame, error);
        device->methods->close_stream(stream);
    }
    tn_pool_give_back_all(&c.temporaries);
    tn_weights_free(&c.sources);
    if (device->methods->forget)
        device->methods->forget(device, &c.arena);
    tn_arena_free(&c.arena);
    return status;
}
