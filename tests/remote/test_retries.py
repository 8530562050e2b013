"""A read outlasts a server's passing trouble, and gives up on a server that stays down."""

import time
from email.utils import formatdate

import pytest

import modelfmt
from modelfmt.wire.remote import open_url
from tests.http_server import Answer, Server
from tests.remote.material import BIRDS, noise

DATA = noise(100_000)


@pytest.fixture
def remote(server):
    opened = open_url(server.add("f", DATA))
    server.requests.clear()
    return opened


def fail_first(server, *failures):
    """Give these answers first, and good ones after them."""
    remaining = list(failures)
    server.answer = lambda request: remaining.pop(0) if remaining else server.ranged(request)


def cut(answer, size, *, has_length=True):
    headers = {"Content-Length": len(answer.body)} if has_length else {}
    return Answer(answer.status, answer.headers | headers, [answer.body[:size]])


@pytest.mark.parametrize("failure", [None, *map(Answer, (429, 500, 502, 503, 504, 522))])
def test_a_passing_failure_is_retried(server, failure):
    fail_first(server, failure, failure, failure)
    assert modelfmt.verify(server.add("m.bin", BIRDS)).ok


@pytest.mark.parametrize(
    ("failure", "seconds"),
    [(Answer(503), [1, 2, 4, 8]), (None, [1, 2])],
)
def test_a_lasting_failure_is_given_up_after_growing_waits(server, remote, waits, failure, seconds):
    server.answer = lambda _: failure
    with pytest.raises(OSError, match="answers 503" if failure else "the connection broke"):
        remote.read(0, len(DATA))
    assert waits == pytest.approx(seconds, abs=0.25)
    assert len(server.requests) == len(seconds) + 2  # the first retry does not wait


@pytest.mark.parametrize("status", [400, 401, 403, 404, 618])
def test_a_refusal_is_not_retried(server, remote, status):
    server.answer = lambda _: Answer(status)
    with pytest.raises(OSError, match=f"answers {status}"):
        remote.read(0, len(DATA))
    assert len(server.requests) == 1


def test_only_a_server_that_has_answered_before_is_waited_for(waits):
    with Server() as server:
        server.answer = lambda request: cut(server.ranged(request), None)  # keeps no connection
        remote = open_url(server.add("f", DATA))
    with pytest.raises(ConnectionRefusedError):
        open_url(server.url("f"))
    assert waits == []
    with pytest.raises(ConnectionRefusedError):
        remote.read(0, len(DATA))
    assert len(waits) == 4


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("7", [7]),
        ("86400", [30]),
        (formatdate(time.time() + 86400, usegmt=True), [30]),
        ("soon", []),
        ("9" * 5000, []),
    ],
    ids=["seconds", "too long", "date", "a word", "endless digits"],
)
def test_retry_after_is_obeyed_within_a_bound(server, remote, waits, value, seconds):
    fail_first(server, Answer(429, {"Retry-After": value}))
    assert remote.read(0, len(DATA)) == DATA
    assert waits == seconds


@pytest.mark.parametrize("has_length", [True, False])
def test_a_download_resumes_from_the_byte_reached(server, remote, has_length):
    server.answer = lambda request: cut(server.ranged(request), 7000, has_length=has_length)
    assert remote.read(0, len(DATA)) == DATA
    assert [request.range[0] for request in server.requests] == list(range(512, len(DATA), 7000))


def test_a_stalled_download_resumes(server, remote, monkeypatch):
    def stall(request):
        def body():
            yield DATA[512:7000]
            server.stopping.wait()

        server.answer = server.ranged
        return Answer(206, server.ranged(request).headers, body())

    monkeypatch.setenv("MODELFMT_TIMEOUT", "0.5")
    server.answer = stall
    assert remote.read(0, len(DATA)) == DATA
    assert server.requests[-1].range[0] == 7000


def test_without_range_a_broken_download_starts_again(server):
    server.answer = lambda r: cut(server.whole(r), 7000 if len(server.requests) < 3 else None)
    assert open_url(server.add("f", DATA)).read(0, len(DATA)) == DATA


def test_a_resumed_download_never_mixes_two_versions(server, remote):
    def replace_the_file(request):
        answer = cut(server.ranged(request), 7000)
        server.add("f", noise(len(DATA), seed=1))
        return answer

    server.answer = replace_the_file
    with pytest.raises(OSError, match="changed while it was being read"):
        remote.read(0, len(DATA))


@pytest.mark.parametrize(
    "expired",
    [
        None,
        *map(Answer, (400, 403, 404, 416, 503, 618)),
        Answer(200, {"Content-Type": "text/html"}, b"<html>This link has expired"),
    ],
)
def test_an_expired_redirect_is_renewed(server, other_server, expired):
    target = server.add("f", DATA)
    other_server.answer = lambda _: Answer(302, {"Location": f"{target}?{len(server.requests)}"})
    remote = open_url(other_server.url("f"))
    server.answer = lambda r: expired if r.target.endswith("?0") else server.ranged(r)
    assert remote.read(50_000, 10) + remote.read(9000, 10) == DATA[50_000:50_010] + DATA[9000:9010]
    assert len(other_server.requests) == 2
    assert len({request.client_port for request in other_server.requests}) == 1


def test_a_redirect_is_renewed_only_once(server, other_server):
    target = server.add("f", DATA)
    other_server.answer = lambda _: Answer(302, {"Location": target})
    remote = open_url(other_server.url("f"))
    server.answer = lambda _: Answer(618)
    with pytest.raises(OSError, match="answers 618"):
        remote.read(50_000, 10)
    assert len(other_server.requests) == 2
