/* Opens a container. Trust runs down a chain: a signature or a pinned digest vouches for the
 * FlatBuffer, which holds the digest of every segment. Both are checked before it is parsed. */

#include "container.h"

#include <string.h>
#if MODELFMT_WITH_SIGNATURES
#include <sodium/crypto_sign_ed25519.h>
#endif

#include "blake3.h"
#include "bytes.h"
#include "flatbuffer.h"
#include "payload.h"
#include "schema.h"

#define MAGIC "\x89MFT\r\n\x1a\n"
#define MAX_METADATA_SIZE (UINT32_C(1) << 30)
#define MAX_MODELS (UINT32_C(1) << 16)
#define MAX_FILES (UINT32_C(1) << 20)

enum { MAGIC_SIZE = 8, MAJOR_VERSION = 1, FIRST_MINOR_WITH_SIGNATURES = 1, DIGEST_BLAKE3 = 1 };

/* A signature's record is its algorithm, its length, and that many bytes. */
enum { RECORD_HEADER_SIZE = 8, MAX_SIGNATURES = 64 };
enum { ALGORITHM_ED25519 = 1, ED25519_RECORD_SIZE = MODELFMT_KEY_SIZE + 64 };

/* ---- The header ------------------------------------------------------------------------------ */

uint32_t mft_header_crc(const uint8_t *header, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        if (i < HEADER_CRC || i >= HEADER_CRC + 4) crc ^= header[i];
        for (int bit = 0; bit < 8; bit++) crc = crc & 1 ? crc >> 1 ^ 0xEDB88320 : crc >> 1;
    }
    return ~crc;
}

modelfmt_status mft_check_header(const uint8_t *header, size_t size) {
    if (size < MAGIC_SIZE || memcmp(header, MAGIC, MAGIC_SIZE) != 0)
        return MODELFMT_NOT_A_CONTAINER;
    if (size < MIN_HEADER_SIZE) return MODELFMT_TRUNCATED;

    uint32_t length = load_u32(header + HEADER_LENGTH);
    if (length < MIN_HEADER_SIZE || length > MAX_HEADER_SIZE) return MODELFMT_DAMAGED_HEADER;
    if (length > size) return MODELFMT_TRUNCATED;
    if (mft_header_crc(header, length) != load_u32(header + HEADER_CRC))
        return MODELFMT_DAMAGED_HEADER;

    if (load_u16(header + HEADER_MAJOR) != MAJOR_VERSION ||
        load_u32(header + HEADER_DIGEST_ALGORITHM) != DIGEST_BLAKE3 ||
        load_u64(header + HEADER_FEATURES) != 0)
        return MODELFMT_NEWER_FORMAT;
    return MODELFMT_OK;
}

/* Finds the FlatBuffer, and the size of the signatures that follow it. */
static modelfmt_status locate_metadata(modelfmt_container *container, const uint8_t *header,
                                       size_t size, size_t *signatures_size) {
    uint64_t end = load_u64(header + HEADER_FILE_LENGTH);
    uint64_t offset = load_u64(header + HEADER_METADATA_OFFSET);
    uint64_t length = load_u64(header + HEADER_METADATA_LENGTH);
    if (end > size) return MODELFMT_TRUNCATED;
    if (offset < container->header_size_ || offset % SEGMENT_ALIGNMENT != 0 || offset > end ||
        length != end - offset || length > MAX_METADATA_SIZE)
        return MODELFMT_MALFORMED_HEADER;

    uint64_t signatures = load_u64(header + HEADER_SIGNATURES_OFFSET);
    if (container->minor_version < FIRST_MINOR_WITH_SIGNATURES || signatures == 0)
        signatures = end;
    else if (signatures <= offset || signatures >= end)
        return MODELFMT_MALFORMED_HEADER;

    container->flatbuffer_offset_ = (size_t)offset;
    container->flatbuffer_size_ = (size_t)(signatures - offset);
    *signatures_size = (size_t)(end - signatures);
    return MODELFMT_OK;
}

/* Checks the metadata's digest. The FlatBuffer is a prefix of the metadata, so the same pass gives
 * the content digest. */
static bool digest_metadata(modelfmt_container *container, const uint8_t *header,
                            size_t signatures_size) {
    const uint8_t *flatbuffer = container->data_ + container->flatbuffer_offset_;
    mft_blake3 hash;
    mft_blake3_init(&hash);
    mft_blake3_update(&hash, flatbuffer, container->flatbuffer_size_);
    mft_blake3_digest(&hash, container->content_digest);
    mft_blake3_update(&hash, flatbuffer + container->flatbuffer_size_, signatures_size);
    return mft_blake3_matches(&hash, header + HEADER_METADATA_DIGEST);
}

/* ---- Signatures ------------------------------------------------------------------------------ */

static bool is_trusted(const uint8_t *key, const modelfmt_options *options) {
    for (size_t i = 0; i < options->key_count; i++) {
        if (memcmp(key, options->keys + MODELFMT_KEY_SIZE * i, MODELFMT_KEY_SIZE) == 0) return true;
    }
    return false;
}

/* Verifies the signature that follows `key` in its record. */
static bool verify_ed25519(const uint8_t *key, const uint8_t *header, const uint8_t *digest) {
#if MODELFMT_WITH_SIGNATURES
    static const char context[] = "modelfmt signature v1"; /* Its NUL is signed too. */
    enum { VERSION_SIZE = 4, FEATURES_SIZE = 12 }; /* The features follow the digest algorithm. */
    uint8_t message[sizeof context + VERSION_SIZE + FEATURES_SIZE + MODELFMT_DIGEST_SIZE];
    uint8_t *fields = message + sizeof context;
    memcpy(message, context, sizeof context);
    memcpy(fields, header + HEADER_MAJOR, VERSION_SIZE);
    memcpy(fields + VERSION_SIZE, header + HEADER_DIGEST_ALGORITHM, FEATURES_SIZE);
    memcpy(fields + VERSION_SIZE + FEATURES_SIZE, digest, MODELFMT_DIGEST_SIZE);

    /* Verifying uses nothing that `sodium_init` sets up, and that call would need an OS. */
    const uint8_t *signature = key + MODELFMT_KEY_SIZE;
    return crypto_sign_ed25519_verify_detached(signature, message, sizeof message, key) == 0;
#else
    (void)key, (void)header, (void)digest;
    return false;
#endif
}

/* Checks that the records are well formed, and that one is by a trusted key if there are any. */
static modelfmt_status check_signatures(const modelfmt_container *container, const uint8_t *header,
                                        size_t size, const modelfmt_options *options) {
    const uint8_t *record =
        container->data_ + container->flatbuffer_offset_ + container->flatbuffer_size_;
    modelfmt_status verdict = size == 0 ? MODELFMT_UNSIGNED : MODELFMT_UNTRUSTED_SIGNER;
    for (int count = 0; size > 0; count++) {
        if (count == MAX_SIGNATURES || size < RECORD_HEADER_SIZE)
            return MODELFMT_MALFORMED_SIGNATURES;
        uint32_t algorithm = load_u32(record), length = load_u32(record + 4);
        const uint8_t *body = record + RECORD_HEADER_SIZE;
        size -= RECORD_HEADER_SIZE;
        if (length > size || (algorithm == ALGORITHM_ED25519 && length != ED25519_RECORD_SIZE))
            return MODELFMT_MALFORMED_SIGNATURES;

        if (algorithm == ALGORITHM_ED25519 && verdict != MODELFMT_OK && is_trusted(body, options)) {
            bool is_valid = verify_ed25519(body, header, container->content_digest);
            verdict = is_valid ? MODELFMT_OK : MODELFMT_BAD_SIGNATURE;
        }
        record = body + length;
        size -= length;
    }
    return options->keys ? verdict : MODELFMT_OK;
}

/* ---- Opening --------------------------------------------------------------------------------- */

static modelfmt_status check_options(const modelfmt_options *options) {
    /* An empty list of keys is refused, since it would otherwise let any file through. */
    if ((options->keys != NULL) != (options->key_count > 0)) return MODELFMT_INVALID_OPTIONS;
    if ((unsigned)options->check > MODELFMT_CHECK_NOTHING) return MODELFMT_INVALID_OPTIONS;
    if ((options->keys || options->pinned_digest) && options->check != MODELFMT_CHECK_DIGESTS)
        return MODELFMT_INVALID_OPTIONS;
#if !MODELFMT_WITH_SIGNATURES
    if (options->keys) return MODELFMT_BUILT_WITHOUT_SIGNATURES;
#endif
    return MODELFMT_OK;
}

static modelfmt_status authenticate(modelfmt_container *container, const uint8_t *header,
                                    size_t size, const modelfmt_options *options) {
    size_t signatures_size;
    modelfmt_status status = locate_metadata(container, header, size, &signatures_size);
    if (status != MODELFMT_OK) return status;
    if (!digest_metadata(container, header, signatures_size)) return MODELFMT_DAMAGED_METADATA;
    if (options->pinned_digest &&
        memcmp(options->pinned_digest, container->content_digest, MODELFMT_DIGEST_SIZE) != 0)
        return MODELFMT_WRONG_CONTENT;
    return check_signatures(container, header, signatures_size, options);
}

static modelfmt_status read_root(modelfmt_container *container) {
    mft_reader reader = mft_reader_of(container);
    mft_table root = mft_root(&reader);
    container->model_count = mft_vector_of(root, CONTAINER_MODELS, OFFSET_SIZE).count;
    container->file_count = mft_vector_of(root, CONTAINER_FILES, OFFSET_SIZE).count;
    mft_require(&reader, container->model_count > 0 && container->model_count <= MAX_MODELS);
    mft_require(&reader, container->file_count <= MAX_FILES);
    return reader.malformed ? mft_status(&reader) : mft_check_segment_index(container);
}

modelfmt_status mft_open(modelfmt_container *container, const uint8_t *header, const uint8_t *data,
                         size_t size, const modelfmt_options *options) {
    static const modelfmt_options defaults = {.check = MODELFMT_CHECK_DIGESTS};
    if (!options) options = &defaults;
    modelfmt_container opened = {
        .major_version = load_u16(header + HEADER_MAJOR),
        .minor_version = load_u16(header + HEADER_MINOR),
        .data_ = data,
        .header_size_ = load_u32(header + HEADER_LENGTH),
        .check_ = options->check,
    };
    modelfmt_status status = check_options(options);
    if (status == MODELFMT_OK) status = authenticate(&opened, header, size, options);
    if (status == MODELFMT_OK) status = read_root(&opened);
    if (status == MODELFMT_OK) *container = opened;
    return status;
}

modelfmt_status modelfmt_open(modelfmt_container *container, const void *data, size_t size,
                              const modelfmt_options *options) {
    /* A caller who overlooks a failure is left with a container that has nothing in it. */
    memset(container, 0, sizeof *container);
    modelfmt_status status = mft_check_header(data, size);
    return status == MODELFMT_OK ? mft_open(container, data, data, size, options) : status;
}
