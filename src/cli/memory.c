/* Memory that lasts until the command ends. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

/* No machine has this much, and sanitizers abort on such requests where the C library returns NULL. */
#define IMPOSSIBLE_BYTES ((size_t)1 << 40)

typedef struct block {
    struct block *next;
    tenon_tensor *kept; /* or NULL */
    max_align_t memory[];
} block;

static block *blocks;

void *cli_allocate(size_t count, size_t item_size)
{
    block *fresh = count < IMPOSSIBLE_BYTES / item_size ? calloc(1, sizeof *fresh + count * item_size) : NULL;
    if (!fresh)
        cli_fail(TENON_OUT_OF_MEMORY, "out of memory for %zu items of %zu bytes; use smaller sizes", count,
                 item_size);
    fresh->next = blocks;
    blocks = fresh;
    return fresh->memory;
}

char *cli_format(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = CLI_NEW(char, size);
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void cli_keep(tenon_tensor tensor)
{
    tenon_tensor *kept = CLI_NEW(tenon_tensor, 1);
    *kept = tensor;
    blocks->kept = kept;
}

void cli_free_all(void)
{
    while (blocks) {
        block *next = blocks->next;
        tenon_tensor_free(blocks->kept);
        free(blocks);
        blocks = next;
    }
}
