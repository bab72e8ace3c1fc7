/* A value is a pointer to its elements. They are in a slot of the worker's, or, when a block is contiguous
 * in memory, in the buffer itself: such a load copies nothing, and the last function before such a store
 * writes straight to its destination. */
#include "device/cpu/interpreter.h"

#include "base/integer.h"

/* The blocks that a script uses should fit in the first-level cache together, so one with few slots gets
 * longer blocks. About half of all slots stay unused, as their values are read where they lie. */
#define SHORTEST_BLOCK 1024
#define LONGEST_BLOCK 4096
#define ELEMENTS_IN_ALL_SLOTS 8192

#define LONGEST_PREFETCHED_ROW 65536

#define LINE_BYTES 64

/* A sweep that fetches ahead has shorter blocks, which spread its requests more evenly. */
#define FETCHED_BLOCK 512

/* A sweep across rows fetches the block that it will reach after about this many elements. */
#define ELEMENTS_AHEAD 1024

/* Slots a multiple of 4 KiB apart would compete for the same lines of the cache. */
#define SLOT_STAGGER 320

/* A block may be a single element, which takes less time than a look at the watch. */
#define BLOCKS_BETWEEN_LOOKS 64

typedef struct worker {
    const tn_bound_script *bound;
    int index;
    unsigned blocks_begun;
    bool is_cancelled;
    int64_t coordinates[TN_MAX_LOOPS]; /* of the block's first point */
    int64_t point;                     /* its number */
    const float *results;
    float *out;
    bool repeats_row; /* another worker does the same work of the row, and writes its values */
    tn_fault fault;
    int64_t fault_point;
    const void **values;
    tn_scalar *cells; /* by value, for those that are one element */
    char *slots;

    /* For each stream, what is left to fetch during this block. Each call takes a share. */
    int fetch_count;
    struct {
        uintptr_t next, end, share;
    } fetches[TN_MAX_STREAMS];
} worker;

/* ---- Binding ---- */

static void bind_place(const tn_bound_script *bound, const tn_place *place, const tn_frame *frame,
                       tn_bound_place *out)
{
    const tn_kernel *kernel = bound->script->kernel;
    const tn_instruction *in = place->instruction;
    *out = (tn_bound_place){.is_flat = true};
    if (!place->position) {
        out->offset = in ? tn_size_value(frame->bindings, in->check.limit) : 0;
        return;
    }
    if (in->kind != TN_DO_POSITION)
        out->memory = frame->buffers[kernel->accesses[in->access].buffer];
    out->offset = tn_size_value(frame->bindings, place->position->offset);
    tn_size_values(frame->bindings, place->position->strides, kernel->loop_count, out->strides);
    for (int loop = bound->first_block_loop; loop < bound->last_block_loop; loop++)
        out->is_flat &=
            out->strides[loop] == tn_saturating_multiply(out->strides[loop + 1], bound->extents[loop + 1]);
}

static int64_t aligned(size_t bytes)
{
    return tn_round_up((int64_t)bytes, TN_ALIGNMENT);
}

static int64_t bytes_before_slots(const tn_script *script)
{
    return aligned(sizeof(worker) + (size_t)script->value_count * (sizeof(void *) + sizeof(tn_scalar)));
}

bool tn_bind_script(tn_bound_script *bound, const tn_script *script, const tn_block_routines *routines,
                    const tn_frame *frame, tn_team *team, tn_scratch *scratch)
{
    int worker_count = tn_thread_count(team->pool);
    const tn_kernel *kernel = script->kernel;
    bool across = script->sweep == TN_SWEEP_ACROSS_ROWS;
    bound->script = script;
    bound->routines = routines;
    bound->watch = &team->watch;
    bound->stream_count = 0;
    bound->loop_count = (int)tn_max(kernel->loop_count, 1);
    bound->outer_count = kernel->loop_count - script->row_loop_count;
    bound->extents[0] = bound->rows = bound->columns = 1;
    tn_size_values(frame->bindings, kernel->extents, kernel->loop_count, bound->extents);
    for (int loop = 0; loop < kernel->loop_count; loop++) {
        int64_t *product = loop < bound->outer_count ? &bound->rows : &bound->columns;
        *product = tn_saturating_multiply(*product, bound->extents[loop]);
    }
    bound->first_block_loop = across ? 0 : bound->outer_count;
    bound->last_block_loop = (across ? bound->outer_count : bound->loop_count) - 1;
    bound->block_size = tn_max(across ? bound->rows : bound->columns, 1);
    int64_t longest = LONGEST_BLOCK;
    while (longest > SHORTEST_BLOCK && (across || longest * script->slot_count > ELEMENTS_IN_ALL_SLOTS))
        longest /= 2;
    if (script->sweep != TN_SWEEP_WHOLE_ROWS)
        bound->block_size = tn_min(bound->block_size, longest);
    bound->slot_bytes = aligned((size_t)bound->block_size * sizeof(tn_scalar)) + SLOT_STAGGER;
    bound->worker_bytes = bytes_before_slots(script) + script->slot_count * bound->slot_bytes;

    int64_t place_bytes = aligned((size_t)script->places.count * sizeof(tn_bound_place));
    if (!tn_scratch_reserve(scratch, (size_t)(place_bytes + worker_count * bound->worker_bytes)))
        return false;
    bound->places = (tn_bound_place *)scratch->memory;
    bound->workers = scratch->memory + place_bytes;
    memset(bound->started, 0, (size_t)worker_count);
    /* With no rows nothing runs, and sizes that have no meaning then may have overflowed. */
    for (int p = 0; p < script->places.count && bound->rows; p++)
        bind_place(bound, &script->places.items[p], frame, &bound->places[p]);
    return true;
}

bool tn_strides_follow_points(int loop_count, const int64_t *extents, const int64_t *strides)
{
    int64_t stride = 1;
    for (int loop = loop_count - 1; loop >= 0; loop--) {
        if (extents[loop] != 1 && strides[loop] != stride)
            return false;
        stride = tn_saturating_multiply(stride, extents[loop]);
    }
    return stride > 1;
}

void tn_fetch_ahead(tn_bound_script *bound)
{
    const tn_script *script = bound->script;
    const tn_calls *calls = &script->stages[0].elements;
    for (int c = 0; c < calls->count && bound->stream_count < TN_MAX_STREAMS; c++) {
        const tn_call *call = &calls->items[c];
        if (call->kind != TN_CALL_READ || call->operands[0])
            continue;
        const tn_bound_place *place = &bound->places[call->place];
        bool advances = script->sweep == TN_SWEEP_ACROSS_ROWS
                            ? place->is_flat && place->strides[bound->last_block_loop] == 1
                            : tn_strides_follow_points(bound->loop_count, bound->extents, place->strides);
        if (advances)
            bound->streams[bound->stream_count++] = (tn_stream_place){place, call->element_size};
    }
    if (bound->stream_count > 1 && script->sweep == TN_SWEEP_ALONG_ROWS)
        bound->block_size = tn_min(bound->block_size, FETCHED_BLOCK);
}

/* ---- Walking through memory ---- */

static void seek(worker *w, int first_loop, int end_loop, int64_t index)
{
    for (int loop = end_loop - 1; loop > first_loop; loop--) {
        int64_t extent = w->bound->extents[loop];
        w->coordinates[loop] = index % extent;
        index /= extent;
    }
    if (first_loop < end_loop)
        w->coordinates[first_loop] = index;
}

static int64_t offset_at(const tn_bound_script *bound, const tn_bound_place *place,
                         const int64_t *coordinates)
{
    int64_t offset = place->offset;
    for (int loop = 0; loop < bound->loop_count; loop++)
        offset += coordinates[loop] * place->strides[loop];
    return offset;
}

static bool is_one_run(const worker *w, const tn_bound_place *place, int64_t count)
{
    int last = w->bound->last_block_loop;
    return place->is_flat || count <= w->bound->extents[last] - w->coordinates[last];
}

/* Where the block lies, if its elements are adjacent there; otherwise NULL. */
static char *contiguous(const worker *w, const tn_call *call, int64_t count)
{
    const tn_bound_place *place = &w->bound->places[call->place];
    if (!place->memory)
        return (char *)w->out;
    bool adjacent =
        count == 1 || (place->strides[w->bound->last_block_loop] == 1 && is_one_run(w, place, count));
    return adjacent ? place->memory + offset_at(w->bound, place, w->coordinates) * call->element_size : NULL;
}

/* The largest patch of at most `count` points that starts at `coordinates`, which are moved past it. */
static tn_patch take_patch(const tn_bound_script *bound, const tn_bound_place *place, int64_t *coordinates,
                           int64_t count)
{
    int loop = bound->last_block_loop;
    int64_t run = bound->extents[loop] - coordinates[loop];
    tn_patch patch = {1, count, 0, place->strides[loop]};
    if (place->is_flat || count <= run)
        return patch;
    patch.columns = run;
    patch.row_stride = place->strides[loop - 1];
    if (coordinates[loop] == 0)
        patch.rows = tn_min(count / run, bound->extents[loop - 1] - coordinates[loop - 1]);
    coordinates[loop--] = 0;
    coordinates[loop] += patch.rows;
    for (; loop > bound->first_block_loop && coordinates[loop] == bound->extents[loop]; loop--) {
        coordinates[loop] = 0;
        coordinates[loop - 1]++;
    }
    return patch;
}

/* Reads, writes or numbers a block, patch by patch. */
static void walk(const worker *w, const tn_call *call, char *block, int64_t displacement, int64_t count)
{
    const tn_bound_script *bound = w->bound;
    const tn_bound_place *place = &bound->places[call->place];
    int size = call->element_size;
    int64_t coordinates[TN_MAX_LOOPS];
    memcpy(coordinates, w->coordinates, sizeof coordinates);
    while (count > 0) {
        int64_t offset = offset_at(bound, place, coordinates) + displacement;
        tn_patch patch = take_patch(bound, place, coordinates, count);
        if (call->kind == TN_CALL_READ)
            bound->routines->reads[size](block, place->memory + offset * size, &patch);
        else if (call->kind == TN_CALL_WRITE)
            bound->routines->writes[size](place->memory + offset * size, block, &patch);
        else
            bound->routines->offsets((int64_t *)block, offset, &patch);
        block += patch.rows * patch.columns * size;
        count -= patch.rows * patch.columns;
    }
}

/* ---- Fetching ahead ---- */

/* A call reads one array at a time, so left to itself the memory would idle while the others compute. */
static void plan_fetches(worker *w, const tn_stage *stage, int64_t count)
{
    const tn_bound_script *bound = w->bound;
    bool across = bound->script->sweep == TN_SWEEP_ACROSS_ROWS;
    w->fetch_count = stage == bound->script->stages && stage->computing_calls ? bound->stream_count : 0;
    for (int s = 0; s < w->fetch_count; s++) {
        const tn_bound_place *place = bound->streams[s].place;
        uintptr_t size = (uintptr_t)bound->streams[s].element_size, bytes = (uintptr_t)count * size;
        uintptr_t distance = (uintptr_t)count;
        if (across)
            distance =
                (uintptr_t)place->strides[bound->loop_count - 1] * (uintptr_t)(ELEMENTS_AHEAD / count + 1);
        uintptr_t first =
            (uintptr_t)place->memory + ((uintptr_t)offset_at(bound, place, w->coordinates) + distance) * size;
        w->fetches[s].next = first;
        w->fetches[s].end = first + bytes;
        w->fetches[s].share = (bytes / LINE_BYTES / (uintptr_t)stage->computing_calls + 1) * LINE_BYTES;
    }
}

static void fetch_share(worker *w)
{
    for (int s = 0; s < w->fetch_count; s++) {
        uintptr_t at = w->fetches[s].next, end = at + w->fetches[s].share;
        for (end = end < w->fetches[s].end ? end : w->fetches[s].end; at < end; at += LINE_BYTES)
            __builtin_prefetch((const void *)at, 0, 2);
        w->fetches[s].next = at;
    }
}

/* ---- Calls ---- */

static void *read_block(const worker *w, const tn_call *call, void *out, int64_t count)
{
    int64_t displacement =
        call->operands[0] ? tn_scalar_load(TN_I64, w->values[call->operands[0]], 0).integer : 0;
    char *in_place = contiguous(w, call, count);
    if (in_place)
        return in_place + displacement * call->element_size;
    walk(w, call, out, displacement, count);
    return out;
}

static void write_block(const worker *w, const tn_call *call, int64_t count)
{
    const void *block = w->values[call->operands[0]];
    if (w->repeats_row && !call->is_block)
        return;
    char *in_place = contiguous(w, call, count);
    if (!in_place)
        walk(w, call, (char *)block, 0, count);
    else if (in_place != block)
        memcpy(in_place, block, (size_t)(count * call->element_size));
}

static void apply_to_scalars(const worker *w, const tn_call *call, void *out, int64_t count)
{
    const tn_instruction *in = call->instruction;
    tn_dtype rounded = in->function == TN_CAST ? in->dtype : tn_compute_dtype(in->dtype);
    for (int64_t i = 0; i < count; i++) {
        tn_scalar operands[3];
        for (int k = 0; k < in->operand_count; k++)
            operands[k] = tn_scalar_load(tn_held_dtype(call->operand_dtype), w->values[call->operands[k]], i);
        tn_scalar_store(tn_held_dtype(in->dtype), out, i,
                        tn_function_apply(in->function, call->operand_dtype, rounded, operands));
    }
}

static void check_indices(worker *w, const tn_call *call, int64_t *out, int64_t count)
{
    const tn_index_check *check = &call->instruction->check;
    const void *indices = w->values[call->operands[0]];
    int64_t limit = w->bound->places[call->place].offset;
    int64_t bad = w->bound->routines->check_indices(out, indices, count, limit, check->wraps);
    if (bad >= 0 && (!w->fault.happened || w->point + bad < w->fault_point)) {
        w->fault = (tn_fault){true, check->site, tn_scalar_load(TN_I64, indices, bad).integer, limit};
        w->fault_point = w->point + bad;
    }
}

/* Where a function is to put its block: at its destination, if it has one that is contiguous. */
static void *destination_or(const worker *w, const tn_call *call, void *slot, int64_t count)
{
    void *destination = call->place >= 0 ? contiguous(w, call, count) : NULL;
    return destination ? destination : slot;
}

/* The same part of the next row, if the cache has room for both rows. */
static uintptr_t address_ahead(const worker *w)
{
    const tn_bound_script *bound = w->bound;
    int streamed = bound->script->streamed_place;
    if (streamed < 0 || bound->outer_count == 0 || bound->columns > LONGEST_PREFETCHED_ROW)
        return (uintptr_t)w->slots;
    const tn_bound_place *place = &bound->places[streamed];
    int64_t offset = offset_at(bound, place, w->coordinates) + place->strides[bound->outer_count - 1];
    return (uintptr_t)place->memory +
           (uintptr_t)offset * tenon_dtype_size(bound->script->places.items[streamed].instruction->dtype);
}

static void sum_exponentials(worker *w, const tn_call *call, void *out, int64_t count)
{
    float shift;
    memcpy(&shift, w->values[call->operands[1]], sizeof shift);
    w->cells[call->operands[2]].real += w->bound->routines->math->sum_exponentials(
        out, w->values[call->operands[0]], shift, address_ahead(w), count);
}

static void start_totals(const tn_call *call, tn_scalar *totals, int64_t count)
{
    tn_scalar identity = tn_reduction_identity(call->instruction->function, call->instruction->dtype);
    for (int64_t i = 0; i < count; i++)
        totals[i] = identity;
}

static void run_calls(worker *w, const tn_calls *calls, int64_t block_count)
{
    const tn_block_routines *routines = w->bound->routines;
    const void **values = w->values;
    for (int c = 0; c < calls->count; c++) {
        const tn_call *call = &calls->items[c];
        int64_t count = call->is_block ? block_count : 1;
        void *out =
            call->is_block ? w->slots + call->slot * w->bound->slot_bytes : (char *)&w->cells[call->out];
        const void *x = values[call->operands[0]], *y = values[call->operands[1]];
        if (w->fetch_count && tn_computes(call))
            fetch_share(w);
        switch (call->kind) {
        case TN_CALL_FUNCTION:
            out = destination_or(w, call, out, count);
            call->function(out, x, y, values[call->operands[2]], count);
            break;
        case TN_CALL_SUM_EXP:
            out = destination_or(w, call, out, count);
            sum_exponentials(w, call, out, count);
            break;
        case TN_CALL_CONSTANT:
            tn_scalar_store(tn_held_dtype(call->instruction->dtype), out, 0, call->instruction->constant);
            break;
        case TN_CALL_SCALARS: apply_to_scalars(w, call, out, count); break;
        case TN_CALL_SPREAD: routines->reads[call->element_size](out, x, &(tn_patch){1, count}); break;
        case TN_CALL_OFFSETS: walk(w, call, out, 0, count); break;
        case TN_CALL_READ: out = read_block(w, call, out, count); break;
        case TN_CALL_PICK:
            routines->picks[call->element_size](out, w->bound->places[call->place].memory, x, NULL, count);
            break;
        case TN_CALL_WRITE: write_block(w, call, count); break;
        case TN_CALL_CHECK: check_indices(w, call, out, count); break;
        case TN_CALL_RESULT: out = (void *)w->results; break;
        case TN_CALL_START: start_totals(call, out, count); break;
        case TN_CALL_REDUCE: call->reduction((tn_scalar *)y, x, count); break;
        }
        values[call->out] = out;
    }
    w->fetch_count = 0;
}

/* ---- Ranges ---- */

static worker *worker_at(const tn_bound_script *bound, int index)
{
    return (worker *)(bound->workers + index * bound->worker_bytes);
}

static worker *enter(tn_bound_script *bound, int index)
{
    worker *w = worker_at(bound, index);
    if (!bound->started[index]) {
        bound->started[index] = true;
        *w = (worker){bound, index, .cells = (tn_scalar *)(w + 1),
                      .slots = (char *)w + bytes_before_slots(bound->script)};
        w->values = (const void **)(w->cells + bound->script->value_count);
        w->values[TN_NO_VALUE] = NULL;
        run_calls(w, &bound->script->uniform, bound->block_size);
    }
    return w;
}

static bool may_go_on(worker *w)
{
    if (++w->blocks_begun % BLOCKS_BETWEEN_LOOKS == 0)
        w->is_cancelled = tn_is_cancelled(w->bound->watch, w->index);
    return !w->is_cancelled;
}

static void sweep_along_row(worker *w, const tn_stage *stage, int64_t row, int64_t column, int64_t end)
{
    const tn_bound_script *bound = w->bound;
    for (int64_t count; column < end && stage->elements.count && may_go_on(w); column += count) {
        count = tn_min(end - column, bound->block_size);
        seek(w, bound->outer_count, bound->loop_count, column);
        w->point = row * bound->columns + column;
        if (w->bound->stream_count)
            plan_fetches(w, stage, count);
        run_calls(w, &stage->elements, count);
        w->results = w->results ? w->results + count : NULL;
        w->out = w->out ? w->out + count : NULL;
    }
}

static void go_to_row(worker *w, int64_t row)
{
    seek(w, 0, w->bound->outer_count, row);
    w->point = row * w->bound->columns;
}

void tn_run_points(tn_bound_script *bound, int index, int64_t first, int64_t count, const float *results,
                   float *out)
{
    if (count == 0)
        return;
    worker *w = enter(bound, index);
    const tn_stage *stage = bound->script->stages;
    w->results = results;
    w->out = out;
    for (int64_t row = first / bound->columns, column = first % bound->columns; count > 0 && may_go_on(w);
         row++, column = 0) {
        int64_t length = tn_min(count, bound->columns - column);
        go_to_row(w, row);
        run_calls(w, &stage->row, tn_min(length, bound->block_size));
        sweep_along_row(w, stage, row, column, column + length);
        count -= length;
    }
}

static void sweep_across_rows(worker *w, const tn_stage *stage, int64_t count)
{
    for (int64_t column = 0; column < w->bound->columns && stage->elements.count && may_go_on(w); column++) {
        seek(w, w->bound->outer_count, w->bound->loop_count, column);
        if (w->bound->stream_count)
            plan_fetches(w, stage, count);
        run_calls(w, &stage->elements, count);
    }
}

void tn_run_rows(tn_bound_script *bound, int index, int64_t first, int64_t count)
{
    worker *w = enter(bound, index);
    const tn_script *script = bound->script;
    bool across = script->sweep == TN_SWEEP_ACROSS_ROWS;
    for (int64_t row = first; row < first + count; row += across ? bound->block_size : 1) {
        int64_t block_count = across ? tn_min(first + count - row, bound->block_size) : bound->block_size;
        go_to_row(w, row);
        for (const tn_stage *stage = script->stages; stage < script->stages + script->stage_count; stage++) {
            /* An unfinished total must reach no later stage, which may take it for an index. */
            if (!may_go_on(w))
                return;
            run_calls(w, &stage->row, block_count);
            if (across)
                sweep_across_rows(w, stage, block_count);
            else
                sweep_along_row(w, stage, row, 0, bound->columns);
        }
    }
}

/* Hands in this piece's totals of a stage, or, for an earlier stage, combines those of every piece. */
static void exchange_totals(worker *w, const tn_row_piece *piece, int stage)
{
    const tn_script *script = w->bound->script;
    const tn_calls *calls = &script->stages[stage].row;
    for (int c = 0; c < calls->count; c++) {
        const tn_instruction *in = calls->items[c].instruction;
        if (calls->items[c].kind != TN_CALL_START)
            continue;
        tn_scalar *own = &w->cells[calls->items[c].out];
        tn_scalar *all = piece->totals + (in - script->kernel->instructions) * piece->piece_count;
        if (stage == piece->stage)
            all[piece->piece] = *own;
        else
            w->bound->routines->folds[tn_total_dtype(in->dtype)][in->function](own, all, piece->piece_count);
    }
}

void tn_run_row_piece(tn_bound_script *bound, int index, const tn_row_piece *piece)
{
    worker *w = enter(bound, index);
    int64_t length = tn_round_up(tn_divide_up(bound->columns, piece->piece_count), bound->block_size);
    go_to_row(w, piece->row);
    for (int s = 0; s <= piece->stage; s++) {
        const tn_stage *stage = &bound->script->stages[s];
        w->repeats_row = piece->piece > 0 || s < piece->stage;
        run_calls(w, &stage->row, bound->block_size);
        if (s == piece->stage)
            sweep_along_row(w, stage, piece->row, piece->piece * length,
                            tn_min((piece->piece + 1) * length, bound->columns));
        exchange_totals(w, piece, s);
    }
}

void tn_collect_fault(const tn_bound_script *bound, int worker_count, tn_fault *fault)
{
    const worker *first = NULL;
    for (int index = 0; index < worker_count && !fault->happened; index++) {
        const worker *w = worker_at(bound, index);
        if (bound->started[index] && w->fault.happened && (!first || w->fault_point < first->fault_point))
            first = w;
    }
    if (first)
        *fault = first->fault;
}
