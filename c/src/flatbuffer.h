/* A FlatBuffers reader that checks each offset as it follows it, and so needs no Verifier.
 *
 * A fault does not interrupt the caller. The accessor marks the reader as malformed and returns an
 * absent value, and every field of an absent table is absent. A function can therefore read all
 * that it needs, and ask `mft_status` once, before it acts on what it read. */

#ifndef MFT_FLATBUFFER_H
#define MFT_FLATBUFFER_H

#include "modelfmt.h"

typedef struct {
    const uint8_t *data;
    size_t size;
    bool malformed;
} mft_reader;

typedef struct {
    mft_reader *reader;
    const uint8_t *start; /* NULL if the table is absent. */
} mft_table;

typedef struct {
    const uint8_t *data; /* NULL if the vector is absent. */
    size_t count;
} mft_vector;

/* A vector of tables holds an offset of this many bytes for each. */
enum { OFFSET_SIZE = 4 };

mft_reader mft_reader_of(const modelfmt_container *container);

/* Marks the reader as malformed unless the condition holds. Returns the condition. */
bool mft_require(mft_reader *reader, bool condition);

/* Returns MODELFMT_MALFORMED_METADATA if the reader has met a fault, and else MODELFMT_OK. */
modelfmt_status mft_status(const mft_reader *reader);

/* Returns the status of a search that found nothing: the reader's fault, or MODELFMT_NOT_FOUND. */
modelfmt_status mft_not_found(const mft_reader *reader);

mft_table mft_root(mft_reader *reader);

/* Returns the `size` bytes of a scalar field, or NULL if it is absent. */
const uint8_t *mft_field(mft_table table, int id, size_t size);

/* These return a scalar field, or 0 if it is absent. `present` may be NULL. */
uint8_t mft_u8(mft_table table, int id);
uint64_t mft_u64(mft_table table, int id, bool *present);

mft_table mft_subtable(mft_table table, int id);
mft_vector mft_vector_of(mft_table table, int id, size_t element_size);
modelfmt_string mft_string(mft_table table, int id);
modelfmt_string mft_required_string(mft_table table, int id);

/* These return the data of a vector that must have `count` elements. An optional one may also be
 * absent, and is then NULL. */
const uint8_t *mft_column(mft_table table, int id, size_t element_size, size_t count);
const uint8_t *mft_optional_column(mft_table table, int id, size_t element_size, size_t count);

/* Returns an element of a vector of tables. An index past the end is a fault. */
mft_table mft_table_at(mft_reader *reader, mft_vector tables, size_t index);

/* Returns the index of the first table whose string field `id` is `key`, or else their count. */
size_t mft_find(mft_reader *reader, mft_vector tables, int id, modelfmt_string key);

#endif
