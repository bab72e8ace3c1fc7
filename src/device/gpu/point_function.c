#include "device/gpu/point_function.h"

#include <assert.h>

#include "base/integer.h"
#include "device/gpu/loop_source.h"

static void print_geometry(tn_gpu_printer *p)
{
    int loop_count = p->kernel->loop_count;
    tn_gpu_line(p, "constexpr int LOOP_COUNT = %d;", (int)tn_max(loop_count, 1));
    tn_gpu_line(p, "struct coordinates { index_t of[LOOP_COUNT]; };");

    tn_gpu_line(p, "DEVICE count_t extent(const parameters &p, int loop) {");
    for (int loop = 0; loop < loop_count; loop++)
        tn_gpu_line(p, "if (loop == %d) return %s;", loop, tn_gpu_size(p, p->kernel->extents[loop]));
    tn_gpu_line(p, "return 1;");
    tn_gpu_line(p, "}");

    tn_gpu_line(p, "DEVICE coordinates locate(const parameters &p, count_t point) {");
    tn_gpu_print_coordinates(p, "point", 0, loop_count);
    tn_text list = {.arena = p->arena};
    for (int loop = 0; loop < loop_count; loop++)
        tn_print(&list, "%sc%d", loop ? ", " : "", loop);
    tn_gpu_line(p, "return {{%s}};", loop_count ? tn_text_string(&list) : "0");
    tn_gpu_line(p, "}");
}

static void print_evaluation(tn_gpu_printer *p)
{
    const tn_kernel *kernel = p->kernel;
    const char *result_type = "f32";
    bool stores = false;
    for (int i = 0; i < kernel->instruction_count; i++) {
        stores |= kernel->instructions[i].kind == TN_DO_STORE;
        if (kernel->instructions[i].kind == TN_DO_RESULT)
            result_type = tn_gpu_held_type(kernel->instructions[i].dtype);
    }

    tn_gpu_line(p, "DEVICE auto at(const parameters &p, coordinates where, %s result = 0) {", result_type);
    for (int loop = 0; loop < kernel->loop_count; loop++)
        tn_gpu_line(p, "index_t c%d = where.of[%d];", loop, loop);
    for (int i = 0; i < kernel->instruction_count; i++)
        tn_gpu_print_instruction(p, i, NULL);
    if (!stores)
        tn_gpu_line(p, "return v%d;", kernel->instruction_count - 1);
    tn_gpu_line(p, "}");

    tn_gpu_line(p, "DEVICE auto at(const parameters &p, count_t point, %s result = 0) {", result_type);
    tn_gpu_line(p, "return at(p, locate(p, point), result);");
    tn_gpu_line(p, "}");
}

/* Returns the study, if there are packs. A pack never straddles two lines. */
static const tn_gpu_study *print_pack_evaluation(tn_gpu_printer *p)
{
    const tn_gpu_study *study = tn_gpu_study_loops(p->arena, p->kernel);
    bool has_packs = study->lanes > 1 && !study->is_peeled;
    tn_gpu_line(p, "constexpr int LANES = %d;", has_packs ? study->lanes : 1);
    tn_gpu_line(p, "DEVICE void at_pack(const parameters &p, count_t point, const f32 *results) {");
    if (has_packs) {
        tn_gpu_print_coordinates(p, "point", 0, p->kernel->loop_count);
        tn_gpu_print_pack(&(tn_gpu_pass){p, study, {TN_BY_PACKS, .out_of_step = study->out_of_step}});
    } else {
        tn_gpu_line(p, "at(p, point, *results);");
    }
    tn_gpu_line(p, "}");
    return has_packs ? study : NULL;
}

static tn_gpu_point_function print_function(tn_arena *arena, const tn_kernel *kernel, const char *name,
                                            bool with_packs)
{
    assert(kernel->reduced_count == 0);
    tn_gpu_point_function function = {.parameters = {kernel}};
    tn_gpu_printer p = {arena, kernel, &function.parameters, .body = {.arena = arena}};
    print_geometry(&p);
    print_evaluation(&p);
    function.study = with_packs ? print_pack_evaluation(&p) : NULL;

    tn_text source = {.arena = arena};
    tn_print(&source, "namespace %s {\n", name);
    tn_gpu_declare_parameters(&source, &function.parameters);
    tn_print(&source, "%s}\n", tn_text_string(&p.body));
    function.source = tn_text_string(&source);
    return function;
}

tn_gpu_point_function tn_gpu_print_point_function(tn_arena *arena, const tn_kernel *kernel, const char *name)
{
    return print_function(arena, kernel, name, false);
}

tn_gpu_point_function tn_gpu_print_pack_function(tn_arena *arena, const tn_kernel *kernel, const char *name)
{
    return print_function(arena, kernel, name, true);
}

const tn_kernel *tn_gpu_plain_kernel(tn_arena *arena, tn_instruction value, tn_size count, tn_access from,
                                     tn_access to)
{
    tn_instruction instructions[] = {value,
                                     {TN_DO_STORE, value.dtype, .operand_count = 1, .access = 1, .loops = 1}};
    instructions[0].loops = 1;
    tn_access accesses[] = {from, to};
    tn_kernel kernel = {.loop_count = 1,
                        .extents = {count},
                        .instruction_count = 2,
                        .access_count = 2,
                        .instructions = TN_COPY(arena, instructions, 2),
                        .accesses = TN_COPY(arena, accesses, 2)};
    return TN_COPY(arena, &kernel, 1);
}

const tn_kernel *tn_gpu_epilogue_of(tn_arena *arena, const tn_plan *plan, const tn_step *step)
{
    if (step->kernel)
        return step->kernel;
    tn_access result = {step->result, {plan->sizes->zero, {plan->sizes->one}}};
    return tn_gpu_plain_kernel(arena, (tn_instruction){TN_DO_RESULT, step->node->dtype},
                               plan->buffers.items[step->result].count, result, result);
}
