/* A scatter sorts its updates by row, keeping the order of those in one row, and then one thread applies all
 * the updates of an element. */

struct alignas(2 * sizeof(count_t)) entry {
    count_t row, update;
};
