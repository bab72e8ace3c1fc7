#include "device/gpu/point_function.h"

#include <assert.h>

#include "base/integer.h"
#include "device/gpu/printer.h"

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

tn_gpu_point_function tn_gpu_print_point_function(tn_arena *arena, const tn_kernel *kernel, const char *name)
{
    assert(kernel->reduced_count == 0);
    tn_gpu_point_function function = {.parameters = {kernel}};
    tn_gpu_printer p = {arena, kernel, &function.parameters, .body = {.arena = arena}};
    print_geometry(&p);
    print_evaluation(&p);

    tn_text source = {.arena = arena};
    tn_print(&source, "namespace %s {\n", name);
    tn_gpu_declare_parameters(&source, &function.parameters);
    tn_print(&source, "%s}\n", tn_text_string(&p.body));
    function.source = tn_text_string(&source);
    return function;
}
