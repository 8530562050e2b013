/* The portable form of BLAKE3, after sections 2.1 to 2.6 of its specification.
 *
 * The input is cut into chunks of 16 blocks. The blocks of a chunk are compressed in a chain, and
 * the chunks' results are merged pairwise, as a binary tree whose left subtrees are complete. The
 * last compression of all carries the flag ROOT, so a block waits until more input follows it. */

#include "blake3.h"

#include <string.h>

#include "bytes.h"

enum { BLOCK_SIZE = 64, BLOCKS_PER_CHUNK = 16, ROUNDS = 7 };
enum { CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8 };

static const uint32_t IV[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                               0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};

/* The order of the message words in each round. Row 1 is the specification's permutation, and each
 * later row applies it once more. */
static const uint8_t SCHEDULE[ROUNDS][16] = {
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
    {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8},
    {3, 4, 10, 12, 13, 2, 7, 14, 6, 5, 9, 0, 11, 15, 8, 1},
    {10, 7, 12, 9, 14, 3, 13, 15, 4, 0, 11, 2, 5, 8, 1, 6},
    {12, 13, 9, 11, 15, 10, 14, 8, 7, 2, 5, 3, 0, 1, 6, 4},
    {9, 14, 11, 5, 8, 12, 15, 1, 13, 3, 0, 10, 2, 6, 4, 7},
    {11, 15, 5, 0, 1, 9, 8, 6, 14, 10, 2, 12, 3, 4, 7, 13},
};

static uint32_t rotate_right(uint32_t word, unsigned bits) {
    return word >> bits | word << (32 - bits);
}

/* The quarter-round G. */
static inline void mix(uint32_t v[16], int a, int b, int c, int d, uint32_t x, uint32_t y) {
    v[a] += v[b] + x;
    v[d] = rotate_right(v[d] ^ v[a], 16);
    v[c] += v[d];
    v[b] = rotate_right(v[b] ^ v[c], 12);
    v[a] += v[b] + y;
    v[d] = rotate_right(v[d] ^ v[a], 8);
    v[c] += v[d];
    v[b] = rotate_right(v[b] ^ v[c], 7);
}

/* Replaces a chaining value with the first half of the compression function's output. */
static void compress(uint32_t chaining[8], const uint32_t message[16], uint64_t counter,
                     size_t size, uint32_t flags) {
    uint32_t v[16];
    memcpy(v, chaining, 8 * sizeof *v);
    memcpy(v + 8, IV, 4 * sizeof *v);
    v[12] = (uint32_t)counter;
    v[13] = (uint32_t)(counter >> 32);
    v[14] = (uint32_t)size;
    v[15] = flags;
    for (int round = 0; round < ROUNDS; round++) {
        const uint8_t *order = SCHEDULE[round];
        mix(v, 0, 4, 8, 12, message[order[0]], message[order[1]]);
        mix(v, 1, 5, 9, 13, message[order[2]], message[order[3]]);
        mix(v, 2, 6, 10, 14, message[order[4]], message[order[5]]);
        mix(v, 3, 7, 11, 15, message[order[6]], message[order[7]]);
        mix(v, 0, 5, 10, 15, message[order[8]], message[order[9]]);
        mix(v, 1, 6, 11, 12, message[order[10]], message[order[11]]);
        mix(v, 2, 7, 8, 13, message[order[12]], message[order[13]]);
        mix(v, 3, 4, 9, 14, message[order[14]], message[order[15]]);
    }
    for (int i = 0; i < 8; i++) chaining[i] = v[i] ^ v[i + 8];
}

/* Compresses the buffered block, whose unused bytes are zero, into `chaining`. */
static void compress_block(const mft_blake3 *hash, uint32_t chaining[8], uint32_t flags) {
    uint32_t message[16];
    for (int i = 0; i < 16; i++) message[i] = load_u32(hash->block + 4 * i);
    if (hash->block_count == 0) flags |= CHUNK_START;
    compress(chaining, message, hash->chunk_count, hash->buffered, flags);
}

/* Replaces the chaining value of a right child with that of its parent. */
static void merge(const uint32_t left[8], uint32_t right[8], uint32_t flags) {
    uint32_t message[16];
    memcpy(message, left, sizeof IV);
    memcpy(message + 8, right, sizeof IV);
    memcpy(right, IV, sizeof IV);
    compress(right, message, 0, BLOCK_SIZE, PARENT | flags);
}

static void finish_chunk(mft_blake3 *hash) {
    /* Each trailing zero of the new count is a subtree that this chunk completes. */
    for (size_t count = ++hash->chunk_count; count % 2 == 0; count /= 2)
        merge(hash->subtrees[--hash->subtree_count], hash->chaining, 0);
    memcpy(hash->subtrees[hash->subtree_count++], hash->chaining, sizeof IV);
    memcpy(hash->chaining, IV, sizeof IV);
    hash->block_count = 0;
}

static void finish_block(mft_blake3 *hash) {
    bool ends_chunk = hash->block_count == BLOCKS_PER_CHUNK - 1;
    compress_block(hash, hash->chaining, ends_chunk ? CHUNK_END : 0);
    memset(hash->block, 0, BLOCK_SIZE);
    hash->buffered = 0;
    hash->block_count++;
    if (ends_chunk) finish_chunk(hash);
}

void mft_blake3_init(mft_blake3 *hash) {
    memset(hash, 0, offsetof(mft_blake3, subtrees));
    memcpy(hash->chaining, IV, sizeof IV);
}

void mft_blake3_update(mft_blake3 *hash, const uint8_t *data, size_t size) {
    while (size > 0) {
        if (hash->buffered == BLOCK_SIZE) finish_block(hash);
        size_t room = BLOCK_SIZE - hash->buffered;
        size_t taken = size < room ? size : room;
        memcpy(hash->block + hash->buffered, data, taken);
        hash->buffered += taken;
        data += taken;
        size -= taken;
    }
}

void mft_blake3_digest(const mft_blake3 *hash, uint8_t digest[MODELFMT_DIGEST_SIZE]) {
    uint32_t chaining[8];
    size_t remaining = hash->subtree_count;
    memcpy(chaining, hash->chaining, sizeof chaining);
    compress_block(hash, chaining, remaining ? CHUNK_END : CHUNK_END | ROOT);
    while (remaining-- > 0) merge(hash->subtrees[remaining], chaining, remaining ? 0 : ROOT);
    for (int i = 0; i < MODELFMT_DIGEST_SIZE; i++)
        digest[i] = (uint8_t)(chaining[i / 4] >> 8 * (i % 4));
}

bool mft_blake3_matches(const mft_blake3 *hash, const uint8_t digest[MODELFMT_DIGEST_SIZE]) {
    uint8_t actual[MODELFMT_DIGEST_SIZE];
    mft_blake3_digest(hash, actual);
    return memcmp(actual, digest, sizeof actual) == 0;
}

bool mft_has_digest(const uint8_t *data, size_t size, const uint8_t digest[MODELFMT_DIGEST_SIZE]) {
    mft_blake3 hash;
    mft_blake3_init(&hash);
    mft_blake3_update(&hash, data, size);
    return mft_blake3_matches(&hash, digest);
}
