/* `tenon devices`: opens each device, to say what it is or why it cannot be used. */
#include "cli.h"

static void report_device(const char *name, const cli_arguments *arguments, bool required)
{
    tenon_device *device = NULL;
    tenon_error error;
    tenon_status status = cli_open_device(name, arguments, &device, &error);
    if (required)
        cli_check(status, &error);
    cli_json_open(NULL, '{');
    cli_json_text("name", device ? tenon_device_name(device) : name);
    cli_json_bool("usable", device != NULL);
    if (device) {
        cli_say("%-7s %s", tenon_device_name(device), tenon_device_description(device));
        cli_json_text("description", tenon_device_description(device));
    } else {
        cli_say("%-7s not usable: %s", name, error.message);
        cli_json_text("reason", error.message);
    }
    cli_json_close('}');
    tenon_device_free(device);
}

int cli_devices(const cli_arguments *arguments)
{
    cli_json_open("devices", '[');
    if (arguments->device) {
        report_device(arguments->device, arguments, true);
    } else {
        report_device("cpu", arguments, true);
        int gpu_count = tenon_cuda_device_count();
        if (gpu_count == 0)
            report_device("cuda", arguments, false);
        for (int gpu = 0; gpu < gpu_count; gpu++)
            report_device(cli_format("cuda:%d", gpu), arguments, false);
    }
    cli_json_close(']');
    return 0;
}
