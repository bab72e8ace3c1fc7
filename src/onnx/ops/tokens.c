/* StringSplit and Tokenizer, which cut each string into a padded row of tokens.
 *
 * Only the text says how long a row is, so one host call counts the tokens for a read-back, and another cuts
 * the strings again to write them. */
#include "onnx/ops/strings.h"

typedef TN_LIST(tn_span) spans;
typedef struct cutter cutter;

typedef struct cutting_rule {
    void (*cut)(cutter *c, tn_span text);
    const char *padding;
    bool marks; /* whether each row's tokens lie between a start mark and an end mark */

    /* StringSplit's. */
    const char *delimiter;
    int64_t most_cuts;

    /* Tokenizer's. */
    TN_LIST(const tn_regex *) patterns;
    int64_t least_characters;
} cutting_rule;

/* The state of one host call. */
struct cutter {
    tn_arena *arena;
    const cutting_rule *rule;
    tn_matcher **matchers;
    spans tokens, spare;
};

static bool keep_if_long_enough(cutter *c, tn_span token)
{
    bool kept = !c->rule->least_characters || tn_count_characters(token) >= c->rule->least_characters;
    if (kept)
        TN_PUSH(c->arena, &c->tokens, token);
    return kept;
}

/* ---- The ways to cut ---- */

#define BLANKS " \t\n\v\f\r"

static void cut_at_blanks(cutter *c, tn_span text)
{
    while (text.end > text.start && strchr(BLANKS, text.end[-1]))
        text.end--;
    while (text.start < text.end) {
        text.start += strspn(text.start, BLANKS);
        bool is_last = c->tokens.count == c->rule->most_cuts;
        const char *end = is_last ? text.end : text.start + strcspn(text.start, BLANKS);
        TN_PUSH(c->arena, &c->tokens, (tn_span){text.start, end});
        text.start = end;
    }
}

static void cut_at_delimiter(cutter *c, tn_span text)
{
    if (text.start == text.end)
        return;
    while (c->tokens.count != c->rule->most_cuts) {
        const char *found = strstr(text.start, c->rule->delimiter);
        if (!found)
            break;
        TN_PUSH(c->arena, &c->tokens, (tn_span){text.start, found});
        text.start = found + strlen(c->rule->delimiter);
    }
    TN_PUSH(c->arena, &c->tokens, text);
}

static void cut_into_characters(cutter *c, tn_span text)
{
    while (text.start < text.end) {
        const char *start = text.start;
        tn_read_character(&text.start, text.end);
        TN_PUSH(c->arena, &c->tokens, (tn_span){start, text.start});
    }
}

static const char *after_character(const char *at, const char *end)
{
    if (at < end)
        tn_read_character(&at, end);
    return at;
}

static void cut_out_matches(cutter *c, tn_span text)
{
    tn_span match;
    for (const char *at = text.start; at < text.end && tn_find_match(c->matchers[0], text, at, &match);)
        at = keep_if_long_enough(c, match) ? match.end : after_character(match.start, text.end);
}

static void cut_at_matches(cutter *c, tn_matcher *separator, tn_span text)
{
    const char *at = text.start;
    tn_span match;
    while (at < text.end && tn_find_match(separator, text, at, &match)) {
        keep_if_long_enough(c, (tn_span){at, match.start});
        at = match.end > match.start ? match.end : after_character(match.start, text.end);
    }
    keep_if_long_enough(c, (tn_span){at, text.end});
}

/* Each separator cuts up what those before it left. */
static void cut_at_separators(cutter *c, tn_span text)
{
    TN_PUSH(c->arena, &c->tokens, text);
    for (int s = 0; s < c->rule->patterns.count; s++) {
        spans pieces = c->tokens;
        c->tokens = c->spare;
        c->tokens.count = 0;
        for (int i = 0; i < pieces.count; i++)
            cut_at_matches(c, c->matchers[s], pieces.items[i]);
        c->spare = pieces;
    }
}

/* ---- The host primitives ---- */

static cutter start_cutting(const tn_host_call *call)
{
    const cutting_rule *rule = call->settings;
    cutter c = {call->arena, rule, TN_NEW(call->arena, tn_matcher *, rule->patterns.count)};
    for (int i = 0; i < rule->patterns.count; i++)
        c.matchers[i] = tn_matcher_create(call->arena, rule->patterns.items[i]);
    return c;
}

static spans tokens_of(cutter *c, const char *string)
{
    c->tokens.count = 0;
    c->rule->cut(c, tn_whole_span(string));
    return c->tokens;
}

static void count_tokens(const tn_host_call *call)
{
    cutter c = start_cutting(call);
    int64_t *counts = call->result->data;
    for (int64_t i = 0, count = tn_count_of(call->operands); i < count; i++)
        counts[i] = tokens_of(&c, tn_string_at(call->operands, i)).count;
}

static const char *copy_span(tn_arena *arena, tn_span span)
{
    size_t length = (size_t)(span.end - span.start);
    return memcpy(TN_NEW(arena, char, length + 1), span.start, length);
}

static void write_tokens(const tn_host_call *call)
{
    cutter c = start_cutting(call);
    const char **next = call->result->data;
    for (int64_t i = 0, count = tn_count_of(call->operands); i < count; i++) {
        const char **row_end = next + call->result->shape[call->result->rank - 1];
        spans tokens = tokens_of(&c, tn_string_at(call->operands, i));
        if (c.rule->marks)
            *next++ = "\x02";
        for (int t = 0; t < tokens.count; t++)
            *next++ = copy_span(call->arena, tokens.items[t]);
        if (c.rule->marks)
            *next++ = "\x03";
        while (next < row_end)
            *next++ = c.rule->padding;
    }
}

/* ---- The operators ---- */

/* The outputs are the tokens, and how many each string has. */
static void lower_cutting(tn_builder *b, const tn_operation *op, const cutting_rule *rule)
{
    tn_sizes *sizes = b->sizes;
    tn_value x = tn_string_input(b, op, 0);
    tn_shape shape = tn_shape_of(x);
    tn_value counts = tn_host(b, (tn_host_work){"count_tokens", count_tokens, rule}, &x, 1, TN_I64, &shape);
    tn_value most = tn_reduce(b, TN_MAX, counts, tn_axes_between(0, x->rank));
    most = tn_reshape(b, tn_binary_scalar(b, TN_MAX, most, 0), &(tn_shape){0});
    tn_size width = tn_size_max(sizes, tn_as_size(b, most, "the number of tokens"), sizes->zero);
    if (rule->marks) /* which are left out if no string has a token */
        width = tn_size_add(sizes, width, tn_size_times(sizes, tn_size_min(sizes, width, sizes->one), 2));
    tn_append_dim(b, &shape, width);
    tn_set_output(
        op, 0, tn_host(b, (tn_host_work){"write_tokens", write_tokens, rule}, &x, 1, TENON_STRING, &shape));
    tn_set_output(op, 1, counts);
}

void tn_lower_string_split(tn_builder *b, const tn_operation *op)
{
    cutting_rule *rule = TN_NEW(b->arena, cutting_rule, 1);
    rule->delimiter = tn_attribute_string(b, op, "delimiter", "");
    rule->most_cuts = tn_attribute_int(b, op, "maxsplit", -1);
    rule->cut = *rule->delimiter ? cut_at_delimiter : cut_at_blanks;
    rule->padding = "";
    lower_cutting(b, op, rule);
}

void tn_lower_tokenizer(tn_builder *b, const tn_operation *op)
{
    cutting_rule *rule = TN_NEW(b->arena, cutting_rule, 1);
    rule->marks = tn_required_int(b, op, "mark");
    rule->padding = tn_required_attribute(b, op, "pad_value", TN_ATTRIBUTE_STRING)->strings[0];
    const tn_onnx_attribute *separators = tn_attribute(b, op, "separators", TN_ATTRIBUTE_STRINGS);
    const tn_onnx_attribute *patterns =
        separators ? separators : tn_attribute(b, op, "tokenexp", TN_ATTRIBUTE_STRING);
    if (!patterns || !patterns->count || (!separators && !*patterns->strings[0]))
        tn_fail(b, TENON_INVALID_MODEL, "it has neither separators nor tokenexp; give one of them");
    bool by_character = patterns->count == 1 && strcmp(patterns->strings[0], separators ? "" : ".") == 0;
    rule->least_characters = tn_checked_range(b, tn_required_int(b, op, "mincharnum"), 1,
                                              by_character ? 1 : INT32_MAX, "mincharnum");
    rule->cut = by_character ? cut_into_characters : separators ? cut_at_separators : cut_out_matches;
    for (int i = 0; i < patterns->count; i++)
        TN_PUSH(b->arena, &rule->patterns, tn_checked_regex(b, patterns->strings[i]));
    lower_cutting(b, op, rule);
}
