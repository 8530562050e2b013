/* The program that tests/c runs. It answers each input with one line of JSON.
 *
 *     driver INPUTS [OPTION VALUE]...
 *
 * The file INPUTS holds any number of inputs, each after its length as a little-endian u32. Each is
 * opened as a container from a misaligned buffer, and described. These are the options:
 *
 *     keys HEX       The trusted keys, end to end.
 *     pin HEX        The pinned digest.
 *     check N        A `modelfmt_check`.
 *     eager 1        Call `modelfmt_check_segments` first.
 *     find NAME      Only look for a model, a file, a weight and an item of info by this name.
 *     hash STEP      Only print the input's BLAKE3, which is fed STEP bytes at a time.
 */

#undef NDEBUG

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "blake3.h"
#include "bytes.h"
#include "describe.h"

enum { BUDGET = 1 << 28 };

static char **arguments;

static const char *option(const char *name) {
    for (char **pair = arguments; *pair; pair += 2) {
        if (strcmp(pair[0], name) == 0) return pair[1];
    }
    return NULL;
}

static size_t from_hexadecimal(const char *text, uint8_t *bytes, size_t capacity) {
    size_t size = strlen(text) / 2;
    assert(size <= capacity);
    for (size_t i = 0; i < size; i++) {
        char digits[] = {text[2 * i], text[2 * i + 1], '\0'};
        bytes[i] = (uint8_t)strtoul(digits, NULL, 16);
    }
    return size;
}

static modelfmt_options parse_options(void) {
    static uint8_t keys[4 * MODELFMT_KEY_SIZE], pin[MODELFMT_DIGEST_SIZE];
    modelfmt_options options = {0};
    if (option("keys")) {
        options.keys = keys;
        options.key_count = from_hexadecimal(option("keys"), keys, sizeof keys) / MODELFMT_KEY_SIZE;
    }
    if (option("pin")) {
        options.pinned_digest = pin;
        from_hexadecimal(option("pin"), pin, sizeof pin);
    }
    if (option("check")) options.check = (modelfmt_check)atoi(option("check"));
    return options;
}

static void print_hash(const uint8_t *data, size_t size, size_t step) {
    mft_blake3 hash;
    uint8_t digest[MODELFMT_DIGEST_SIZE];
    mft_blake3_init(&hash);
    for (size_t done = 0; done < size; done += step)
        mft_blake3_update(&hash, data + done, size - done < step ? size - done : step);
    mft_blake3_digest(&hash, digest);
    printf("\"");
    for (size_t i = 0; i < sizeof digest; i++) printf("%02x", digest[i]);
    printf("\"");
}

static void print_searches(const modelfmt_container *container, modelfmt_string name) {
    modelfmt_model first, model;
    modelfmt_file file;
    modelfmt_weight weight;
    modelfmt_value item;
    assert(modelfmt_get_model(container, 0, &first) == MODELFMT_OK);
    printf("[\"%s\", \"%s\", \"%s\", \"%s\"]",
           modelfmt_message(modelfmt_find_model(container, name, &model)),
           modelfmt_message(modelfmt_find_file(container, name, &file)),
           modelfmt_message(modelfmt_find_weight(&first, name, &weight)),
           modelfmt_message(modelfmt_find_item(&first.info, name, &item)));
}

static void print_container(const uint8_t *data, size_t size) {
    modelfmt_options options = parse_options();
    modelfmt_container container;
    modelfmt_status status = modelfmt_open(&container, data, size, &options);
    if (status != MODELFMT_OK) {
        modelfmt_model model;
        assert(modelfmt_get_model(&container, 0, &model) != MODELFMT_OK);
        assert(modelfmt_find_model(&container, modelfmt_str("net"), &model) != MODELFMT_OK);
        assert(modelfmt_check_segments(&container) != MODELFMT_OK);
    } else if (option("eager")) {
        status = modelfmt_check_segments(&container);
    }

    if (status != MODELFMT_OK)
        printf("{\"error\": \"%s\"}", modelfmt_message(status));
    else if (option("find"))
        print_searches(&container, modelfmt_str(option("find")));
    else
        describe(stdout, &container, BUDGET);
}

int main(int argc, char **argv) {
    assert(argc >= 2 && argc % 2 == 0);
    arguments = argv + 2;
    FILE *inputs = fopen(argv[1], "rb");
    assert(inputs);
    uint8_t length[4];
    while (fread(length, sizeof length, 1, inputs) == 1) {
        size_t size = load_u32(length);
        uint8_t *buffer = malloc(size + 1);
        assert(buffer && fread(buffer + 1, 1, size, inputs) == size);
        if (option("hash"))
            print_hash(buffer + 1, size, strtoul(option("hash"), NULL, 10));
        else
            print_container(buffer + 1, size);
        printf("\n");
        free(buffer);
    }
    return fclose(inputs);
}
