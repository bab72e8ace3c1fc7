/* Schemas for the training operators of com.microsoft. The stock build lacks them, and refuses a model that
 * has one before any provider sees it.
 *
 * A schema comes only as part of a custom operator, whose kernel is never wanted. Each input is declared on
 * its own and as optional, since a variadic one cannot be left out in the middle; the compiler checks the
 * rest. */
#include "onnx/ops/ops.h"
#include "ort/ort.h"

typedef struct schema {
    OrtCustomOp callbacks;
    const char *name;
    int labels;      /* the input that holds them, or -1. The weights and the ignored index follow */
    bool gives_loss; /* as its first output */
    int mirrored;    /* the input whose shape its other output has, or -1 if it has none */
    ONNXTensorElementDataType label_type;
} schema;

static const char *get_name(const OrtCustomOp *self)
{
    return ((const schema *)self)->name;
}

static const char *get_provider(const OrtCustomOp *self)
{
    (void)self;
    return NULL;
}

static size_t count_inputs(const OrtCustomOp *self)
{
    return (size_t)tn_find_onnx_op(&(tn_onnx_node){"", get_name(self), TN_MICROSOFT, 1})->inputs.most;
}

static size_t count_outputs(const OrtCustomOp *handle)
{
    const schema *self = (const schema *)handle;
    return (size_t)self->gives_loss + (self->mirrored >= 0);
}

static ONNXTensorElementDataType any_type(const OrtCustomOp *self, size_t index)
{
    (void)self;
    (void)index;
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

/* An output that gets no type from infer_outputs() has that of the last input of any type, so the integers
 * are named. */
static ONNXTensorElementDataType input_type(const OrtCustomOp *handle, size_t index)
{
    const schema *self = (const schema *)handle;
    if (self->labels >= 0 && (int)index == self->labels + 2)
        return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    return (int)index == self->labels ? self->label_type : any_type(handle, index);
}

static OrtCustomOpInputOutputCharacteristic optional_after_first(const OrtCustomOp *self, size_t index)
{
    (void)self;
    return index ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

static OrtMemType default_memory(const OrtCustomOp *self, size_t index)
{
    (void)self;
    (void)index;
    return OrtMemTypeDefault;
}

static int first_version(const OrtCustomOp *self)
{
    (void)self;
    return 1;
}

static int last_version(const OrtCustomOp *self)
{
    (void)self;
    return INT32_MAX;
}

static OrtStatus *refuse_kernel(const OrtCustomOp *self, const OrtApi *api, const OrtKernelInfo *info,
                                void **out_kernel)
{
    (void)api;
    (void)info;
    (void)out_kernel;
    tenon_error error;
    return tn_to_ort_status(tn_error(&error, TENON_UNSUPPORTED,
                                     "it has declined a node of %s, which ONNX Runtime cannot run by itself; "
                                     "set the session's log severity to 1 (info) to see why",
                                     get_name(self)),
                            &error);
}

/* ---- Types and shapes ---- */

/* Leaves `value` as it is if the node has no such attribute. */
static void read_attribute(OrtShapeInferContext *node, const char *name, OrtOpAttrType type, void *value,
                           size_t room)
{
    const OrtOpAttr *attribute = NULL;
    if (tn_from_ort_status(tn_ort->ShapeInferContext_GetAttribute(node, name, &attribute), NULL) ==
            TENON_OK &&
        attribute)
        tn_from_ort_status(tn_ort->ReadOpAttr(attribute, type, value, room, &room), NULL);
}

/* `like` is an input, or -1 for a scalar. There is no setting a type without a rank, and an input that shows
 * no axes is of unknown rank, so then nothing is set. */
static OrtStatus *set_output(OrtShapeInferContext *node, size_t index, ONNXTensorElementDataType dtype,
                             int like)
{
    OrtTensorTypeAndShapeInfo *type = NULL;
    ONNXTensorElementDataType own = dtype;
    TN_ORT_CHECK(like < 0 ? tn_ort->CreateTensorTypeAndShapeInfo(&type)
                          : tn_ort->ShapeInferContext_GetInputTypeShape(node, (size_t)like, &type));
    size_t rank = 0;
    if (type)
        TN_ORT_CHECK(tn_ort->GetDimensionsCount(type, &rank));
    if (like >= 0 && rank == 0)
        return NULL;
    OrtStatus *status =
        like < 0 ? tn_ort->SetDimensions(type, NULL, 0) : tn_ort->GetTensorElementType(type, &own);
    status = status ? status : tn_ort->SetTensorElementType(type, dtype);
    status = status ? status : tn_ort->ShapeInferContext_SetOutputTypeShape(node, index, type);
    if (like < 0)
        tn_ort->ReleaseTensorTypeAndShapeInfo(type);
    else
        tn_from_ort_status(tn_ort->SetTensorElementType(type, own), NULL);
    return status;
}

static OrtStatus *infer_outputs(const OrtCustomOp *handle, OrtShapeInferContext *node)
{
    const schema *self = (const schema *)handle;
    OrtTensorTypeAndShapeInfo *first;
    ONNXTensorElementDataType dtype;
    TN_ORT_CHECK(tn_ort->ShapeInferContext_GetInputTypeShape(node, 0, &first));
    TN_ORT_CHECK(tn_ort->GetTensorElementType(first, &dtype));
    int64_t output_type = dtype;
    char reduction[8] = "";
    read_attribute(node, "output_type", ORT_OP_ATTR_INT, &output_type, sizeof output_type);
    read_attribute(node, "reduction", ORT_OP_ATTR_STRING, reduction, sizeof reduction - 1);
    dtype = (ONNXTensorElementDataType)output_type;
    if (self->gives_loss)
        TN_ORT_CHECK(set_output(node, 0, dtype, strcmp(reduction, "none") == 0 ? self->labels : -1));
    return self->mirrored >= 0 ? set_output(node, self->gives_loss, dtype, self->mirrored) : NULL;
}

#define CALLBACKS                                                                                 \
    {                                                                                             \
        .version = TN_ORT_VERSION, .GetName = get_name, .GetExecutionProviderType = get_provider, \
        .GetInputType = input_type, .GetInputTypeCount = count_inputs, .GetOutputType = any_type, \
        .GetOutputTypeCount = count_outputs, .GetInputCharacteristic = optional_after_first,      \
        .GetOutputCharacteristic = optional_after_first, .GetInputMemoryType = default_memory,    \
        .CreateKernelV2 = refuse_kernel, .InferOutputShapeFn = infer_outputs,                     \
        .GetStartVersion = first_version, .GetEndVersion = last_version                           \
    }

#define WITH_LABELS(...)                                            \
    {CALLBACKS, __VA_ARGS__, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},  \
    {                                                               \
        CALLBACKS, __VA_ARGS__, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 \
    }

static const schema schemas[] = {
    {CALLBACKS, "LogSoftmaxGrad", -1, false, 1},
    {CALLBACKS, "LogSoftmaxGrad_13", -1, false, 1},
    {CALLBACKS, "SoftmaxGrad", -1, false, 1},
    {CALLBACKS, "SoftmaxGrad_13", -1, false, 1},
    WITH_LABELS("NegativeLogLikelihoodLossInternal", 1, true, -1),
    WITH_LABELS("SoftmaxCrossEntropyLossInternal", 1, true, 0),
    WITH_LABELS("SoftmaxCrossEntropyLossGrad", 2, false, 1),
    WITH_LABELS("SoftmaxCrossEntropyLossInternalGrad", 2, false, 1),
};

OrtStatus *tn_create_schemas(OrtCustomOpDomain **out_domain)
{
    TN_ORT_CHECK(tn_ort->CreateCustomOpDomain(TN_MICROSOFT, out_domain));
    for (int i = 0; i < TN_COUNT_OF(schemas); i++)
        TN_ORT_CHECK(tn_ort->CustomOpDomain_Add(*out_domain, &schemas[i].callbacks));
    return NULL;
}

bool tn_has_own_schema(const tn_onnx_node *node)
{
    bool found = false;
    for (int i = 0; i < TN_COUNT_OF(schemas); i++)
        found |= strcmp(node->op_type, schemas[i].name) == 0;
    return found && strcmp(node->domain, TN_MICROSOFT) == 0;
}
