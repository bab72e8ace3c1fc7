/* Runs a pattern's program over a text, one character at a time.
 *
 * A thread is a step that waits for a character, and where its match began. Threads are listed by that place,
 * so when two reach one step, keeping only the first keeps the leftmost match. */
#include "base/letter_case.h"
#include "base/regex.h"

typedef struct thread {
    int step;
    const char *start;
} thread;

struct tn_matcher {
    tn_arena *arena;
    const tn_regex *regex;
    thread *threads, *spare_threads;
    int thread_count;
    int *pending;
    uint64_t *reached_in, round; /* a round is one place in one text */
    tn_span text, match;
};

tn_matcher *tn_matcher_create(tn_arena *arena, const tn_regex *regex)
{
    tn_matcher *m = TN_NEW(arena, tn_matcher, 1);
    *m = (tn_matcher){arena, regex};
    m->threads = TN_NEW(arena, thread, regex->steps.count);
    m->spare_threads = TN_NEW(arena, thread, regex->steps.count);
    m->pending = TN_NEW(arena, int, regex->steps.count + 1);
    m->reached_in = TN_NEW(arena, uint64_t, regex->steps.count);
    return m;
}

static bool is_listed(const tn_matcher *m, const tn_regex_step *step, uint32_t character)
{
    for (int i = 0; i < step->range_count; i++) {
        tn_character_range range = m->regex->ranges.items[step->first_range + i];
        if (character >= range.first && character <= range.last)
            return true;
    }
    return false;
}

static bool is_listed_in_another_case(const tn_matcher *m, const tn_regex_step *step, uint32_t character)
{
    /* Unicode's folding keeps the Turkish dotted I and dotless i apart from the ASCII ones. */
    if (character == 0x130 || character == 0x131)
        return false;
    /* Going there and back joins letters that have three forms, such as sigma. */
    uint32_t upper = tn_character_in_case(m->arena, character, TN_UPPER_CASE);
    uint32_t lower = tn_character_in_case(m->arena, upper, TN_LOWER_CASE);
    return is_listed(m, step, upper) || is_listed(m, step, lower) ||
           is_listed(m, step, tn_character_in_case(m->arena, lower, TN_UPPER_CASE));
}

static bool reads(const tn_matcher *m, const tn_regex_step *step, uint32_t character)
{
    if (character == TN_BAD_CHARACTER)
        return false;
    bool listed = is_listed(m, step, character) ||
                  (step->ignores_case && is_listed_in_another_case(m, step, character));
    return listed != step->negated;
}

static bool is_word_byte(char byte)
{
    return (byte >= '0' && byte <= '9') || (byte >= 'A' && byte <= 'Z') || (byte >= 'a' && byte <= 'z') ||
           byte == '_';
}

static bool anchor_holds(tn_regex_action anchor, tn_span text, const char *at)
{
    bool at_start = at == text.start, at_end = at == text.end;
    switch (anchor) {
    case TN_REGEX_TEXT_START: return at_start;
    case TN_REGEX_TEXT_END: return at_end;
    case TN_REGEX_LINE_START: return at_start || at[-1] == '\n';
    case TN_REGEX_LINE_END: return at_end || *at == '\n';
    default: break;
    }
    bool is_edge = (!at_start && is_word_byte(at[-1])) != (!at_end && is_word_byte(*at));
    return is_edge == (anchor == TN_REGEX_WORD_EDGE);
}

/* Follows every path from `from` that reads nothing, and lists the threads in which they end. */
static void spread(tn_matcher *m, thread from, const char *at)
{
    int pending_count = 0;
    m->pending[pending_count++] = from.step;
    while (pending_count) {
        int index = m->pending[--pending_count];
        if (m->reached_in[index] == m->round)
            continue;
        m->reached_in[index] = m->round;
        const tn_regex_step *step = &m->regex->steps.items[index];
        switch (step->action) {
        case TN_REGEX_READ: m->threads[m->thread_count++] = (thread){index, from.start}; break;
        case TN_REGEX_ACCEPT: m->match = (tn_span){from.start, at}; break;
        case TN_REGEX_JUMP: m->pending[pending_count++] = index + step->distance; break;
        case TN_REGEX_FORK:
            m->pending[pending_count++] = index + step->distance;
            m->pending[pending_count++] = index + 1;
            break;
        default:
            if (anchor_holds(step->action, m->text, at))
                m->pending[pending_count++] = index + 1;
        }
    }
}

/* Moves the threads past `character`, which ends at `at`. Those that began after a match are dropped. */
static void advance(tn_matcher *m, uint32_t character, const char *at)
{
    thread *waiting = m->threads;
    int count = m->thread_count;
    m->threads = m->spare_threads;
    m->spare_threads = waiting;
    m->thread_count = 0;
    m->round++;
    for (int i = 0; i < count && !(m->match.start && waiting[i].start > m->match.start); i++) {
        if (reads(m, &m->regex->steps.items[waiting[i].step], character))
            spread(m, (thread){waiting[i].step + 1, waiting[i].start}, at);
    }
}

static bool run(tn_matcher *m, tn_span text, const char *at, bool may_start_later)
{
    m->text = text;
    m->match = (tn_span){0};
    m->thread_count = 0;
    m->round++;
    spread(m, (thread){0, at}, at);
    while (at < text.end && (m->thread_count || (may_start_later && !m->match.start))) {
        uint32_t character = tn_read_character(&at, text.end);
        advance(m, character, at);
        if (may_start_later && !m->match.start)
            spread(m, (thread){0, at}, at);
    }
    return m->match.start != NULL;
}

bool tn_matches_whole(tn_matcher *matcher, tn_span text)
{
    return run(matcher, text, text.start, false) && matcher->match.end == text.end;
}

bool tn_find_match(tn_matcher *matcher, tn_span text, const char *from, tn_span *out_match)
{
    bool found = run(matcher, text, from, true);
    *out_match = matcher->match;
    return found;
}
