#include "onnx/ops/pictures.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>

#include "base/integer.h"
#include "base/text.h"

/* ---- Portable maps ---- */

typedef struct scanner {
    const uint8_t *next, *end;
} scanner;

static bool is_digit(uint8_t character)
{
    return character >= '0' && character <= '9';
}

/* The next number of up to `most_digits`, after blanks and comments; or -1. */
static int64_t scan_number(scanner *s, int most_digits)
{
    for (bool in_comment = false; s->next < s->end && (in_comment || *s->next <= ' ' || *s->next == '#');
         s->next++)
        in_comment = *s->next == '#' || (in_comment && *s->next != '\n' && *s->next != '\r');
    int64_t number = -1;
    for (; s->next < s->end && is_digit(*s->next) && most_digits-- > 0; s->next++)
        number = 10 * tn_max(number, 0) + *s->next - '0';
    return number;
}

/* Sample `index` of a binary map whose rows have `width`. */
static int64_t binary_sample(const scanner *s, int64_t index, int64_t width, int bits)
{
    int64_t row = index / width, column = index % width;
    const uint8_t *at = s->next + row * tn_divide_up(width * bits, 8) + column * bits / 8;
    return bits == 1 ? *at >> (7 - column % 8) & 1 : bits == 8 ? *at : *at << 8 | at[1];
}

tn_picture tn_decode_portable_map(tn_arena *arena, const uint8_t *bytes, size_t size)
{
    enum { MOST_DIGITS = 8 };
    scanner s = {bytes + 2, bytes + size};
    int kind = (bytes[1] - '1') % 3, channels = kind == 2 ? 3 : 1;
    bool is_binary = bytes[1] >= '4', is_bitmap = kind == 0;
    int64_t width = scan_number(&s, MOST_DIGITS), height = scan_number(&s, MOST_DIGITS);
    int64_t brightest = is_bitmap ? 1 : scan_number(&s, MOST_DIGITS);
    int bits = is_bitmap ? 1 : brightest > UINT8_MAX ? 16 : 8;
    int64_t least_bytes = height * (is_binary ? tn_divide_up(width * channels * bits, 8) : width * channels);
    if (width < 1 || height < 1 || brightest < 1 || brightest > UINT16_MAX || least_bytes >= s.end - s.next)
        return (tn_picture){0};
    s.next++;
    tn_picture picture = {height, width, TN_NEW(arena, uint8_t, 3 * height * width)};
    for (int64_t i = 0; i < height * width * channels; i++) {
        int64_t sample = is_binary ? binary_sample(&s, i, width * channels, bits)
                                   : scan_number(&s, is_bitmap ? 1 : MOST_DIGITS);
        if (sample < 0 || sample > brightest)
            return (tn_picture){0};
        sample = is_bitmap ? 1 - sample : sample;
        memset(picture.pixels + i * (3 / channels), (int)((sample * UINT8_MAX + brightest / 2) / brightest),
               (size_t)(3 / channels));
    }
    return picture;
}

/* ---- libgd ---- */

/* How its gdImage starts. */
typedef struct gd_image {
    void *palette_rows;
    int width, height;
} gd_image;

static struct {
    void *library;
    int (*colour_at)(gd_image *image, int x, int y);
    void (*destroy)(gd_image *image);
} gd;

static void *find_function(const char *name, void *out_pointer)
{
    void *address = dlsym(gd.library, name);
    memcpy(out_pointer, &address, sizeof address);
    return address;
}

static void ignore_message(int priority, const char *format, va_list arguments)
{
    (void)priority;
    (void)format;
    (void)arguments;
}

/* libgd and its libtiff would print about a damaged file, unless they are told not to. */
static void open_gd(void)
{
    void (*set_handler)(void (*handler)(int, const char *, va_list));
    gd.library = dlopen("libgd.so.3", RTLD_NOW | RTLD_LOCAL);
    if (!gd.library || !find_function("gdImageGetTrueColorPixel", &gd.colour_at) ||
        !find_function("gdImageDestroy", &gd.destroy) || !find_function("gdSetErrorMethod", &set_handler)) {
        gd.library = NULL;
        return;
    }
    set_handler(ignore_message);
    if (find_function("TIFFSetErrorHandler", &set_handler))
        set_handler(NULL);
    if (find_function("TIFFSetWarningHandler", &set_handler))
        set_handler(NULL);
}

static const char *format_of(const uint8_t *bytes, size_t size)
{
    static const struct {
        const char *name, *start;
    } formats[] = {{"Bmp", "BM"},   {"Jpeg", "\xff\xd8"}, {"Png", "\x89PNG"},
                   {"Tiff", "II*"}, {"Tiff", "MM"},       {"Webp", "RIFF"}};
    for (int i = 0; i < TN_COUNT_OF(formats); i++) {
        if (size >= strlen(formats[i].start) &&
            memcmp(bytes, formats[i].start, strlen(formats[i].start)) == 0)
            return formats[i].name;
    }
    return NULL;
}

typedef struct copying {
    tn_arena *arena;
    gd_image *image;
    tn_picture picture;
} copying;

static void copy_pixels(void *argument)
{
    copying *job = argument;
    job->picture = (tn_picture){job->image->height, job->image->width};
    uint8_t *next = job->picture.pixels =
        TN_NEW(job->arena, uint8_t, 3 * job->picture.height * job->picture.width);
    for (int y = 0; y < job->image->height; y++) {
        for (int x = 0; x < job->image->width; x++) {
            int colour = gd.colour_at(job->image, x, y);
            for (int shift = 16; shift >= 0; shift -= 8)
                *next++ = (uint8_t)(colour >> shift);
        }
    }
}

tn_picture tn_decode_with_gd(tn_arena *arena, const uint8_t *bytes, size_t size)
{
    static pthread_once_t opened = PTHREAD_ONCE_INIT;
    const char *format = size <= INT_MAX ? format_of(bytes, size) : NULL;
    if (!format)
        return (tn_picture){0};
    pthread_once(&opened, open_gd);
    gd_image *(*decode)(int size, const void *bytes);
    if (!gd.library || !find_function(tn_format(arena, "gdImageCreateFrom%sPtr", format), &decode))
        tn_raise(arena, TENON_UNSUPPORTED,
                 "decoding this image needs libgd.so.3, which is missing; install libgd, as Debian's package "
                 "libgd3 does");
    copying job = {arena, decode((int)size, bytes)};
    if (!job.image)
        return job.picture;
    tenon_error error;
    tenon_status status = tn_try(arena, copy_pixels, &job, &error);
    gd.destroy(job.image);
    if (status != TENON_OK)
        tn_raise_error(arena, &error);
    return job.picture;
}
