/* Follows a FlatBuffer's offsets, and gives callers the strings and lists that lie in it. */

#include "flatbuffer.h"

#include <string.h>

#include "bytes.h"

/* A vtable starts with its own size and the table's. An entry for each field follows. */
enum { VTABLE_HEADER_SIZE = 4, VTABLE_ENTRY_SIZE = 2 };

/* A double is copied from its bits, so it must be IEEE 754's binary64. */
typedef char double_has_64_bits[sizeof(double) == sizeof(uint64_t) ? 1 : -1];

mft_reader mft_reader_of(const modelfmt_container *container) {
    mft_reader reader = {NULL, container->flatbuffer_size_, false};
    if (container->data_) reader.data = container->data_ + container->flatbuffer_offset_;
    return reader;
}

bool mft_require(mft_reader *reader, bool condition) {
    if (!condition) reader->malformed = true;
    return condition;
}

modelfmt_status mft_status(const mft_reader *reader) {
    return reader->malformed ? MODELFMT_MALFORMED_METADATA : MODELFMT_OK;
}

modelfmt_status mft_not_found(const mft_reader *reader) {
    return reader->malformed ? MODELFMT_MALFORMED_METADATA : MODELFMT_NOT_FOUND;
}

/* Returns the `size` bytes that lie `distance` from `origin`, or NULL if they are not all in the
 * buffer. Every pointer into the buffer comes from here. */
static const uint8_t *locate(mft_reader *reader, const uint8_t *origin, int64_t distance,
                             uint64_t size) {
    int64_t position = (origin - reader->data) + distance;
    if (!mft_require(reader, position >= 0 && fits((uint64_t)position, size, reader->size)))
        return NULL;
    return reader->data + (size_t)position;
}

/* Returns the table or vector to which an offset points. Both start with four bytes. */
static const uint8_t *follow(mft_reader *reader, const uint8_t *offset) {
    if (!offset || !mft_require(reader, load_u32(offset) >= OFFSET_SIZE)) return NULL;
    return locate(reader, offset, load_u32(offset), 4);
}

mft_table mft_root(mft_reader *reader) {
    bool is_ours = reader->size >= 8 && memcmp(reader->data + OFFSET_SIZE, "MFT1", 4) == 0;
    return (mft_table){reader, mft_require(reader, is_ours) ? follow(reader, reader->data) : NULL};
}

const uint8_t *mft_field(mft_table table, int id, size_t size) {
    if (!table.start) return NULL;
    int64_t to_vtable = -(int64_t)(int32_t)load_u32(table.start);
    const uint8_t *vtable = locate(table.reader, table.start, to_vtable, VTABLE_HEADER_SIZE);
    if (!vtable || !locate(table.reader, vtable, 0, load_u16(vtable))) return NULL;

    int entry = VTABLE_HEADER_SIZE + VTABLE_ENTRY_SIZE * id;
    if (entry + VTABLE_ENTRY_SIZE > load_u16(vtable)) return NULL;
    uint16_t offset = load_u16(vtable + entry);
    return offset ? locate(table.reader, table.start, offset, size) : NULL;
}

uint8_t mft_u8(mft_table table, int id) {
    const uint8_t *field = mft_field(table, id, 1);
    return field ? *field : 0;
}

uint64_t mft_u64(mft_table table, int id, bool *present) {
    const uint8_t *field = mft_field(table, id, 8);
    if (present) *present = field != NULL;
    return field ? load_u64(field) : 0;
}

mft_table mft_subtable(mft_table table, int id) {
    return (mft_table){table.reader, follow(table.reader, mft_field(table, id, OFFSET_SIZE))};
}

mft_vector mft_vector_of(mft_table table, int id, size_t element_size) {
    const uint8_t *length = follow(table.reader, mft_field(table, id, OFFSET_SIZE));
    if (!length) return (mft_vector){NULL, 0};
    uint32_t count = load_u32(length);
    const uint8_t *data = locate(table.reader, length, 4, (uint64_t)count * element_size);
    return (mft_vector){data, data ? count : 0};
}

modelfmt_string mft_string(mft_table table, int id) {
    mft_vector bytes = mft_vector_of(table, id, 1);
    return (modelfmt_string){(const char *)bytes.data, bytes.count};
}

modelfmt_string mft_required_string(mft_table table, int id) {
    modelfmt_string string = mft_string(table, id);
    mft_require(table.reader, string.data != NULL);
    return string;
}

const uint8_t *mft_column(mft_table table, int id, size_t element_size, size_t count) {
    mft_vector vector = mft_vector_of(table, id, element_size);
    mft_require(table.reader, vector.count == count);
    return vector.data;
}

const uint8_t *mft_optional_column(mft_table table, int id, size_t element_size, size_t count) {
    return mft_field(table, id, OFFSET_SIZE) ? mft_column(table, id, element_size, count) : NULL;
}

mft_table mft_table_at(mft_reader *reader, mft_vector tables, size_t index) {
    if (!mft_require(reader, index < tables.count)) return (mft_table){reader, NULL};
    return (mft_table){reader, follow(reader, tables.data + OFFSET_SIZE * index)};
}

size_t mft_find(mft_reader *reader, mft_vector tables, int id, modelfmt_string key) {
    /* Distinct names fit into the buffer together. That keeps the search linear in its size, even
     * if every table points at the same long name. */
    size_t room = reader->size;
    for (size_t index = 0; index < tables.count && !reader->malformed; index++) {
        modelfmt_string name = mft_required_string(mft_table_at(reader, tables, index), id);
        if (modelfmt_equal(name, key)) return index;
        if (mft_require(reader, name.size <= room)) room -= name.size;
    }
    return tables.count;
}

modelfmt_string modelfmt_str(const char *text) {
    return (modelfmt_string){text, strlen(text)};
}

bool modelfmt_equal(modelfmt_string a, modelfmt_string b) {
    return a.data && b.data && a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

int64_t modelfmt_integer_at(modelfmt_integers list, size_t index) {
    return index < list.count ? (int64_t)load_u64(list.data + 8 * index) : INT64_MIN;
}

double modelfmt_real_at(modelfmt_reals list, size_t index) {
    const uint64_t quiet_nan = UINT64_C(0x7FF8) << 48;
    uint64_t bits = index < list.count ? load_u64(list.data + 8 * index) : quiet_nan;
    double real;
    memcpy(&real, &bits, sizeof real);
    return real;
}
