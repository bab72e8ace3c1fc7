/* TfIdfVectorizer: counts the n-grams of a pool in each row of words, which are strings or integers.
 *
 * The pool is a trie whose edges all lie in one hash map. Each word of a row is looked up once, and a walk
 * from it ends at the first prefix that no n-gram has. */
#include <inttypes.h>

#include "onnx/ops/classical.h"

typedef struct prefix {
    bool is_counted;
    float weight;
    int64_t column;
} prefix;

typedef struct edge {
    const prefix *from; /* NULL for the empty prefix */
    const void *word;
} edge;

typedef struct ngram_pool {
    tn_map words; /* from a word's bytes to an address that stands for it */
    tn_map edges; /* from an edge to the prefix that it leads to */
    bool of_strings, counts_once;
    int64_t most_skipped;
} ngram_pool;

/* ---- Counting ---- */

static const void *find_word(const ngram_pool *pool, const tenon_tensor *x, int64_t index)
{
    return pool->of_strings ? tn_map_get_name(&pool->words, tn_string_at(x, index))
                            : tn_map_get(&pool->words, (const int64_t *)x->data + index, sizeof(int64_t));
}

/* Counts the n-grams that start at the first of `length` words, and take one in every `stride`. */
static void count_from(const ngram_pool *pool, const void **words, int64_t length, int64_t stride, float *row)
{
    const prefix *found = NULL;
    for (int64_t at = 0; at < length && words[at]; at += stride) {
        found = tn_map_get(&pool->edges, &(edge){found, words[at]}, sizeof(edge));
        if (!found)
            return;
        /* A single word is the same at every stride. */
        if (found->is_counted && (at > 0 || stride == 1))
            row[found->column] = found->weight + (pool->counts_once ? 0 : row[found->column]);
    }
}

static void count_ngrams(const tn_host_call *call)
{
    const ngram_pool *pool = call->settings;
    const tenon_tensor *x = call->operands, *result = call->result;
    int64_t length = x->shape[x->rank - 1], columns = result->shape[result->rank - 1];
    const void **words = TN_NEW(call->arena, const void *, length);
    memset(result->data, 0, tn_tensor_bytes(result));
    for (int64_t row = 0, rows = tn_count_of(result) / columns; row < rows; row++) {
        for (int64_t i = 0; i < length; i++)
            words[i] = find_word(pool, x, row * length + i);
        for (int64_t skipped = 0; skipped <= pool->most_skipped && skipped < length; skipped++) {
            for (int64_t i = 0; i + skipped < length; i++)
                count_from(pool, words + i, length - i, skipped + 1, (float *)result->data + row * columns);
        }
    }
}

/* ---- Reading the pool ---- */

/* The value under a key, which is a new prefix if there was none. */
static prefix *find_or_add(tn_arena *arena, tn_map *map, const void *key, size_t size)
{
    prefix *found = tn_map_get(map, key, size);
    if (!found) {
        found = TN_NEW(arena, prefix, 1);
        tn_map_put(arena, map, key, size, found);
    }
    return found;
}

static prefix *add_ngram(tn_arena *arena, ngram_pool *pool, tn_items words, int64_t first, int length)
{
    prefix *reached = NULL;
    int64_t i = first;
    do {
        const void *bytes =
            pool->of_strings ? (const void *)tn_string_item(words, i) : (const int64_t *)words.data + i;
        edge next = {reached, find_or_add(arena, &pool->words, bytes,
                                          pool->of_strings ? strlen(bytes) : sizeof(int64_t))};
        reached = find_or_add(arena, &pool->edges, &next, sizeof next);
    } while (++i < first + length);
    return reached;
}

static void read_pool(tn_builder *b, const tn_operation *op, ngram_pool *pool, tn_items words,
                      const tn_onnx_attribute *columns, const float *weights)
{
    int64_t shortest =
        tn_checked_range(b, tn_required_int(b, op, "min_gram_length"), 1, INT64_MAX, "min_gram_length");
    int64_t longest = tn_checked_range(b, tn_required_int(b, op, "max_gram_length"), shortest, INT64_MAX,
                                       "max_gram_length");
    const tn_onnx_attribute *starts = tn_required_attribute(b, op, "ngram_counts", TN_ATTRIBUTE_INTS);
    int ngram = 0;
    for (int length = 1; length <= starts->count; length++) {
        int64_t start = starts->ints[length - 1],
                end = length < starts->count ? starts->ints[length] : words.count;
        if (start < 0 || start > end || end > words.count || (end - start) % length)
            tn_fail(b, TENON_INVALID_MODEL,
                    "ngram_counts puts the %d-grams from word %" PRId64 " to word %" PRId64
                    " of a pool of %d; export the model again",
                    length, start, end, words.count);
        for (; start < end; start += length, ngram++) {
            if (ngram == columns->count)
                tn_fail(b, TENON_INVALID_MODEL,
                        "the pool has more n-grams than ngram_indexes has items; export the model again");
            if (length >= shortest && length <= longest)
                *add_ngram(b->arena, pool, words, start, length) =
                    (prefix){true, weights ? weights[ngram] : 1, columns->ints[ngram]};
        }
    }
    if (longest == 1)
        pool->most_skipped = 0;
}

void tn_lower_tfidf_vectorizer(tn_builder *b, const tn_operation *op)
{
    enum { TF, IDF, TFIDF };
    static const char *const modes[] = {"TF", "IDF", "TFIDF", NULL};
    int mode = tn_attribute_choice(b, op, "mode", modes);
    tn_items words = tn_required_items(b, op, "pool_strings", "pool_int64s", NULL);
    ngram_pool *pool = TN_NEW(b->arena, ngram_pool, 1);
    pool->of_strings = words.dtype == TENON_STRING;
    pool->counts_once = mode == IDF;
    pool->most_skipped =
        tn_checked_range(b, tn_required_int(b, op, "max_skip_count"), 0, INT64_MAX, "max_skip_count");

    const tn_onnx_attribute *columns = tn_required_attribute(b, op, "ngram_indexes", TN_ATTRIBUTE_INTS);
    int64_t width = 0;
    for (int i = 0; i < columns->count; i++)
        width = tn_max(width,
                       1 + tn_checked_range(b, columns->ints[i], 0, INT32_MAX, "an item of ngram_indexes"));
    tn_items weights = tn_float_items(b, op, "weights");
    if (weights.count)
        tn_check_count(b, weights.count, columns->count, "weights");
    read_pool(b, op, pool, words, columns, mode != TF && weights.count ? weights.data : NULL);

    tn_value x = pool->of_strings ? tn_string_input(b, op, 0)
                                  : tn_cast(b, tn_typed_input(b, op, 0, TN_ON_INTEGERS), TN_I64);
    tn_shape shape = tn_shape_of(tn_checked_rank(b, x, 1, 2, "the input"));
    shape.dims[x->rank - 1] = tn_size_constant(b->sizes, width);
    tn_set_output(op, 0,
                  tn_host(b, (tn_host_work){"count_ngrams", count_ngrams, pool}, &x, 1, TN_F32, &shape));
}
