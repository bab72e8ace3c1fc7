/* SHA-256 (FIPS 180-4), which names and checks cached kernels. */
#ifndef TN_DEVICE_GPU_SHA256_H
#define TN_DEVICE_GPU_SHA256_H

#include <stddef.h>
#include <stdint.h>

typedef struct tn_digest {
    uint8_t bytes[32];
} tn_digest;

typedef struct tn_digest_text {
    char text[2 * sizeof(tn_digest) + 1];
} tn_digest_text;

tn_digest tn_sha256(const void *bytes, size_t size);

/* A digest that depends on `before` and on a string. */
tn_digest tn_digest_extend(tn_digest before, const char *text);

tn_digest_text tn_digest_hex(tn_digest digest);

#endif
