/* Regular expressions in RE2's syntax, over UTF-8, without \p, \P and \C.
 *
 * A pattern becomes the program of a nondeterministic automaton, all of whose threads advance together. A
 * match therefore takes time in proportion to the text times the program, and memory for the program alone.
 */
#ifndef TN_BASE_REGEX_H
#define TN_BASE_REGEX_H

#include "base/arena.h"
#include "base/utf8.h"

typedef struct tn_character_range {
    uint32_t first, last;
} tn_character_range;

typedef enum tn_regex_action {
    TN_REGEX_READ, /* a character of the set */
    TN_REGEX_JUMP,
    TN_REGEX_FORK, /* both jumps and goes on */
    TN_REGEX_ACCEPT,

    /* These go on only at such a place. */
    TN_REGEX_TEXT_START,
    TN_REGEX_TEXT_END,
    TN_REGEX_LINE_START,
    TN_REGEX_LINE_END,
    TN_REGEX_WORD_EDGE,
    TN_REGEX_NO_WORD_EDGE
} tn_regex_action;

typedef struct tn_regex_step {
    tn_regex_action action;
    int distance; /* of a jump or a fork, from this step, so that a run of steps can be copied */
    int first_range, range_count;
    bool negated, ignores_case;
} tn_regex_step;

typedef struct tn_regex {
    TN_LIST(tn_regex_step) steps;
    TN_LIST(tn_character_range) ranges;
} tn_regex;

/* Raises TENON_INVALID_MODEL for bad syntax, and TENON_UNSUPPORTED for what is lacking or too large. Any
 * number of threads may share the result. */
const tn_regex *tn_compile_regex(tn_arena *arena, const char *pattern);

/* The working memory of one thread. */
typedef struct tn_matcher tn_matcher;
tn_matcher *tn_matcher_create(tn_arena *arena, const tn_regex *regex);

bool tn_matches_whole(tn_matcher *matcher, tn_span text);

/* Finds the longest of the leftmost matches that start at `from` or later. Anchors see all of `text`. */
bool tn_find_match(tn_matcher *matcher, tn_span text, const char *from, tn_span *out_match);

#endif
