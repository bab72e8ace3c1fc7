/* Prints a kernel with reductions, over kernels/rows.cuh.
 *
 * A team of threads takes a row, or a part of it, and passes over it once for each phase. Its members take
 * packs in turn. Each issues the loads of several packs, k = 0, 1..., before it uses any: for a resident row
 * once and for all, and for a streamed one round after round. The elements at the edges of a peeled row are
 * taken singly. */
#include "device/gpu/loop_source.h"

static bool is_summed_in(const tn_gpu_pass *pass, int index)
{
    return pass->study->kernel->instructions[index].kind == TN_DO_REDUCE &&
           pass->study->roles[index].in_pass[pass->phase];
}

static int parallel_count(const tn_kernel *kernel)
{
    return kernel->loop_count - kernel->reduced_count;
}

/* ---- Passes ---- */

/* Successive streamed passes go in opposite directions, so that each starts with what the caches hold. */
static void open_thread_packs(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    bool is_streamed = pass->form.method == TN_STREAMED;
    tn_gpu_line(p, "#pragma unroll");
    tn_gpu_line(p, "for (int k = 0; k < %d; k++) {", pass->study->thread_packs);
    tn_gpu_line(p, "const count_t turn = %s + k * step;", is_streamed ? "round" : "first");
    tn_gpu_line(p, "if (turn >= packs) continue;");
    const char *element =
        tn_gpu_format(p, "%s%s * %d", pass->form.is_peeled ? "peeled.head + " : "",
                      is_streamed && pass->phase % 2 ? "(packs - 1 - turn)" : "turn", pass->study->lanes);
    tn_gpu_print_coordinates(p, element, parallel_count(p->kernel), p->kernel->loop_count);
}

static bool is_loaded_early(const tn_gpu_pass *pass, int index)
{
    const tn_gpu_role *role = &pass->study->roles[index];
    return role->is_early && (pass->form.method != TN_STREAMED || role->in_pass[pass->phase]);
}

/* Packs start as zeros, or the registers of any that is skipped would count as in use through all passes. */
static void print_early_loads(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    for (int i = 0; i < p->kernel->instruction_count; i++)
        if (is_loaded_early(pass, i))
            tn_gpu_line(p, "pack<%s, %d> x%d[%d] = {};", tn_gpu_type_name(p->kernel->instructions[i].dtype),
                        pass->study->lanes, i, pass->study->thread_packs);
    open_thread_packs(pass);
    for (int i = 0; i < p->kernel->instruction_count; i++)
        if (is_loaded_early(pass, i))
            tn_gpu_line(p, "x%d[k] = %s;", i, tn_gpu_pack_load(pass, i));
    tn_gpu_line(p, "}");
}

static void print_edges(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    tn_gpu_line(p, "#pragma unroll 1");
    tn_gpu_line(p, "for (count_t edge = first; edge < peeled.edges; edge += step) {");
    tn_gpu_line(p, "index_t c%d = peeled.edge_element(edge);", p->kernel->loop_count - 1);
    tn_gpu_print_point(pass);
    tn_gpu_line(p, "}");
}

static void print_elements(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    bool is_streamed = pass->form.method == TN_STREAMED;
    if (pass->form.is_peeled)
        print_edges(pass);
    if (is_streamed) {
        tn_gpu_line(p, "#pragma unroll 1");
        tn_gpu_line(p, "for (count_t round = first; round < packs; round += %d * step) {",
                    pass->study->thread_packs);
        print_early_loads(pass);
    }
    open_thread_packs(pass);
    for (int i = 0; i < p->kernel->instruction_count && !is_streamed && pass->phase > 0; i++)
        if (pass->study->roles[i].is_early && pass->study->roles[i].in_pass[pass->phase])
            tn_gpu_line(p, "x%d[k].stay_packed();", i);
    tn_gpu_print_pack(pass);
    tn_gpu_line(p, "}");
    if (is_streamed)
        tn_gpu_line(p, "}");
}

/* ---- Reductions ---- */

static const char *partial_result(const tn_gpu_pass *pass, int index, const char *part)
{
    const tn_instruction *all = pass->study->kernel->instructions;
    int ordinal = 0;
    for (int i = 0; i < index; i++)
        ordinal += all[i].kind == TN_DO_REDUCE;
    return tn_gpu_format(pass->printer, "split.partial<%s>(%d * rows + row, %s)",
                         tn_gpu_held_type(all[index].dtype), ordinal, part);
}

static void print_start(const tn_gpu_pass *pass, int index)
{
    tn_gpu_print_instruction(pass->printer, index, NULL);
}

static void print_merge_of_partial(const tn_gpu_pass *pass, int index)
{
    int partner = pass->study->roles[index].partner;
    const char *own = partial_result(pass, index, "other");
    if (partner > index)
        tn_gpu_line(pass->printer, "merge_exponentials(v%d, v%d, %s, %s);", index, partner, own,
                    partial_result(pass, partner, "other"));
    else if (partner < 0)
        tn_gpu_line(pass->printer, "v%d = %s(v%d, %s);", index,
                    tn_gpu_combiner(&pass->study->kernel->instructions[index]), index, own);
}

static void print_team_reduction(const tn_gpu_pass *pass, int index)
{
    tn_gpu_printer *p = pass->printer;
    const tn_instruction *reduction = &p->kernel->instructions[index];
    const char *team = pass->form.method == TN_CLUSTERED ? "cluster" : "team";
    int partner = pass->study->roles[index].partner;
    if (partner > index)
        tn_gpu_line(p, "reduce_exponentials(%s, v%d, v%d);", team, index, partner);
    else if (partner < 0)
        tn_gpu_line(p, "v%d = reduce<%s, %s>(%s, v%d);", index, tn_gpu_held_type(reduction->dtype),
                    tn_gpu_combiner(reduction), team, index);
}

static void print_store_of_partial(const tn_gpu_pass *pass, int index)
{
    tn_gpu_line(pass->printer, "if (owns_row && member == 0) %s = v%d;", partial_result(pass, index, "part"),
                index);
}

static void print_finish(const tn_gpu_pass *pass, int index)
{
    int sum = pass->study->roles[index].partner;
    if (sum > index)
        tn_gpu_line(pass->printer, "v%d = finish_exponentials(v%d, v%d, length);", sum, index, sum);
}

static void print_each_reduction(const tn_gpu_pass *pass, void (*print)(const tn_gpu_pass *pass, int index))
{
    for (int i = 0; i < pass->study->kernel->instruction_count; i++)
        if (is_summed_in(pass, i))
            print(pass, i);
}

static void print_reducing_pass(const tn_gpu_pass *pass)
{
    tn_gpu_printer *p = pass->printer;
    print_each_reduction(pass, print_start);
    if (pass->form.method == TN_STREAMED) {
        tn_gpu_line(p, "if (split.passes_in(%d)) {", pass->phase);
        print_elements(pass);
        tn_gpu_line(p, "} else {");
        tn_gpu_line(p, "#pragma unroll 1");
        tn_gpu_line(p, "for (u32 other = member; other < 1u << split.parts_log2; other += team.size()) {");
        print_each_reduction(pass, print_merge_of_partial);
        tn_gpu_line(p, "}");
        tn_gpu_line(p, "}");
        print_each_reduction(pass, print_team_reduction);
        tn_gpu_line(p, "if (split.stops_after(%d)) {", pass->phase);
        print_each_reduction(pass, print_store_of_partial);
        tn_gpu_line(p, "continue;");
        tn_gpu_line(p, "}");
    } else {
        print_elements(pass);
        print_each_reduction(pass, print_team_reduction);
    }
    print_each_reduction(pass, print_finish);
}

/* ---- Rows ---- */

/* Every thread of a block must reach each reduction, so a team that is past the last row repeats that row,
 * and stores nothing. */
static void open_row(tn_gpu_printer *p, const tn_gpu_study *study, tn_gpu_form form)
{
    const tn_kernel *kernel = p->kernel;
    tn_gpu_line(p, "const parameters &p = given.p;");
    tn_gpu_line(p, "const row_team team = given.team;");
    if (form.method == TN_STREAMED) {
        tn_gpu_line(p, "const row_split split = given.split;");
        tn_gpu_line(p, "const u32 parts_log2 = split.busy_log2;");
    } else if (form.method == TN_CLUSTERED) {
        tn_gpu_line(p, "const u32 parts_log2 = %d;", TN_GPU_CLUSTER_LOG2);
        tn_gpu_line(p, "const cluster_team<1 << parts_log2> cluster = {team};");
    } else {
        tn_gpu_line(p, "const u32 parts_log2 = 0;");
    }
    tn_gpu_line(p, "const count_t rows = %s;", tn_gpu_point_count(p, 0, parallel_count(kernel)));
    tn_gpu_line(p, "const count_t length = %s;",
                tn_gpu_point_count(p, parallel_count(kernel), kernel->loop_count));
    tn_gpu_line(p, "const u32 member = team.member(), step = team.size() << parts_log2;");
    tn_gpu_line(p, "for (count_t task = blockIdx.x;; task += gridDim.x) {");
    tn_gpu_line(p, "const count_t first_row = (task >> parts_log2) * team.rows_per_block();");
    tn_gpu_line(p, "if (first_row >= rows) break;");
    tn_gpu_line(p, "const bool owns_row = first_row + team.row_in_block() < rows;");
    tn_gpu_line(p, "const count_t row = owns_row ? first_row + team.row_in_block() : rows - 1;");
    tn_gpu_line(p, "const u32 part = task & ((1 << parts_log2) - 1), first = part * team.size() + member;");
    tn_gpu_print_coordinates(p, "row", 0, parallel_count(kernel));
    if (form.is_peeled) {
        tn_gpu_line(p, "const peeled_row<%d> peeled(%s, length);", study->lanes,
                    tn_gpu_address(p, &kernel->instructions[study->lead], parallel_count(kernel)));
        tn_gpu_line(p, "const count_t packs = peeled.packs;");
    } else {
        tn_gpu_line(p, "const count_t packs = length / %d;", study->lanes);
    }
}

void tn_gpu_print_rows(tn_gpu_printer *p, const tn_gpu_study *study, tn_gpu_form form)
{
    int last_pass = study->phase_count - 1;
    while (last_pass > 0 && !study->has_pass[last_pass])
        last_pass--;

    open_row(p, study, form);
    tn_gpu_pass pass = {p, study, form};
    if (form.method != TN_STREAMED)
        print_early_loads(&pass);
    for (; pass.phase < study->phase_count; pass.phase++) {
        for (int i = 0; i < p->kernel->instruction_count; i++) {
            const tn_gpu_role *role = &study->roles[i];
            if (role->phase == pass.phase && !role->per_element &&
                p->kernel->instructions[i].kind != TN_DO_REDUCE)
                tn_gpu_print_instruction(p, i, "owns_row && first == 0");
        }
        pass.is_last_use = form.method == TN_STREAMED && study->reread_bytes > 0 && pass.phase == last_pass;
        if (pass.phase + 1 < study->phase_count)
            print_reducing_pass(&pass);
        else if (study->has_pass[pass.phase])
            print_elements(&pass);
    }
    tn_gpu_line(p, "}");
}
