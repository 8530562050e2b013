/* Finds, checks and reads the segments of files and weights.
 *
 * Describing a payload checks all of its numbers, and reads none of its bytes. Mapping or reading
 * it checks the stored bytes first, so the decompressor sees only what the metadata vouches for. */

#include "payload.h"

#include <string.h>
#if MODELFMT_WITH_CHECKSUMS
#define XXH_INLINE_ALL
#define XXH_NO_STDLIB
#define XXH_NO_STREAM
#include <xxhash.h>
#endif

#include "blake3.h"
#include "bytes.h"
#include "schema.h"

#define NO_SEGMENT UINT32_MAX
#define MAX_SEGMENTS (UINT32_C(1) << 24)
#define MAX_CHUNK_SIZE (UINT32_C(1) << 24)
#define MAX_COMPRESSION_RATIO UINT64_C(32768)

/* ---- The segment index ----------------------------------------------------------------------- */

typedef struct {
    const modelfmt_container *container;
    size_t count;
    const uint8_t *offset, *size, *digests, *checksums;
    const uint8_t *codec, *stored_size, *chunk_size, *element_width, *stored_digests;
} segment_index;

static const uint8_t *digest_column(mft_table table, int id, size_t rows) {
    return mft_column(table, id, 1, MODELFMT_DIGEST_SIZE * rows);
}

static modelfmt_status read_index(const modelfmt_container *container, segment_index *index) {
    mft_reader reader = mft_reader_of(container);
    mft_table table = mft_subtable(mft_root(&reader), CONTAINER_SEGMENTS);
    mft_vector offsets = mft_vector_of(table, SEGMENT_INDEX_OFFSET, 8);
    size_t rows = offsets.count;
    if (rows > MAX_SEGMENTS) return MODELFMT_MALFORMED_METADATA;

    *index = (segment_index){.container = container, .count = rows, .offset = offsets.data};
    index->size = mft_column(table, SEGMENT_INDEX_SIZE, 8, rows);
    index->digests = digest_column(table, SEGMENT_INDEX_DIGESTS, rows);
    index->checksums = mft_optional_column(table, SEGMENT_INDEX_CHECKSUMS, 8, rows);

    /* The columns about compression are all present or all absent. */
    if (!mft_field(table, SEGMENT_INDEX_CODEC, OFFSET_SIZE)) rows = 0;
    index->codec = mft_column(table, SEGMENT_INDEX_CODEC, 1, rows);
    index->stored_size = mft_column(table, SEGMENT_INDEX_STORED_SIZE, 8, rows);
    index->chunk_size = mft_column(table, SEGMENT_INDEX_CHUNK_SIZE, 4, rows);
    index->element_width = mft_column(table, SEGMENT_INDEX_ELEMENT_WIDTH, 1, rows);
    index->stored_digests = digest_column(table, SEGMENT_INDEX_STORED_DIGESTS, rows);
    return mft_status(&reader);
}

modelfmt_status mft_check_segment_index(const modelfmt_container *container) {
    segment_index index;
    return read_index(container, &index);
}

static bool is_zstd(const mft_segment *segment) {
    return segment->codec == CODEC_ZSTD_PLANES || segment->codec == CODEC_ZSTD_ROTATED_PLANES;
}

static bool read_chunking(const segment_index *index, size_t row, mft_segment *segment) {
    uint32_t chunk_size = load_u32(index->chunk_size + 4 * row);
    uint8_t width = index->element_width[row];
    segment->element_width = width;
    segment->chunk_size = chunk_size < segment->size ? chunk_size : (size_t)segment->size;
    /* An empty segment may store nothing. It adds nothing to a file's size, so a forged file could
     * list it any number of times, and have its stored bytes checked each time. */
    if (segment->size == 0 && segment->stored_size != 0) return false;
    return (width == 1 || width == 2 || width == 4 || width == 8) && chunk_size > 0 &&
           chunk_size <= MAX_CHUNK_SIZE && chunk_size % width == 0 &&
           (uint32_t)segment->size % width == 0 &&
           segment->size <= MAX_COMPRESSION_RATIO * segment->stored_size;
}

/* Reads a row, and returns whether it keeps the format's rules. */
static bool read_segment(const segment_index *index, size_t row, mft_segment *segment) {
    if (row >= index->count) return false;
    const modelfmt_container *container = index->container;
    uint64_t offset = load_u64(index->offset + 8 * row), size = load_u64(index->size + 8 * row);
    uint64_t stored_size = index->codec ? load_u64(index->stored_size + 8 * row) : size;
    if (offset < container->header_size_ || offset % SEGMENT_ALIGNMENT != 0 ||
        !fits(offset, stored_size, container->flatbuffer_offset_))
        return false;

    *segment = (mft_segment){
        .stored = container->data_ + (size_t)offset,
        .stored_size = (size_t)stored_size,
        .size = size,
        .codec = index->codec ? index->codec[row] : CODEC_RAW,
        .digest = index->digests + MODELFMT_DIGEST_SIZE * row,
        .checksum = index->checksums ? index->checksums + 8 * row : NULL,
    };
    if (segment->codec == CODEC_RAW) {
        segment->stored_digest = segment->digest;
        return stored_size == size;
    }
    segment->stored_digest = index->stored_digests + MODELFMT_DIGEST_SIZE * row;
    return !is_zstd(segment) || read_chunking(index, row, segment);
}

/* ---- Checking -------------------------------------------------------------------------------- */

static bool is_intact(const modelfmt_container *container, const mft_segment *segment) {
    if (container->segments_checked_ || container->check_ == MODELFMT_CHECK_NOTHING) return true;
#if MODELFMT_WITH_CHECKSUMS
    if (container->check_ == MODELFMT_CHECK_CHECKSUMS && segment->checksum)
        return XXH3_64bits(segment->stored, segment->stored_size) == load_u64(segment->checksum);
#endif
    return mft_has_digest(segment->stored, segment->stored_size, segment->stored_digest);
}

modelfmt_status modelfmt_check_segments(modelfmt_container *container) {
    if (container->check_ == MODELFMT_CHECK_NOTHING) return MODELFMT_INVALID_OPTIONS;
    segment_index index;
    modelfmt_status status = read_index(container, &index);
    if (status != MODELFMT_OK) return status;

    container->segments_checked_ = false;
    const uint8_t *end = container->data_;
    for (size_t row = 0; row < index.count; row++) {
        mft_segment segment;
        /* Segments may not overlap, which also bounds the work by the size of the file. */
        if (!read_segment(&index, row, &segment) || segment.stored < end)
            return MODELFMT_MALFORMED_METADATA;
        if (!is_intact(container, &segment)) return MODELFMT_DAMAGED_PAYLOAD;
        end = segment.stored + segment.stored_size;
    }
    container->segments_checked_ = true;
    return MODELFMT_OK;
}

/* ---- Describing a payload -------------------------------------------------------------------- */

/* Notes what it takes to read a range of a segment, as one part of a payload. */
static void add_part(modelfmt_payload *payload, const mft_segment *segment, mft_range range) {
    payload->size += range.size;
    if (segment->codec == CODEC_RAW) {
        payload->in_place = payload->segment_count_ == 1;
    } else if (!is_zstd(segment)) {
        payload->readable_ = MODELFMT_UNKNOWN_CODEC;
    } else {
#if MODELFMT_WITH_DECOMPRESSION
        size_t needed = mft_workspace_size(segment, range);
        if (needed > payload->workspace_size) payload->workspace_size = needed;
#else
        payload->readable_ = MODELFMT_BUILT_WITHOUT_DECOMPRESSION;
#endif
    }
}

modelfmt_status mft_file_payload(const modelfmt_container *container, mft_vector segments,
                                 uint64_t size, const uint8_t *digest, modelfmt_payload *payload) {
    *payload = (modelfmt_payload){
        .container_ = container,
        .segments_ = segments.data,
        .segment_count_ = segments.count,
        .digest_ = digest,
    };
    if (size != (size_t)size) return MODELFMT_TOO_LARGE;
    segment_index index;
    modelfmt_status status = read_index(container, &index);
    if (status != MODELFMT_OK) return status;

    for (size_t part = 0; part < segments.count; part++) {
        mft_segment segment;
        if (!read_segment(&index, load_u32(segments.data + 4 * part), &segment) ||
            !fits(payload->size, segment.size, size))
            return MODELFMT_MALFORMED_METADATA;
        if (segments.count == 1 && memcmp(digest, segment.digest, MODELFMT_DIGEST_SIZE) != 0)
            return MODELFMT_MALFORMED_METADATA;
        add_part(payload, &segment, (mft_range){0, (size_t)segment.size});
    }
    return payload->size == size ? MODELFMT_OK : MODELFMT_MALFORMED_METADATA;
}

modelfmt_status mft_weight_payload(const modelfmt_container *container, const uint8_t *row,
                                   uint64_t offset, uint64_t size, modelfmt_payload *payload) {
    *payload = (modelfmt_payload){.container_ = container, .segments_ = row, .segment_count_ = 1};
    if (load_u32(row) == NO_SEGMENT) {
        payload->readable_ = MODELFMT_NOT_STORED_PLAINLY;
        return MODELFMT_OK;
    }
    segment_index index;
    mft_segment segment;
    if (read_index(container, &index) != MODELFMT_OK ||
        !read_segment(&index, load_u32(row), &segment) || !fits(offset, size, segment.size))
        return MODELFMT_MALFORMED_METADATA;
    if (segment.size != (size_t)segment.size) return MODELFMT_TOO_LARGE;
    payload->offset_ = (size_t)offset;
    add_part(payload, &segment, (mft_range){(size_t)offset, (size_t)size});
    return MODELFMT_OK;
}

/* ---- Mapping and reading --------------------------------------------------------------------- */

/* Finds one of a payload's segments, and checks its stored bytes. */
static modelfmt_status checked_part(const modelfmt_payload *payload, size_t part,
                                    mft_segment *segment) {
    segment_index index;
    if (read_index(payload->container_, &index) != MODELFMT_OK ||
        !read_segment(&index, load_u32(payload->segments_ + 4 * part), segment))
        return MODELFMT_MALFORMED_METADATA;
    return is_intact(payload->container_, segment) ? MODELFMT_OK : MODELFMT_DAMAGED_PAYLOAD;
}

modelfmt_status modelfmt_map(const modelfmt_payload *payload, const void **data) {
    *data = NULL;
    if (payload->readable_ != MODELFMT_OK) return payload->readable_;
    if (!payload->in_place) return MODELFMT_NOT_IN_PLACE;
    mft_segment segment;
    modelfmt_status status = checked_part(payload, 0, &segment);
    if (status == MODELFMT_OK) *data = segment.stored + payload->offset_;
    return status;
}

static modelfmt_status read_parts(const modelfmt_payload *payload, uint8_t *buffer,
                                  uint8_t *workspace) {
    bool checks_digests = payload->container_->check_ == MODELFMT_CHECK_DIGESTS;
    bool is_cut = payload->segment_count_ != 1;
    size_t filled = 0;
    for (size_t part = 0; part < payload->segment_count_; part++) {
        mft_segment segment;
        modelfmt_status status = checked_part(payload, part, &segment);
        if (status != MODELFMT_OK) return status;
        mft_range range = {payload->offset_, is_cut ? (size_t)segment.size : payload->size};
        if (range.size == 0) continue;

        if (segment.codec == CODEC_RAW) {
            memcpy(buffer + filled, segment.stored + range.offset, range.size);
        } else {
#if MODELFMT_WITH_DECOMPRESSION
            const uint8_t *digest = checks_digests ? segment.digest : NULL;
            status = mft_decompress(&segment, range, digest, buffer + filled, workspace);
#else
            (void)workspace;
            status = MODELFMT_BUILT_WITHOUT_DECOMPRESSION;
#endif
            if (status != MODELFMT_OK) return status;
        }
        filled += range.size;
    }
    if (is_cut && checks_digests && !mft_has_digest(buffer, filled, payload->digest_))
        return MODELFMT_DAMAGED_PAYLOAD;
    return MODELFMT_OK;
}

modelfmt_status modelfmt_read(const modelfmt_payload *payload, void *buffer, size_t buffer_size,
                              void *workspace, size_t workspace_size) {
    if (payload->readable_ != MODELFMT_OK) return payload->readable_;
    if (payload->size > (buffer ? buffer_size : 0)) return MODELFMT_BUFFER_TOO_SMALL;
    if (payload->workspace_size > (workspace ? workspace_size : 0))
        return MODELFMT_WORKSPACE_TOO_SMALL;
    modelfmt_status status = read_parts(payload, buffer, workspace);
    if (status != MODELFMT_OK && buffer) memset(buffer, 0, payload->size);
    return status;
}
