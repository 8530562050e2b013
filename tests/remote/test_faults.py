"""Whatever a server does, the result is the right bytes or a clear error."""

import gzip
import itertools
import socket
import time

import pytest

import modelfmt
from modelfmt.wire.remote import http, open_url
from tests.http_server import Answer
from tests.remote.material import BIRDS, noise
from tests.support import FIXTURES, modelfmt_cli, readmodel, report, run_process

SECRET = "s3cr3t"


def signed(url):
    return url.replace("://", f"://me:{SECRET}@") + f"?signature={SECRET}"


def assert_fails(url, cause, kind=OSError):
    """In the library and in a command, naming the URL and none of its credentials."""
    with pytest.raises(kind, match=cause) as caught:
        modelfmt.open(signed(url))
    assert url in str(caught.value)
    assert SECRET not in repr((caught.value, vars(caught.value)))
    assert caught.value.__context__ is None
    assert caught.value.__cause__ is None
    code, stdout, stderr = readmodel(signed(url))
    assert (code, stdout, stderr.count("\n")) == (3, "", 1)
    assert stderr.startswith(f"readmodel: {url}: ")
    assert SECRET not in stderr


def altered(server, change):
    def answer(request):
        sound = server.ranged(request)
        change(sound)
        return sound

    return answer


@pytest.fixture
def url(server):
    return server.add("birds.bin", BIRDS)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (404, FileNotFoundError),
        (410, FileNotFoundError),
        (401, PermissionError),
        (403, PermissionError),
        *((status, OSError) for status in (204, 302, 429, 500, 599)),
    ],
)
def test_an_error_status(server, url, status, kind):
    server.answer = lambda _: Answer(status)
    assert_fails(url, f"the server answers {status}", kind)


@pytest.mark.parametrize(
    "answer",
    [
        Answer(416, {"Content-Range": "bytes */0"}),
        Answer(416),
        Answer(200),
        Answer(206, {"Content-Range": "bytes 0-0/0"}),
    ],
)
def test_an_empty_file(server, url, answer):
    server.answer = lambda _: answer
    assert_fails(url, "the file is empty", modelfmt.DamagedFileError)


def test_a_server_that_refuses_a_range_past_the_end(server):
    refusal = Answer(416, {"Content-Range": "bytes */5"})
    server.answer = lambda request: refusal if request.range[1] > 5 else server.ranged(request)
    assert open_url(server.add("f", b"small")).head(512) == b"small"
    server.answer = lambda _: refusal
    assert_fails(server.url("f"), "416")


def test_an_html_page(server):
    page = b"\n<!DOCTYPE html><title>Sign in</title>"
    server.answer = lambda _: Answer(200, {"Content-Type": "text/html; charset=utf-8"}, page)
    assert_fails(server.url("m.bin"), "an HTML page")
    assert open_url(server.url("card.html")).head(512) == page


def test_a_model_that_is_labelled_html_is_read(server, url):
    server.answer = altered(server, lambda a: a.headers.update({"Content-Type": "text/html"}))
    assert modelfmt.verify(url).ok


def test_a_compressed_answer(server, url):
    server.answer = lambda _: Answer(200, {"Content-Encoding": "gzip"}, gzip.compress(BIRDS))
    assert_fails(url, "compressed; download the file")


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ("bytes 1-512/9999", "other bytes"),
        ("bytes 0-511/100", "other bytes"),
        ("bytes 0-499/9999", "not as long as it says"),
        ("bytes 0-599/9999", "not as long as it says"),
        ("bytes 0-511/*", "does not state"),
        (f"bytes 0-511/{'9' * 5000}", "does not state"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_content_range(server, url, stated, cause):
    server.answer = altered(server, lambda a: a.headers.update({"Content-Range": stated}))
    assert_fails(url, cause)


@pytest.mark.parametrize("has_length", [True, False])
def test_without_range_a_small_file_is_fetched_once(server, url, has_length):
    server.answer = lambda _: Answer(200, {}, BIRDS if has_length else [BIRDS])
    assert modelfmt.verify(url).ok
    assert len(server.requests) == 1


def test_without_range_only_the_start_of_a_large_file_is_read(server, monkeypatch):
    monkeypatch.setattr(http, "UNASKED_BYTES", 100_000)
    data, server.answer = noise(1 << 20), server.whole
    remote = open_url(server.add("f", data))
    assert remote.read(50_000, 10) == data[50_000:50_010]
    with pytest.raises(OSError, match=r"no Range\); download the file"):
        remote.read(900_000, 10)
    assert b"".join(remote.blocks(0, len(data))) == data


def test_without_range_an_endless_answer_is_given_up(server, url):
    server.answer = lambda _: Answer(200, {}, itertools.repeat(bytes(1 << 16)))
    assert_fails(url, "download the file")


def test_a_connection_dropped_before_the_answer(server, url):
    server.answer = lambda _: None
    assert_fails(url, "the connection broke", ConnectionError)


@pytest.mark.parametrize("has_length", [True, False])
def test_a_connection_dropped_within_the_answer(server, url, has_length):
    def cut(answer):
        answer.headers.update({"Content-Length": len(answer.body)} if has_length else {})
        answer.body = [answer.body[:100]]

    server.answer = altered(server, cut)
    assert_fails(url, "the connection broke", ConnectionError)


def test_a_failed_read_can_be_repeated(server):
    data = noise(100_000)
    remote = open_url(server.add("f", data))
    server.answer = lambda _: None
    with pytest.raises(ConnectionError):
        remote.data()[70_000]
    server.answer = server.ranged
    assert remote.data()[70_000] == data[70_000]


def test_a_failed_download_leaves_no_output(server, url, tmp_path):
    server.answer = lambda request: server.ranged(request) if len(server.requests) < 3 else None
    assert modelfmt_cli("pack", url, "-o", tmp_path / "out.bin").code == 3
    assert not list(tmp_path.iterdir())


def test_an_answer_that_is_not_http(server, url):
    server.answer = lambda _: Answer(1000)
    assert_fails(url, "not valid HTTP")


def test_a_refused_connection():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/m.bin"
        assert_fails(url, "cannot connect to the server", ConnectionRefusedError)


@pytest.mark.parametrize("url", ["http:///m.bin", "http://127.0.0.1:99999/m.bin"])
def test_an_invalid_url(url):
    assert_fails(url, "not valid")


@pytest.mark.parametrize("when", ["before the answer", "within it"])
def test_a_stall(server, url, monkeypatch, when):
    def stalling():
        yield b"\x89"
        server.stopping.wait()

    def stall(answer):
        answer.body = stalling()
        if when == "before the answer":
            server.stopping.wait()

    monkeypatch.setenv("MODELFMT_TIMEOUT", "0.1")
    server.answer = altered(server, stall)
    assert_fails(url, "sent nothing for 0.1 s; set MODELFMT_TIMEOUT", TimeoutError)


def test_a_slow_download_does_not_time_out(server, monkeypatch):
    def trickle(answer):
        answer.body = (time.sleep(0.05) or bytes([byte]) for byte in answer.body)

    monkeypatch.setenv("MODELFMT_TIMEOUT", "1")
    server.answer = altered(server, trickle)
    assert open_url(server.add("f", noise(30))).head(512) == noise(30)


@pytest.mark.parametrize("setting", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_timeout_is_a_usage_error(url, monkeypatch, setting):
    monkeypatch.setenv("MODELFMT_TIMEOUT", setting)
    code, _, stderr = readmodel(url)
    assert code == 2
    assert "MODELFMT_TIMEOUT must be a positive number" in stderr


@pytest.mark.parametrize("size", [100_000, 100_001, 1000, 0])
def test_a_file_replaced_between_requests(server, size):
    remote = open_url(server.add("f", noise(100_000)))
    server.add("f", noise(size, seed=1))
    with pytest.raises(OSError, match="changed while it was being read") as caught:
        remote.read(50_000, 10)
    assert caught.value.filename == server.url("f")


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ({"ETag": "", "Last-Modified": "Mon"}, {"ETag": "", "Last-Modified": "Tue"}, False),
        ({"Last-Modified": "Mon"}, {"Last-Modified": "Tue"}, True),
        ({"ETag": '"a"'}, {"ETag": 'W/"a"'}, True),
        ({"ETag": 'W/"a"'}, {"ETag": 'W/"b"'}, False),
    ],
)
def test_what_tells_versions_apart(server, before, after, is_same):
    data = noise(1000)
    server.answer = altered(server, lambda answer: answer.headers.update(before))
    remote = open_url(server.add("f", data))
    server.answer = altered(server, lambda answer: answer.headers.update(after))
    if is_same:
        assert remote.read(0, 1000) == data
    else:
        with pytest.raises(OSError, match="changed"):
            remote.read(0, 1000)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_followed_once(server, other_server, url, status):
    other_server.answer = lambda _: Answer(status, {"Location": f"{url}?key=a%2Fb"})
    assert report(other_server.url("birds.bin")) == report(FIXTURES / "birds.bin")
    assert len(other_server.requests) == 1
    assert [request.target for request in server.requests] == ["/birds.bin?key=a%2Fb"] * 2


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        (f"/again?key={SECRET}", "redirects more than 10 times"),
        ((FIXTURES / "birds.bin").as_uri(), "not http or https"),
        (f"http://[{SECRET}", "not valid"),
    ],
)
def test_a_bad_redirect(server, url, location, cause):
    server.answer = lambda _: Answer(302, {"Location": location})
    assert_fails(url, cause)


def test_a_redirects_target_is_not_named(server, other_server):
    target = other_server.url("gone") + f"?key={SECRET}"
    server.answer = lambda _: Answer(302, {"Location": target})
    assert_fails(server.url("m.bin"), "404", FileNotFoundError)


def test_a_process_ends_without_noise(server, url, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "always::ResourceWarning")
    assert run_process("readmodel", url)[::2] == (0, "")
    server.answer = lambda _: Answer(404)
    line = f"readmodel: {url}: the server answers 404 Not Found\n"
    assert run_process("readmodel", signed(url)) == (3, "", line)
