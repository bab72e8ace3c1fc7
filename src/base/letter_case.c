#include "base/letter_case.h"

#include <locale.h>
#include <pthread.h>
#include <wctype.h>

/* It is kept until the program ends. */
static locale_t unicode_locale;

static void open_unicode_locale(void)
{
    unicode_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!unicode_locale)
        unicode_locale = newlocale(LC_CTYPE_MASK, "en_US.UTF-8", (locale_t)0);
}

uint32_t tn_character_in_case(tn_arena *arena, uint32_t character, tn_case wanted)
{
    if (character < 0x80) {
        uint32_t other_a = wanted == TN_UPPER_CASE ? 'a' : 'A';
        return character - other_a < 26 ? character ^ ('a' ^ 'A') : character;
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_unicode_locale);
    if (!unicode_locale)
        tn_raise(arena, TENON_UNSUPPORTED,
                 "the case of letters beyond ASCII is unknown on this system; install the locale C.UTF-8");
    return wanted == TN_UPPER_CASE ? towupper_l(character, unicode_locale)
                                   : towlower_l(character, unicode_locale);
}

const char *tn_string_in_case(tn_arena *arena, const char *string, tn_case wanted)
{
    tn_span rest = tn_whole_span(string);
    /* ASCII stays one byte long, and anything else grows from at least two bytes to at most four. */
    char *changed = TN_NEW(arena, char, 2 * (rest.end - rest.start) + 1), *next = changed;
    while (rest.start < rest.end) {
        uint32_t character = tn_read_character(&rest.start, rest.end);
        if (character == TN_BAD_CHARACTER)
            *next++ = rest.start[-1];
        else
            next = tn_write_character(next, tn_character_in_case(arena, character, wanted));
    }
    return changed;
}
