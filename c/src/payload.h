/* Segments, and the payloads that are made of them. */

#ifndef MFT_PAYLOAD_H
#define MFT_PAYLOAD_H

#include "flatbuffer.h"

enum { SEGMENT_ALIGNMENT = 64 };
enum { CODEC_RAW = 0, CODEC_ZSTD_PLANES = 1, CODEC_ZSTD_ROTATED_PLANES = 2 };

/* A row of the segment index, whose numbers have been checked. */
typedef struct {
    const uint8_t *stored;
    size_t stored_size;
    uint64_t size;
    uint8_t codec, element_width;
    size_t chunk_size; /* At most `size`. */
    const uint8_t *digest, *stored_digest;
    const uint8_t *checksum; /* NULL if the file has no checksums. */
} mft_segment;

/* A range of a segment's decoded bytes. */
typedef struct {
    size_t offset, size;
} mft_range;

/* Checks that the columns of the segment index have the same number of rows. */
modelfmt_status mft_check_segment_index(const modelfmt_container *container);

/* Describes a file, which is whole segments end to end, and has a digest of its own. */
modelfmt_status mft_file_payload(const modelfmt_container *container, mft_vector segments,
                                 uint64_t size, const uint8_t *digest, modelfmt_payload *payload);

/* Describes a weight, which is a range of one segment. `row` points at the 32-bit number that says
 * which row of the segment index that is. */
modelfmt_status mft_weight_payload(const modelfmt_container *container, const uint8_t *row,
                                   uint64_t offset, uint64_t size, modelfmt_payload *payload);

/* Returns the size of the workspace that `mft_decompress` needs. */
size_t mft_workspace_size(const mft_segment *segment, mft_range range);

/* Decodes a range of a compressed segment. If `digest` is not NULL, the whole must match it. */
modelfmt_status mft_decompress(const mft_segment *segment, mft_range range, const uint8_t *digest,
                               uint8_t *output, uint8_t *workspace);

#endif
