/* From a pattern to its program, by recursive descent. Each part of the pattern becomes a run of steps at the
 * program's end, which a repetition or an alternative takes off again and writes back with forks around it.
 */
#include <string.h>

#include "base/regex.h"

enum { MOST_REPEATS = 1000, MOST_DEPTH = 100, MOST_WRITTEN_STEPS = 1 << 18, NO_LIMIT = -1 };

/* In the order of FLAG_LETTERS. Greed changes neither whether a text matches nor its longest match. */
enum { IGNORES_CASE = 1, MANY_LINES = 2, DOT_TAKES_NEWLINE = 4 };
#define FLAG_LETTERS "imsU"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

typedef struct parser {
    tn_arena *arena;
    tn_regex *regex;
    const char *pattern, *at, *end;
    unsigned flags;
    int depth, written_steps;
} parser;

static _Noreturn void refuse(const parser *p, tenon_status status, const char *cause)
{
    tn_raise(p->arena, status, "the pattern \"%.100s\", at byte %td, %s", p->pattern, p->at - p->pattern,
             cause);
}

static _Noreturn void malformed(const parser *p, const char *fault)
{
    tn_raise(p->arena, TENON_INVALID_MODEL,
             "the pattern \"%.100s\", at byte %td, has %s; follow RE2's syntax", p->pattern,
             p->at - p->pattern, fault);
}

static bool take(parser *p, const char *text)
{
    size_t length = strlen(text);
    bool found = strncmp(p->at, text, length) == 0;
    p->at += found ? length : 0;
    return found;
}

/* The place of `letter` among `letters`, or -1. */
static int place_among(const char *letters, char letter)
{
    const char *found = letter ? strchr(letters, letter) : NULL;
    return found ? (int)(found - letters) : -1;
}

/* ---- Writing steps ---- */

static void write_step(parser *p, tn_regex_step step)
{
    if (++p->written_steps > MOST_WRITTEN_STEPS)
        refuse(p, TENON_UNSUPPORTED, "grows too large; shorten it, or repeat its parts fewer times");
    TN_PUSH(p->arena, &p->regex->steps, step);
}

typedef struct fragment {
    const tn_regex_step *steps;
    int count;
} fragment;

static fragment take_steps_from(parser *p, int first)
{
    int count = p->regex->steps.count - first;
    p->regex->steps.count = first;
    return (fragment){count ? TN_COPY(p->arena, p->regex->steps.items + first, count) : NULL, count};
}

static void write_fragment(parser *p, fragment part)
{
    for (int i = 0; i < part.count; i++)
        write_step(p, part.steps[i]);
}

/* ---- Characters, and sets of them ---- */

static void add_range(parser *p, uint32_t first, uint32_t last)
{
    TN_PUSH(p->arena, &p->regex->ranges, (tn_character_range){first, last});
}

/* Reads a character of the ranges that were added from `first_range` on. */
static void write_read(parser *p, int first_range, bool negated)
{
    write_step(p, (tn_regex_step){TN_REGEX_READ, 0, first_range, p->regex->ranges.count - first_range,
                                  negated, p->flags & IGNORES_CASE});
}

static void write_literal(parser *p, uint32_t character)
{
    add_range(p, character, character);
    write_read(p, p->regex->ranges.count - 1, false);
}

static uint32_t parse_plain_character(parser *p)
{
    if (p->at == p->end)
        malformed(p, "an unfinished set or escape");
    uint32_t character = tn_read_character(&p->at, p->end);
    if (character == TN_BAD_CHARACTER)
        malformed(p, "bytes that are not UTF-8");
    return character;
}

static int digit_value(char letter, int base)
{
    int value = place_among(DIGITS "abcdefABCDEF", letter);
    value -= value >= 16 ? 6 : 0;
    return value < base ? value : -1;
}

static uint32_t parse_character_code(parser *p, int base, int least_digits, int most_digits)
{
    uint32_t code = 0;
    int count = 0;
    for (; count < most_digits && digit_value(*p->at, base) >= 0 && code <= TN_LAST_CHARACTER; count++)
        code = code * (uint32_t)base + (uint32_t)digit_value(*p->at++, base);
    if (count < least_digits || code > TN_LAST_CHARACTER)
        malformed(p, "a back reference or a bad character code");
    return code;
}

static uint32_t parse_character(parser *p)
{
    if (!take(p, "\\"))
        return parse_plain_character(p);
    if (take(p, "x{")) {
        uint32_t code = parse_character_code(p, 16, 1, INT32_MAX);
        if (!take(p, "}"))
            malformed(p, "a bad character code");
        return code;
    }
    if (take(p, "x"))
        return parse_character_code(p, 16, 2, 2);
    if (digit_value(*p->at, 10) >= 0)
        return parse_character_code(p, 8, *p->at == '0' ? 1 : 2, 3);
    if (place_among("pPC", *p->at) >= 0)
        refuse(p, TENON_UNSUPPORTED,
               "uses \\p, \\P or \\C, which Tenon lacks; list the characters in a [set]");
    uint32_t character = parse_plain_character(p);
    int control = place_among("aftnrv", (char)character);
    if (character >= 0x80 || (control < 0 && place_among(LETTERS, (char)character) >= 0))
        malformed(p, "an unknown escape");
    return control < 0 ? character : (uint32_t) "\a\f\t\n\r\v"[control];
}

/* Each range is a pair of characters. They are in order, and the first may start at zero. */
static const struct named_set {
    const char *name, *negated_name, *ranges;
} named_sets[] = {
#define POSIX_NAMES(name) "[:" name ":]", "[:^" name ":]"
    {"\\d", "\\D", "09"},
    {"\\s", "\\S", "\t\n\f\r  "},
    {"\\w", "\\W", "09AZ__az"},
    {POSIX_NAMES("alnum"), "09AZaz"},
    {POSIX_NAMES("alpha"), "AZaz"},
    {POSIX_NAMES("ascii"), "\0\x7f"},
    {POSIX_NAMES("blank"), "\t\t  "},
    {POSIX_NAMES("cntrl"), "\0\x1f\x7f\x7f"},
    {POSIX_NAMES("digit"), "09"},
    {POSIX_NAMES("graph"), "!~"},
    {POSIX_NAMES("lower"), "az"},
    {POSIX_NAMES("print"), " ~"},
    {POSIX_NAMES("punct"), "!/:@[`{~"},
    {POSIX_NAMES("space"), "\t\r  "},
    {POSIX_NAMES("upper"), "AZ"},
    {POSIX_NAMES("word"), "09AZ__az"},
    {POSIX_NAMES("xdigit"), "09AFaf"},
#undef POSIX_NAMES
};

static void add_named_ranges(parser *p, const char *pairs, bool negated)
{
    /* Case is dropped before negating, so what is not lower case is then no letter at all. */
    if ((p->flags & IGNORES_CASE) && (strcmp(pairs, "az") == 0 || strcmp(pairs, "AZ") == 0))
        pairs = "AZaz";
    uint32_t gap_start = 0;
    do {
        uint32_t first = (uint8_t)*pairs++, last = (uint8_t)*pairs++;
        if (!negated)
            add_range(p, first, last);
        else if (gap_start < first)
            add_range(p, gap_start, first - 1);
        gap_start = last + 1;
    } while (*pairs);
    if (negated)
        add_range(p, gap_start, TN_LAST_CHARACTER);
}

static bool parse_named_set(parser *p)
{
    for (size_t i = 0; i < sizeof named_sets / sizeof *named_sets; i++) {
        bool negated = take(p, named_sets[i].negated_name);
        if (negated || take(p, named_sets[i].name)) {
            add_named_ranges(p, named_sets[i].ranges, negated);
            return true;
        }
    }
    if (take(p, "[:")) {
        if (strncmp(p->at + strspn(p->at, LETTERS "^"), ":]", 2) == 0)
            malformed(p, "an unknown name of a set");
        p->at -= 2;
    }
    return false;
}

/* After the opening bracket. A closing one that comes first stands for itself. */
static void parse_set(parser *p)
{
    int first_range = p->regex->ranges.count;
    bool negated = take(p, "^");
    do {
        if (parse_named_set(p))
            continue;
        uint32_t first = parse_character(p);
        bool is_range = strncmp(p->at, "-]", 2) != 0 && take(p, "-");
        uint32_t last = is_range ? parse_character(p) : first;
        if (last < first)
            malformed(p, "a range that runs backwards");
        add_range(p, first, last);
    } while (!take(p, "]"));
    write_read(p, first_range, negated);
}

/* ---- Repetition ---- */

/* Gives -1 unless a number with no leading zero comes next. */
static int parse_count(parser *p)
{
    size_t length = strspn(p->at, DIGITS);
    if (length == 0 || length > 9 || (length > 1 && *p->at == '0'))
        return -1;
    int count = 0;
    while (length--)
        count = 10 * count + (*p->at++ - '0');
    return count;
}

/* A brace that starts no {n}, {n,} or {n,m} is left, to stand for itself. */
static bool parse_bounds(parser *p, int *least, int *most)
{
    const char *start = p->at;
    if (place_among("*+?", *start) >= 0) {
        *least = *start == '+';
        *most = *p->at++ == '?' ? 1 : NO_LIMIT;
        return true;
    }
    if (!take(p, "{"))
        return false;
    *least = parse_count(p);
    *most = take(p, ",") ? parse_count(p) : *least;
    if (*least < 0 || !take(p, "}")) {
        p->at = start;
        return false;
    }
    if (*least > MOST_REPEATS || *most > MOST_REPEATS || (*most != NO_LIMIT && *most < *least))
        malformed(p, "counts that are out of order or above 1000");
    return true;
}

static void repeat_steps_from(parser *p, int first, int least, int most)
{
    fragment part = take_steps_from(p, first);
    if (most == NO_LIMIT && least == 0) {
        write_step(p, (tn_regex_step){TN_REGEX_FORK, part.count + 2});
        least = 1;
    }
    for (int i = 0; i < least; i++)
        write_fragment(p, part);
    if (most == NO_LIMIT)
        write_step(p, (tn_regex_step){TN_REGEX_FORK, -part.count});
    for (int left = most - least; left > 0; left--) {
        write_step(p, (tn_regex_step){TN_REGEX_FORK, left * (part.count + 1)});
        write_fragment(p, part);
    }
}

/* ---- Groups, sequences and alternatives ---- */

static void parse_alternatives(parser *p);

/* Reads the "i-s" of "(?i-s)" or of "(?i-s:". */
static void parse_flags(parser *p)
{
    for (bool clears = false;; p->at++) {
        int place = place_among(FLAG_LETTERS, *p->at);
        if (place >= 0)
            p->flags = clears ? p->flags & ~(1u << place) : p->flags | 1u << place;
        else if (*p->at == '-' && !clears && place_among(FLAG_LETTERS, p->at[1]) >= 0)
            clears = true;
        else
            return;
    }
}

/* After the opening parenthesis. Gives false if it only sets flags, for the rest of the group around it. */
static bool parse_group(parser *p)
{
    unsigned outer_flags = p->flags;
    if (take(p, "?P<") || take(p, "?<")) {
        size_t length = strspn(p->at, LETTERS DIGITS "_");
        p->at += length;
        if (!length || !take(p, ">"))
            malformed(p, "a look-behind or a bad name of a group");
    } else if (take(p, "?")) {
        parse_flags(p);
        if (take(p, ")"))
            return false;
        if (!take(p, ":"))
            malformed(p, "a look-ahead or an unknown flag");
    }
    if (++p->depth > MOST_DEPTH)
        refuse(p, TENON_UNSUPPORTED, "nests more than 100 groups; use fewer");
    parse_alternatives(p);
    if (!take(p, ")"))
        malformed(p, "a group that is not closed");
    p->depth--;
    p->flags = outer_flags;
    return true;
}

static bool parse_anchor(parser *p)
{
    bool many_lines = p->flags & MANY_LINES;
    const struct {
        const char *text;
        tn_regex_action action;
    } anchors[] = {
        {"^", many_lines ? TN_REGEX_LINE_START : TN_REGEX_TEXT_START},
        {"$", many_lines ? TN_REGEX_LINE_END : TN_REGEX_TEXT_END},
        {"\\A", TN_REGEX_TEXT_START},
        {"\\z", TN_REGEX_TEXT_END},
        {"\\b", TN_REGEX_WORD_EDGE},
        {"\\B", TN_REGEX_NO_WORD_EDGE},
    };
    for (size_t i = 0; i < sizeof anchors / sizeof *anchors; i++) {
        if (take(p, anchors[i].text)) {
            write_step(p, (tn_regex_step){anchors[i].action});
            return true;
        }
    }
    return false;
}

/* Gives the first step of what a repetition after it would repeat; or `previous`, if it is nothing. */
static int parse_atom(parser *p, int previous)
{
    int first = p->regex->steps.count, first_range = p->regex->ranges.count;
    if (take(p, "("))
        return parse_group(p) ? first : previous;
    if (take(p, "\\Q")) {
        while (*p->at && !take(p, "\\E"))
            write_literal(p, parse_plain_character(p));
        return p->regex->steps.count > first ? p->regex->steps.count - 1 : previous;
    }
    if (take(p, "[")) {
        parse_set(p);
    } else if (take(p, ".")) {
        if (!(p->flags & DOT_TAKES_NEWLINE))
            add_range(p, '\n', '\n');
        write_read(p, first_range, true);
    } else if (parse_named_set(p)) {
        write_read(p, first_range, false);
    } else if (!parse_anchor(p)) {
        write_literal(p, parse_character(p));
    }
    return first;
}

static void parse_sequence(parser *p)
{
    int atom = -1, least, most;
    while (*p->at && *p->at != '|' && *p->at != ')') {
        if (!parse_bounds(p, &least, &most)) {
            atom = parse_atom(p, atom);
            continue;
        }
        if (atom < 0)
            malformed(p, "a repetition of nothing, or of another repetition");
        take(p, "?");
        repeat_steps_from(p, atom, least, most);
        atom = -1;
    }
}

static void parse_alternatives(parser *p)
{
    TN_LIST(int) exits = {0};
    for (;;) {
        int first = p->regex->steps.count;
        parse_sequence(p);
        if (!take(p, "|"))
            break;
        fragment choice = take_steps_from(p, first);
        write_step(p, (tn_regex_step){TN_REGEX_FORK, choice.count + 2});
        write_fragment(p, choice);
        TN_PUSH(p->arena, &exits, p->regex->steps.count);
        write_step(p, (tn_regex_step){TN_REGEX_JUMP});
    }
    for (int i = 0; i < exits.count; i++)
        p->regex->steps.items[exits.items[i]].distance = p->regex->steps.count - exits.items[i];
}

const tn_regex *tn_compile_regex(tn_arena *arena, const char *pattern)
{
    parser p = {arena, TN_NEW(arena, tn_regex, 1), pattern, pattern, pattern + strlen(pattern)};
    parse_alternatives(&p);
    if (*p.at)
        malformed(&p, "a parenthesis that closes nothing");
    write_step(&p, (tn_regex_step){TN_REGEX_ACCEPT});
    return p.regex;
}
