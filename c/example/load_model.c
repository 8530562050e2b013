/* Checks a container, prints its default model's inputs and outputs, and hands its program on.
 *
 *     load_model CONTAINER PROGRAM [KEY]
 *
 * Firmware would give the program to its runtime. Here it is written to the file PROGRAM. If KEY is
 * given, the container must be signed by that key. KEY is a file of 32 bytes, which this writes:
 *
 *     openssl pkey -pubin -in public.pem -outform DER | tail -c 32 > public.key
 */

#include <errno.h>
#include <inttypes.h>
#include <modelfmt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2, EXIT_REFUSED = 3 };

static void fail(const char *path, const char *reason) {
    fprintf(stderr, "%s: %s\n", path, reason);
    exit(EXIT_REFUSED);
}

static void check(const char *path, modelfmt_status status) {
    if (status == MODELFMT_SYSTEM_ERROR) fail(path, strerror(errno));
    if (status != MODELFMT_OK) fail(path, modelfmt_message(status));
}

static void read_key(const char *path, uint8_t key[MODELFMT_KEY_SIZE]) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, strerror(errno));
    if (fread(key, 1, MODELFMT_KEY_SIZE, file) != MODELFMT_KEY_SIZE || fgetc(file) != EOF)
        fail(path, "a key is 32 bytes; convert a PEM file with "
                   "`openssl pkey -pubin -in public.pem -outform DER | tail -c 32`");
    fclose(file);
}

/* Text from a model is escaped, so that it cannot control the terminal. */
static void print_text(const char *label, modelfmt_string text) {
    printf("%s%s", label, text.data ? "" : "?");
    for (size_t i = 0; i < text.size; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        printf(byte >= ' ' && byte <= '~' ? "%c" : "\\x%02x", byte);
    }
}

static void print_integers(const char *label, modelfmt_integers list) {
    if (!list.data) return;
    printf(", %s [", label);
    for (size_t i = 0; i < list.count; i++)
        printf("%s%" PRId64, i ? ", " : "", modelfmt_integer_at(list, i));
    printf("]");
}

static void print_quant(const modelfmt_quant *quant) {
    if (quant->scheme.data) print_text(", scheme ", quant->scheme);
    if (quant->scale_from.data) print_text(", scale from ", quant->scale_from);
    if (quant->scale.data) {
        printf(", scale [");
        for (size_t i = 0; i < quant->scale.count; i++)
            printf("%s%.9g", i ? ", " : "", modelfmt_real_at(quant->scale, i));
        printf("]");
    }
    if (quant->zero_point_from.data) print_text(", zero point from ", quant->zero_point_from);
    print_integers("zero point", quant->zero_point);
    if (quant->has_axis) printf(", axis %" PRId32, quant->axis);
    if (quant->has_block_size) printf(", block size %" PRIu64, quant->block_size);
}

static modelfmt_status print_tensor(const char *label, const modelfmt_model *model,
                                    const modelfmt_tensor *tensor) {
    print_text(label, tensor->name);
    print_text(": ", tensor->dtype);
    if (tensor->format.data) print_text(", ", tensor->format);
    print_integers("shape", tensor->shape);
    print_integers("stride", tensor->stride);
    modelfmt_quant quant;
    modelfmt_status status = modelfmt_get_quant(model, tensor, &quant);
    if (status == MODELFMT_OK) print_quant(&quant);
    printf("\n");
    return status == MODELFMT_NO_QUANT ? MODELFMT_OK : status;
}

static void print_model(const char *path, const modelfmt_model *model) {
    modelfmt_tensor tensor;
    print_text("model ", model->name);
    printf("\n");
    for (size_t i = 0; i < model->input_count; i++) {
        check(path, modelfmt_get_input(model, i, &tensor));
        check(path, print_tensor("input ", model, &tensor));
    }
    for (size_t i = 0; i < model->output_count; i++) {
        check(path, modelfmt_get_output(model, i, &tensor));
        check(path, print_tensor("output ", model, &tensor));
    }
}

static void hand_on(const char *destination, const void *program, size_t size) {
    FILE *file = fopen(destination, "wb");
    if (!file || fwrite(program, 1, size, file) != size || fclose(file) != 0)
        fail(destination, strerror(errno));
}

static void load_program(const char *path, const modelfmt_model *model, const char *destination) {
    modelfmt_file program;
    modelfmt_status status = modelfmt_get_program(model, &program);
    if (status == MODELFMT_NOT_FOUND) fail(path, "the model has no program");
    check(path, status);

    const modelfmt_payload *payload = &program.payload;
    if (payload->in_place) {
        const void *data;
        check(path, modelfmt_map(payload, &data));
        hand_on(destination, data, payload->size);
    } else {
        void *buffer = malloc(payload->size ? payload->size : 1);
        void *workspace = malloc(payload->workspace_size ? payload->workspace_size : 1);
        if (!buffer || !workspace) fail(path, "there is not enough memory for the program");
        status = modelfmt_read(payload, buffer, payload->size, workspace, payload->workspace_size);
        check(path, status);
        hand_on(destination, buffer, payload->size);
        free(workspace);
        free(buffer);
    }
    print_text("program ", program.name);
    printf(": %zu bytes, %s\n", payload->size, payload->in_place ? "in place" : "decoded");
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) {
        fprintf(stderr, "usage: load_model CONTAINER PROGRAM [KEY]\n");
        return EXIT_USAGE;
    }
    const char *path = argv[1];
    uint8_t key[MODELFMT_KEY_SIZE];
    modelfmt_options options = {0};
    if (argc == 4) {
        read_key(argv[3], key);
        options.keys = key;
        options.key_count = 1;
    }

    modelfmt_container container;
    modelfmt_model model;
    check(path, modelfmt_open_path(&container, path, &options));
    check(path, modelfmt_check_segments(&container));
    check(path, modelfmt_get_model(&container, 0, &model));
    printf("signature %s\n", options.keys ? "verified" : "not checked");
    print_model(path, &model);
    load_program(path, &model, argv[2]);
    modelfmt_close(&container);
    return EXIT_SUCCESS;
}
