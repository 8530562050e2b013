/* The header of a container. docs/format.md, under "Header", describes its fields. */

#ifndef MFT_CONTAINER_H
#define MFT_CONTAINER_H

#include "modelfmt.h"

/* Where each field starts. */
enum {
    HEADER_MAJOR = 8,
    HEADER_MINOR = 10,
    HEADER_LENGTH = 12,
    HEADER_CRC = 16,
    HEADER_DIGEST_ALGORITHM = 20,
    HEADER_FEATURES = 24,
    HEADER_FILE_LENGTH = 32,
    HEADER_METADATA_OFFSET = 40,
    HEADER_METADATA_LENGTH = 48,
    HEADER_METADATA_DIGEST = 56,
    HEADER_SIGNATURES_OFFSET = 88,
};

enum { MIN_HEADER_SIZE = 128, MAX_HEADER_SIZE = 512 };

/* Returns the CRC-32 of a header, with zeros in the place of the checksum. */
uint32_t mft_header_crc(const uint8_t *header, size_t size);

/* Checks what a header says of itself, given at most `size` bytes of it. */
modelfmt_status mft_check_header(const uint8_t *header, size_t size);

/* Opens a container whose header has passed `mft_check_header`. The header may be a copy. */
modelfmt_status mft_open(modelfmt_container *container, const uint8_t *header, const uint8_t *data,
                         size_t size, const modelfmt_options *options);

#endif
