/* Tenon's tables of CUDA's types, constants and functions against NVIDIA's headers, where those are
 * installed. */
#include "testing.h"

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>) && __has_include(<cublasLt.h>)

#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>
#if __has_include(<cudnn.h>)
#include <cudnn.h>
#endif

#include "device/gpu/cuda_tables.h"

#define EXPECT(condition, name) \
    if (!(condition))           \
        fail_msg("%s differs from NVIDIA's", name);

static void types_are_passed_alike(void **state)
{
    (void)state;
#define CHECK_TYPE(name, ours) EXPECT(sizeof(name) == sizeof(ours) && _Alignof(name) == _Alignof(ours), #name)
    TN_CUDA_TYPES(CHECK_TYPE)
#define CHECK_FIELD(field) \
    EXPECT(offsetof(cublasLtMatmulHeuristicResult_t, field) == offsetof(tn_blas_choice, field), #field)
    CHECK_FIELD(algo)
    CHECK_FIELD(workspaceSize)
    CHECK_FIELD(state)
#define CHECK_LAUNCH_FIELD(field) \
    EXPECT(offsetof(CUlaunchConfig, field) == offsetof(tn_launch_config, field), #field)
    CHECK_LAUNCH_FIELD(blockDimX)
    CHECK_LAUNCH_FIELD(sharedMemBytes)
    CHECK_LAUNCH_FIELD(hStream)
    CHECK_LAUNCH_FIELD(attrs)
    CHECK_LAUNCH_FIELD(numAttrs)
    EXPECT(offsetof(CUlaunchAttribute, value) == offsetof(tn_launch_attribute, value), "value")
}

static void constants_are_equal(void **state)
{
    (void)state;
#define CHECK_CONSTANT(name, value) EXPECT((long long)(name) == (value), #name)
    TN_CUDA_CONSTANTS(CHECK_CONSTANT)
}

/* The tables' type names mean NVIDIA's own here. Nothing is called, so no library is needed. */
static void functions_have_the_same_signatures(void **state)
{
    (void)state;
#define CHECK_FUNCTION(result, name, parameters) \
    EXPECT(__builtin_types_compatible_p(__typeof__(name), result parameters), #name)
    TN_DRIVER_FUNCTIONS(CHECK_FUNCTION)
    TN_NVRTC_FUNCTIONS(CHECK_FUNCTION)
    TN_BLAS_FUNCTIONS(CHECK_FUNCTION)
}

/* cuda.h turns many names into those of newer symbols, and the old symbol then takes other arguments. The
 * exception takes the same ones, and its newer symbol is missing from drivers before CUDA 12.8. */
#undef cuEventElapsedTime
static void functions_are_named_by_their_current_symbols(void **state)
{
    (void)state;
#define QUOTE(text) #text
#define CHECK_SYMBOL(result, name, parameters) assert_string_equal(#name, QUOTE(name));
    TN_DRIVER_FUNCTIONS(CHECK_SYMBOL)
}

static void cudnn_is_declared_alike(void **state)
{
    (void)state;
#if defined(CUDNN_MAJOR) && CUDNN_MAJOR == 9
    TN_CUDNN_TYPES(CHECK_TYPE)
    TN_CUDNN_CONSTANTS(CHECK_CONSTANT)
    TN_CUDNN_FUNCTIONS(CHECK_FUNCTION)
    TN_CUDNN_FUNCTIONS(CHECK_SYMBOL)
#else
    skip();
#endif
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_are_passed_alike),
        cmocka_unit_test(constants_are_equal),
        cmocka_unit_test(functions_have_the_same_signatures),
        cmocka_unit_test(functions_are_named_by_their_current_symbols),
        cmocka_unit_test(cudnn_is_declared_alike),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#else

static void needs_the_cuda_toolkit(void **state)
{
    (void)state;
    skip();
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(needs_the_cuda_toolkit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#endif
