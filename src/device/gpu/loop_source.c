/* The work on a point and on a pack, and the kernels with nothing reduced, in which neighbouring threads take
 * neighbouring points or packs. Those with rows are in loop_rows.c. */
#include "device/gpu/loop_source.h"

#include <assert.h>

/* ---- Points and packs ---- */

static const char *pack_move(const tn_gpu_pass *pass, int index)
{
    const tn_kernel *kernel = pass->study->kernel;
    const tn_instruction *access = &kernel->instructions[index];
    if (pass->form.out_of_step >> access->access & 1)
        return "BY_LANE";
    bool is_own = (access->loops & ~tn_reduced_loops(kernel)) || kernel->loop_count == kernel->reduced_count;
    return pass->is_last_use && is_own && pass->study->lanes > 1 ? "WHOLE_LAST" : "WHOLE";
}

const char *tn_gpu_pack_load(const tn_gpu_pass *pass, int index)
{
    const tn_kernel *kernel = pass->study->kernel;
    return tn_gpu_format(pass->printer, "load_pack<%d, %s>(%s)", pass->study->lanes, pack_move(pass, index),
                         tn_gpu_address(pass->printer, &kernel->instructions[index], kernel->loop_count));
}

const char *tn_gpu_combiner(const tn_instruction *reduction)
{
    switch (reduction->function) {
    case TN_ADD: return "do_add";
    case TN_MUL: return "do_mul";
    case TN_MIN: return "do_min";
    default: return "larger";
    }
}

static const char *store_condition(const tn_gpu_pass *pass)
{
    return pass->study->kernel->reduced_count > 0 ? "owns_row" : NULL;
}

static void print_step(const tn_gpu_pass *pass, int index)
{
    tn_gpu_printer *p = pass->printer;
    const tn_instruction *instruction = &p->kernel->instructions[index];
    const tn_gpu_role *role = &pass->study->roles[index];
    int operand = instruction->operands[0];
    if (role->partner > index)
        tn_gpu_line(p, "add_exponentials(v%d, v%d, {v%d});", index, role->partner, operand);
    else if (role->partner >= 0)
        return;
    else if (instruction->kind == TN_DO_REDUCE)
        tn_gpu_line(p, "v%d = %s(v%d, v%d);", index, tn_gpu_combiner(instruction), index, operand);
    else if (role->is_quick_exp)
        tn_gpu_line(p, "f32 v%d = exp_for_half(v%d);", index, operand);
    else
        tn_gpu_print_instruction(p, index, store_condition(pass));
}

void tn_gpu_print_point(const tn_gpu_pass *pass)
{
    for (int i = 0; i < pass->study->kernel->instruction_count; i++)
        if (pass->study->roles[i].in_pass[pass->phase])
            print_step(pass, i);
}

/* A store and the maximum of a pair take all lanes at once, from an array y. */
static bool collects_lanes(const tn_gpu_study *study, int index)
{
    return study->lanes > 1 &&
           (study->kernel->instructions[index].kind == TN_DO_STORE || study->roles[index].partner > index);
}

static bool is_for_each_lane(const tn_gpu_study *study, int index)
{
    const tn_instruction *instruction = &study->kernel->instructions[index];
    return study->lanes == 1 || instruction->kind == TN_DO_REDUCE || instruction->kind == TN_DO_RESULT ||
           instruction->loops >> (study->kernel->loop_count - 1) & 1;
}

/* A store rounds, so a cast to its type just before it can be left out. */
static int collected_value(const tn_kernel *kernel, const tn_instruction *collector)
{
    const tn_instruction *value = &kernel->instructions[collector->operands[0]];
    bool only_rounds = collector->kind == TN_DO_STORE && tn_is_half(collector->dtype) &&
                       value->kind == TN_DO_FUNCTION && value->function == TN_CAST &&
                       tn_compute_dtype(kernel->instructions[value->operands[0]].dtype) == TN_F32;
    return only_rounds ? value->operands[0] : collector->operands[0];
}

static void print_before_lanes(const tn_gpu_pass *pass, int index)
{
    const tn_gpu_study *study = pass->study;
    const tn_instruction *instruction = &study->kernel->instructions[index];
    if (!is_for_each_lane(study, index))
        print_step(pass, index);
    else if (collects_lanes(study, index))
        tn_gpu_line(pass->printer, "%s y%d[%d];", tn_gpu_held_type(instruction->dtype), index, study->lanes);
    else if (study->roles[index].is_packed && !study->roles[index].is_early)
        tn_gpu_line(pass->printer, "auto x%d = %s;", index, tn_gpu_pack_load(pass, index));
}

static void print_in_lane(const tn_gpu_pass *pass, int index)
{
    const tn_gpu_study *study = pass->study;
    const tn_instruction *instruction = &study->kernel->instructions[index];
    if (collects_lanes(study, index))
        tn_gpu_line(pass->printer, "y%d[lane] = v%d;", index, collected_value(study->kernel, instruction));
    else if (study->roles[index].is_packed)
        tn_gpu_line(pass->printer, "%s v%d = x%d%s[%s];", tn_gpu_held_type(instruction->dtype), index, index,
                    study->roles[index].is_early ? "[k]" : "", study->lanes > 1 ? "lane" : "0");
    else if (instruction->kind == TN_DO_RESULT)
        tn_gpu_line(pass->printer, "f32 v%d = results[lane];", index);
    else if (is_for_each_lane(study, index))
        print_step(pass, index);
}

static void print_after_lanes(const tn_gpu_pass *pass, int index)
{
    tn_gpu_printer *p = pass->printer;
    const tn_instruction *instruction = &p->kernel->instructions[index];
    if (!collects_lanes(pass->study, index))
        return;
    if (instruction->kind == TN_DO_STORE)
        tn_gpu_line(p, "%sstore_pack<%s>(%s, y%d);", store_condition(pass) ? "if (owns_row) " : "",
                    pack_move(pass, index), tn_gpu_address(p, instruction, p->kernel->loop_count), index);
    else
        tn_gpu_line(p, "add_exponentials(v%d, v%d, y%d);", index, pass->study->roles[index].partner, index);
}

static void print_each(const tn_gpu_pass *pass, void (*print)(const tn_gpu_pass *pass, int index))
{
    for (int i = 0; i < pass->study->kernel->instruction_count; i++)
        if (pass->study->roles[i].in_pass[pass->phase])
            print(pass, i);
}

void tn_gpu_print_pack(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    int innermost = p->kernel->loop_count - 1, lanes = pass->study->lanes;
    print_each(pass, print_before_lanes);
    if (lanes > 1) {
        tn_gpu_line(p, "const index_t first_lane = c%d;", innermost);
        tn_gpu_line(p, "#pragma unroll");
        tn_gpu_line(p, "for (int lane = 0; lane < %d; lane++) {", lanes);
        tn_gpu_line(p, "index_t c%d = first_lane + lane;", innermost);
    }
    print_each(pass, print_in_lane);
    if (lanes > 1)
        tn_gpu_line(p, "}");
    print_each(pass, print_after_lanes);
}

/* ---- Kernels with nothing reduced ---- */

static void print_whole_lines(const tn_gpu_pass *pass, int lanes)
{
    tn_gpu_printer *p = pass->printer;
    tn_gpu_line(p, "const count_t points = %s;", tn_gpu_point_count(p, 0, p->kernel->loop_count));
    tn_gpu_line(p, "for (count_t task = first_point(); task < points / %d; task += point_step()) {", lanes);
    tn_gpu_print_coordinates(p, tn_gpu_format(p, "task * %d", lanes), 0, p->kernel->loop_count);
    if (lanes > 1)
        tn_gpu_print_pack(pass);
    else
        tn_gpu_print_point(pass);
    tn_gpu_line(p, "}");
}

/* Each line gets as many packs as it could touch. One that sticks out of the line goes point by point. */
static void print_peeled_lines(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    int innermost = p->kernel->loop_count - 1, lanes = pass->study->lanes;
    tn_gpu_line(p, "const count_t length = %s;", tn_gpu_point_count(p, innermost, innermost + 1));
    tn_gpu_line(p, "const count_t lines = %s;", tn_gpu_point_count(p, 0, innermost));
    tn_gpu_line(p, "const count_t packs = (length + %d) / %d;", 2 * lanes - 2, lanes);
    tn_gpu_line(p, "for (count_t task = first_point(); task < lines * packs; task += point_step()) {");
    tn_gpu_line(p, "const count_t line = %s;", innermost > 0 ? "task / packs" : "0");
    tn_gpu_print_coordinates(p, "line", 0, innermost);
    tn_gpu_line(p, "const count_t start = (task - line * packs) * %d - lane_at<%d>(%s);", lanes, lanes,
                tn_gpu_address(p, &p->kernel->instructions[pass->study->lead], innermost));
    tn_gpu_line(p, "if (start < length && length - start >= %d) {", lanes);
    tn_gpu_line(p, "index_t c%d = start;", innermost);
    tn_gpu_print_pack(pass);
    tn_gpu_line(p, "} else {");
    tn_gpu_line(p, "#pragma unroll 1");
    tn_gpu_line(p, "for (count_t element = start; element != start + %d; element++) {", lanes);
    tn_gpu_line(p, "if (element >= length) continue;");
    tn_gpu_line(p, "index_t c%d = element;", innermost);
    tn_gpu_print_point(pass);
    tn_gpu_line(p, "}");
    tn_gpu_line(p, "}");
    tn_gpu_line(p, "}");
}

/* ---- The whole source ---- */

/* Beside a row, the registers have room for no more. */
#define MOST_HELD_ADDRESSES 3

static const char *const method_names[] = {
    [TN_BY_POINTS] = "by points",    [TN_BY_PACKS] = "by packs",        [TN_STREAMED] = "streamed rows",
    [TN_RESIDENT] = "resident rows", [TN_CLUSTERED] = "clustered rows",
};

const char *tn_gpu_print_form(tn_arena *arena, const tn_gpu_study *study, tn_gpu_form form,
                              tn_gpu_parameters *parameters)
{
    bool has_rows = study->kernel->reduced_count > 0;
    tn_gpu_printer p = {arena, study->kernel, parameters, .body = {.arena = arena}, .depth = 1};
    tn_gpu_pass only_pass = {&p, study, form};
    if (has_rows)
        tn_gpu_print_rows(&p, study, form);
    else if (form.is_peeled)
        print_peeled_lines(&only_pass);
    else
        print_whole_lines(&only_pass, form.method == TN_BY_PACKS ? study->lanes : 1);
    assert(p.depth == 1);

    tn_text source = {.arena = arena};
    tn_print(&source, "/* %s%s */\n", method_names[form.method], form.is_peeled ? ", peeled" : "");
    tn_gpu_declare_parameters(&source, parameters);
    if (has_rows)
        tn_print(&source, "struct arguments { row_team team; row_split split; parameters p; };\n");
    tn_print(&source, "extern \"C\" __global__ void __launch_bounds__(%d) ",
             has_rows ? TN_GPU_MAX_BLOCK_THREADS : TN_GPU_BLOCK_THREADS);
    if (form.method == TN_CLUSTERED)
        tn_print(&source, "CLUSTER_OF(%d) ", 1 << TN_GPU_CLUSTER_LOG2);
    const char *first = !has_rows                                            ? "p = take_arguments"
                        : study->kernel->access_count <= MOST_HELD_ADDRESSES ? "given = take_arguments"
                                                                             : "&given = share_arguments";
    tn_print(&source, "KERNEL(const %s *block)\n{\n    const auto %s(block);\n%s}\n",
             has_rows ? "arguments" : "parameters", first, tn_text_string(&p.body));
    return tn_text_string(&source);
}
