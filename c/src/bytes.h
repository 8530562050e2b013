/* Little-endian numbers, read a byte at a time so that neither alignment nor the processor's byte
 * order matters. Compilers turn each into one load where the processor allows it. */

#ifndef MFT_BYTES_H
#define MFT_BYTES_H

#include <stdbool.h>
#include <stdint.h>

static inline uint16_t load_u16(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static inline uint32_t load_u32(const uint8_t *bytes) {
    return (uint32_t)bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 |
           (uint32_t)bytes[3] << 24;
}

static inline uint64_t load_u64(const uint8_t *bytes) {
    return load_u32(bytes) | (uint64_t)load_u32(bytes + 4) << 32;
}

/* Returns whether `size` bytes at `offset` end at or before `limit`. It cannot overflow. */
static inline bool fits(uint64_t offset, uint64_t size, uint64_t limit) {
    return offset <= limit && size <= limit - offset;
}

#endif
