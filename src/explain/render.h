/* A report's written forms. They read only the public structs. */
#ifndef TN_EXPLAIN_RENDER_H
#define TN_EXPLAIN_RENDER_H

#include "base/text.h"
#include "tenon/explain.h"

/* Safe inside an HTML script element too. */
void tn_print_report_json(tn_text *text, const tenon_report *report);

#endif
