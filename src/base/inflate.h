/* Unpacks DEFLATE streams (RFC 1951), and computes the checksum that zip archives keep beside them. */
#ifndef TN_BASE_INFLATE_H
#define TN_BASE_INFLATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* No stream unpacks to more than this many times its size: 258 bytes take at least two bits. */
#define TN_MOST_INFLATION 1032

/* Returns false if the stream is damaged, or does not unpack to exactly `size` bytes. */
bool tn_inflate(const uint8_t *packed, size_t packed_size, uint8_t *to, size_t size);

uint32_t tn_crc32(const uint8_t *bytes, size_t size);

#endif
