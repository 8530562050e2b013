/* Unkeyed BLAKE3 with 32 bytes of output, for at most SIZE_MAX bytes of input. */

#ifndef MFT_BLAKE3_H
#define MFT_BLAKE3_H

#include <limits.h>

#include "modelfmt.h"

typedef struct {
    size_t chunk_count;     /* The chunks that are finished. */
    size_t block_count;     /* The blocks of the current chunk that are compressed. */
    size_t buffered;        /* The bytes in `block`. */
    size_t subtree_count;   /* The entries of `subtrees`. */
    uint32_t chaining[8];   /* The chaining value of the current chunk. */
    uint8_t block[64];      /* It is compressed only once more input follows. */
    /* The chaining values of complete subtrees: one for each bit that is set in `chunk_count`. A
     * chunk has 2^10 bytes, so that count has 10 bits fewer than a size. */
    uint32_t subtrees[sizeof(size_t) * CHAR_BIT - 10][8];
} mft_blake3;

void mft_blake3_init(mft_blake3 *hash);
void mft_blake3_update(mft_blake3 *hash, const uint8_t *data, size_t size);

/* Writes the digest of the input so far. More input may follow. */
void mft_blake3_digest(const mft_blake3 *hash, uint8_t digest[MODELFMT_DIGEST_SIZE]);

/* Returns whether the input so far has this digest. */
bool mft_blake3_matches(const mft_blake3 *hash, const uint8_t digest[MODELFMT_DIGEST_SIZE]);

/* Returns whether these bytes have this digest. */
bool mft_has_digest(const uint8_t *data, size_t size, const uint8_t digest[MODELFMT_DIGEST_SIZE]);

#endif
