/* AddressSanitizer sees only the ends of malloc's blocks. These show it those of the pieces that Tenon cuts
 * from a larger block or a mapping, and do nothing in any other build. */
#ifndef TN_BASE_FENCE_H
#define TN_BASE_FENCE_H

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define TN_HAS_FENCES
#endif
#endif

#if defined(TN_HAS_FENCES) || defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#define TN_FENCE_BYTES 16 /* to leave between two pieces */
#define TN_FENCE_OFF(bytes, size) __asan_poison_memory_region(bytes, size)
#define TN_LIFT_FENCE(bytes, size) __asan_unpoison_memory_region(bytes, size)
#else
#define TN_FENCE_BYTES 0
#define TN_FENCE_OFF(bytes, size) ((void)(bytes), (void)(size))
#define TN_LIFT_FENCE(bytes, size) ((void)(bytes), (void)(size))
#endif

#endif
