"""The loader for boards builds as docs/c.md says, and its example does what that page shows."""

import os
import re

import pytest

import modelfmt
from tests.c.footprint import measure
from tests.c.loader import SANITIZERS, SOURCE, WARNINGS, build, output_of, raw_key, run
from tests.container.samples import make_keys
from tests.support import FIXTURES, ROOT, assert_refused, tool

MANUAL = (ROOT / "docs/c.md").read_text("utf-8")
PROGRAM = FIXTURES / "colors.tflite"


@pytest.fixture
def load_model(full_build, tmp_path):
    def load(container, *key):
        return run(full_build / "load_model", container, tmp_path / "program", *key)

    return load


@pytest.mark.parametrize("packing", [{}, {"share": True}, {"compress": True}], ids=str)
def test_the_example_hands_the_program_on(load_model, tmp_path, packing):
    keys = make_keys(tmp_path)
    key = tmp_path / "public.key"
    key.write_bytes(bytes.fromhex(raw_key(keys.public)))
    path = tmp_path / "m.bin"
    modelfmt.pack(PROGRAM, path, sync=False, **packing)
    assert_refused(load_model(path, key), path, "not signed")
    assert_refused(load_model(path, keys.public), keys.public, "32 bytes", "openssl")
    assert not (tmp_path / "program").exists()

    modelfmt.sign(path, keys.private)
    assert load_model(path).stdout.startswith("signature not checked\n")
    (shown,) = re.findall(r"(?ms)^\$ build/c/load_model .*?\n(.*?)^```", MANUAL)
    expected = shown.replace("in place", "decoded") if packing else shown
    assert load_model(path, key).stdout == expected
    assert (tmp_path / "program").read_bytes() == PROGRAM.read_bytes()


def test_the_example_escapes_names(load_model, tmp_path):
    with modelfmt.Writer(tmp_path / "bare.bin") as writer:
        writer.add(modelfmt.Model(name="é\x1b[2J"))
    outcome = load_model(tmp_path / "bare.bin")
    assert outcome.stdout.splitlines()[1] == r"model \xc3\xa9\x1b[2J"
    assert (outcome.code, outcome.stderr) == (3, f"{tmp_path}/bare.bin: the model has no program\n")


def test_a_path_that_is_not_a_sound_container(load_model, tmp_path):
    data = (FIXTURES / "v1/programs.bin").read_bytes()
    contents = {
        "not a modelfmt container": b"",
        "truncated": data[:-1],
        "the header does not match": data[:100] + b"\1" + data[101:],
        "the payload does not match": data[:16384] + b"\1" + data[16385:],
    }
    for problem, content in contents.items():
        (tmp_path / "m").write_bytes(content)
        assert_refused(load_model(tmp_path / "m"), tmp_path / "m", problem)
    os.mkfifo(tmp_path / "pipe")
    assert_refused(load_model(tmp_path / "pipe"), "pipe")
    assert_refused(load_model(tmp_path / "absent"), "No such file")
    assert_refused(load_model(tmp_path), "directory")
    assert not (tmp_path / "program").exists()


def test_a_cpp_project_uses_the_installed_package(full_build, tmp_path):
    output_of(tool("cmake"), "--install", full_build, "--prefix", tmp_path / "prefix")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.21)
        project(app CXX)
        find_package(modelfmt 1.1 REQUIRED)
        add_executable(app app.cpp)
        target_link_libraries(app modelfmt::modelfmt)
    """)
    (tmp_path / "app.cpp").write_text("""
        #include <modelfmt.h>
        int main(int, char **argv) {
            modelfmt_container container;
            modelfmt_model model;
            return modelfmt_open_path(&container, argv[1], nullptr) ||
                   modelfmt_find_model(&container, modelfmt_str("tiny"), &model);
        }
    """)
    options = {
        "CMAKE_CXX_COMPILER": tool("g++"),
        "CMAKE_CXX_FLAGS": f"-std=c++11 {WARNINGS} -fsanitize=address,undefined",
        "CMAKE_PREFIX_PATH": tmp_path / "prefix",
    }
    app = build(tmp_path / "build", "", source=tmp_path, **options) / "app"
    assert run(app, FIXTURES / "v1/minimal.bin").code == 0
    assert run(app, FIXTURES / "v1/plain.bin").code == 1


def test_a_project_brings_its_own_zstd_and_installs_nothing_of_ours(full_build, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(app C)
        add_library(own_zstd INTERFACE)
        target_link_libraries(own_zstd INTERFACE zstd)
        set(ZSTD_LIBRARY own_zstd)
        add_subdirectory("{SOURCE}" modelfmt)
        add_executable(app "{SOURCE}/example/load_model.c")
        target_link_libraries(app modelfmt::modelfmt)
        install(TARGETS app)
    """)
    folder, prefix = build(tmp_path / "build", "", source=tmp_path), tmp_path / "prefix"
    output_of(tool("cmake"), "--install", folder, "--prefix", prefix)
    assert [path.name for path in prefix.rglob("*")] == ["bin", "app"]
    modelfmt.pack(PROGRAM, tmp_path / "m.bin", compress=True, sync=False)
    output_of(prefix / "bin/app", tmp_path / "m.bin", tmp_path / "program")
    assert (tmp_path / "program").read_bytes() == PROGRAM.read_bytes()


def test_the_core_is_as_small_on_a_cortex_m_as_the_manual_says(tmp_path):
    footprint = measure(tmp_path, "cortex-m4")
    assert footprint.static_data == 0
    from_libraries = {name for name in footprint.imports if not name.startswith("__aeabi_")}
    assert from_libraries == {"memcmp", "memcpy", "memset", "strlen"}

    row = re.search(r"\| The core \| ([\d,]+) \| ([\d,]+) \|", MANUAL)
    stated = [int(figure.replace(",", "")) for figure in row.groups()]
    # The margin is for other versions of GCC.
    assert [footprint.code, footprint.stack] == pytest.approx(stated, rel=0.1)


def test_the_function_in_the_manual_finds_the_program(full_build, tmp_path):
    (function,) = re.findall(r"(?ms)^```c\n(.*?)^```", MANUAL)
    path = FIXTURES / "v1.1/signed.bin"
    data, key = path.read_bytes(), bytes.fromhex(raw_key(FIXTURES / "v1.1/1.pem"))
    (tmp_path / "main.c").write_text(f"""{function}
        #include <stdio.h>
        static const uint8_t flash[32768] = {{{",".join(map(str, data))}}};
        static const uint8_t key[] = {{{",".join(map(str, key))}}};
        int main(void) {{
            const void *program;
            size_t size;
            if (find_program(flash, sizeof flash, key, &program, &size)) return 1;
            printf("%td %zu", (const uint8_t *)program - flash, size);
        }}
    """)
    libraries = [full_build / "libmodelfmt.a", "-lzstd", "-lsodium"]
    options = [*f"{WARNINGS} {SANITIZERS}".split(), "-I", SOURCE / "include"]
    output_of(tool("gcc"), *options, tmp_path / "main.c", *libraries, "-o", tmp_path / "main")
    with modelfmt.open(path) as file:
        program = next(iter(file.files(file.model.name).values()))
    assert output_of(tmp_path / "main") == f"{program.offset} {program.size}"
