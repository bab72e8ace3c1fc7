/* Upper and lower case. Nothing here depends on the program's locale. */
#ifndef TN_BASE_LETTER_CASE_H
#define TN_BASE_LETTER_CASE_H

#include "base/arena.h"
#include "base/utf8.h"

typedef enum tn_case { TN_LOWER_CASE, TN_UPPER_CASE } tn_case;

/* Unicode's one-to-one case mapping, of a character and of a string. Beyond ASCII it comes from the C
 * library's locale C.UTF-8, and these raise if that is missing. */
uint32_t tn_character_in_case(tn_arena *arena, uint32_t character, tn_case wanted);
const char *tn_string_in_case(tn_arena *arena, const char *string, tn_case wanted);

#endif
