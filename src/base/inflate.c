/* A stream is a run of blocks. Each is stored as it is, or as symbols in a prefix code: a byte, the block's
 * end, or a length, which a distance in a second code follows, and which repeats earlier output. */
#include "base/inflate.h"

#include <string.h>

enum { STORED_BLOCK, FIXED_BLOCK, DYNAMIC_BLOCK };
enum { END_OF_BLOCK = 256, LAST_LENGTH = 285, MOST_SYMBOLS = 288, DISTANCES = 30, MOST_DISTANCES = 32 };
enum { LONGEST_CODE = 15, QUICK_BITS = 10, NO_SYMBOL = MOST_SYMBOLS };

typedef struct stream {
    const uint8_t *next, *end;
    uint64_t bits; /* read ahead, the next one lowest */
    int bit_count; /* negative once more have been taken than there were */
    uint8_t *output;
    size_t done, size;
} stream;

static void read_ahead(stream *s)
{
    for (; s->bit_count <= 56 && s->next < s->end; s->bit_count += 8)
        s->bits |= (uint64_t)*s->next++ << s->bit_count;
}

static unsigned take(stream *s, int count)
{
    read_ahead(s);
    unsigned value = (unsigned)s->bits & ((1u << count) - 1);
    s->bits >>= count;
    s->bit_count -= count;
    return value;
}

/* ---- Prefix codes ---- */

/* Codes are given out in order of length and then of symbol, so their lengths define them. */
typedef struct prefix_code {
    uint16_t count_of_length[LONGEST_CODE + 1];
    uint16_t in_order[MOST_SYMBOLS];
    struct {
        uint16_t symbol, length; /* 0 if the code is longer */
    } quick[1 << QUICK_BITS];    /* by the stream's next bits */
} prefix_code;

static unsigned reversed(unsigned bits, int count)
{
    unsigned result = 0;
    for (; count > 0; count--, bits >>= 1)
        result = result << 1 | (bits & 1);
    return result;
}

/* Returns false if there are too many short codes to tell apart. */
static bool make_code(prefix_code *code, const uint8_t *lengths, int count)
{
    memset(code, 0, sizeof *code);
    unsigned next = 0, placed = 0;
    for (int length = 1; length <= LONGEST_CODE; length++, next *= 2) {
        for (int symbol = 0; symbol < count; symbol++) {
            if (lengths[symbol] != length)
                continue;
            if (next >> length)
                return false;
            code->count_of_length[length]++;
            code->in_order[placed++] = (uint16_t)symbol;
            for (unsigned at = reversed(next++, length); length <= QUICK_BITS && at >> QUICK_BITS == 0;
                 at += 1u << length) {
                code->quick[at].symbol = (uint16_t)symbol;
                code->quick[at].length = (uint16_t)length;
            }
        }
    }
    return true;
}

static unsigned take_symbol(stream *s, const prefix_code *code)
{
    read_ahead(s);
    size_t at = s->bits % (1 << QUICK_BITS);
    if (code->quick[at].length) {
        take(s, code->quick[at].length);
        return code->quick[at].symbol;
    }
    /* `rank` is the place of the bits so far among the codes of their length, and the longer ones after. */
    unsigned rank = 0, shorter = 0;
    for (int length = 1; length <= LONGEST_CODE; length++) {
        rank = rank * 2 + take(s, 1);
        if (rank < code->count_of_length[length])
            return code->in_order[shorter + rank];
        rank -= code->count_of_length[length];
        shorter += code->count_of_length[length];
    }
    return NO_SYMBOL;
}

/* ---- Blocks ---- */

/* Lengths and distances are small floats: a symbol holds the exponent and `kept` bits, and the stream the
 * rest. */
static size_t take_amount(stream *s, unsigned symbol, int kept)
{
    unsigned one = 1u << kept;
    if (symbol < 2 * one)
        return symbol;
    int rest = (int)(symbol >> kept) - 1;
    return ((size_t)(one + symbol % one) << rest) + take(s, rest);
}

static bool repeat_output(stream *s, unsigned symbol, const prefix_code *distances)
{
    size_t length = symbol == LAST_LENGTH ? 258 : 3 + take_amount(s, symbol - END_OF_BLOCK - 1, 2);
    symbol = take_symbol(s, distances);
    if (symbol >= DISTANCES)
        return false;
    size_t distance = 1 + take_amount(s, symbol, 1);
    if (distance > s->done || length > s->size - s->done)
        return false;
    /* The two stretches may overlap, which repeats a pattern. */
    uint8_t *to = s->output + s->done;
    const uint8_t *from = to - distance;
    for (size_t i = 0; i < length; i++)
        to[i] = from[i];
    s->done += length;
    return true;
}

/* `lengths` are those of the symbols' codes, and then those of the distances'. */
static bool unpack_symbols(stream *s, const uint8_t *lengths, int symbol_count, int distance_count)
{
    prefix_code symbols, distances;
    if (!make_code(&symbols, lengths, symbol_count) ||
        !make_code(&distances, lengths + symbol_count, distance_count))
        return false;
    while (s->bit_count >= 0) {
        unsigned symbol = take_symbol(s, &symbols);
        if (symbol == END_OF_BLOCK)
            return true;
        if (symbol < END_OF_BLOCK && s->done < s->size)
            s->output[s->done++] = (uint8_t)symbol;
        else if (symbol < END_OF_BLOCK || symbol > LAST_LENGTH || !repeat_output(s, symbol, &distances))
            return false;
    }
    return false;
}

static bool unpack_stored_block(stream *s)
{
    take(s, s->bit_count % 8);
    size_t size = take(s, 16);
    if ((size ^ take(s, 16)) != 0xffff || s->bit_count < 0)
        return false;
    s->next -= s->bit_count / 8;
    s->bits = 0;
    s->bit_count = 0;
    if (size > (size_t)(s->end - s->next) || size > s->size - s->done)
        return false;
    memcpy(s->output + s->done, s->next, size);
    s->next += size;
    s->done += size;
    return true;
}

static bool unpack_fixed_block(stream *s)
{
    uint8_t lengths[MOST_SYMBOLS + MOST_DISTANCES];
    for (int i = 0; i < MOST_SYMBOLS + MOST_DISTANCES; i++)
        lengths[i] = i >= MOST_SYMBOLS ? 5 : i < 144 || i >= 280 ? 8 : i < END_OF_BLOCK ? 9 : 7;
    return unpack_symbols(s, lengths, MOST_SYMBOLS, MOST_DISTANCES);
}

/* The block starts with the lengths of its codes, in a third code that also has runs. */
static bool unpack_dynamic_block(stream *s)
{
    enum { REPEAT_LAST = 16, FEW_ZEROS, MANY_ZEROS, LENGTH_SYMBOLS };
    static const uint8_t order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    uint8_t lengths[MOST_SYMBOLS + MOST_DISTANCES] = {0};
    unsigned symbol_count = 257 + take(s, 5), distance_count = 1 + take(s, 5), given = 4 + take(s, 4);
    for (unsigned i = 0; i < given; i++)
        lengths[order[i]] = (uint8_t)take(s, 3);
    prefix_code code;
    if (!make_code(&code, lengths, LENGTH_SYMBOLS))
        return false;
    for (unsigned done = 0, run; done < symbol_count + distance_count; done += run) {
        unsigned symbol = take_symbol(s, &code);
        run = symbol == REPEAT_LAST  ? 3 + take(s, 2)
              : symbol == FEW_ZEROS  ? 3 + take(s, 3)
              : symbol == MANY_ZEROS ? 11 + take(s, 7)
                                     : 1;
        if (symbol == NO_SYMBOL || (symbol == REPEAT_LAST && !done) ||
            done + run > symbol_count + distance_count)
            return false;
        memset(lengths + done,
               symbol < REPEAT_LAST    ? (int)symbol
               : symbol == REPEAT_LAST ? lengths[done - 1]
                                       : 0,
               run);
    }
    return unpack_symbols(s, lengths, (int)symbol_count, (int)distance_count);
}

bool tn_inflate(const uint8_t *packed, size_t packed_size, uint8_t *to, size_t size)
{
    stream s = {packed, packed + packed_size, .output = to, .size = size};
    for (bool is_last = false; !is_last;) {
        is_last = take(&s, 1);
        unsigned kind = take(&s, 2);
        bool unpacked =
            s.bit_count >= 0 && (kind == STORED_BLOCK  ? unpack_stored_block(&s)
                                 : kind == FIXED_BLOCK ? unpack_fixed_block(&s)
                                                       : kind == DYNAMIC_BLOCK && unpack_dynamic_block(&s));
        if (!unpacked)
            return false;
    }
    return s.bit_count >= 0 && s.done == size;
}

/* ---- The checksum ---- */

uint32_t tn_crc32(const uint8_t *bytes, size_t size)
{
    /* effect[n][b] is what the byte b does to the sum when n more follow it. Eight at once do not wait for
     * each other. */
    enum { AT_ONCE = 8 };
    uint32_t effect[AT_ONCE][256], sum = UINT32_MAX;
    int rows = size < sizeof effect ? 1 : AT_ONCE;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t bits = byte;
        for (int shifts = 1; shifts <= 8 * rows; shifts++) {
            bits = bits >> 1 ^ (bits & 1 ? 0xedb88320 : 0);
            effect[(shifts - 1) / 8][byte] = bits;
        }
    }
    for (; rows == AT_ONCE && size >= AT_ONCE; size -= AT_ONCE, bytes += AT_ONCE) {
        uint64_t word;
        memcpy(&word, bytes, sizeof word);
        word ^= sum;
        sum = 0;
        for (int i = 0; i < AT_ONCE; i++)
            sum ^= effect[AT_ONCE - 1 - i][word >> 8 * i & 0xff];
    }
    for (size_t i = 0; i < size; i++)
        sum = sum >> 8 ^ effect[0][(sum ^ bytes[i]) & 0xff];
    return ~sum;
}
