/* Runs the small Llama, with its loss, in ONNX Runtime with Tenon as its provider. It links only ONNX
 * Runtime.
 *
 *     cc provider.c -o provider -I HEADERS -lonnxruntime
 *     ./provider /path/to/libonnxruntime_providers_tenon.so llama_loss/model.onnx [cpu|cuda:0] */
#include <onnxruntime_c_api.h>
#include <stdio.h>

static const OrtApi *ort;

static void check(OrtStatus *status)
{
    if (!status)
        return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
}

/* All that an application adds. */
static void add_tenon(OrtEnv *env, OrtSessionOptions *options, const char *library, const char *device)
{
    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->RegisterExecutionProviderLibrary(env, "tenon", library));
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++) {
        if (strcmp(ort->EpDevice_EpName(devices[i]), "TenonExecutionProvider") == 0 &&
            strcmp(ort->GetKeyValue(ort->EpDevice_EpMetadata(devices[i]), "device"), device) == 0) {
            check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, NULL, NULL, 0));
            return;
        }
    }
    fprintf(stderr, "Tenon has no device %s\n", device);
    exit(1);
}

static float loss_of_a_text(OrtSession *session)
{
    /* The model's tokens are bytes, after three special ones. */
    static const char text[] = "a tenon fits its mortise";
    int64_t tokens[sizeof text - 1], mask[sizeof text - 1], shape[] = {1, sizeof text - 1};
    for (int i = 0; text[i]; i++) {
        tokens[i] = text[i] + 3;
        mask[i] = 1;
    }
    const char *names[] = {"input_ids", "labels", "attention_mask"}, *wanted = "loss";
    OrtMemoryInfo *host;
    OrtValue *inputs[3], *output = NULL;
    check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
    for (int i = 0; i < 3; i++)
        check(ort->CreateTensorWithDataAsOrtValue(host, i < 2 ? tokens : mask, sizeof tokens, shape, 2,
                                                  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[i]));
    check(ort->Run(session, NULL, names, (const OrtValue *const *)inputs, 3, &wanted, 1, &output));

    const void *data;
    check(ort->GetTensorData(output, &data));
    float loss = *(const float *)data;
    for (int i = 0; i < 3; i++)
        ort->ReleaseValue(inputs[i]);
    ort->ReleaseValue(output);
    ort->ReleaseMemoryInfo(host);
    return loss;
}

int main(int argc, char **argv)
{
    ort = OrtGetApiBase()->GetApi(24);
    if (!ort || argc < 3) {
        fprintf(stderr, "usage, with ONNX Runtime 1.24 or later: %s LIBRARY MODEL [DEVICE]\n", argv[0]);
        return 2;
    }
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
    check(ort->CreateSessionOptions(&options));
    add_tenon(env, options, argv[1], argc > 3 ? argv[3] : "cpu");

    /* Optional: fail, rather than leave any node to ONNX Runtime's own CPU kernels. */
    check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
    check(ort->CreateSession(env, argv[2], options, &session));
    printf("loss: %.5f\n", loss_of_a_text(session));

    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
