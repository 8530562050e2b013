"""Credentials go to the server that they are for, and nowhere else."""

import base64
import logging
import select
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import modelfmt
from modelfmt.wire.locations import display_name, is_url
from modelfmt.wire.remote import http
from modelfmt.wire.urls import without_credentials
from tests.http_server import Answer, Server
from tests.remote.material import BIRDS
from tests.support import FIXTURES, modelfmt_cli, readmodel, run_process

SECRET = "s3cr3t"


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@a.test/m.bin?sig=x#y", "https://a.test/m.bin"),
        ("https://token@a.test:8443/m.bin", "https://a.test:8443/m.bin"),
        ("https://me:p/w@a.test/m.bin", "https://a.test/m.bin"),
        ("https://me:p?w#@a.test/m.bin?by=a@b&sig=x", "https://a.test/m.bin"),
        ("https://me:12?w@a.test/m.bin", "https://a.test/m.bin"),
        ("https://me:p@w@a.test/m.bin", "https://a.test/m.bin"),
        ("https://me:12/w@a.test/m.bin", "https://.../m.bin"),
        ("https://me:p@w/x@a.test/m.bin", "https://.../m.bin"),
        ("https://to/ken@a.test/m.bin", "https://.../m.bin"),
        ("https://me:pw/m.bin", "https://.../m.bin"),
        ("https://a.test?sig=x", "https://a.test"),
        ("https://a.test/npm/@scope/net@1.2/m.bin", "https://a.test/npm/@scope/net@1.2/m.bin"),
        ("http://[::1]:80/a@2/m.bin?x", "http://[::1]:80/a@2/m.bin"),
        ("s3://key:se/cr+et@bucket/m.bin", "s3://bucket/m.bin"),
        ("s3://bucket/a#1/b?.bin?X-Amz-Signature=x", "s3://bucket/a#1/b?.bin"),
        ("hf://org/net@main/m.bin", "hf://org/net@main/m.bin"),
        ("cache::zip://m.bin::https://me:pw@a.test/z?x", "cache::zip://m.bin::https://a.test/z"),
        (" https://me:pw@a.test/m.bin?x", " https://a.test/m.bin"),
        ("folder/what?@.bin", "folder/what?@.bin"),
    ],
)
def test_display_name(url, shown):
    assert display_name(url) == shown
    assert without_credentials(f"{shown}: not found") == f"{shown}: not found"


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.text("Z9/@:?#% []=&.", max_size=8), st.text("Z9/@:?#%=&.", max_size=8))
def test_no_password_or_query_is_shown(password, query):
    assert "Z" not in display_name(f"https://Z:{password}@a.test/m.bin")
    assert "Z" not in display_name(f"https://Z:Z@a.test:8443/m.bin?{query}")


def test_what_is_a_url():
    assert all(map(is_url, ["http://a", "S3://a", "git+ssh://a", "cache::gs://a"]))
    assert not any(map(is_url, ["C://a", "a=http://b", "./http://a", Path("http://a"), b"s3://a"]))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((f"me:{word}",) * 2 for word in ("p/w", "p@w", "p?w#", "p:w é")),
        ("me%40a:p%2Fw", "me@a:p/w"),
        ("token", "token:"),
    ],
)
def test_a_password_reaches_its_server(server, typed, meant):
    assert modelfmt.verify(server.add("m.bin", BIRDS).replace("://", f"://{typed}@")).ok
    assert {request.headers["Authorization"] for request in server.requests} == {basic(meant)}


def test_a_password_follows_a_redirect_only_on_its_own_server(server, other_server):
    moves = {"a": "b", "b": other_server.add("m.bin", BIRDS)}
    server.answer = lambda request: Answer(302, {"Location": moves[request.name]})
    assert modelfmt.verify(f"http://me:pw@{server.address}/a?sig=x").ok
    assert [r.headers["Authorization"] for r in server.requests] == [basic("me:pw")] * 2
    seen = {(r.target, r.headers["Authorization"]) for r in other_server.requests}
    assert seen == {("/m.bin", None)}


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/@ {SECRET}"])
@pytest.mark.parametrize(
    ("code", "line"),
    [
        (0, "readmodel URL --all --save_json"),
        (0, "readmodel URL URL --all --save_json=all.json"),
        (3, "readmodel URL GONE"),
        (2, "readmodel URL --model nothing"),
        (2, "readmodel URL --all=URL"),
        (0, "modelfmt verify URL --json"),
        (3, "modelfmt verify GONE --json"),
        (0, "modelfmt pack URL -o out.bin --json"),
        (0, "modelfmt pack net=URL -o out.bin"),
        (3, "modelfmt pack net=GONE -o out.bin"),
        (3, "modelfmt pack =URL -o out.bin"),
        (3, "modelfmt pack URL --spec URL -o out.bin"),
        (3, "modelfmt pack URL --attach URL -o out.bin"),
        (3, "modelfmt pack URL -o URL"),
        (2, "modelfmt edit URL URL"),
        (2, "modelfmt extract URL URL -o out"),
        (2, "modelfmt URL"),
    ],
)
def test_no_command_repeats_credentials(server, tmp_path, monkeypatch, password, code, line):
    monkeypatch.chdir(tmp_path)
    server.add("m.onnx", (FIXTURES / "colors.onnx").read_bytes())
    url = f"http://me:{password}@{server.address}/m.onnx?sig={SECRET}&x={SECRET}"
    gone = url.replace("m.onnx", "gone")
    program, *words = (word.replace("URL", url).replace("GONE", gone) for word in line.split())
    outcome = {"readmodel": readmodel, "modelfmt": modelfmt_cli}[program](*words)
    assert outcome.code == code, outcome.stderr
    assert SECRET not in outcome.stdout + outcome.stderr
    for path in tmp_path.rglob("*"):
        assert SECRET not in path.name
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()


def test_no_repr_holds_credentials(server):
    url = server.add("m.bin", BIRDS).replace("://", f"://me:{SECRET}@") + f"?sig={SECRET}"
    with modelfmt.open(url) as file:
        things = [file, file.model, file.files, modelfmt.Part(file=url), modelfmt.verify(url)]
        assert SECRET not in repr(things)


def test_no_log_holds_credentials(server, caplog):
    url = server.add("m.bin", BIRDS).replace("://", f"://me:{SECRET}@") + f"?sig={SECRET}"
    server.answer = lambda request: server.ranged(request) if len(server.requests) > 1 else None
    with caplog.at_level(logging.DEBUG):
        assert modelfmt.verify(url).ok
    assert server.address in caplog.text
    assert SECRET not in caplog.text


def test_a_proxy_is_chosen_for_each_redirect(server, other_server, monkeypatch):
    monkeypatch.setenv("http_proxy", other_server.url(""))
    monkeypatch.setenv("no_proxy", server.address)
    other_server.add("m.bin", BIRDS)
    target = f"http://localhost:{server.address.partition(':')[2]}/m.bin?sig=%3d"
    server.answer = lambda _: Answer(302, {"Location": target})
    assert modelfmt.verify(server.url("m.bin")).ok
    assert {request.target for request in other_server.requests} == {target}


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_is_used(server, other_server, monkeypatch, variable, scheme):
    url = server.url("m.bin")
    other_server.add("m.bin", BIRDS)
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv(variable, f"{scheme}me:pw@{other_server.address}")
    assert modelfmt.verify(url).ok
    seen = {(r.target, r.headers["Proxy-Authorization"]) for r in other_server.requests}
    assert (seen, server.requests) == ({(url, basic("me:pw"))}, [])


@pytest.mark.parametrize("exempt", ["127.0.0.1", "a.test, {address}", "*"])
def test_no_proxy_is_obeyed(server, other_server, monkeypatch, exempt):
    monkeypatch.setenv("http_proxy", other_server.url(""))
    monkeypatch.setenv("no_proxy", exempt.format(address=server.address))
    assert modelfmt.verify(server.add("m.bin", BIRDS)).ok
    assert not other_server.requests


@pytest.mark.parametrize(
    ("scheme", "cause"), [("http", "the proxy answers 501"), ("socks5", "not an http or https")]
)
def test_a_proxy_that_cannot_serve(server, other_server, monkeypatch, scheme, cause):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("https_proxy", f"{scheme}://me:{SECRET}@{other_server.address}")
    with pytest.raises(OSError, match=cause) as caught:
        modelfmt.open(f"https://{server.address}/m.bin")
    assert SECRET not in str(caught.value)


@pytest.fixture
def tls_server(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    recipe = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1,DNS:huggingface.co,DNS:*.huggingface.co,DNS:a.test "
        "-keyout key.pem -out certificate.pem"
    )
    subprocess.run(recipe.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    http._pool_manager.cache_clear()  # it holds the trusted certificates
    with Server(tls) as running:
        yield running
    http._pool_manager.cache_clear()


def test_https_needs_a_trusted_certificate(tls_server, tmp_path, monkeypatch):
    url = tls_server.add("m.bin", BIRDS)
    with pytest.raises(OSError, match="certificate is not trusted"):
        modelfmt.open(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
    assert run_process("modelfmt", "verify", url)[::2] == (0, "")


def test_https_goes_through_a_proxys_tunnel(tls_server, other_server, tmp_path, monkeypatch):
    def tunnel(handler):
        logins.append(handler.headers["Proxy-Authorization"])
        handler.send_response(200)
        handler.end_headers()
        with socket.create_connection(tuple(tls_server.address.split(":"))) as server:
            other_end = {server: handler.connection, handler.connection: server}
            while data := (end := select.select(other_end, [], [])[0][0]).recv(1 << 16):
                other_end[end].sendall(data)

    logins = []
    monkeypatch.setattr("tests.http_server._Handler.do_CONNECT", tunnel, raising=False)
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("https_proxy", f"me:pw@{other_server.address}")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
    assert modelfmt.verify(tls_server.add("m.bin", BIRDS) + "?sig=%3d").ok
    seen = {(r.target, r.headers["Proxy-Authorization"]) for r in tls_server.requests}
    assert (logins, seen) == ([basic("me:pw")], {("/m.bin?sig=%3d", None)})


TOKEN = f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("start", "redirect", "sent"),
    [
        ("https://huggingface.co", "", [TOKEN, TOKEN]),
        ("https://HuggingFace.co:443", "https://huggingface.co", [TOKEN, TOKEN]),
        ("https://huggingface.co", "https://a.test", [TOKEN, None]),
        ("https://huggingface.co", "https://cdn.huggingface.co", [TOKEN, None]),
        ("https://huggingface.co", "https://huggingface.co:8443", [TOKEN, None]),
        ("https://huggingface.co", "http://huggingface.co", [TOKEN, None]),
        ("http://huggingface.co", "https://huggingface.co", [None, TOKEN]),
        ("https://a.test", "https://huggingface.co", [None, None]),
        ("https://huggingface.co@a.test", "", [basic("huggingface.co:")] * 2),
        ("https://me:pw@huggingface.co", "", [basic("me:pw")] * 2),
        ("http://me:pw@a.test", "https://a.test", [basic("me:pw")] * 2),
    ],
)
def test_who_gets_the_hugging_face_token(
    server, tls_server, tmp_path, monkeypatch, start, redirect, sent
):
    """Every connection is led to one of the two loopback servers, whatever its host."""

    def connect(address, *_, **__):
        host, port = (server if address[1] == 80 else tls_server).address.split(":")
        return socket.create_connection((host, int(port)))

    def answer(request):
        seen.append(request.headers["Authorization"])
        if request.name == "start":
            return Answer(302, {"Location": f"{redirect}/m.bin"})
        return server.ranged(request)

    seen = []
    monkeypatch.setattr("urllib3.util.connection.create_connection", connect)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
    monkeypatch.setenv("HF_TOKEN", f"{SECRET}\n")
    server.add("m.bin", BIRDS)
    server.answer = tls_server.answer = answer
    assert modelfmt.verify(f"{start}/start").ok
    assert (seen[0], set(seen[1:])) == (sent[0], {sent[1]})


def test_a_cookie_from_a_redirect_is_sent_back_to_its_own_host_only(server, other_server):
    elsewhere = other_server.add("m.bin", BIRDS).replace("127.0.0.1", "localhost")

    def answer(request):
        if request.headers.get("Cookie") == "ticket=1":
            return Answer(302, {"Location": elsewhere}, b"")
        return Answer(302, {"Location": "/m.bin", "Set-Cookie": "ticket=1"}, b"")

    server.answer = answer
    assert modelfmt.open(server.url("m.bin")).model.name == "birds"
    assert not any(request.headers.get("Cookie") for request in other_server.requests)
