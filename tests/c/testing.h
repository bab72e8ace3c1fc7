/* cmocka, with the headers that it expects before it. */
#ifndef TN_TESTS_TESTING_H
#define TN_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#endif
