/* Recognises the files that people are left holding when they meant to get an ONNX file. It is asked only
 * after reading has failed, so it can never turn a good model away. */
#include <strings.h>

#include "onnx/reader.h"

#define LFS_POINTER "version https://git-lfs"
#define EXPORT_FROM_PYTORCH "export the model with torch.onnx.export or optimum-cli"

static const struct {
    size_t offset;
    const char *magic;
    const char *description;
} signatures[] = {
    {0, LFS_POINTER, "a Git LFS pointer; run `git lfs pull`, or download the file itself"},
    {0, "PK\3\4",
     "a zip archive, such as a PyTorch checkpoint or a .npz file; unpack it, or " EXPORT_FROM_PYTORCH},
    {0, "\x80\2", "a Python pickle, such as a PyTorch checkpoint; " EXPORT_FROM_PYTORCH},
    {0, "\x80\3", "a Python pickle, such as a PyTorch checkpoint; " EXPORT_FROM_PYTORCH},
    {0, "\x80\4", "a Python pickle, such as a PyTorch checkpoint; " EXPORT_FROM_PYTORCH},
    {0, "\x80\5", "a Python pickle, such as a PyTorch checkpoint; " EXPORT_FROM_PYTORCH},
    {0, "GGUF", "a GGUF file, for llama.cpp; get an ONNX export of the same model"},
    {4, "ORTM", "an .ort file, ONNX Runtime's own format; use the .onnx file that it was made from"},
    {4, "TFL3", "a TensorFlow Lite model; convert it with tf2onnx"},
    {0, "\x89HDF", "an HDF5 file, such as a Keras model; convert it with tf2onnx"},
    {0, "\x1f\x8b", "a gzip archive; unpack it first"},
    {0, "\x93NUMPY", "a NumPy array; give it as an input, and name the .onnx file as the model"},
};

static bool has_at(const uint8_t *bytes, size_t size, size_t offset, const char *magic)
{
    return size >= offset + strlen(magic) && memcmp(bytes + offset, magic, strlen(magic)) == 0;
}

bool tn_is_lfs_pointer(const uint8_t *bytes, size_t size)
{
    return has_at(bytes, size, 0, LFS_POINTER);
}

/* Whether the bytes are text that opens with `word`, in either case. */
static bool text_opens_with(const uint8_t *bytes, size_t size, const char *word)
{
    size_t at = has_at(bytes, size, 0, "\xef\xbb\xbf") ? 3 : 0;
    while (at < size && bytes[at] && strchr(" \t\r\n", bytes[at]))
        at++;
    return size - at >= strlen(word) && strncasecmp((const char *)bytes + at, word, strlen(word)) == 0;
}

/* The 64-bit length of a JSON header, and then the header. */
static bool is_safetensors(const uint8_t *bytes, size_t size)
{
    return has_at(bytes, size, 8, "{") && memcmp(bytes + 4, "\0\0\0\0", 4) == 0;
}

const char *tn_describe_other_format(const uint8_t *bytes, size_t size)
{
    if (is_safetensors(bytes, size))
        return "a safetensors file, which holds weights but no graph; " EXPORT_FROM_PYTORCH;
    for (int i = 0; i < TN_COUNT_OF(signatures); i++) {
        if (has_at(bytes, size, signatures[i].offset, signatures[i].magic))
            return signatures[i].description;
    }
    if (text_opens_with(bytes, size, "<!doctype") || text_opens_with(bytes, size, "<html") ||
        text_opens_with(bytes, size, "<?xml"))
        return "an HTML or XML page; download the file itself, by its raw or download link";
    if (text_opens_with(bytes, size, "{"))
        return "JSON text, such as a configuration or a server's error; use the binary file itself";
    return NULL;
}
