/* Gives libFuzzer the mutator, and leaves it a share of the changes, which it steers by the comparisons that
 * it has seen. */
#include <string.h>

#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *bytes, size_t size, const uint8_t *donor, size_t donor_size,
                                 uint8_t *out, size_t room, unsigned seed);

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed)
{
    bool is_numpy = size && (bytes[0] == 0x93 || bytes[0] == 'P');
    if (size == 0 || seed % (is_numpy ? 2 : 8) == 0)
        return LLVMFuzzerMutate(bytes, size, room);
    fuzz_bytes input = {bytes, size, room};
    fuzz_mutate(&input, bytes, 0, seed);
    return input.size;
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *bytes, size_t size, const uint8_t *donor, size_t donor_size,
                                 uint8_t *out, size_t room, unsigned seed)
{
    if (size > room)
        return 0;
    fuzz_bytes input = {memcpy(out, bytes, size), size, room};
    fuzz_mutate(&input, donor, donor_size, seed);
    return input.size;
}
