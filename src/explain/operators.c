/* The lowering table as the public list of operators: one entry for all the rows of each. */
#include <pthread.h>
#include <stdlib.h>

#include "onnx/lowering.h"
#include "tenon/explain.h"

/* Static, so that listing cannot fail. A test sees to it that every row has its entry. */
#define MOST_OPERATORS 512

static tenon_operator operators[MOST_OPERATORS];
static size_t operator_count;

static int compare_operators(const void *left, const void *right)
{
    const tenon_operator *one = left, *other = right;
    int order = strcmp(one->domain, other->domain);
    return order ? order : strcmp(one->name, other->name);
}

/* An operator belongs to the family of its newest row. */
static void add_row(const tn_onnx_family *family, const tn_onnx_op *row, int *newest)
{
    tenon_operator added = {row->domain ? row->domain : "", row->name, family->name, row->since};
    size_t place = 0;
    while (place < operator_count && compare_operators(&operators[place], &added) != 0)
        place++;
    if (place == MOST_OPERATORS)
        return;
    tenon_operator *entry = &operators[place];
    if (place == operator_count)
        operators[operator_count++] = added;
    if (row->since > newest[place]) {
        newest[place] = row->since;
        entry->family = family->name;
    }
    entry->first_opset = row->since < entry->first_opset ? row->since : entry->first_opset;
    entry->on_host = row->on_host ? row->on_host : entry->on_host;
}

static void list_operators(void)
{
    int newest[MOST_OPERATORS] = {0};
    operator_count = 0; /* a child starts again if a fork cut this short */
    for (const tn_onnx_family *family = tn_onnx_families; family->name; family++) {
        for (const tn_onnx_op *row = family->rows; row->name; row++)
            add_row(family, row, newest);
    }
    qsort(operators, operator_count, sizeof *operators, compare_operators);
}

const tenon_operator *tenon_operator_at(size_t index)
{
    static pthread_once_t listed = PTHREAD_ONCE_INIT;
    pthread_once(&listed, list_operators);
    return index < operator_count ? &operators[index] : NULL;
}
