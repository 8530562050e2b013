/* Reads what the metadata says of models, and of their values, memory, tensors, weights and files.
 *
 * Each function reads only the tables that it is asked about, and checks them as it does. */

#include <string.h>

#include "bytes.h"
#include "flatbuffer.h"
#include "payload.h"
#include "schema.h"

#define MAX_WEIGHTS (UINT32_C(1) << 24)

enum { MAX_VALUE_DEPTH = 32 };

static mft_vector root_tables(mft_reader *reader, int id) {
    return mft_vector_of(mft_root(reader), id, OFFSET_SIZE);
}

/* Sets up a reader, and returns the model's table in it. */
static mft_table model_table(const modelfmt_model *model, mft_reader *reader) {
    *reader = mft_reader_of(model->container_);
    return (mft_table){reader, model->table_};
}

/* Reads a list of integers, none of which may be under `minimum`. */
static modelfmt_integers read_integers(mft_table table, int id, int64_t minimum) {
    mft_vector vector = mft_vector_of(table, id, 8);
    modelfmt_integers list = {vector.data, vector.count};
    for (size_t i = 0; i < list.count; i++)
        mft_require(table.reader, modelfmt_integer_at(list, i) >= minimum);
    return list;
}

/* Reads an optional size, which must be below 2^63. */
static uint64_t read_size(mft_table table, int id, bool *present) {
    uint64_t size = mft_u64(table, id, present);
    mft_require(table.reader, size <= INT64_MAX);
    return size;
}

/* ---- Free-form values ------------------------------------------------------------------------ */

/* Reads a field of the type [Value], which is a map. */
static modelfmt_value read_map(const modelfmt_container *container, mft_table table, int id) {
    mft_vector items = mft_vector_of(table, id, OFFSET_SIZE);
    return (modelfmt_value){
        .kind = MODELFMT_VALUE_MAP,
        .item_count = items.count,
        .container_ = container,
        .items_ = items.data,
    };
}

static double read_finite_real(mft_table table, int id) {
    const uint64_t exponent = UINT64_C(0x7FF) << 52;
    const uint8_t *field = mft_field(table, id, 8);
    if (!mft_require(table.reader, field && (load_u64(field) & exponent) != exponent)) return 0;
    return modelfmt_real_at((modelfmt_reals){field, 1}, 0);
}

static modelfmt_value read_value(const modelfmt_container *container, mft_table table) {
    modelfmt_value value = {.kind = MODELFMT_VALUE_ABSENT, .container_ = container};
    if (!table.start) return value;
    /* Our kinds are the schema's, moved up by one to make room for ABSENT. */
    int kind = mft_u8(table, VALUE_KIND) + 1;
    switch (kind) {
    case MODELFMT_VALUE_NULL:
        break;
    case MODELFMT_VALUE_BOOLEAN:
        value.integer = mft_u64(table, VALUE_INTEGER, NULL) != 0;
        break;
    case MODELFMT_VALUE_INTEGER:
        value.integer = (int64_t)mft_u64(table, VALUE_INTEGER, NULL);
        break;
    case MODELFMT_VALUE_REAL:
        value.real = read_finite_real(table, VALUE_REAL);
        break;
    case MODELFMT_VALUE_TEXT:
    case MODELFMT_VALUE_BIG_INTEGER:
        value.text = mft_required_string(table, VALUE_TEXT);
        break;
    case MODELFMT_VALUE_LIST:
    case MODELFMT_VALUE_MAP:
        value = read_map(container, table, VALUE_ITEMS);
        break;
    default:
        mft_require(table.reader, false);
        return value;
    }
    value.kind = (modelfmt_value_kind)kind;
    return value;
}

modelfmt_status modelfmt_get_item(const modelfmt_value *parent, size_t index,
                                  modelfmt_value *item) {
    if (index >= parent->item_count) return MODELFMT_NOT_FOUND;
    mft_reader reader = mft_reader_of(parent->container_);
    mft_require(&reader, parent->depth_ < MAX_VALUE_DEPTH);
    mft_vector items = {parent->items_, parent->item_count};
    mft_table table = mft_table_at(&reader, items, index);
    modelfmt_value value = read_value(parent->container_, table);
    if (parent->kind == MODELFMT_VALUE_MAP) value.key = mft_required_string(table, VALUE_KEY);
    value.depth_ = parent->depth_ + 1;
    *item = value; /* This comes last, since `item` may be `parent`. */
    return mft_status(&reader);
}

modelfmt_status modelfmt_find_item(const modelfmt_value *map, modelfmt_string key,
                                   modelfmt_value *item) {
    if (map->kind != MODELFMT_VALUE_MAP) return MODELFMT_NOT_FOUND;
    mft_reader reader = mft_reader_of(map->container_);
    size_t index = mft_find(&reader, (mft_vector){map->items_, map->item_count}, VALUE_KEY, key);
    return reader.malformed ? mft_status(&reader) : modelfmt_get_item(map, index, item);
}

/* ---- Models ---------------------------------------------------------------------------------- */

typedef struct {
    size_t count;
    mft_vector names, kinds;
    const uint8_t *name_ends, *sorted_rows, *kind, *segment, *size;
    const uint8_t *offset; /* NULL if every offset is 0. */
} weight_index;

static weight_index read_weight_index(mft_table model) {
    mft_table table = mft_subtable(model, MODEL_WEIGHTS);
    mft_vector name_ends = mft_vector_of(table, WEIGHT_INDEX_NAME_ENDS, 4);
    size_t rows = name_ends.count;
    mft_require(model.reader, rows <= MAX_WEIGHTS);
    weight_index index = {
        .count = rows,
        .names = mft_vector_of(table, WEIGHT_INDEX_NAMES, 1),
        .kinds = mft_vector_of(table, WEIGHT_INDEX_KINDS, OFFSET_SIZE),
        .name_ends = name_ends.data,
        .sorted_rows = mft_column(table, WEIGHT_INDEX_SORTED_ROWS, 4, rows),
        .kind = mft_column(table, WEIGHT_INDEX_KIND, 4, rows),
        .segment = mft_column(table, WEIGHT_INDEX_SEGMENT, 4, rows),
        .size = mft_column(table, WEIGHT_INDEX_SIZE, 8, rows),
        .offset = mft_optional_column(table, WEIGHT_INDEX_OFFSET, 8, rows),
    };
    if (model.reader->malformed) index.count = 0;
    return index;
}

modelfmt_status modelfmt_get_model(const modelfmt_container *container, size_t index,
                                   modelfmt_model *model) {
    if (index >= container->model_count) return MODELFMT_NOT_FOUND;
    mft_reader reader = mft_reader_of(container);
    mft_table table = mft_table_at(&reader, root_tables(&reader, CONTAINER_MODELS), index);
    model->name = mft_required_string(table, MODEL_NAME);
    model->entry = mft_string(table, MODEL_ENTRY);
    model->info = read_map(container, table, MODEL_INFO);
    model->build_options = read_map(container, table, MODEL_BUILD_OPTIONS);
    if (!model->build_options.items_) model->build_options.kind = MODELFMT_VALUE_ABSENT;
    model->vendor_quant_info = read_value(container, mft_subtable(table, MODEL_VENDOR_QUANT_INFO));
    model->device = mft_u64(table, MODEL_DEVICE, &model->has_device);
    model->input_count = mft_vector_of(table, MODEL_INPUTS, OFFSET_SIZE).count;
    model->output_count = mft_vector_of(table, MODEL_OUTPUTS, OFFSET_SIZE).count;
    model->weight_count = read_weight_index(table).count;
    model->file_count = mft_vector_of(table, MODEL_FILES, 4).count;
    model->container_ = container;
    model->table_ = table.start;
    return mft_status(&reader);
}

modelfmt_status modelfmt_find_model(const modelfmt_container *container, modelfmt_string name,
                                    modelfmt_model *model) {
    mft_reader reader = mft_reader_of(container);
    size_t index = mft_find(&reader, root_tables(&reader, CONTAINER_MODELS), MODEL_NAME, name);
    return reader.malformed ? mft_status(&reader) : modelfmt_get_model(container, index, model);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static modelfmt_basis read_basis(mft_table usage, int id, bool has_figure) {
    uint8_t basis = mft_u8(usage, id);
    if (!has_figure || basis > MODELFMT_BASIS_MEASURED) return MODELFMT_BASIS_UNKNOWN;
    return basis == MODELFMT_BASIS_UNKNOWN ? MODELFMT_BASIS_DECLARED : (modelfmt_basis)basis;
}

static modelfmt_figure read_figure(mft_table usage, int id, int basis_id) {
    modelfmt_figure figure;
    figure.bytes = read_size(usage, id, &figure.known);
    figure.basis = read_basis(usage, basis_id, figure.known);
    return figure;
}

static void add_bytes(mft_reader *reader, modelfmt_figure *sum, uint64_t bytes) {
    if (mft_require(reader, fits(sum->bytes, bytes, UINT64_MAX))) sum->bytes += bytes;
}

static modelfmt_figure sum_of_parts(mft_reader *reader, const modelfmt_memory *memory) {
    const modelfmt_figure *parts[] = {&memory->kernel, &memory->weights, &memory->inout,
                                      &memory->workspace};
    modelfmt_figure sum = {.known = true, .basis = MODELFMT_BASIS_COMPUTED};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        if (!parts[i]->known) return (modelfmt_figure){.known = false};
        if (parts[i]->basis == MODELFMT_BASIS_ESTIMATED) sum.basis = MODELFMT_BASIS_ESTIMATED;
        add_bytes(reader, &sum, parts[i]->bytes);
    }
    return sum;
}

modelfmt_status modelfmt_get_memory(const modelfmt_model *model, modelfmt_memory *memory) {
    mft_reader reader;
    mft_table usage = mft_subtable(model_table(model, &reader), MODEL_MEM_USAGE);
    memory->kernel = read_figure(usage, MEM_USAGE_KERNEL, MEM_USAGE_KERNEL_BASIS);
    memory->weights = read_figure(usage, MEM_USAGE_WEIGHTS, MEM_USAGE_WEIGHTS_BASIS);
    memory->inout = read_figure(usage, MEM_USAGE_INOUT, MEM_USAGE_INOUT_BASIS);

    modelfmt_integers areas = read_integers(usage, MEM_USAGE_WORKSPACE, 0);
    memory->workspace_areas = areas;
    memory->workspace = (modelfmt_figure){
        .known = areas.data != NULL,
        .basis = read_basis(usage, MEM_USAGE_WORKSPACE_BASIS, areas.data != NULL),
    };
    for (size_t i = 0; i < areas.count; i++)
        add_bytes(&reader, &memory->workspace, (uint64_t)modelfmt_integer_at(areas, i));

    memory->total = read_figure(usage, MEM_USAGE_TOTAL, MEM_USAGE_TOTAL_BASIS);
    if (!memory->total.known) memory->total = sum_of_parts(&reader, memory);
    return mft_status(&reader);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

/* Reads a list that has a number for each dimension of `shape`, unless it is absent. */
static modelfmt_integers read_dimensions(mft_table table, int id, int64_t minimum,
                                         modelfmt_integers shape) {
    modelfmt_integers list = read_integers(table, id, minimum);
    mft_require(table.reader, !list.data || (shape.data && list.count == shape.count));
    return list;
}

/* Reads all but the name, which a weight keeps elsewhere. */
static void read_tensor(mft_table table, bool is_weight, modelfmt_tensor *tensor) {
    modelfmt_integers shape = read_integers(table, TENSOR_SHAPE, -1);
    mft_require(table.reader, shape.count <= MODELFMT_MAX_RANK);
    tensor->dtype = mft_string(table, TENSOR_DTYPE);
    tensor->shape = shape;
    tensor->stride = read_dimensions(table, TENSOR_STRIDE, -1, shape);
    tensor->block_layout = read_dimensions(table, TENSOR_BLOCK_LAYOUT, 1, shape);
    tensor->upper_bound = read_dimensions(table, TENSOR_UPPER_BOUND, -1, shape);
    tensor->format = mft_string(table, TENSOR_FORMAT);
    tensor->runtime_format = mft_string(table, TENSOR_RUNTIME_FORMAT);
    tensor->mem_type = mft_string(table, TENSOR_MEM_TYPE);
    tensor->alias = mft_string(table, TENSOR_ALIAS);
    tensor->sharing_tag = mft_string(table, TENSOR_SHARING_TAG);
    tensor->allocated_size = read_size(table, TENSOR_ALLOCATED_SIZE, &tensor->has_allocated_size);
    tensor->is_weight_ = is_weight;
}

static modelfmt_status get_io(const modelfmt_model *model, int id, size_t index,
                              modelfmt_tensor *tensor) {
    mft_reader reader;
    mft_vector tensors = mft_vector_of(model_table(model, &reader), id, OFFSET_SIZE);
    if (index >= tensors.count) return mft_not_found(&reader);
    mft_table table = mft_table_at(&reader, tensors, index);
    tensor->name = mft_required_string(table, TENSOR_NAME);
    read_tensor(table, false, tensor);
    return mft_status(&reader);
}

modelfmt_status modelfmt_get_input(const modelfmt_model *model, size_t index,
                                   modelfmt_tensor *input) {
    return get_io(model, MODEL_INPUTS, index, input);
}

modelfmt_status modelfmt_get_output(const modelfmt_model *model, size_t index,
                                    modelfmt_tensor *output) {
    return get_io(model, MODEL_OUTPUTS, index, output);
}

static void read_quant(const modelfmt_container *container, mft_table table,
                       modelfmt_quant *quant) {
    mft_vector scale = mft_vector_of(table, QUANT_SCALE, 8);
    mft_vector zero_point = mft_vector_of(table, QUANT_ZERO_POINT, 8);
    const uint8_t *axis = mft_field(table, QUANT_AXIS, 4);
    quant->dtype = mft_string(table, QUANT_DTYPE);
    quant->scale = (modelfmt_reals){scale.data, scale.count};
    quant->zero_point = (modelfmt_integers){zero_point.data, zero_point.count};
    quant->has_axis = axis != NULL;
    quant->axis = axis ? (int32_t)load_u32(axis) : 0;
    quant->block_size = read_size(table, QUANT_BLOCK_SIZE, &quant->has_block_size);
    mft_require(table.reader, !quant->has_block_size || quant->block_size > 0);
    quant->scale_from = mft_string(table, QUANT_SCALE_FROM);
    quant->zero_point_from = mft_string(table, QUANT_ZERO_POINT_FROM);
    quant->scheme = mft_string(table, QUANT_SCHEME);
    quant->parameters = read_map(container, table, QUANT_PARAMETERS);
}

modelfmt_status modelfmt_get_quant(const modelfmt_model *model, const modelfmt_tensor *tensor,
                                   modelfmt_quant *quant) {
    mft_reader reader;
    mft_table table = model_table(model, &reader);
    mft_vector entries = mft_vector_of(table, MODEL_QUANT_INFO, OFFSET_SIZE);
    size_t index = mft_find(&reader, entries, QUANT_TENSOR, tensor->name);
    if (index == entries.count) {
        bool has_inner_quant = mft_vector_of(table, MODEL_INNER_QUANT, 4).count > 0;
        if (reader.malformed) return mft_status(&reader);
        return tensor->is_weight_ && has_inner_quant ? MODELFMT_INNER_QUANT : MODELFMT_NO_QUANT;
    }
    read_quant(model->container_, mft_table_at(&reader, entries, index), quant);
    if (quant->has_axis && tensor->shape.data) {
        int32_t rank = (int32_t)tensor->shape.count;
        mft_require(&reader, quant->axis >= -rank && quant->axis < rank);
    }
    return mft_status(&reader);
}

/* ---- Weights --------------------------------------------------------------------------------- */

static modelfmt_string weight_name(mft_reader *reader, const weight_index *index, size_t row) {
    if (!mft_require(reader, row < index->count)) return modelfmt_str("");
    uint32_t start = row == 0 ? 0 : load_u32(index->name_ends + 4 * (row - 1));
    uint32_t end = load_u32(index->name_ends + 4 * row);
    if (!mft_require(reader, start <= end && end <= index->names.count) || start == end)
        return modelfmt_str("");
    return (modelfmt_string){(const char *)index->names.data + start, end - start};
}

/* Returns the width in bits of a numeric dtype, or 0 for any other, such as ggml's Q4_K. */
static uint32_t element_bits(modelfmt_string dtype) {
    static const char families[][8] = {"INT", "UINT", "FLOAT", "BFLOAT", "COMPLEX"};
    if (modelfmt_equal(dtype, modelfmt_str("BOOL"))) return 8;
    for (size_t family = 0; family < sizeof families / sizeof *families; family++) {
        size_t i = strlen(families[family]);
        if (dtype.size <= i || memcmp(dtype.data, families[family], i) != 0) continue;
        uint32_t bits = 0;
        for (; i < dtype.size && dtype.data[i] >= '0' && dtype.data[i] <= '9' && bits < 100; i++)
            bits = 10 * bits + (uint32_t)(dtype.data[i] - '0');
        return bits;
    }
    return 0;
}

/* Returns whether `size` bytes have room for all of a tensor's elements. */
static bool has_room(const modelfmt_tensor *tensor, size_t size) {
    uint32_t bits = element_bits(tensor->dtype);
    if (bits == 0 || !tensor->shape.data) return true;
    /* Dividing the room by each dimension cannot overflow, as multiplying them could. */
    uint64_t room = (uint64_t)size * 8 / bits;
    for (size_t i = 0; i < tensor->shape.count; i++) {
        int64_t length = modelfmt_integer_at(tensor->shape, i);
        if (length <= 0) return true; /* It is empty, or its size is unknown. */
        room /= (uint64_t)length;
    }
    return room > 0;
}

modelfmt_status modelfmt_get_weight(const modelfmt_model *model, size_t row,
                                    modelfmt_weight *weight) {
    mft_reader reader;
    weight_index index = read_weight_index(model_table(model, &reader));
    if (row >= index.count) return mft_not_found(&reader);
    mft_table kind = mft_table_at(&reader, index.kinds, load_u32(index.kind + 4 * row));
    weight->tensor.name = weight_name(&reader, &index, row);
    read_tensor(kind, true, &weight->tensor);
    if (reader.malformed) return mft_status(&reader);

    uint64_t offset = index.offset ? load_u64(index.offset + 8 * row) : 0;
    modelfmt_payload *payload = &weight->payload;
    modelfmt_status status = mft_weight_payload(model->container_, index.segment + 4 * row, offset,
                                                load_u64(index.size + 8 * row), payload);
    if (status != MODELFMT_OK || payload->readable_ == MODELFMT_NOT_STORED_PLAINLY) return status;
    return has_room(&weight->tensor, payload->size) ? MODELFMT_OK : MODELFMT_MALFORMED_METADATA;
}

/* Orders names by their unsigned bytes, as `sorted_rows` does. */
static int compare_names(modelfmt_string a, modelfmt_string b) {
    size_t common = a.size < b.size ? a.size : b.size;
    int order = common == 0 ? 0 : memcmp(a.data, b.data, common);
    return order != 0 ? order : (a.size > b.size) - (a.size < b.size);
}

modelfmt_status modelfmt_find_weight(const modelfmt_model *model, modelfmt_string name,
                                     modelfmt_weight *weight) {
    if (!name.data) return MODELFMT_NOT_FOUND;
    mft_reader reader;
    weight_index index = read_weight_index(model_table(model, &reader));
    size_t low = 0, high = index.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        size_t row = load_u32(index.sorted_rows + 4 * middle);
        int order = compare_names(weight_name(&reader, &index, row), name);
        if (reader.malformed) break;
        if (order == 0) return modelfmt_get_weight(model, row, weight);
        if (order < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return mft_not_found(&reader);
}

/* ---- Files ----------------------------------------------------------------------------------- */

modelfmt_status modelfmt_get_file(const modelfmt_container *container, size_t index,
                                  modelfmt_file *file) {
    if (index >= container->file_count) return MODELFMT_NOT_FOUND;
    mft_reader reader = mft_reader_of(container);
    mft_table table = mft_table_at(&reader, root_tables(&reader, CONTAINER_FILES), index);
    file->name = mft_required_string(table, FILE_NAME);
    file->role = mft_string(table, FILE_ROLE);
    file->format = mft_string(table, FILE_FORMAT);
    uint64_t size = read_size(table, FILE_SIZE, NULL);
    const uint8_t *digest = mft_column(table, FILE_DIGEST, 1, MODELFMT_DIGEST_SIZE);
    mft_vector segments = mft_vector_of(table, FILE_SEGMENTS, 4);
    if (reader.malformed) return mft_status(&reader);
    return mft_file_payload(container, segments, size, digest, &file->payload);
}

modelfmt_status modelfmt_find_file(const modelfmt_container *container, modelfmt_string name,
                                   modelfmt_file *file) {
    mft_reader reader = mft_reader_of(container);
    size_t index = mft_find(&reader, root_tables(&reader, CONTAINER_FILES), FILE_NAME, name);
    return reader.malformed ? mft_status(&reader) : modelfmt_get_file(container, index, file);
}

modelfmt_status modelfmt_get_model_file(const modelfmt_model *model, size_t index,
                                        modelfmt_file *file) {
    mft_reader reader;
    mft_vector files = mft_vector_of(model_table(model, &reader), MODEL_FILES, 4);
    if (index >= files.count) return mft_not_found(&reader);
    uint32_t in_container = load_u32(files.data + 4 * index);
    if (in_container >= model->container_->file_count) return MODELFMT_MALFORMED_METADATA;
    return modelfmt_get_file(model->container_, in_container, file);
}

modelfmt_status modelfmt_get_program(const modelfmt_model *model, modelfmt_file *program) {
    modelfmt_status status = modelfmt_get_model_file(model, 0, program);
    if (status != MODELFMT_OK) return status;
    return modelfmt_equal(program->role, modelfmt_str("program")) ? status : MODELFMT_NOT_FOUND;
}
