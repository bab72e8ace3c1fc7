/* Recognises the files that people are left holding when they meant to get a model or a tensor. It is asked
 * only after reading has failed, so it can never turn a good file away. */
#include <strings.h>

#include "onnx/reader.h"

#define FROM_PYTORCH "export the model with torch.onnx.export or optimum-cli"
#define FROM_TENSORFLOW "convert it with tf2onnx"
#define AS_INPUT "give it as an input, and name the .onnx file as the model"
#define UNPACK "unpack it first", true

/* Only this many bytes are looked at. */
#define HEAD_BYTES 512

static const tn_other_format
    lfs_pointer = {"a Git LFS pointer", "run `git lfs pull`, or download the file itself", true},
    web_page = {"an HTML or XML page", "download the file itself, by its raw or download link", true},
    pytorch = {"a PyTorch checkpoint", FROM_PYTORCH}, npz = {"a NumPy .npz file", AS_INPUT},
    zip = {"a zip archive", UNPACK}, pickle = {"a Python pickle, such as a PyTorch checkpoint", FROM_PYTORCH},
    safetensors = {"a safetensors file, which holds weights but no graph", FROM_PYTORCH},
    json = {"JSON text, such as a configuration or a server's error", "use the binary file itself"},
    text = {"plain text, such as a server's error", "use the binary file itself"},
    zeros = {"zeros, as a download that did not finish may leave", "download it again", true};

static const struct {
    size_t offset;
    const char *magic;
    tn_other_format format;
} signatures[] = {
    {0, "GGUF", {"a GGUF file, for llama.cpp", "get an ONNX export of the same model"}},
    {4, "ORTM", {"an .ort file, ONNX Runtime's own format", "use the .onnx file that it was made from"}},
    {4, "TFL3", {"a TensorFlow Lite model", FROM_TENSORFLOW}},
    {0, "\x89HDF", {"an HDF5 file, such as a Keras model", FROM_TENSORFLOW}},
    {0, "\x93NUMPY", {"a NumPy array", AS_INPUT}},
    {0, "\x89PNG", {"a PNG image", "name the .onnx file as the model"}},
    {0, "\xff\xd8\xff", {"a JPEG image", "name the .onnx file as the model"}},
    {0, "\x1f\x8b", {"a gzip archive", UNPACK}},
    {0, "BZh", {"a bzip2 archive", UNPACK}},
    {0, "\3757zXZ", {"an xz archive", UNPACK}},
    {0, "\x28\xb5\x2f\xfd", {"a Zstandard archive", UNPACK}},
    {0, "7z\xbc\xaf", {"a 7-Zip archive", UNPACK}},
    {257, "ustar", {"a tar archive", UNPACK}},
    {0,
     "\xff\xfe",
     {"UTF-16 text, which PowerShell's > makes of any file", "download it again, with -o or -OutFile", true}},
};

static bool has_at(tn_file file, size_t offset, const char *magic)
{
    return file.size >= offset + strlen(magic) && memcmp(file.bytes + offset, magic, strlen(magic)) == 0;
}

/* Whether the file is text that opens with `word`, in either case. */
static bool text_opens_with(tn_file file, const char *word)
{
    size_t at = has_at(file, 0, "\xef\xbb\xbf") ? 3 : 0;
    while (at < file.size && file.bytes[at] && strchr(" \t\r\n", file.bytes[at]))
        at++;
    return file.size - at >= strlen(word) &&
           strncasecmp((const char *)file.bytes + at, word, strlen(word)) == 0;
}

static bool is_text(tn_file head)
{
    for (size_t i = 0; i < head.size; i++) {
        if (head.bytes[i] < ' ' && !(head.bytes[i] && strchr("\t\r\n", head.bytes[i])))
            return false;
    }
    return true;
}

static bool is_zeros(tn_file head)
{
    return head.bytes[0] == 0 && memcmp(head.bytes, head.bytes + 1, head.size - 1) == 0;
}

/* The 64-bit length of a JSON header, and then the header. */
static bool is_safetensors(tn_file head)
{
    return has_at(head, 8, "{") && memcmp(head.bytes + 4, "\0\0\0\0", 4) == 0;
}

/* A zip archive starts with the name of its first file. */
static bool is_zip_of(tn_file file, const char *name)
{
    enum { NAME_SIZE_AT = 26, NAME_AT = 30 };
    if (!has_at(file, 0, "PK\3\4") || file.size < NAME_AT)
        return false;
    size_t end = NAME_AT + file.bytes[NAME_SIZE_AT] + (size_t)256 * file.bytes[NAME_SIZE_AT + 1];
    return has_at(file, end - strlen(name), name);
}

bool tn_is_pytorch_archive(tn_file file)
{
    return is_zip_of(file, "data.pkl");
}

const tn_other_format *tn_find_placeholder(tn_file file)
{
    if (file.size == 0)
        return NULL;
    if (text_opens_with(file, "version https://git-lfs"))
        return &lfs_pointer;
    bool is_page = text_opens_with(file, "<!doctype") || text_opens_with(file, "<html") ||
                   text_opens_with(file, "<?xml");
    return is_page ? &web_page : NULL;
}

const tn_other_format *tn_find_other_format(tn_file file)
{
    tn_file head = {file.bytes, file.size < HEAD_BYTES ? file.size : HEAD_BYTES};
    if (head.size < 2)
        return NULL;
    if (is_safetensors(head))
        return &safetensors;
    if (has_at(head, 0, "PK\3\4"))
        return tn_is_pytorch_archive(file) ? &pytorch : is_zip_of(file, ".npy") ? &npz : &zip;
    if (head.bytes[0] == 0x80 && head.bytes[1] >= 2 && head.bytes[1] <= 5)
        return &pickle;
    for (int i = 0; i < TN_COUNT_OF(signatures); i++) {
        if (has_at(head, signatures[i].offset, signatures[i].magic))
            return &signatures[i].format;
    }
    if (tn_find_placeholder(file))
        return tn_find_placeholder(file);
    return text_opens_with(head, "{") ? &json : is_text(head) ? &text : is_zeros(head) ? &zeros : NULL;
}
