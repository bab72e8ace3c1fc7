/* `tenon inspect`: what a model's file declares, or what the compiler makes of it. */
#include <inttypes.h>

#include "cli.h"

static void report_properties(const tenon_model *model)
{
    static const char *const texts[] = {"graph_name", "producer_name", "producer_version"};
    static const char *const numbers[] = {"ir_version", "opset", "node_count"};
    for (size_t i = 0; i < CLI_COUNT_OF(texts); i++)
        cli_json_text(texts[i], tenon_model_property(model, texts[i]));
    for (size_t i = 0; i < CLI_COUNT_OF(numbers); i++)
        cli_json_word(numbers[i], tenon_model_property(model, numbers[i]));
    cli_say("graph \"%s\": %s nodes, opset %s", tenon_model_property(model, "graph_name"),
            tenon_model_property(model, "node_count"), tenon_model_property(model, "opset"));
    if (*tenon_model_property(model, "producer_name"))
        cli_say("made by %s %s", tenon_model_property(model, "producer_name"),
                tenon_model_property(model, "producer_version"));

    cli_json_open("metadata", '{');
    for (const tenon_option *entry = tenon_model_metadata(model); entry->key; entry++) {
        cli_json_text(entry->key, entry->value);
        cli_say("%s: %.200s", entry->key, entry->value);
    }
    cli_json_close('}');
}

/* Writes the shape as JSON, and returns it as text. */
static const char *report_shape(const tenon_value_info *value)
{
    if (value->rank < 0) {
        cli_json_word("shape", "null");
        return "of any shape";
    }
    const char *text = "";
    cli_json_open("shape", '[');
    for (int axis = 0; axis < value->rank; axis++) {
        const char *size = value->dim_names[axis];
        if (value->shape[axis] >= 0) {
            size = cli_format("%" PRId64, value->shape[axis]);
            cli_json_word(NULL, size);
        } else if (*size) {
            cli_json_text(NULL, size);
        } else {
            size = "?";
            cli_json_word(NULL, "null");
        }
        text = cli_format("%s%s%s", text, axis ? ", " : "", size);
    }
    cli_json_close(']');
    return cli_format("[%s]", text);
}

static void report_values(const tenon_model *model, tenon_role role, const char *key, const char *heading)
{
    size_t count = tenon_model_value_count(model, role);
    if (count)
        cli_say("%s:", heading);
    cli_json_open(key, '[');
    for (size_t i = 0; i < count; i++) {
        const tenon_value_info *value = tenon_model_value(model, role, i);
        cli_json_open(NULL, '{');
        cli_json_text("name", value->name);
        cli_json_text("dtype", tenon_dtype_name(value->dtype));
        const char *kind = value->may_be_absent ? "optional " : "";
        if (value->container == TENON_SEQUENCE)
            kind = cli_format("%ssequence of ", kind);
        if (value->key_dtype)
            kind = cli_format("%smap from %s to ", kind, tenon_dtype_name(value->key_dtype));
        if (*kind)
            cli_json_text("type", cli_format("%s%s", kind, tenon_dtype_name(value->dtype)));
        cli_say("  %s: %s%s %s", value->name, kind, tenon_dtype_name(value->dtype), report_shape(value));
        cli_json_close('}');
    }
    cli_json_close(']');
}

static void report_weight_totals(const tenon_model *model)
{
    double elements = 0, bytes = 0;
    size_t count = tenon_model_value_count(model, TENON_WEIGHT);
    for (size_t i = 0; i < count; i++) {
        const tenon_value_info *weight = tenon_model_value(model, TENON_WEIGHT, i);
        double size = (double)cli_element_count(weight->rank, weight->shape);
        elements += size;
        bytes += size * (double)tenon_dtype_size(weight->dtype);
    }
    cli_say("%zu weights, %.0f elements, %s", count, elements, cli_bytes_text(bytes));
    cli_json_word("weight_elements", cli_format("%.0f", elements));
    cli_json_word("weight_bytes", cli_format("%.0f", bytes));
}

static void report_stage(tenon_model *model, const cli_arguments *arguments)
{
    cli_session session = cli_open_session(model, arguments);
    cli_json_text("device", tenon_device_name(session.device));
    cli_tensors inputs = cli_make_inputs(model, arguments);
    char *text;
    tenon_error error;
    cli_check(
        tenon_program_inspect(session.program, inputs.items, inputs.count, arguments->stage, &text, &error),
        &error);
    cli_say_lines(text);
    cli_json_text("stage", arguments->stage);
    cli_json_text("text", text);
    tenon_text_free(text);
    cli_free_tensors(inputs);
    cli_close_session(&session);
}

int cli_inspect(const cli_arguments *arguments)
{
    if (!arguments->stage && (arguments->input_files.count || arguments->dims.count))
        cli_fail(TENON_INVALID_ARGUMENT, "inputs and --dim matter only to the compiler; add --stage, such as "
                                         "--stage plan");
    tenon_model *model = cli_load_model(arguments);
    if (arguments->stage) {
        report_stage(model, arguments);
    } else {
        report_properties(model);
        report_values(model, TENON_INPUT, "inputs", "inputs");
        report_values(model, TENON_OPTIONAL_INPUT, "optional_inputs", "optional inputs");
        report_values(model, TENON_OUTPUT, "outputs", "outputs");
        report_values(model, TENON_WEIGHT, "weights", "weights");
        report_weight_totals(model);
    }
    tenon_model_free(model);
    return 0;
}
