/* Sizes as people would write them. */
#include <ctype.h>
#include <inttypes.h>

#include "shape/size.h"

/* Parts of a size may be shared, so its text could otherwise grow exponentially with its depth. */
#define LONGEST_TEXT 240

static void print_size(tn_text *text, const tn_sizes *sizes, tn_size a, size_t limit);

static void print_name(tn_text *text, const char *name)
{
    bool plain = *name;
    for (const char *c = name; *c; c++)
        plain &= isalnum((unsigned char)*c) || strchr("_.[]#", *c);
    if (plain)
        tn_print(text, "%s", name);
    else
        tn_print_quoted(text, name);
}

static void print_term(tn_text *text, const tn_sizes *sizes, const tn_size_term *term, bool first,
                       size_t limit)
{
    bool negative = term->coefficient < 0;
    uint64_t magnitude = negative ? -(uint64_t)term->coefficient : (uint64_t)term->coefficient;
    tn_print(text, "%s", first ? (negative ? "-" : "") : negative ? " - " : " + ");
    if (magnitude != 1 || term->degree == 0)
        tn_print(text, "%" PRIu64 "%s", magnitude, term->degree ? "*" : "");
    for (int i = term->degree - 1; i >= 0; i--) {
        print_size(text, sizes, sizes->all.items[term->atoms[i]], limit);
        tn_print(text, "%s", i ? "*" : "");
    }
}

static void print_size(tn_text *text, const tn_sizes *sizes, tn_size a, size_t limit)
{
    static const char *const functions[] = {[TN_SIZE_FLOOR_DIVIDE] = "floordiv",
                                            [TN_SIZE_MIN] = "min",
                                            [TN_SIZE_MAX] = "max",
                                            [TN_SIZE_IF_NEGATIVE] = "if_negative"};
    if (text->length > limit) {
        tn_print(text, "...");
    } else if (a->is_constant) {
        tn_print(text, "%" PRId64, a->example);
    } else if (a->kind == TN_SIZE_SYMBOL) {
        print_name(text, a->name);
    } else if (a->kind == TN_SIZE_POLYNOMIAL) {
        for (int t = 0; t < a->term_count; t++)
            print_term(text, sizes, &a->terms[t], t == 0, limit);
    } else {
        for (int i = 0; i < (a->kind == TN_SIZE_IF_NEGATIVE ? 3 : 2); i++) {
            tn_print(text, "%s%s", i ? "" : functions[a->kind], i ? ", " : "(");
            print_size(text, sizes, a->operands[i], limit);
        }
        tn_print(text, ")");
    }
}

void tn_size_print_unresolved(tn_text *text, const tn_sizes *sizes, tn_size a)
{
    print_size(text, sizes, a, text->length + LONGEST_TEXT);
}

void tn_size_print(tn_text *text, tn_sizes *sizes, tn_size a)
{
    tn_size_print_unresolved(text, sizes, tn_size_resolve(sizes, a));
}

const char *tn_size_describe(tn_sizes *sizes, tn_size a)
{
    tn_text text = {.arena = sizes->arena};
    a = tn_size_resolve(sizes, a);
    tn_size_print(&text, sizes, a);
    if (!a->is_constant && !a->from_data)
        tn_print(&text, " = %" PRId64, a->example);
    return tn_text_string(&text);
}
