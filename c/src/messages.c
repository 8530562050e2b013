/* The text of each status. Firmware that logs only the numbers does not link this file. */

#include "modelfmt.h"

const char *modelfmt_message(modelfmt_status status) {
    switch (status) {
    case MODELFMT_OK:
        return "there is no error";

    case MODELFMT_NOT_FOUND:
        return "it is not in the container";
    case MODELFMT_NO_QUANT:
        return "the file states no quantization for the tensor";
    case MODELFMT_INNER_QUANT:
        return "any scale of the weight is in the inner quantization, which is not decoded here";
    case MODELFMT_NOT_IN_PLACE:
        return "the payload is cut or compressed, so it must be read into a buffer";
    case MODELFMT_NOT_STORED_PLAINLY:
        return "the vendor's file does not store the weight as a plain array";

    case MODELFMT_INVALID_OPTIONS:
        return "the options have keys without a count or the reverse, or do not allow this check";
    case MODELFMT_BUFFER_TOO_SMALL:
        return "the buffer is smaller than the payload";
    case MODELFMT_WORKSPACE_TOO_SMALL:
        return "the workspace is smaller than the payload needs";
    case MODELFMT_SYSTEM_ERROR:
        return "the file cannot be opened or mapped";

    case MODELFMT_NOT_A_CONTAINER:
        return "the file is not a modelfmt container";
    case MODELFMT_TRUNCATED:
        return "the file is truncated";
    case MODELFMT_DAMAGED_HEADER:
        return "the header does not match its checksum";
    case MODELFMT_DAMAGED_METADATA:
        return "the metadata does not match its digest";
    case MODELFMT_DAMAGED_PAYLOAD:
        return "the payload does not match its digest or checksum";
    case MODELFMT_MALFORMED_HEADER:
        return "the metadata or the signatures cannot lie where the header says";
    case MODELFMT_MALFORMED_METADATA:
        return "the metadata breaks a rule of the format";
    case MODELFMT_MALFORMED_PAYLOAD:
        return "a compressed segment cannot be decoded";
    case MODELFMT_MALFORMED_SIGNATURES:
        return "the list of signatures breaks a rule of the format";

    case MODELFMT_UNSIGNED:
        return "the file is not signed";
    case MODELFMT_UNTRUSTED_SIGNER:
        return "the file is not signed by a trusted key";
    case MODELFMT_BAD_SIGNATURE:
        return "the signature does not match the file";
    case MODELFMT_WRONG_CONTENT:
        return "the file does not have the pinned digest";

    case MODELFMT_NEWER_FORMAT:
        return "the file needs a major version, digest algorithm or feature that this loader lacks";
    case MODELFMT_UNKNOWN_CODEC:
        return "the payload uses a codec that this loader lacks";
    case MODELFMT_BUILT_WITHOUT_DECOMPRESSION:
        return "the payload is compressed, and this build cannot decompress";
    case MODELFMT_BUILT_WITHOUT_SIGNATURES:
        return "a key was given, and this build cannot check signatures";
    case MODELFMT_TOO_LARGE:
        return "it is too large for this processor's address space";
    }
    return "the status is unknown";
}
