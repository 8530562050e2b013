/* Decodes compressed segments, as docs/format.md describes under "Compression".
 *
 * The caller's workspace holds up to three things, in this order:
 *
 *  - zstd's context.
 *  - One plane, if the elements are wider than a byte.
 *  - One chunk, if only a part of the segment is wanted. A whole segment is decoded straight into
 *    the caller's buffer. */

#define ZSTD_STATIC_LINKING_ONLY /* For a context that is not on the heap. */

#include <string.h>
#include <zstd.h>

#include "blake3.h"
#include "bytes.h"
#include "payload.h"

enum { CONTEXT_ALIGNMENT = 8, PLANE_HEADER_SIZE = 4 };

typedef struct {
    ZSTD_DCtx *context;
    uint8_t *plane;
    const uint8_t *input; /* The stored bytes that have not been decoded yet. */
    size_t input_size;
} decoder;

static size_t plane_buffer_size(const mft_segment *segment) {
    return segment->element_width == 1 ? 0 : segment->chunk_size / segment->element_width;
}

size_t mft_workspace_size(const mft_segment *segment, mft_range range) {
    size_t chunk_buffer_size = range.size == segment->size ? 0 : segment->chunk_size;
    return CONTEXT_ALIGNMENT + ZSTD_estimateDCtxSize() + plane_buffer_size(segment) +
           chunk_buffer_size;
}

/* Decodes the next plane, which has `size` bytes. Returns whether it is well formed. */
static bool decode_plane(decoder *state, uint8_t *plane, size_t size) {
    if (state->input_size < PLANE_HEADER_SIZE) return false;
    uint32_t length = load_u32(state->input);
    if (length > size || length > state->input_size - PLANE_HEADER_SIZE) return false;
    const uint8_t *stored = state->input + PLANE_HEADER_SIZE;
    state->input = stored + length;
    state->input_size -= PLANE_HEADER_SIZE + length;
    if (length == size) {
        memcpy(plane, stored, size);
        return true;
    }
    /* The test of the magic keeps out zstd's legacy formats, whose decoders use the heap. */
    return length >= 4 && load_u32(stored) == ZSTD_MAGICNUMBER &&
           ZSTD_getFrameContentSize(stored, length) == size &&
           ZSTD_findFrameCompressedSize(stored, length) == length &&
           ZSTD_decompressDCtx(state->context, plane, size, stored, length) == size;
}

/* Rotates each little-endian element right by one bit. */
static void rotate_elements(uint8_t *chunk, size_t size, size_t width) {
    for (uint8_t *element = chunk; element < chunk + size; element += width) {
        uint8_t lowest = element[0];
        for (size_t k = 0; k + 1 < width; k++)
            element[k] = (uint8_t)(element[k] >> 1 | element[k + 1] << 7);
        element[width - 1] = (uint8_t)(element[width - 1] >> 1 | lowest << 7);
    }
}

static bool decode_chunk(decoder *state, const mft_segment *segment, uint8_t *chunk, size_t size) {
    size_t width = segment->element_width, count = size / width;
    if (width == 1) {
        if (!decode_plane(state, chunk, size)) return false;
    } else {
        const uint8_t *plane = state->plane;
        for (size_t k = 0; k < width; k++) {
            if (!decode_plane(state, state->plane, count)) return false;
            for (size_t i = 0; i < count; i++) chunk[i * width + k] = plane[i];
        }
    }
    if (segment->codec == CODEC_ZSTD_ROTATED_PLANES) rotate_elements(chunk, size, width);
    return true;
}

/* Copies whatever a chunk has of the wanted range into that range's buffer. */
static void copy_overlap(const uint8_t *chunk, mft_range held, uint8_t *output, mft_range wanted) {
    size_t start = held.offset > wanted.offset ? held.offset : wanted.offset;
    size_t held_end = held.offset + held.size, wanted_end = wanted.offset + wanted.size;
    size_t end = held_end < wanted_end ? held_end : wanted_end;
    if (start < end)
        memcpy(output + (start - wanted.offset), chunk + (start - held.offset), end - start);
}

modelfmt_status mft_decompress(const mft_segment *segment, mft_range range, const uint8_t *digest,
                               uint8_t *output, uint8_t *workspace) {
    workspace += CONTEXT_ALIGNMENT - (uintptr_t)workspace % CONTEXT_ALIGNMENT;
    size_t context_size = ZSTD_estimateDCtxSize();
    decoder state = {
        .context = ZSTD_initStaticDCtx(workspace, context_size),
        .plane = workspace + context_size,
        .input = segment->stored,
        .input_size = segment->stored_size,
    };
    if (!state.context) return MODELFMT_WORKSPACE_TOO_SMALL;
    uint8_t *chunk_buffer = state.plane + plane_buffer_size(segment);

    mft_blake3 hash;
    mft_blake3_init(&hash);
    size_t size = (size_t)segment->size;
    bool is_whole = range.size == size;
    for (mft_range held = {0, segment->chunk_size}; held.offset < size; held.offset += held.size) {
        if (held.size > size - held.offset) held.size = size - held.offset;
        uint8_t *chunk = is_whole ? output + held.offset : chunk_buffer;
        if (!decode_chunk(&state, segment, chunk, held.size)) return MODELFMT_MALFORMED_PAYLOAD;
        if (digest) mft_blake3_update(&hash, chunk, held.size);
        if (!is_whole) copy_overlap(chunk, held, output, range);
    }
    if (state.input_size != 0) return MODELFMT_MALFORMED_PAYLOAD;
    return !digest || mft_blake3_matches(&hash, digest) ? MODELFMT_OK : MODELFMT_DAMAGED_PAYLOAD;
}
