/* A session's provider: its options and its device. */
#include <string.h>

#include "base/text.h"
#include "ort/graph.h"
#include "runtime/program.h"

/* ONNX Runtime files a provider's options among the session's, under this. */
#define OPTION_PREFIX "ep.tenonexecutionprovider."

typedef TN_LIST(tenon_option) option_list;

typedef struct opening {
    tn_provider *provider;
    const char *device;
    const OrtKeyValuePairs *entries;
} opening;

static const char *get_name(const OrtEp *provider)
{
    (void)provider;
    return TN_ORT_NAME;
}

/* A misspelt option must fail the load. Found later, it would only leave the whole model to the CPU. */
static void check_compile_options(tn_provider *provider)
{
    tenon_model *empty;
    tenon_program *program = NULL;
    tenon_error error;
    tenon_status status = tn_model_create(NULL, &empty, &error);
    if (status == TENON_OK)
        status = tenon_compile(empty, provider->device, provider->compile_options, &program, &error);
    tenon_program_free(program);
    tenon_model_free(empty);
    if (status == TENON_OK)
        return;
    if (strstr(error.message, "the options are"))
        tn_error_append(&error, "; the provider also takes \"threads\", \"isa\" and \"decline\"");
    tn_raise_error(&provider->arena, &error);
}

static void open_provider(void *argument)
{
    const opening *job = argument;
    tn_provider *provider = job->provider;
    tn_arena *arena = &provider->arena;
    const char *const *keys, *const *values;
    size_t count;
    tn_ort->GetKeyValuePairs(job->entries, &keys, &values, &count);
    option_list for_device = {0}, for_compiler = {0};
    for (size_t i = 0; i < count; i++) {
        if (strcmp(keys[i], "session.disable_cpu_ep_fallback") == 0)
            provider->forbids_fallback = strcmp(values[i], "1") == 0;
        if (strncmp(keys[i], OPTION_PREFIX, strlen(OPTION_PREFIX)) != 0)
            continue;
        tenon_option option = {tn_format(arena, "%s", keys[i] + strlen(OPTION_PREFIX)),
                               tn_format(arena, "%s", values[i])};
        if (strcmp(option.key, "decline") == 0)
            provider->declined = option.value;
        else if (strcmp(option.key, "threads") == 0 || strcmp(option.key, "isa") == 0)
            TN_PUSH(arena, &for_device, option);
        else if (strncmp(option.key, "state:", strlen("state:")) == 0)
            tn_raise(arena, TENON_INVALID_ARGUMENT,
                     "a provider keeps no state; keep the tensor on its device with IO binding");
        else
            TN_PUSH(arena, &for_compiler, option);
    }
    TN_PUSH(arena, &for_device, (tenon_option){0});
    TN_PUSH(arena, &for_compiler, (tenon_option){0});
    provider->compile_options = for_compiler.items;

    tenon_error error;
    if (tenon_device_open(job->device, for_device.items, &provider->device, &error) != TENON_OK)
        tn_raise_error(arena, &error);
    provider->is_on_gpu = provider->device->memory != TENON_MEMORY_HOST;
    check_compile_options(provider);
}

OrtStatus *tn_open_provider(const char *device, const OrtSessionOptions *options, const OrtLogger *logger,
                            OrtEp **out_provider)
{
    OrtKeyValuePairs *entries;
    TN_ORT_CHECK(tn_ort->GetSessionOptionsConfigEntries(options, &entries));
    tn_provider *provider = tn_allocate(sizeof *provider);
    tenon_error error;
    tenon_status status = provider ? TENON_OK : tn_out_of_memory(&error);
    if (provider) {
        *provider = (tn_provider){{.ort_version_supported = TN_ORT_VERSION,
                                   .GetName = get_name,
                                   .GetCapability = tn_claim_nodes,
                                   .Compile = tn_compile_partitions,
                                   .ReleaseNodeComputeInfos = tn_free_partitions},
                                  logger,
                                  .declined = ""};
        status = tn_try(&provider->arena, open_provider, &(opening){provider, device, entries}, &error);
    }
    tn_ort->ReleaseKeyValuePairs(entries);
    if (status == TENON_OK)
        *out_provider = (OrtEp *)provider;
    else
        tn_close_provider((OrtEp *)provider);
    return tn_to_ort_status(status, &error);
}

void tn_close_provider(OrtEp *handle)
{
    tn_provider *provider = (tn_provider *)handle;
    if (!provider)
        return;
    tenon_device_free(provider->device);
    tn_arena_free(&provider->arena);
    tn_free(provider);
}
