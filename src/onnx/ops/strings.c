/* Operators on strings. Kernels know a string only by its address, so whatever reads text is a host
 * primitive. */
#include "onnx/ops/strings.h"
#include "base/letter_case.h"

tn_value tn_string_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_value x = tn_input(b, op, index);
    if (x->dtype != TENON_STRING || !tn_is_tensor(x))
        tn_fail(b, TENON_INVALID_MODEL,
                "input \"%.200s\" is %s, but its type must be string; add a Cast before it",
                op->node->inputs[index], tn_describe(b, x));
    return x;
}

/* ---- Pairs of strings ---- */

static tn_value map_pairs(tn_builder *b, const tn_operation *op, tn_host_work work, tn_dtype dtype)
{
    tn_value pair[2];
    for (int i = 0; i < 2; i++)
        pair[i] = tn_codes_of(tn_string_input(b, op, i));
    tn_shape first = tn_shape_of(pair[0]), second = tn_shape_of(pair[1]);
    tn_shape shape = tn_broadcast_shapes(b, &first, &second);
    for (int i = 0; i < 2; i++)
        pair[i] = tn_broadcast_to(b, pair[i], &shape);
    return tn_host(b, work, pair, 2, dtype, &shape);
}

static void compare_strings(const tn_host_call *call)
{
    bool *equal = call->result->data;
    for (int64_t i = 0, count = tn_count_of(call->result); i < count; i++)
        equal[i] = strcmp(tn_string_at(&call->operands[0], i), tn_string_at(&call->operands[1], i)) == 0;
}

static void lower_equal(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), y = tn_input(b, op, 1);
    if (x->dtype == TENON_STRING || y->dtype == TENON_STRING) {
        tn_set_output(op, 0, map_pairs(b, op, (tn_host_work){"compare_strings", compare_strings}, TN_BOOL));
        return;
    }
    tn_check_plain(b, x, "the first input");
    tn_set_output(op, 0, tn_binary(b, TN_EQUAL, x, tn_check_plain(b, y, "the second input")));
}

static void join_strings(const tn_host_call *call)
{
    const char **joined = call->result->data;
    for (int64_t i = 0, count = tn_count_of(call->result); i < count; i++) {
        const char *left = tn_string_at(&call->operands[0], i), *right = tn_string_at(&call->operands[1], i);
        char *text = TN_NEW(call->arena, char, strlen(left) + strlen(right) + 1);
        stpcpy(stpcpy(text, left), right);
        joined[i] = text;
    }
}

static void lower_string_concat(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, map_pairs(b, op, (tn_host_work){"join_strings", join_strings}, TENON_STRING));
}

/* ---- RegexFullMatch ---- */

typedef struct regex_job {
    tn_arena *arena;
    const char *pattern;
    const tn_regex *regex;
} regex_job;

static void compile_regex(void *argument)
{
    regex_job *job = argument;
    job->regex = tn_compile_regex(job->arena, job->pattern);
}

const tn_regex *tn_checked_regex(tn_builder *b, const char *pattern)
{
    regex_job job = {b->arena, pattern};
    tenon_error error;
    if (tn_try(b->arena, compile_regex, &job, &error) != TENON_OK)
        tn_fail(b, error.status, "%s", error.message);
    return job.regex;
}

static void match_strings(const tn_host_call *call)
{
    tn_matcher *matcher = tn_matcher_create(call->arena, call->settings);
    bool *matches = call->result->data;
    for (int64_t i = 0, count = tn_count_of(call->result); i < count; i++)
        matches[i] = tn_matches_whole(matcher, tn_whole_span(tn_string_at(call->operands, i)));
}

static void lower_regex_full_match(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_string_input(b, op, 0);
    tn_shape shape = tn_shape_of(x);
    const tn_regex *regex = tn_checked_regex(b, tn_attribute_string(b, op, "pattern", ""));
    tn_set_output(op, 0,
                  tn_host(b, (tn_host_work){"match_strings", match_strings, regex}, &x, 1, TN_BOOL, &shape));
}

/* ---- StringNormalizer ---- */

typedef struct normalizer {
    tn_map stop_words; /* in lower case, if case is ignored */
    bool ignores_case, changes_case;
    tn_case new_case;
} normalizer;

static const char *as_compared(tn_arena *arena, const normalizer *n, const char *word)
{
    return n->ignores_case ? tn_string_in_case(arena, word, TN_LOWER_CASE) : word;
}

static bool is_stop_word(tn_arena *arena, const normalizer *n, const char *word)
{
    return n->stop_words.count && tn_map_get_name(&n->stop_words, as_compared(arena, n, word));
}

static void count_kept_words(const tn_host_call *call)
{
    int64_t kept = 0;
    for (int64_t i = 0, count = tn_count_of(call->operands); i < count; i++)
        kept += !is_stop_word(call->arena, call->settings, tn_string_at(call->operands, i));
    *(int64_t *)call->result->data = kept;
}

static void normalize_words(const tn_host_call *call)
{
    const normalizer *n = call->settings;
    const char **next = call->result->data;
    *next = ""; /* which stays if no word does */
    for (int64_t i = 0, count = tn_count_of(call->operands); i < count; i++) {
        const char *word = tn_string_at(call->operands, i);
        if (!is_stop_word(call->arena, n, word))
            *next++ = n->changes_case ? tn_string_in_case(call->arena, word, n->new_case) : word;
    }
}

static void lower_string_normalizer(tn_builder *b, const tn_operation *op)
{
    enum { UNCHANGED, LOWER, UPPER };
    static const char *const actions[] = {"NONE", "LOWER", "UPPER", NULL};
    tn_value x = tn_codes_of(tn_checked_rank(b, tn_string_input(b, op, 0), 1, 2, "the input"));
    if (x->rank == 2)
        x = tn_require_dim(b, x, 0, b->sizes->one, "the input must have one row");
    int action = tn_attribute_choice(b, op, "case_change_action", actions);
    normalizer *n = TN_NEW(b->arena, normalizer, 1);
    n->ignores_case = !tn_attribute_int(b, op, "is_case_sensitive", 0);
    n->changes_case = action != UNCHANGED;
    n->new_case = action == UPPER ? TN_UPPER_CASE : TN_LOWER_CASE;
    const tn_onnx_attribute *stop_words = tn_attribute(b, op, "stopwords", TN_ATTRIBUTE_STRINGS);
    for (int i = 0; stop_words && i < stop_words->count; i++)
        tn_map_put_name(b->arena, &n->stop_words, as_compared(b->arena, n, stop_words->strings[i]), n);

    tn_shape shape = tn_shape_of(x);
    tn_size kept = shape.dims[x->rank - 1];
    if (n->stop_words.count) {
        tn_host_work counting = {"count_kept_words", count_kept_words, n};
        kept = tn_as_size(b, tn_host(b, counting, &x, 1, TN_I64, &(tn_shape){0}), "the number of words");
    }
    shape.dims[x->rank - 1] = tn_size_max(b->sizes, kept, b->sizes->one);
    tn_host_work work = {"normalize_words", normalize_words, n};
    tn_set_output(op, 0, tn_host(b, work, &x, 1, TENON_STRING, &shape));
}

/* ---- MurmurHash3, in its form for 32 bits ---- */

static uint32_t rotate_left(uint32_t word, int bits)
{
    return word << bits | word >> (32 - bits);
}

static uint32_t murmur_hash(const char *bytes, size_t size, uint32_t hash)
{
    for (size_t done = 0; done < size; done += 4) {
        uint32_t word = 0;
        bool is_whole = size - done >= 4;
        memcpy(&word, bytes + done, is_whole ? 4 : size - done);
        hash ^= rotate_left(word * 0xcc9e2d51u, 15) * 0x1b873593u;
        if (is_whole)
            hash = rotate_left(hash, 13) * 5 + 0xe6546b64u;
    }
    hash ^= (uint32_t)size;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return hash ^ hash >> 16;
}

typedef struct hashing {
    uint32_t seed;
    bool of_strings;
} hashing;

static void hash_elements(const tn_host_call *call)
{
    const hashing *how = call->settings;
    const tenon_tensor *x = call->operands;
    size_t size = tenon_dtype_size(x->dtype);
    uint32_t *hashes = call->result->data;
    for (int64_t i = 0, count = tn_count_of(x); i < count; i++) {
        const char *bytes = how->of_strings ? tn_string_at(x, i) : (const char *)x->data + (size_t)i * size;
        hashes[i] = murmur_hash(bytes, how->of_strings ? strlen(bytes) : size, how->seed);
    }
}

static void lower_murmur_hash(tn_builder *b, const tn_operation *op)
{
    hashing how = {(uint32_t)tn_attribute_int(b, op, "seed", 0), tn_input(b, op, 0)->dtype == TENON_STRING};
    tn_value x = how.of_strings ? tn_string_input(b, op, 0) : tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_dtype dtype = tn_attribute_int(b, op, "positive", 1) == 1 ? TN_U32 : TN_I32;
    tn_shape shape = tn_shape_of(x);
    tn_host_work work = {"hash_elements", hash_elements, TN_COPY(b->arena, &how, 1)};
    tn_set_output(op, 0, tn_host(b, work, &x, 1, dtype, &shape));
}

#define ON_TEXT .takes = TN_TAKES_CODED, .on_host = "always"

const tn_onnx_op tn_string_ops[] = {
    {"Equal", 19, {2, 2}, lower_equal, .takes = TN_TAKES_CODED, .on_host = "for strings"},
    {"MurmurHash3", 1, {1, 1}, lower_murmur_hash, .domain = TN_MICROSOFT, ON_TEXT},
    {"RegexFullMatch", 20, {1, 1}, lower_regex_full_match, ON_TEXT},
    {"StringConcat", 20, {2, 2}, lower_string_concat, ON_TEXT},
    {"StringNormalizer", 10, {1, 1}, lower_string_normalizer, ON_TEXT},
    {"StringSplit", 20, {1, 1}, tn_lower_string_split, ON_TEXT},
    {"TfIdfVectorizer", 9, {1, 1}, tn_lower_tfidf_vectorizer, ON_TEXT},
    {"Tokenizer", 1, {1, 1}, tn_lower_tokenizer, .domain = TN_MICROSOFT, ON_TEXT},
    {0},
};
