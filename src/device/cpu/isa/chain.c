/* The links of a chain, applied to one *chunk* of a rectangle at a time. A chunk is pairs of vectors: along a
 * row where the rows are long, and otherwise a pair from each of several rows. */
#include "device/cpu/chain.h"

#include "device/cpu/isa/routines.h"
#include "device/cpu/isa/vector.h"

#define PAIRS TILE_ROWS
#define PAIR_COLUMNS (2 * LANES)

/* Longer rows are taken one at a time, which memory streams better. */
#define LONGEST_TALL_ROW 1024

#define REVISITED_ELEMENTS 2048

/* Chunks of one shape: `count` side by side, in each of some *bands* of rows. */
typedef struct series {
    int64_t row, column, bands, count;
    int pairs;
    bool is_tall;
    int lanes; /* PAIR_COLUMNS; or at most LANES, and the second vector of each pair then repeats the first */
} series;

typedef vector chunk_vectors[2 * PAIRS];

/* Where the vectors of an operand are. */
typedef struct spacing {
    char *first;
    int64_t to_second, to_next_pair;
} spacing;

/* How an operand gets to or from a place where it is whole vectors. */
typedef enum staging { NOT_STAGED, STAGED_IN, STAGED_OUT, STAGED_REPEATED } staging;

/* A link, as a series runs it. */
typedef struct action {
    spacing operand;
    int64_t to_next_chunk, to_next_band; /* the latter from beyond a band's last chunk */
    int code;
    staging staging;
} action;

/* An operand that repeats along the row gives an action the odd code. */
#define CODE(kind) (2 * (kind))
#define EITHER(kind) CODE(kind) : case CODE(kind) + 1

/* Does `statement` for vector `i`, whose operand is `at`. */
#define FOR_EACH_VECTOR(statement)                               \
    UNROLLED_FOR (int pair = 0; pair < PAIRS; pair++) {          \
        if (pair > 0 && pair >= pairs)                           \
            break;                                               \
        UNROLLED_FOR (int i = 2 * pair; i < 2 * pair + 2; i++) { \
            char *at = s.first + (i & 1 ? s.to_second : 0);      \
            (void)at;                                            \
            statement;                                           \
        }                                                        \
        s.first += s.to_next_pair;                               \
        FORGET_ORIGIN(s.first);                                  \
    }

/* Sets the value `x` to a formula of itself and the operand `y`. */
#define COMBINE(kind, formula)                                                                           \
    case CODE(kind):                                                                                     \
        FOR_EACH_VECTOR(vector x = values[i]; vector y = vector_load(at); values[i] = (vector)(formula)) \
        break;                                                                                           \
    case CODE(kind) + 1:                                                                                 \
        FOR_EACH_VECTOR(vector x = values[i]; vector y = vector_of(load_float(s.first));                 \
                        values[i] = (vector)(formula))                                                   \
        break

TEMPLATE vector second_of(vector x, vector y)
{
    (void)x;
    return y;
}

TEMPLATE vector unless_nan(vector x, vector otherwise)
{
    return vector_select(vector_is_nan(x), x, otherwise);
}

/* Floats from 2^31 on are multiples of 256, until the cast saturates. */
TEMPLATE vector to_byte(vector x)
{
    vector fitting = vector_select(vector_less(vector_abs(x), vector_of(0x1p31f)), x, vector_zero());
    return (vector)(__builtin_convertvector(fitting, vector_integers) | (x >= 0x1p63f));
}

/* Copies `bytes` of each pair's first vector. It calls nothing, so that the values stay in their registers.
 */
TEMPLATE void copy_partial_vectors(spacing to, spacing from, int pairs, int64_t bytes)
{
    for (int pair = 0; pair < pairs; pair++, to.first += to.to_next_pair, from.first += from.to_next_pair) {
        int64_t whole = bytes / FLOAT_BYTES;
        vector_store_first(to.first, vector_load_first(from.first, whole), whole);
        for (int64_t i = whole * FLOAT_BYTES; i < bytes; i++) {
            to.first[i] = from.first[i];
            FORGET_ORIGIN(to.first);
        }
    }
}

/* Fills each pair's first vector with copies of its one element, which is of 8 or 16 bits. */
TEMPLATE void repeat_narrow_elements(spacing to, spacing from, int pairs, int element_size)
{
    for (int pair = 0; pair < pairs; pair++, to.first += to.to_next_pair, from.first += from.to_next_pair) {
        uint8_t pattern[2] = {(uint8_t)from.first[0], (uint8_t)from.first[element_size - 1]};
        uint16_t half;
        memcpy(&half, pattern, sizeof half);
        vector_store(to.first, (vector)((vector_bits){0} + half * 0x10001u));
    }
}

static action action_of(const tn_link *link, const tn_link_place *place, const series *c,
                        chunk_vectors *temporaries)
{
    if (link->source == TN_FROM_TEMPORARY)
        return (action){{(char *)temporaries[link->index], VECTOR_BYTES, 2 * VECTOR_BYTES},
                        .code = CODE((int)link->kind)};
    bool repeats = place->column_bytes == 0;
    int64_t pair_bytes = PAIR_COLUMNS * place->column_bytes;
    action a = {{place->data + c->row * place->row_bytes + c->column * place->column_bytes,
                 c->lanes > LANES ? pair_bytes / 2 : 0, c->is_tall ? place->row_bytes : pair_bytes},
                c->is_tall ? pair_bytes : c->pairs * pair_bytes,
                .code = CODE((int)link->kind) + repeats};
    a.to_next_band = (c->is_tall ? c->pairs : 1) * place->row_bytes - c->count * a.to_next_chunk;
    if (c->lanes < LANES && !repeats)
        a.staging = link->kind >= TN_LINK_STORE ? STAGED_OUT : STAGED_IN;
    else if (repeats && link->source == TN_FROM_ACCESS && link->element_size < FLOAT_BYTES)
        a.staging = STAGED_REPEATED;
    return a;
}

TEMPLATE void run_chunk(const tn_link *links, action *actions, int count, int pairs, int lanes, vector *room)
{
    chunk_vectors values = {{0}};
    const spacing staged = {(char *)room, 0, VECTOR_BYTES};
    for (action *a = actions; a < actions + count; a->operand.first += a->to_next_chunk, a++) {
        spacing s = a->operand;
        if (__builtin_expect(a->staging, NOT_STAGED)) {
            int size = links[a - actions].element_size;
            bool is_one_element = a->staging == STAGED_REPEATED && !s.to_next_pair;
            if (a->staging == STAGED_IN)
                copy_partial_vectors(staged, s, pairs, (int64_t)lanes * size);
            else if (a->staging == STAGED_REPEATED)
                repeat_narrow_elements(staged, s, is_one_element ? 1 : pairs, size);
            s = is_one_element ? (spacing){staged.first} : staged;
        }
        switch (a->code) {
            COMBINE(TN_LINK_LOAD, second_of(x, y));
        case EITHER(TN_LINK_LOAD_F16): FOR_EACH_VECTOR(values[i] = vector_load_f16(at)) break;
        case EITHER(TN_LINK_LOAD_BF16): FOR_EACH_VECTOR(values[i] = vector_load_bf16(at)) break;
        case EITHER(TN_LINK_LOAD_I8): FOR_EACH_VECTOR(values[i] = (vector)vector_load_bytes(TN_I8, at)) break;
        case EITHER(TN_LINK_LOAD_U8):
            FOR_EACH_VECTOR(values[i] = (vector)vector_load_bytes(TN_U8, at)) break;
            COMBINE(TN_LINK_ADD, x + y);
            COMBINE(TN_LINK_ADD_INTEGERS, (vector_bits)x + (vector_bits)y);
            COMBINE(TN_LINK_MUL, x * y);
            COMBINE(TN_LINK_SUB, x - y);
            COMBINE(TN_LINK_SUB_FROM, y - x);
            COMBINE(TN_LINK_DIV, x / y);
            COMBINE(TN_LINK_DIV_INTO, y / x);
            COMBINE(TN_LINK_LESS, x < y);
            COMBINE(TN_LINK_GREATER, y < x);
            COMBINE(TN_LINK_LESS_EQUAL, x <= y);
            COMBINE(TN_LINK_GREATER_EQUAL, y <= x);
            COMBINE(TN_LINK_MIN, unless_nan(x, vector_min(x, y)));
            COMBINE(TN_LINK_MAX, unless_nan(x, vector_max(x, y)));
            COMBINE(TN_LINK_AT_MOST, vector_min(y, x));
            COMBINE(TN_LINK_AT_LEAST, vector_max(y, x));
            COMBINE(TN_LINK_AND, (vector_bits)x & (vector_bits)y);
            COMBINE(TN_LINK_XOR, (vector_bits)x ^ (vector_bits)y);
        case EITHER(TN_LINK_ROUND): FOR_EACH_VECTOR(values[i] = vector_round(values[i])) break;
        case EITHER(TN_LINK_TO_FLOAT):
            FOR_EACH_VECTOR(values[i] = __builtin_convertvector((vector_integers)values[i], vector)) break;
        case EITHER(TN_LINK_TO_BYTE): FOR_EACH_VECTOR(values[i] = to_byte(values[i])) break;
        case EITHER(TN_LINK_FUNCTION): {
            /* All are put away and fetched again, or the compiler would never keep them in registers. */
            UNROLLED_FOR (int i = 0; i < 2 * PAIRS; i++)
                room[i] = values[i];
            links[a - actions].function(room, room, NULL, NULL, (int64_t)pairs * PAIR_COLUMNS);
            UNROLLED_FOR (int i = 0; i < 2 * PAIRS; i++)
                values[i] = room[i];
            break;
        }
        case EITHER(TN_LINK_STORE): FOR_EACH_VECTOR(vector_store(at, values[i])) break;
        case EITHER(TN_LINK_STORE_F16): FOR_EACH_VECTOR(vector_store_as(TN_F16, at, values[i])) break;
        case EITHER(TN_LINK_STORE_BF16): FOR_EACH_VECTOR(vector_store_as(TN_BF16, at, values[i])) break;
        case EITHER(TN_LINK_STORE_BYTE):
            FOR_EACH_VECTOR(vector_store_low_bytes(at, (vector_bits)values[i])) break;
        default: __builtin_unreachable();
        }
        if (__builtin_expect(a->staging == STAGED_OUT, false))
            copy_partial_vectors(a->operand, staged, pairs, (int64_t)lanes * links[a - actions].element_size);
    }
}

static void run_series(const tn_chain *chain, const tn_link_place *places, const series *c)
{
    /* The last is for operands that are not whole vectors where they lie. */
    chunk_vectors temporaries[TN_MAX_CHAIN_TEMPORARIES + 1];
    action actions[TN_MAX_LINKS];
    if (c->lanes < LANES)
        memset(temporaries[TN_MAX_CHAIN_TEMPORARIES], 0, sizeof *temporaries);
    for (int i = 0; i < chain->links.count; i++)
        actions[i] = action_of(&chain->links.items[i], &places[i], c, temporaries);
    for (int64_t band = 0; band < c->bands; band++) {
        for (int i = 0; band > 0 && i < chain->links.count; i++)
            actions[i].operand.first += actions[i].to_next_band;
        for (int64_t left = c->count; left > 0; left--)
            run_chunk(chain->links.items, actions, chain->links.count, c->pairs, c->lanes,
                      temporaries[TN_MAX_CHAIN_TEMPORARIES]);
    }
}

static void run_bands(const tn_chain *chain, const tn_link_place *places, int64_t row, int64_t bands,
                      int height, int64_t columns)
{
    int64_t pairs = columns / PAIR_COLUMNS, rest = pairs % PAIRS, rows = bands * height;
    bool is_tall = pairs < height || (height == PAIRS && columns <= LONGEST_TALL_ROW) ||
                   (2 * height > PAIRS && pairs < 4 * PAIRS);
    if (is_tall && pairs)
        run_series(chain, places, &(series){row, 0, bands, pairs, height, true, PAIR_COLUMNS});
    if (!is_tall && pairs > rest)
        run_series(chain, places, &(series){row, 0, rows, pairs / PAIRS, PAIRS, false, PAIR_COLUMNS});
    if (!is_tall && rest)
        run_series(chain, places,
                   &(series){row, (pairs - rest) * PAIR_COLUMNS, rows, 1, (int)rest, false, PAIR_COLUMNS});
    for (int64_t column = pairs * PAIR_COLUMNS; column < columns; column += LANES)
        run_series(chain, places,
                   &(series){row, column, bands, 1, height, true, (int)tn_min(columns - column, LANES)});
}

void tn_run_chain(const tn_chain *chain, const tn_link_place *places, int64_t rows, int64_t columns)
{
    /* Each series goes down all its bands, so they must be few enough to stay in cache for the next. */
    int64_t bands = rows / PAIRS,
            most = columns % PAIR_COLUMNS ? tn_divide_up(REVISITED_ELEMENTS, PAIRS * columns) : bands;
    for (int64_t band = 0; band < bands; band += most)
        run_bands(chain, places, band * PAIRS, tn_min(bands - band, most), PAIRS, columns);
    if (rows % PAIRS)
        run_bands(chain, places, bands * PAIRS, 1, (int)(rows % PAIRS), columns);
}
