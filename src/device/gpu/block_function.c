/* The block passes over the points once for each phase, and a thread takes a pack of neighbouring points at a
 * time. Every block of a grid repeats this work before it can start its own, so what counts is how few times
 * a thread waits for memory. */
#include "device/gpu/block_function.h"

#include "base/integer.h"
#include "device/gpu/printer.h"

typedef struct printing {
    tn_gpu_printer printer;
    const tn_plan *plan;
    const tn_instruction *store;
    int64_t points;
    int lanes;
} printing;

bool tn_gpu_suits_one_block(const tn_kernel *kernel)
{
    bool suits =
        kernel->loop_count > 0 && (kernel->reduced_count == 0 || kernel->reduced_count == kernel->loop_count);
    for (int loop = 0; loop < kernel->loop_count; loop++)
        suits &= kernel->extents[loop]->is_constant;
    return suits;
}

static bool is_multiple(tn_size size, int factor)
{
    return size->is_constant && size->example % factor == 0;
}

/* How a load takes all lanes at once, or NULL if it cannot. The caller's own memory may have any alignment.
 */
static const char *pack_move(const printing *job, const tn_instruction *instruction)
{
    const tn_kernel *kernel = job->printer.kernel;
    if (instruction->kind != TN_DO_LOAD || instruction->operand_count > 0)
        return NULL;
    const tn_access *access = &kernel->accesses[instruction->access];
    if (!tn_is_literally(access->position.strides[kernel->loop_count - 1], 1))
        return NULL;
    tn_buffer_kind kind = job->plan->buffers.items[access->buffer].kind;
    bool is_aligned = (kind == TN_BUFFER_TEMPORARY || kind == TN_BUFFER_CONSTANT) &&
                      is_multiple(access->position.offset, job->lanes);
    for (int loop = 0; loop < kernel->loop_count - 1; loop++)
        is_aligned &= is_multiple(access->position.strides[loop], job->lanes);
    return is_aligned ? "WHOLE" : "BY_LANE";
}

/* Marks the reductions that follow a phase, its store, and what they need of each point. */
static bool mark_pass(const printing *job, int phase, bool *in_pass)
{
    const tn_kernel *kernel = job->printer.kernel;
    bool any = false;
    for (int i = kernel->instruction_count - 1; i >= 0; i--) {
        const tn_instruction *instruction = &kernel->instructions[i];
        if (instruction->kind == TN_DO_REDUCE ? instruction->phase == phase + 1
                                              : instruction == job->store && instruction->phase == phase)
            any = in_pass[i] = true;
        for (int k = 0; in_pass[i] && k < instruction->operand_count; k++)
            in_pass[instruction->operands[k]] |= kernel->instructions[instruction->operands[k]].loops != 0;
    }
    return any;
}

static void print_in_lane(printing *job, int index)
{
    tn_gpu_printer *p = &job->printer;
    const tn_instruction *instruction = &p->kernel->instructions[index];
    if (instruction == job->store)
        tn_gpu_line(p, "store(vector + first + lane, v%d);", instruction->operands[0]);
    else if (instruction->kind == TN_DO_REDUCE)
        tn_gpu_line(p, "v%d = do_%s(v%d, v%d);", index, tn_functions[instruction->function].name, index,
                    instruction->operands[0]);
    else if (pack_move(job, instruction))
        tn_gpu_line(p, "%s v%d = x%d[lane];", tn_gpu_held_type(instruction->dtype), index, index);
    else
        tn_gpu_print_instruction(p, index, NULL);
}

static void print_points(printing *job, const bool *in_pass, bool is_first)
{
    tn_gpu_printer *p = &job->printer;
    const tn_kernel *kernel = p->kernel;
    int innermost = kernel->loop_count - 1;
    tn_gpu_line(p, "#pragma unroll 1");
    tn_gpu_line(p, "for (u32 first = threadIdx.x * %d; first < %d; first += THREADS * %d) {", job->lanes,
                (int)job->points, job->lanes);
    tn_gpu_print_coordinates(p, "first", 0, kernel->loop_count);
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        if (in_pass[i] && pack_move(job, instruction))
            tn_gpu_line(p, "auto x%d = load_pack<%d, %s>(%s);", i, job->lanes, pack_move(job, instruction),
                        tn_gpu_address(p, instruction, kernel->loop_count));
        else if (is_first && pack_move(job, instruction)) /* as a norm's gains, which no cache holds yet */
            tn_gpu_line(p, "prefetch(%s);", tn_gpu_address(p, instruction, kernel->loop_count));
    }
    tn_gpu_line(p, "const index_t first_lane = c%d;", innermost);
    tn_gpu_line(p, "#pragma unroll");
    tn_gpu_line(p, "for (int lane = 0; lane < %d; lane++) {", job->lanes);
    tn_gpu_line(p, "index_t c%d = first_lane + lane;", innermost);
    for (int i = 0; i < kernel->instruction_count; i++)
        if (in_pass[i])
            print_in_lane(job, i);
    tn_gpu_line(p, "}");
    tn_gpu_line(p, "}");
}

static void print_phase(printing *job, int phase)
{
    tn_gpu_printer *p = &job->printer;
    const tn_kernel *kernel = p->kernel;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        if (instruction->loops == 0 && instruction->phase == phase + (instruction->kind == TN_DO_REDUCE))
            tn_gpu_print_instruction(p, i, NULL);
    }
    bool *in_pass = TN_NEW(p->arena, bool, kernel->instruction_count);
    if (mark_pass(job, phase, in_pass))
        print_points(job, in_pass, phase == 0);
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *instruction = &kernel->instructions[i];
        if (in_pass[i] && instruction->kind == TN_DO_REDUCE)
            tn_gpu_line(p, "v%d = reduce_block<%s, do_%s>(v%d);", i, tn_gpu_held_type(instruction->dtype),
                        tn_functions[instruction->function].name, i);
    }
}

tn_gpu_point_function tn_gpu_print_block_function(tn_arena *arena, const tn_plan *plan,
                                                  const tn_kernel *kernel, const char *name)
{
    tn_gpu_point_function function = {.parameters = {kernel}};
    printing job = {{arena, kernel, &function.parameters, .body = {.arena = arena}}, plan, .points = 1};
    for (job.store = kernel->instructions; job.store->kind != TN_DO_STORE;)
        job.store++;
    for (int loop = 0; loop < kernel->loop_count; loop++)
        job.points *= kernel->extents[loop]->example;
    job.lanes = TN_GPU_PIECE_BYTES / (int)tenon_dtype_size(job.store->dtype);
    while (!is_multiple(kernel->extents[kernel->loop_count - 1], job.lanes))
        job.lanes /= 2;

    tn_gpu_printer *p = &job.printer;
    tn_gpu_line(p, "template <class Vector> DEVICE void fill(const parameters p, Vector vector) {");
    for (int phase = 0; phase <= job.store->phase; phase++)
        print_phase(&job, phase);
    tn_gpu_line(p, "}");

    tn_text source = {.arena = arena};
    tn_print(&source, "namespace %s {\n%s", name,
             kernel->reduced_count > 0 ? "#include \"block_reduce.cuh\"\n" : "");
    tn_gpu_declare_parameters(&source, &function.parameters);
    tn_print(&source, "%s}\n", tn_text_string(&p->body));
    function.source = tn_text_string(&source);
    return function;
}
