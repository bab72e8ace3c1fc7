/* The trainer's options, as one table. */
#include <errno.h>
#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

#include "base/text.h"
#include "runtime/options.h"
#include "train/trainer.h"

typedef enum option_kind { TEXT, CHOICE, NUMBER, COUNT, PATTERN, FOR_COMPILER } option_kind;

typedef struct option_row {
    const char *key;
    option_kind kind;
    size_t field;
    double least, most;
    const char *const *choices;
} option_row;

#define FIELD(name) offsetof(tn_settings, name)
#define BELOW_ONE (1 - DBL_EPSILON / 2)

static const char *const criteria[] = {"none", "cross_entropy", "mse", "l1", "bce", NULL};
static const char *const optimizers[] = {"adamw", "sgd", NULL};
static const char *const schedules[] = {"constant", "linear", "cosine", NULL};
static const char *const truths[] = {"false", "true", NULL};

static const option_row rows[] = {
    {"loss", TEXT, FIELD(loss)},
    {"criterion", CHOICE, FIELD(criterion), .choices = criteria},
    {"target", TEXT, FIELD(target)},
    {"train", PATTERN},
    {"freeze", PATTERN},
    {"no_decay", PATTERN},
    {"optimizer", CHOICE, FIELD(optimizer), .choices = optimizers},
    {"learning_rate", NUMBER, FIELD(learning_rate), 0, FLT_MAX},
    {"weight_decay", NUMBER, FIELD(weight_decay), 0, FLT_MAX},
    {"beta1", NUMBER, FIELD(beta1), 0, BELOW_ONE},
    {"beta2", NUMBER, FIELD(beta2), 0, BELOW_ONE},
    {"epsilon", NUMBER, FIELD(epsilon), 0, FLT_MAX},
    {"momentum", NUMBER, FIELD(momentum), 0, FLT_MAX},
    {"dampening", NUMBER, FIELD(dampening), 0, 1},
    {"nesterov", CHOICE, FIELD(nesterov), .choices = truths},
    {"schedule", CHOICE, FIELD(schedule), .choices = schedules},
    {"warmup_steps", COUNT, FIELD(warmup_steps), 0, INFINITY},
    {"total_steps", COUNT, FIELD(total_steps), 0, INFINITY},
    {"clip_norm", NUMBER, FIELD(clip_norm), 0, FLT_MAX},
    {"accumulate", COUNT, FIELD(accumulate), 1, INT32_MAX},
    {"loss_scale", NUMBER, FIELD(loss_scale), 0x1p-24, 0x1p60},
    {"loss_scale_steps", COUNT, FIELD(loss_scale_steps), 1, INFINITY},
    {"seed", COUNT, FIELD(seed), 0, INFINITY},
    {"replica", COUNT, FIELD(replica), 0, INT32_MAX},
    {"precision", FOR_COMPILER},
    {"recompute", FOR_COMPILER},
    {"strict", FOR_COMPILER},
    {"tune", FOR_COMPILER},
    {"disable", FOR_COMPILER},
    {"memory_limit", FOR_COMPILER},
};

bool tn_is_compile_option(const char *key)
{
    bool found = false;
    for (int i = 0; i < TN_COUNT_OF(rows); i++)
        found |= rows[i].kind == FOR_COMPILER && strcmp(key, rows[i].key) == 0;
    return found;
}

bool tn_is_saved_option(const char *key)
{
    return strcmp(key, "precision") == 0 || (!tn_is_compile_option(key) && strcmp(key, "replica") != 0);
}

/* ---- Values ---- */

bool tn_parse_integer(const char *text, int64_t *out_integer)
{
    char *end;
    errno = 0;
    *out_integer = strtoll(text, &end, 10);
    return end != text && !*end && errno == 0;
}

/* With a decimal point, whatever the program's locale. */
static bool parse_real(tn_arena *arena, const char *text, double *out_real)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    if (!plain)
        tn_raise(arena, TENON_OUT_OF_MEMORY, "out of memory");
    locale_t own = uselocale(plain);
    char *end;
    *out_real = strtod(text, &end);
    uselocale(own);
    freelocale(plain);
    return end != text && !*end;
}

static int read_choice(tn_arena *arena, const option_row *row, const char *value)
{
    tn_text listed = {.arena = arena};
    for (int i = 0; row->choices[i]; i++) {
        if (strcmp(value, row->choices[i]) == 0)
            return i;
        tn_print(&listed, "%s\"%s\"", i == 0 ? "" : row->choices[i + 1] ? ", " : " or ", row->choices[i]);
    }
    tn_raise(arena, TENON_INVALID_ARGUMENT, "\"%s\" must be %s, not \"%.100s\"", row->key,
             tn_text_string(&listed), value);
}

static void read_number(tn_arena *arena, const option_row *row, const char *value, void *field)
{
    bool is_read = row->kind == NUMBER ? parse_real(arena, value, field) : tn_parse_integer(value, field);
    double number = row->kind == NUMBER ? *(double *)field : (double)*(int64_t *)field;
    if (is_read && number >= row->least && number <= row->most)
        return;
    const char *bound = row->most == BELOW_ONE ? " and below 1"
                        : row->most < FLT_MAX  ? tn_format(arena, " to %g", row->most)
                                               : " up";
    tn_raise(arena, TENON_INVALID_ARGUMENT, "\"%s\" must be a %snumber from %g%s, not \"%.100s\"", row->key,
             row->kind == COUNT ? "whole " : "", row->least, bound, value);
}

/* ---- All of them ---- */

static bool has_key(const tenon_option *options, const char *key)
{
    while (options && options->key && strcmp(options->key, key) != 0)
        options++;
    return options && options->key;
}

static const tenon_option *combine(tn_arena *arena, const tenon_option *saved, const tenon_option *given)
{
    TN_LIST(tenon_option) all = {0};
    for (; saved->key; saved++) {
        if (!has_key(given, saved->key))
            TN_PUSH(arena, &all, *saved);
    }
    for (; given && given->key; given++) {
        if (!given->value)
            continue;
        const char *key = tn_format(arena, "%s", given->key);
        TN_PUSH(arena, &all, (tenon_option){key, tn_format(arena, "%s", given->value)});
    }
    TN_PUSH(arena, &all, (tenon_option){NULL, NULL});
    return all.items;
}

static void check_together(tn_arena *arena, const tn_settings *s)
{
    int exponent;
    const char *fault = NULL;
    if (s->schedule != TN_CONSTANT_RATE && s->total_steps <= s->warmup_steps)
        fault = "a schedule that falls needs \"total_steps\", and more of them than \"warmup_steps\"";
    else if (s->nesterov && (s->momentum == 0 || s->dampening != 0))
        fault = "\"nesterov\" needs a \"momentum\", and no \"dampening\"";
    else if (s->optimizer == TN_ADAMW && (s->momentum != 0 || s->dampening != 0))
        fault = "\"momentum\" and \"dampening\" are for the optimizer \"sgd\"; AdamW has \"beta1\"";
    else if (frexp(s->loss_scale, &exponent) != 0.5)
        fault = "\"loss_scale\" must be a power of two, so that scaling loses no digits";
    if (fault)
        tn_raise(arena, TENON_INVALID_ARGUMENT, "%s", fault);
}

void tn_read_settings(tenon_trainer *trainer, const tenon_option *given)
{
    tn_arena *arena = &trainer->arena;
    tn_settings *s = &trainer->settings;
    *s = (tn_settings){.options = combine(arena, tn_saved_options(trainer), given),
                       .target = "labels",
                       .learning_rate = 1e-3,
                       .beta1 = 0.9,
                       .beta2 = 0.999,
                       .epsilon = 1e-8,
                       .loss_scale = 65536,
                       .accumulate = 1,
                       .loss_scale_steps = 2000};
    const char *keys[TN_COUNT_OF(rows)], *values[TN_COUNT_OF(rows)];
    for (int i = 0; i < TN_COUNT_OF(rows); i++)
        keys[i] = rows[i].key;
    tenon_error error;
    if (tn_read_options(s->options, keys, TN_COUNT_OF(rows), values, &error) != TENON_OK)
        tn_raise_error(arena, &error);
    for (int i = 0; i < TN_COUNT_OF(rows); i++) {
        void *field = (char *)s + rows[i].field;
        if (values[i] && rows[i].kind == TEXT)
            *(const char **)field = values[i];
        else if (values[i] && rows[i].kind == CHOICE)
            *(int *)field = read_choice(arena, &rows[i], values[i]);
        else if (values[i] && (rows[i].kind == NUMBER || rows[i].kind == COUNT))
            read_number(arena, &rows[i], values[i], field);
    }
    if (s->optimizer == TN_ADAMW && !has_key(s->options, "weight_decay"))
        s->weight_decay = 0.01;
    check_together(arena, s);
}
