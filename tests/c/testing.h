/* cmocka, with the headers that it expects before it. */
#ifndef TN_TESTS_TESTING_H
#define TN_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* Entries for a test whose state is the name of a device. */
#define ON(device, test)                                   \
    {                                                      \
#test " on " device, test, .initial_state = device \
    }
#define ON_BOTH(test) ON("cpu", test), ON("reference", test)

#endif
