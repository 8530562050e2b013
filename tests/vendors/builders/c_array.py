"""C and C++ source that holds a model, in the styles that generators and people write."""

from tests.vendors.builders import ncnn, tflite

LICENCE = """/* Copyright © The Authors. Don't remove this "notice".
 * Use it as in: const unsigned char example[] = {0x00, 0x01};
 */
"""


def rows(values, separator=", ", end=",\n  "):
    values = list(values)
    return end.join(separator.join(values[at : at + 12]) for at in range(0, len(values), 12))


def hexadecimal(data):
    return rows(f"0x{byte:02x}" for byte in data)


def xxd(name, data):
    """What `xxd -i` writes."""
    body = f"unsigned char {name}[] = {{\n  {hexadecimal(data)}\n}};\n"
    return f"{body}unsigned int {name}_len = {len(data)};\n"


def in_words(name, data):
    words = [f"0x{data[at : at + 4][::-1].hex():0>8}" for at in range(0, len(data), 4)]
    return f"static const uint32_t {name}[{len(words)}] = {{\n  {rows(words)}\n}};\n"


def character(byte):
    named = {0: r"\0", 9: r"\t", 10: r"\n", 34: '"', 39: r"\'", 92: r"\\"}
    spelling = named.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\x{byte:x}")
    return f"'{spelling}'"


def in_string(byte):
    named = {10: r"\n", 34: r"\"", 63: r"\?", 92: r"\\"}
    return named.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")


def styles(data):
    """Each source defines `g_model` with these bytes, and is valid C++."""
    size, values = len(data), hexadecimal(data)
    signed = [byte - 256 * (byte > 127) for byte in data]
    commented = rows((f"0X{byte:X}" for byte in data), ",", ", // a row, }; it's \"x\n/* at */ ")
    escapes = rows((f"\\x{byte:x}" for byte in data), "", '"\n  "')
    spliced = rows(map(in_string, data), "", "\\\n")
    one_line = values.replace("\n", "")
    return {
        "xxd": xxd("g_model", data),
        "micro": f"""{LICENCE}
#include <cstdint>
constexpr unsigned int g_model_size = {size};
// const unsigned char g_old[] = {{{one_line}}};
alignas(16) const unsigned char g_model[] = {{{values},}};
const float g_means[] = {{0.5f, 0.25f}};
const char* g_labels[] = {{"yes", "no}}", "http://x"}};
""",
        "arduino": f"""#pragma once
#define PROGMEM
#define G_MODEL_LEN ({size}u)
typedef unsigned char byte;
const byte g_model[G_MODEL_LEN] PROGMEM =
{{
  {rows(map(str, data))}
}};
const int g_model_len = sizeof(g_model);
""",
        "attributes": f"""#if defined(__GNUC__)
#define SECTION(x) __attribute__((section(#x)))
#endif
namespace app {{
SECTION(.model) const unsigned char g_model [[gnu::aligned(8)]] [{size}]
    __attribute__((aligned(16), visibility("default"))) = {{ {commented} }};
}}
using namespace app;
""",
        "signed": f"static const signed char g_model[]{{{rows(map(str, signed))}}};",
        "octal and casts": f"char g_model[] = {{{rows(f'(char)0{byte:o}u' for byte in data)}}};",
        "characters": f"const char g_model[] = {{{rows(map(character, data))}}};",
        "std::array": f"#include <array>\nstd::array<unsigned char, {size}> g_model = "
        f"{{{{{values}}}}};",
        "escapes": f'const unsigned char g_model[{size + 1}] = {{\n  "{escapes}"}};',
        "string": f'const char* const g_model = "{spliced}";\nconst int g_model_len = {size};',
    }


def samples():
    model = min(tflite.samples().values(), key=len)
    param = xxd("m_param_bin", ncnn.binary_param(*ncnn.QUANTIZED))
    sources = styles(model)
    sources["words"] = in_words("m", model)
    sources["several"] = xxd("m_tflite", model) + param + xxd("m_bin", ncnn.QUANTIZED_BIN)
    return {f"{number}.cc": text.encode() for number, text in enumerate(sources.values())}
