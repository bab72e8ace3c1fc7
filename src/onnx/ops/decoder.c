/* ImageDecoder. The host decodes the file twice: for its size, and then for its pixels. */
#include "onnx/ops/ops.h"
#include "onnx/ops/pictures.h"

enum { RGB, BGR, GRAYSCALE };

static tn_picture decode(const tn_host_call *call)
{
    static const uint8_t boxed[] = "\0\0\0\x0cjP  ", bare[] = "\xff\x4f\xff\x51";
    const uint8_t *bytes = call->operands[0].data;
    size_t size = tn_tensor_bytes(&call->operands[0]);
    if (size < sizeof boxed - 1)
        return (tn_picture){0};
    if (memcmp(bytes, boxed, sizeof boxed - 1) == 0 || memcmp(bytes, bare, sizeof bare - 1) == 0)
        tn_raise(call->arena, TENON_UNSUPPORTED,
                 "the image is JPEG 2000, which Tenon cannot decode; convert it to PNG");
    bool is_portable_map = bytes[0] == 'P' && bytes[1] >= '1' && bytes[1] <= '6';
    return (is_portable_map ? tn_decode_portable_map : tn_decode_with_gd)(call->arena, bytes, size);
}

static void measure_image(const tn_host_call *call)
{
    tn_picture picture = decode(call);
    memcpy(call->result->data, (int64_t[]){picture.height, picture.width}, 2 * sizeof(int64_t));
}

static void decode_image(const tn_host_call *call)
{
    tn_picture picture = decode(call);
    if (picture.height != call->result->shape[0] || picture.width != call->result->shape[1])
        tn_raise(call->arena, TENON_INVALID_ARGUMENT, "the image changed while the model was running");
    memcpy(call->result->data, picture.pixels, tn_tensor_bytes(call->result));
}

/* ITU-R 601's weights, in 16 bits. */
static tn_value brightness(tn_builder *b, tn_value rgb)
{
    tn_value weights = tn_constant(b, TN_I32, 1, &(int64_t){3}, (int32_t[]){19595, 38470, 7471});
    tn_value sum = tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, tn_cast(b, rgb, TN_I32), weights), TN_AXIS(2));
    return tn_cast(b, tn_binary_scalar(b, TN_SHIFT_RIGHT, tn_binary_scalar(b, TN_ADD, sum, 1 << 15), 16),
                   TN_U8);
}

static void lower_image_decoder(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    int format =
            tn_attribute_choice(b, op, "pixel_format", (const char *[]){"RGB", "BGR", "Grayscale", NULL}),
        count;
    tn_value file = tn_checked_rank(b, tn_input(b, op, 0), 1, 1, "the encoded stream");
    if (file->dtype != TN_U8)
        tn_fail(b, TENON_INVALID_MODEL, "the encoded stream is %s, but must be uint8; add a Cast",
                tn_describe(b, file));
    tn_value sides = tn_host(b, (tn_host_work){"measure_image", measure_image}, &file, 1, TN_I64,
                             &(tn_shape){1, {tn_size_constant(s, 2)}});
    const tn_size *read = tn_as_sizes(b, sides, "the image's size", &count);
    tn_shape shape = {3, {tn_size_max(s, read[0], s->zero)}};
    shape.dims[1] = tn_size_max(s, read[1], s->zero);
    shape.dims[2] = tn_size_constant(s, 3);
    tn_value rgb = tn_host(b, (tn_host_work){"decode_image", decode_image}, &file, 1, TN_U8, &shape);
    tn_set_output(op, 0, format == RGB ? rgb : format == BGR ? tn_reverse(b, rgb, 2) : brightness(b, rgb));
}

const tn_onnx_op tn_decoder_ops[] = {
    {"ImageDecoder", 20, {1, 1}, lower_image_decoder, .on_host = "always"},
    {0},
};
