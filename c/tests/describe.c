#undef NDEBUG

#include "describe.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static FILE *output;
static size_t budget;

static bool spend(size_t cost) {
    if (cost > budget) return false;
    budget -= cost;
    return true;
}

/* ---- JSON ------------------------------------------------------------------------------------ */

static void emit(const char *format, ...) {
    if (!output) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(output, format, arguments);
    va_end(arguments);
}

static void key(const char *name) {
    emit(", \"%s\": ", name);
}

static void separate(size_t index) {
    if (index > 0) emit(", ");
}

static bool succeeded(modelfmt_status status) {
    if (status != MODELFMT_OK) emit("{\"error\": \"%s\"}", modelfmt_message(status));
    return status == MODELFMT_OK;
}

static void show_text(modelfmt_string text) {
    emit(text.data ? "\"" : "null");
    for (size_t i = 0; i < text.size && spend(1); i++) {
        unsigned char byte = (unsigned char)text.data[i];
        emit(byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\' ? "%c" : "\\u%04x", byte);
    }
    if (text.data) emit("\"");
}

static void show_real(double real) {
    emit(isfinite(real) ? "%.17e" : "NaN", real);
}

static void text_field(const char *name, modelfmt_string text) {
    key(name);
    show_text(text);
}

static void size_field(const char *name, bool present, uint64_t size) {
    key(name);
    emit(present ? "%llu" : "null", (unsigned long long)size);
}

static void integers_field(const char *name, modelfmt_integers list) {
    key(name);
    emit(list.data ? "[" : "null");
    for (size_t i = 0; i < list.count && spend(1); i++) {
        separate(i);
        emit("%lld", (long long)modelfmt_integer_at(list, i));
    }
    if (list.data) emit("]");
    assert(modelfmt_integer_at(list, list.count) == INT64_MIN);
}

static void reals_field(const char *name, modelfmt_reals list) {
    key(name);
    emit(list.data ? "[" : "null");
    for (size_t i = 0; i < list.count && spend(1); i++) {
        separate(i);
        show_real(modelfmt_real_at(list, i));
    }
    if (list.data) emit("]");
    assert(isnan(modelfmt_real_at(list, list.count)));
}

/* ---- Values ---------------------------------------------------------------------------------- */

static void show_value(const modelfmt_value *value);

/* A map is shown as a list of keys and values in turn, since its order matters. */
static void show_items(const modelfmt_value *parent) {
    bool is_map = parent->kind == MODELFMT_VALUE_MAP;
    modelfmt_value item, found;
    emit(is_map ? "{\"map\": [" : "{\"list\": [");
    for (size_t i = 0; i < parent->item_count && spend(1); i++) {
        separate(i);
        if (!succeeded(modelfmt_get_item(parent, i, &item))) continue;
        if (is_map) {
            if (!succeeded(modelfmt_find_item(parent, item.key, &found))) continue;
            show_text(found.key);
            emit(", ");
        }
        show_value(&item);
    }
    emit("]}");
    assert(modelfmt_get_item(parent, parent->item_count, &item) == MODELFMT_NOT_FOUND);
}

static void show_value(const modelfmt_value *value) {
    switch (value->kind) {
    case MODELFMT_VALUE_ABSENT:
    case MODELFMT_VALUE_NULL:
        emit("null");
        break;
    case MODELFMT_VALUE_BOOLEAN:
        emit(value->integer ? "true" : "false");
        break;
    case MODELFMT_VALUE_INTEGER:
        emit("%lld", (long long)value->integer);
        break;
    case MODELFMT_VALUE_REAL:
        assert(isfinite(value->real));
        show_real(value->real);
        break;
    case MODELFMT_VALUE_TEXT:
        show_text(value->text);
        break;
    case MODELFMT_VALUE_BIG_INTEGER:
        emit("{\"hexadecimal\": ");
        show_text(value->text);
        emit("}");
        break;
    case MODELFMT_VALUE_LIST:
    case MODELFMT_VALUE_MAP:
        show_items(value);
        break;
    }
}

static void value_field(const char *name, const modelfmt_value *value) {
    key(name);
    show_value(value);
}

/* ---- Payload --------------------------------------------------------------------------------- */

static unsigned long crc32_of(const uint8_t *data, size_t size) {
    static uint32_t table[256];
    for (uint32_t byte = table[255] ? 256 : 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
        table[byte] = crc;
    }
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; output && i < size; i++) crc = crc >> 8 ^ table[(crc ^ data[i]) & 0xFF];
    return (uint32_t)~crc;
}

/* Reads into buffers that are misaligned, and end where their allocations do. */
static void payload_field(const modelfmt_payload *payload) {
    size_t size = payload->size, needed = payload->workspace_size;
    key("payload");
    if (!succeeded(spend(size / 1024 + needed / 1024) ? MODELFMT_OK : MODELFMT_TOO_LARGE)) return;
    uint8_t *buffer = calloc(size + 1, 1), *workspace = malloc(needed + 1);
    assert(buffer && workspace);
    uint8_t *data = buffer + 1;

    const void *mapped;
    modelfmt_status mapping = modelfmt_map(payload, &mapped);
    modelfmt_status reading = modelfmt_read(payload, data, size, workspace + 1, needed);
    assert((mapping == MODELFMT_OK) == (mapped != NULL));
    assert(payload->in_place ? mapping == reading : mapping != MODELFMT_OK);
    if (succeeded(reading)) {
        assert(!mapped || memcmp(mapped, data, size) == 0);
        assert(!size || modelfmt_read(payload, data, size - 1, workspace, needed) ==
                            MODELFMT_BUFFER_TOO_SMALL);
        assert(!needed || modelfmt_read(payload, data, size, workspace, needed - 1) ==
                              MODELFMT_WORKSPACE_TOO_SMALL);
        emit("{\"crc32\": %lu", crc32_of(data, size));
        size_field("size", true, size);
        emit(", \"in_place\": %s}", payload->in_place ? "true" : "false");
    } else {
        assert(memcmp(buffer, data, size) == 0); /* It is all zeros. */
    }
    free(workspace);
    free(buffer);
}

/* ---- Models ---------------------------------------------------------------------------------- */

static void show_quant(const modelfmt_model *model, const modelfmt_tensor *tensor) {
    modelfmt_quant quant;
    if (!succeeded(modelfmt_get_quant(model, tensor, &quant))) return;
    emit(quant.has_axis ? "{\"axis\": %ld" : "{\"axis\": null", (long)quant.axis);
    text_field("dtype", quant.dtype);
    reals_field("scale", quant.scale);
    integers_field("zero_point", quant.zero_point);
    size_field("block_size", quant.has_block_size, quant.block_size);
    text_field("scale_from", quant.scale_from);
    text_field("zero_point_from", quant.zero_point_from);
    text_field("scheme", quant.scheme);
    value_field("parameters", &quant.parameters);
    emit("}");
}

static void show_tensor(const modelfmt_model *model, const modelfmt_tensor *tensor,
                        const modelfmt_payload *payload) {
    emit("{\"quant\": ");
    show_quant(model, tensor);
    text_field("name", tensor->name);
    text_field("dtype", tensor->dtype);
    integers_field("shape", tensor->shape);
    integers_field("stride", tensor->stride);
    integers_field("block_layout", tensor->block_layout);
    integers_field("upper_bound", tensor->upper_bound);
    text_field("format", tensor->format);
    text_field("runtime_format", tensor->runtime_format);
    text_field("mem_type", tensor->mem_type);
    text_field("alias", tensor->alias);
    text_field("sharing_tag", tensor->sharing_tag);
    size_field("allocated_size", tensor->has_allocated_size, tensor->allocated_size);
    if (payload) payload_field(payload);
    emit("}");
}

static void io_field(const char *name, const modelfmt_model *model, size_t count,
                     modelfmt_status (*get)(const modelfmt_model *, size_t, modelfmt_tensor *)) {
    modelfmt_tensor tensor;
    key(name);
    emit("[");
    for (size_t i = 0; i < count && spend(1); i++) {
        separate(i);
        if (succeeded(get(model, i, &tensor))) show_tensor(model, &tensor, NULL);
    }
    emit("]");
    assert(get(model, count, &tensor) == MODELFMT_NOT_FOUND);
}

static void show_weights(const modelfmt_model *model) {
    modelfmt_weight weight;
    emit("[");
    for (size_t i = 0; i < model->weight_count && spend(1); i++) {
        separate(i);
        if (succeeded(modelfmt_get_weight(model, i, &weight)) &&
            succeeded(modelfmt_find_weight(model, weight.tensor.name, &weight)))
            show_tensor(model, &weight.tensor, &weight.payload);
    }
    emit("]");
    assert(modelfmt_get_weight(model, model->weight_count, &weight) == MODELFMT_NOT_FOUND);
}

static void show_figure(modelfmt_figure figure) {
    static const char *bases[] = {"unknown", "declared", "computed", "estimated", "measured"};
    emit(figure.known ? "[%llu, \"%s\"]" : "null", (unsigned long long)figure.bytes,
         bases[figure.basis]);
}

static void figure_field(const char *name, modelfmt_figure figure) {
    key(name);
    show_figure(figure);
}

static void show_memory(const modelfmt_model *model) {
    modelfmt_memory memory;
    if (!succeeded(modelfmt_get_memory(model, &memory))) return;
    emit("{\"total\": ");
    show_figure(memory.total);
    figure_field("kernel", memory.kernel);
    figure_field("weights", memory.weights);
    figure_field("inout", memory.inout);
    figure_field("workspace", memory.workspace);
    integers_field("workspace_areas", memory.workspace_areas);
    emit("}");
}

static void show_model(const modelfmt_model *model) {
    modelfmt_file file;
    emit("{\"memory\": ");
    show_memory(model);
    text_field("name", model->name);
    text_field("entry", model->entry);
    value_field("info", &model->info);
    value_field("build_options", &model->build_options);
    value_field("vendor_quant_info", &model->vendor_quant_info);
    size_field("device", model->has_device, model->device);
    io_field("inputs", model, model->input_count, modelfmt_get_input);
    io_field("outputs", model, model->output_count, modelfmt_get_output);
    key("weights");
    show_weights(model);
    key("program");
    if (succeeded(modelfmt_get_program(model, &file))) show_text(file.name);
    key("files");
    emit("[");
    for (size_t i = 0; i < model->file_count && spend(1); i++) {
        separate(i);
        if (succeeded(modelfmt_get_model_file(model, i, &file))) show_text(file.name);
    }
    emit("]}");
}

static void show_file(const modelfmt_file *file) {
    emit("{\"name\": ");
    show_text(file->name);
    text_field("role", file->role);
    text_field("format", file->format);
    payload_field(&file->payload);
    emit("}");
}

void describe(FILE *destination, const modelfmt_container *container, size_t allowed) {
    output = destination;
    budget = allowed;
    emit("{\"content_digest\": \"");
    for (int i = 0; i < MODELFMT_DIGEST_SIZE; i++) emit("%02x", container->content_digest[i]);
    emit("\", \"models\": [");
    for (size_t i = 0; i < container->model_count && spend(1); i++) {
        modelfmt_model model;
        separate(i);
        if (succeeded(modelfmt_get_model(container, i, &model)) &&
            succeeded(modelfmt_find_model(container, model.name, &model)))
            show_model(&model);
    }
    emit("], \"files\": [");
    for (size_t i = 0; i < container->file_count && spend(1); i++) {
        modelfmt_file file;
        separate(i);
        if (succeeded(modelfmt_get_file(container, i, &file)) &&
            succeeded(modelfmt_find_file(container, file.name, &file)))
            show_file(&file);
    }
    emit("]}");
}
