"""Updating SmolLM2 over HTTP after 7 of its weights changed: the bytes fetched, and the time.

The server is on loopback, so the times show what each tool costs beyond the network.
"""

import filecmp
import os
import re
import shutil
import subprocess
from functools import partial

import safetensors.numpy

import modelfmt
from benchmarks.harness import Row, interleaved, process, time_row
from benchmarks.material import smollm2_file, write_container
from modelfmt.container.header import MAX_LENGTH
from modelfmt.container.reader import Container
from modelfmt.wire.source import MemorySource
from tests.http_server import Answer, Server

CHANGED_LAYER = "model.layers.7."
DOWNLOAD_AND_HASH = """
import os, sys, blake3, urllib3
response = urllib3.request("GET", sys.argv[1], preload_content=False)
hasher = blake3.blake3()
with open(sys.argv[2], "wb") as file:
    for block in response.stream(1 << 20):
        hasher.update(block)
        file.write(block)
    file.flush()
    os.fsync(file.fileno())
"""


def run(folder):
    weights = safetensors.numpy.load_file(smollm2_file())
    names = [n for n in weights if n.startswith(CHANGED_LAYER) and n.endswith("_proj.weight")]
    changed = weights | {name: -weights[name] for name in names}
    old, new, out = folder / "old.bin", folder / "new.bin", folder / "out.bin"
    for form, compress in (("compressed", True), ("plain", False)):
        write_container(old, weights, compress=compress)
        write_container(new, changed, compress=compress)
        yield traffic_row(f"Pull SmolLM2 with {len(names)} weights changed, {form}", old, new, out)
    yield from time_rows(old, new, out)


def read_container(path):
    data = path.read_bytes()
    return Container(MemorySource(data), data[:MAX_LENGTH])


def traffic_row(work, old, new, out):
    before, after = read_container(old), read_container(new)
    known = {segment.digest for segment in before.metadata.segments}
    changed = sum(each.stored_size for each in after.metadata.segments if each.digest not in known)
    needed = changed + after.header.metadata_length
    shutil.copyfile(old, out)
    with Server() as server:
        modelfmt.pull(server.add(new.name, new.read_bytes()), out)
    assert filecmp.cmp(out, new, shallow=False)
    ratio = server.body_bytes / needed
    return Row(
        work,
        "≤ 1.01x the changed segments and the metadata",
        f"{ratio:.4f}x, in {len(server.requests)} requests",
        ratio <= 1.01,
        f"{server.body_bytes:,} bytes of {new.stat().st_size:,}",
    )


def time_rows(old, new, out):
    def timed(contenders):
        return interleaved(contenders, rounds=5, before=lambda: out.unlink(missing_ok=True))

    with Server() as server:
        server.answer = partial(answer_any_ranges, server)
        url = server.add(new.name, new.read_bytes())
        pull = partial(process, "modelfmt", "pull", url, "-o", out)
        peer = "a download with BLAKE3"
        times = timed({"pull": pull(), peer: process("python", "-c", DOWNLOAD_AND_HASH, url, out)})
        yield time_row("Pull all of SmolLM2", times, ours="pull", peer=peer, at_most=2)
        if shutil.which("zsync"):
            index = new.with_suffix(".zsync")
            subprocess.run(["zsyncmake", "-u", url, "-o", index, new], check=True)
            line = ["zsync", "-q", "-i", old, "-o", out, index]
            no_proxy = {"PATH": os.environ["PATH"]}
            zsync = partial(subprocess.run, line, check=True, cwd=out.parent, env=no_proxy)
            times = timed({"pull": pull("--from", old), "zsync": zsync})
            yield time_row("Update SmolLM2", times, ours="pull", peer="zsync", at_most=1)


def answer_any_ranges(server, request):
    """Answer a request for no range, one, or several as zsync sends, without copying the file."""
    data = memoryview(server.files[request.name])
    parts = {}
    for match in re.finditer(r"(\d+)-(\d+)", request.headers.get("Range", "")):
        first, last = int(match[1]), min(int(match[2]), len(data) - 1)
        parts[f"bytes {first}-{last}/{len(data)}"] = data[first : last + 1]
    if not parts:
        status, headers, pieces = 200, {}, [data]
    elif len(parts) == 1:
        status, headers, pieces = 206, {"Content-Range": next(iter(parts))}, list(parts.values())
    else:
        status, headers, pieces = 206, {"Content-Type": "multipart/byteranges; boundary=part"}, []
        for stated, part in parts.items():
            pieces += [f"\r\n--part\r\nContent-Range: {stated}\r\n\r\n".encode(), part]
        pieces.append(b"\r\n--part--\r\n")
    return Answer(status, headers | {"Content-Length": sum(map(len, pieces))}, pieces)
