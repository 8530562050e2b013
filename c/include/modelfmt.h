/* A loader for modelfmt containers, in C99. docs/c.md is its manual.
 *
 * These rules hold throughout:
 *
 *  - The loader allocates nothing and has no global state. The caller owns every struct. Strings,
 *    lists and mapped payload point into the container's bytes, and models, values and payloads
 *    point to the `modelfmt_container`. Do not move or change the bytes or that struct while
 *    anything that points to them is in use.
 *  - A function that can fail returns a status. Use its result only after MODELFMT_OK.
 *  - What the file does not state is absent, not zero. An absent string or list has a NULL
 *    pointer, and an optional number has a flag beside it.
 *  - Threads may share whatever a function takes as const.
 *  - Members whose names end in an underscore are private.
 *  - No name and no number of an enum ever changes. A later release may add to any enum or struct,
 *    so initialize members by name, and compile your program again when you update the loader.
 */

#ifndef MODELFMT_H
#define MODELFMT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODELFMT_DIGEST_SIZE 32 /* The bytes of a BLAKE3 digest. */
#define MODELFMT_KEY_SIZE 32    /* The bytes of an Ed25519 public key. */
#define MODELFMT_MAX_RANK 32    /* No tensor has more dimensions. */

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum {
    MODELFMT_OK = 0,

    /* The container does not have what was asked for, or not in that form. */
    MODELFMT_NOT_FOUND = 1,
    MODELFMT_NO_QUANT = 2,
    MODELFMT_INNER_QUANT = 3,
    MODELFMT_NOT_IN_PLACE = 4,
    MODELFMT_NOT_STORED_PLAINLY = 5,

    /* The call is wrong, or the system refused it. */
    MODELFMT_INVALID_OPTIONS = 20,
    MODELFMT_BUFFER_TOO_SMALL = 21,
    MODELFMT_WORKSPACE_TOO_SMALL = 22,
    MODELFMT_SYSTEM_ERROR = 23,

    /* The file is damaged, or is not a container. */
    MODELFMT_NOT_A_CONTAINER = 40,
    MODELFMT_TRUNCATED = 41,
    MODELFMT_DAMAGED_HEADER = 42,
    MODELFMT_DAMAGED_METADATA = 43,
    MODELFMT_DAMAGED_PAYLOAD = 44,
    MODELFMT_MALFORMED_HEADER = 45,
    MODELFMT_MALFORMED_METADATA = 46,
    MODELFMT_MALFORMED_PAYLOAD = 47,
    MODELFMT_MALFORMED_SIGNATURES = 48,

    /* The file is not the one that the caller trusts. */
    MODELFMT_UNSIGNED = 60,
    MODELFMT_UNTRUSTED_SIGNER = 61,
    MODELFMT_BAD_SIGNATURE = 62,
    MODELFMT_WRONG_CONTENT = 63,

    /* The file may be sound, but this release, build or processor cannot read it. */
    MODELFMT_NEWER_FORMAT = 80,
    MODELFMT_UNKNOWN_CODEC = 81,
    MODELFMT_BUILT_WITHOUT_DECOMPRESSION = 82,
    MODELFMT_BUILT_WITHOUT_SIGNATURES = 83,
    MODELFMT_TOO_LARGE = 84
} modelfmt_status;

/* Returns a constant sentence in lower case that explains a status. It is never NULL. */
const char *modelfmt_message(modelfmt_status status);

/* ---- Strings and lists ----------------------------------------------------------------------- */

/* Text that is meant to be UTF-8. It may hold any byte, and need not end in a NUL. */
typedef struct {
    const char *data;
    size_t size;
} modelfmt_string;

/* Lists of numbers. They may be unaligned, so read them with the functions below. */
typedef struct {
    const uint8_t *data;
    size_t count;
} modelfmt_integers;

typedef struct {
    const uint8_t *data;
    size_t count;
} modelfmt_reals;

/* Returns a view of a C string, which must not be NULL. */
modelfmt_string modelfmt_str(const char *text);

/* Returns whether both strings are present and have the same bytes. */
bool modelfmt_equal(modelfmt_string a, modelfmt_string b);

/* These return one number of a list. Past its end, they return INT64_MIN and NaN. */
int64_t modelfmt_integer_at(modelfmt_integers list, size_t index);
double modelfmt_real_at(modelfmt_reals list, size_t index);

/* ---- Containers ------------------------------------------------------------------------------ */

/* How payload is checked before it is handed out. The header and metadata are always checked. */
typedef enum {
    /* By BLAKE3. This is the default, and the only choice with keys or a pinned digest. */
    MODELFMT_CHECK_DIGESTS = 0,
    /* By XXH3, which is faster and finds damage, but not forgery. If the file has no checksums, or
     * the build has no xxHash, the digests are checked instead. */
    MODELFMT_CHECK_CHECKSUMS = 1,
    /* Only the payload's bounds are checked. */
    MODELFMT_CHECK_NOTHING = 2
} modelfmt_check;

/* Start from all zeros, which are the defaults. */
typedef struct {
    /* The trusted public keys, of MODELFMT_KEY_SIZE bytes each, end to end. The container must
     * have a valid signature by one of them. Give both members or neither. */
    const uint8_t *keys;
    size_t key_count;
    /* The `content_digest` that the container must have, or NULL. This needs no libsodium. */
    const uint8_t *pinned_digest;
    modelfmt_check check;
} modelfmt_options;

typedef struct {
    uint16_t major_version, minor_version;
    size_t model_count, file_count;
    /* The BLAKE3 of the FlatBuffer, which holds the digests of all the payload. Signing leaves it
     * as it is, and an edit changes it. */
    uint8_t content_digest[MODELFMT_DIGEST_SIZE];

    const uint8_t *data_;
    size_t header_size_, flatbuffer_offset_, flatbuffer_size_, mapped_size_;
    modelfmt_check check_;
    bool segments_checked_;
} modelfmt_container;

/* Opens the container that starts at `data`. Any bytes past its end are ignored, so `size` may be
 * that of a flash partition. `options` may be NULL, and is not used after the call.
 *
 * This checks the header, the metadata's digest, and any pinned digest and signature, all before
 * the metadata is parsed. It reads no payload. The loader needs no alignment, but payload is only
 * as well aligned as `data` is. */
modelfmt_status modelfmt_open(modelfmt_container *container, const void *data, size_t size,
                              const modelfmt_options *options);

/* Maps a file and opens it. After MODELFMT_SYSTEM_ERROR, `errno` gives the cause. The file may be
 * edited, signed or replaced by a rename while it is open, but must not be overwritten.
 *
 * This and `modelfmt_close` need POSIX, and exist only in a build with MODELFMT_WITH_PATHS. */
modelfmt_status modelfmt_open_path(modelfmt_container *container, const char *path,
                                   const modelfmt_options *options);

/* Unmaps what `modelfmt_open_path` mapped. It is harmless after either open, also a failed one. */
void modelfmt_close(modelfmt_container *container);

/* Checks the stored bytes of every segment now, so that later calls need not. Call it before you
 * read many weights of a program that is not cut, or each of them checks the whole program. With
 * MODELFMT_CHECK_NOTHING, the status is MODELFMT_INVALID_OPTIONS. */
modelfmt_status modelfmt_check_segments(modelfmt_container *container);

/* ---- Payload --------------------------------------------------------------------------------- */

/* The bytes of a file or a weight, which have not been read or checked yet. */
typedef struct {
    size_t size;           /* Its size in bytes, once decoded. */
    bool in_place;         /* Whether `modelfmt_map` can point at it. */
    size_t workspace_size; /* What `modelfmt_read` needs. It is 0 unless it must decompress. */

    const modelfmt_container *container_;
    const uint8_t *segments_, *digest_;
    size_t segment_count_, offset_;
    modelfmt_status readable_;
} modelfmt_payload;

/* Checks the payload, and points `*data` at it within the container. If it is cut or compressed,
 * the status is MODELFMT_NOT_IN_PLACE. After any error, `*data` is NULL. */
modelfmt_status modelfmt_map(const modelfmt_payload *payload, const void **data);

/* Checks the payload, and copies or decodes it into `buffer`. After an error, the buffer holds none
 * of the payload. `workspace` need not be aligned, and may be NULL if the payload needs none. */
modelfmt_status modelfmt_read(const modelfmt_payload *payload, void *buffer, size_t buffer_size,
                              void *workspace, size_t workspace_size);

/* ---- Free-form values ------------------------------------------------------------------------ */

typedef enum {
    MODELFMT_VALUE_ABSENT = 0,
    MODELFMT_VALUE_NULL = 1,
    MODELFMT_VALUE_BOOLEAN = 2,
    MODELFMT_VALUE_INTEGER = 3,
    MODELFMT_VALUE_REAL = 4,
    MODELFMT_VALUE_TEXT = 5,
    MODELFMT_VALUE_LIST = 6,
    MODELFMT_VALUE_MAP = 7,
    MODELFMT_VALUE_BIG_INTEGER = 8
} modelfmt_value_kind;

/* Anything that JSON can hold. Only the members that belong to its kind have a meaning. */
typedef struct {
    modelfmt_value_kind kind;
    modelfmt_string key;  /* Present in an item of a map. */
    int64_t integer;      /* An integer, or 0 or 1 for a boolean. */
    double real;          /* A real, which is finite. */
    modelfmt_string text; /* Text, or a big integer in hexadecimal, as in "-0x1f". */
    size_t item_count;    /* The length of a list or a map. */

    const modelfmt_container *container_;
    const uint8_t *items_;
    unsigned depth_;
} modelfmt_value;

/* These get an item of a list or a map. Here and below, an index past the end and an unknown name
 * are MODELFMT_NOT_FOUND. Nesting deeper than the format's limit is refused. */
modelfmt_status modelfmt_get_item(const modelfmt_value *parent, size_t index, modelfmt_value *item);
modelfmt_status modelfmt_find_item(const modelfmt_value *map, modelfmt_string key,
                                   modelfmt_value *item);

/* ---- Models ---------------------------------------------------------------------------------- */

typedef struct {
    modelfmt_string name;
    modelfmt_string entry;            /* The name by which its program knows it. */
    modelfmt_value info;              /* A map, with keys such as "target". */
    modelfmt_value build_options;     /* A map, or absent. */
    modelfmt_value vendor_quant_info; /* Quantization in a form that is not ours, or absent. */
    bool has_device;
    uint64_t device; /* The index of the device that runs it. */
    size_t input_count, output_count, weight_count, file_count;

    const modelfmt_container *container_;
    const uint8_t *table_;
} modelfmt_model;

/* Model 0 is the default, and every container has it. */
modelfmt_status modelfmt_get_model(const modelfmt_container *container, size_t index,
                                   modelfmt_model *model);
modelfmt_status modelfmt_find_model(const modelfmt_container *container, modelfmt_string name,
                                    modelfmt_model *model);

/* How a memory figure is known. */
typedef enum {
    MODELFMT_BASIS_UNKNOWN = 0,
    MODELFMT_BASIS_DECLARED = 1,
    MODELFMT_BASIS_COMPUTED = 2,
    MODELFMT_BASIS_ESTIMATED = 3,
    MODELFMT_BASIS_MEASURED = 4
} modelfmt_basis;

typedef struct {
    bool known;
    uint64_t bytes;
    modelfmt_basis basis;
} modelfmt_figure;

/* What a model needs on its device, if it shares nothing. */
typedef struct {
    modelfmt_figure kernel, weights, inout;
    modelfmt_figure workspace; /* The sum of `workspace_areas`. */
    modelfmt_integers workspace_areas;
    /* The stated total, or else the sum of the four parts if all are known. A sum is estimated if
     * any part is, and is otherwise computed. */
    modelfmt_figure total;
} modelfmt_memory;

modelfmt_status modelfmt_get_memory(const modelfmt_model *model, modelfmt_memory *memory);

/* ---- Tensors --------------------------------------------------------------------------------- */

/* An input, an output or a weight. schema/model.fbs defines the members exactly. All but the name
 * may be absent, and each list that is present is as long as `shape`. */
typedef struct {
    modelfmt_string name;
    modelfmt_string dtype;          /* Such as "INT8" or "FLOAT16". */
    modelfmt_integers shape;        /* Outermost first, and -1 if dynamic. Empty for a scalar. */
    modelfmt_integers stride;       /* In bytes, and -1 if it depends on a dynamic dimension. */
    modelfmt_integers block_layout; /* The multiple to which each dimension is padded. */
    modelfmt_integers upper_bound;  /* The largest shape of a dynamic tensor. */
    modelfmt_string format;         /* Such as "FMT_NHWC". Reports show an absent one as FMT_ND. */
    modelfmt_string runtime_format; /* The order that `stride` describes, if that is another. */
    modelfmt_string mem_type, alias, sharing_tag;
    bool has_allocated_size;
    uint64_t allocated_size;

    bool is_weight_;
} modelfmt_tensor;

modelfmt_status modelfmt_get_input(const modelfmt_model *model, size_t index,
                                   modelfmt_tensor *input);
modelfmt_status modelfmt_get_output(const modelfmt_model *model, size_t index,
                                    modelfmt_tensor *output);

/* real = (q - zero_point) * scale, unless `scheme` is present. Any member may be absent. */
typedef struct {
    modelfmt_string dtype;        /* The type of q. */
    modelfmt_reals scale;         /* One, or one for each index or block along `axis`. */
    modelfmt_integers zero_point; /* One for each scale, or one for all. */
    bool has_axis, has_block_size;
    int32_t axis; /* A negative axis counts from the innermost. */
    uint64_t block_size;
    /* The input or weight that holds the numbers, if they are not listed here. */
    modelfmt_string scale_from, zero_point_from;
    /* Another scheme, to which the formula does not apply, and a map of its parameters. */
    modelfmt_string scheme;
    modelfmt_value parameters;
} modelfmt_quant;

/* Gets the quantization of one of the model's tensors. There are two ways to have no answer:
 *
 *  - MODELFMT_NO_QUANT: the file states none for this tensor, except perhaps in the model's
 *    `vendor_quant_info`.
 *  - MODELFMT_INNER_QUANT: the tensor is a weight, and MAY BE QUANTIZED. The model keeps its
 *    weights' scales in its inner quantization, which this loader does not decode. */
modelfmt_status modelfmt_get_quant(const modelfmt_model *model, const modelfmt_tensor *tensor,
                                   modelfmt_quant *quant);

/* ---- Weights and files ----------------------------------------------------------------------- */

/* If the dtype is an integer, a float or BOOL, the payload has room for every element of the shape,
 * unless that is absent or has a -1. If you follow strides or blocks, stay within `payload.size`.
 *
 * A weight that the vendor's file holds in an encoding of its own has an empty payload. Mapping or
 * reading that gives MODELFMT_NOT_STORED_PLAINLY. */
typedef struct {
    modelfmt_tensor tensor;
    modelfmt_payload payload;
} modelfmt_weight;

modelfmt_status modelfmt_get_weight(const modelfmt_model *model, size_t index,
                                    modelfmt_weight *weight);
/* This is a binary search. */
modelfmt_status modelfmt_find_weight(const modelfmt_model *model, modelfmt_string name,
                                     modelfmt_weight *weight);

typedef struct {
    modelfmt_string name;   /* A label. It has not been checked for use as a path. */
    modelfmt_string role;   /* "program", "data", "labels" or "other". */
    modelfmt_string format; /* Such as "tflite". */
    modelfmt_payload payload;
} modelfmt_file;

/* Gets the file that the model's runtime takes. A model without one gives MODELFMT_NOT_FOUND. */
modelfmt_status modelfmt_get_program(const modelfmt_model *model, modelfmt_file *program);

/* Gets one of a model's files, which are its program, its data files and its labels. */
modelfmt_status modelfmt_get_model_file(const modelfmt_model *model, size_t index,
                                        modelfmt_file *file);

/* These get any file of the container, also one that belongs to no model. */
modelfmt_status modelfmt_get_file(const modelfmt_container *container, size_t index,
                                  modelfmt_file *file);
modelfmt_status modelfmt_find_file(const modelfmt_container *container, modelfmt_string name,
                                   modelfmt_file *file);

#ifdef __cplusplus
}
#endif

#endif
