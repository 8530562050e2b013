/* The target for libFuzzer, which `make fuzz TARGETS=c` builds and runs. */

#include <stdlib.h>
#include <string.h>

#include "blake3.h"
#include "bytes.h"
#include "container.h"
#include "describe.h"

enum { BUDGET = 20000 };
enum { LAST_KEY_FROM_END = 96 }; /* A signed file ends with a key and its signature. */

static void store(uint8_t *bytes, uint64_t number, int size) {
    for (int i = 0; i < size; i++) bytes[i] = (uint8_t)(number >> 8 * i);
}

/* Makes the header match the metadata, or nearly every mutation would stop at a digest. */
static void reseal(uint8_t *data, size_t size) {
    uint64_t offset = load_u64(data + HEADER_METADATA_OFFSET);
    if (offset >= MIN_HEADER_SIZE && offset <= size) {
        mft_blake3 hash;
        mft_blake3_init(&hash);
        mft_blake3_update(&hash, data + offset, size - (size_t)offset);
        mft_blake3_digest(&hash, data + HEADER_METADATA_DIGEST);
        store(data + HEADER_FILE_LENGTH, size, 8);
        store(data + HEADER_METADATA_LENGTH, size - offset, 8);
    }
    uint32_t length = load_u32(data + HEADER_LENGTH);
    if (length <= size) store(data + HEADER_CRC, mft_header_crc(data, length), 4);
}

static void use(const uint8_t *data, size_t size, modelfmt_options options) {
    modelfmt_container container;
    if (modelfmt_open(&container, data, size, &options) != MODELFMT_OK) return;
    if (options.check == MODELFMT_CHECK_CHECKSUMS) modelfmt_check_segments(&container);
    describe(NULL, &container, BUDGET);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    modelfmt_container container;
    modelfmt_open(&container, input, size, NULL);
    if (size < MIN_HEADER_SIZE) return 0;

    uint8_t *data = malloc(size);
    memcpy(data, input, size);
    reseal(data, size);
    /* A reserved byte of the header chooses the options. tests/fuzz.py has seeds for each. */
    const modelfmt_options choices[] = {
        {.check = MODELFMT_CHECK_NOTHING}, /* Only this lets changed bytes reach zstd. */
        {.check = MODELFMT_CHECK_CHECKSUMS},
        {.check = MODELFMT_CHECK_DIGESTS},
        {.keys = data + size - LAST_KEY_FROM_END, .key_count = 1},
    };
    use(data, size, choices[data[MIN_HEADER_SIZE - 1] % (sizeof choices / sizeof *choices)]);
    free(data);
    return 0;
}
