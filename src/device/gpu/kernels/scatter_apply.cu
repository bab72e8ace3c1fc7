/* Applies sorted updates. The lines before this file give `element`, combine(), THREADS and WINDOW.
 *
 * A thread takes one column of a window of entries, and all the rows that begin in it. The last of those may
 * go on far beyond. Only the combining has to be done in order, so many loads are in flight at once. */
#include "scatter.cuh"

/* As `applying` in scatter.c. */
struct parameters {
    const entry *sorted;
    const element *updates;
    element *result;
    i64 count, columns;
};

constexpr count_t NO_ROW = ~(count_t)0;

DEVICE entry entry_at(const parameters &p, count_t i)
{
    return i < (count_t)p.count ? p.sorted[i] : entry{NO_ROW};
}

/* Combines the updates of `row` from the entry `first` on. */
DEVICE element finish_row(const parameters &p, count_t row, count_t first, count_t column, element value)
{
    constexpr int STRETCH = 2 * WINDOW;
    for (bool goes_on = entry_at(p, first).row == row; goes_on; first += STRETCH) {
        element updates[STRETCH];
        int found = 0;
#pragma unroll
        for (int i = 0; i < STRETCH; i++) {
            entry next = entry_at(p, first + i);
            updates[i] =
                next.row == row ? read_only(p.updates + (next.update * (count_t)p.columns + column)) : 0;
            found += next.row == row;
        }
#pragma unroll
        for (int i = 0; i < STRETCH; i++)
            value = i < found ? combine(value, updates[i]) : value;
        goes_on = found == STRETCH;
    }
    return value;
}

DEVICE void apply_window(const parameters &p, count_t first, count_t column)
{
    const count_t columns = p.columns, earlier_row = first > 0 ? p.sorted[first - 1].row : NO_ROW;
    count_t rows[WINDOW];
    element bases[WINDOW], updates[WINDOW];
#pragma unroll
    for (int i = 0; i < WINDOW; i++) {
        entry next = entry_at(p, first + i);
        rows[i] = next.row == earlier_row ? NO_ROW : next.row;
        bool begins = rows[i] != NO_ROW && (i == 0 || rows[i] != rows[i - 1]);
        updates[i] = rows[i] != NO_ROW ? read_only(p.updates + (next.update * columns + column)) : 0;
        bases[i] = begins ? p.result[rows[i] * columns + column] : 0;
    }
    element value = 0;
#pragma unroll
    for (int i = 0; i < WINDOW; i++) {
        value = combine(i > 0 && rows[i] == rows[i - 1] ? value : bases[i], updates[i]);
        if (i + 1 == WINDOW && rows[i] != NO_ROW)
            value = finish_row(p, rows[i], first + WINDOW, column, value);
        if (rows[i] != NO_ROW && (i + 1 == WINDOW || rows[i + 1] != rows[i]))
            write_global(p.result + (rows[i] * columns + column), value);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const parameters *block)
{
    const parameters p = take_arguments(block);
    const count_t columns = p.columns, tasks = (p.count + WINDOW - 1) / WINDOW * columns;
    for (count_t task = first_point(); task < tasks; task += point_step())
        apply_window(p, task / columns * WINDOW, task % columns);
}
