/* Loads, runs and releases a split model a thousand times in ONNX Runtime. test_provider.py builds it with
 * LeakSanitizer. After each load it prints the number of threads and of open files, and a part of the answer.
 */
#include <dirent.h>

int example_main(int argc, char **argv);
#define main example_main
#include "../../examples/provider.c" /* NOLINT(bugprone-suspicious-include) */
#undef main

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    int count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

static float run_once(OrtEnv *env, const char *model, const OrtSessionOptions *options, const OrtValue *x)
{
    OrtSession *session;
    OrtValue *y = NULL;
    const void *data;
    check(ort->CreateSession(env, model, options, &session));
    check(ort->Run(session, NULL, (const char *[]){"x"}, &x, 1, (const char *[]){"positive"}, 1, &y));
    check(ort->GetTensorData(y, &data));
    float first = *(const float *)data;
    ort->ReleaseValue(y);
    ort->ReleaseSession(session);
    return first;
}

int main(int argc, char **argv)
{
    ort = OrtGetApiBase()->GetApi(24);
    if (argc != 4)
        return 2;
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtMemoryInfo *host;
    OrtValue *x;
    float elements[] = {1, 2, 3, 4, 5, 6};
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "loads", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    check(ort->AddSessionConfigEntry(options, "ep.tenonexecutionprovider.decline", "Add"));
    add_tenon(env, options, argv[1], argv[3]);
    check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
    check(ort->CreateTensorWithDataAsOrtValue(host, elements, sizeof elements, (int64_t[]){2, 3}, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
    for (int load = 0; load < 1000; load++) {
        float answer = run_once(env, argv[2], options, x);
        printf("%d %d %g\n", count_entries("/proc/self/task"), count_entries("/proc/self/fd"), answer);
    }
    ort->ReleaseValue(x);
    ort->ReleaseMemoryInfo(host);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
