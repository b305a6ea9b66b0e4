"""HTTP from a sandbox. Every request, refused or not, is aimed at a server of the test's own."""

import base64
import gzip
import importlib.util
import io
import threading
import zipfile
from pathlib import Path

import pytest

from tests.support.server import eventually
from tests.support.services import block
from tests.support.site import Site, answer_of, make_certificate, run_code

MIB = 1 << 20


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def site():
    with Site() as service:
        yield service


@pytest.fixture
def secure(certificate):
    with Site(certificate) as service:
        yield service


@pytest.fixture
def start(serve, site, secure, certificate):
    def start(hosts=(site.host, secure.host), env=None, **config):
        env = {"SSL_CERT_FILE": str(certificate[0])} | (env or {})
        return serve(env=env, policy_ceiling={"allow_hosts": list(hosts)}, **config)

    return start


def verdict(server, run):
    replay = server.replay(run)["replay"]
    return replay["first_difference"] or replay["verdict"]


def test_requests_are_calls_that_replay_without_the_site(start, backend, site, secure):
    server = start(sandbox=backend)
    code = """
        import random
        final_answer([fetch(plain + "/a?b=1"), fetch(tls + "/c", "é".encode()), random.random()])
    """
    run = run_code(server, code, hosts=[site.host, secure.host], plain=site.url, tls=secure.url)
    assert answer_of(run)[:2] == [[200, "hello", None], [200, "é", None]]
    read, write = server.calls(run)
    assert (read["target"], read["effect"], read["status"]) == (site.url, "read", "succeeded")
    assert read["arguments"]["url"] == f"{site.url}/a?b=1"
    assert (write["target"], write["effect"]) == (secure.url, "write")
    assert (write["arguments"]["method"], write["arguments"]["body"]) == ("POST", "é")
    assert (write["result"]["status"], write["result"]["body"]) == (200, "é")
    assert secure.requests[0].headers["Idempotency-Key"] == write["effect_id"]
    assert "Idempotency-Key" not in site.requests[0].headers
    assert verdict(server, run) == "identical"
    assert (len(site.requests), len(secure.requests)) == (1, 1)


def zipped(*packages):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for package in packages:
            folder = Path(importlib.util.find_spec(package).origin).parent
            for path in folder.rglob("*"):
                if path.suffix in (".py", ".pem"):
                    writer.write(path, path.relative_to(folder.parent))
    return base64.b64encode(archive.getvalue()).decode()


def test_requests_httpx_and_curl_work_unmodified(start, site, secure):
    def cookies(visit):
        visit.send_response(200)
        for header in (("Set-Cookie", "a=1"), ("set-cookie", "b=2"), ("Content-Length", "0")):
            visit.send_header(*header)
        visit.end_headers()

    site.pages["/cookies"] = secure.pages["/cookies"] = cookies
    code = """
        import base64, io, subprocess, sys, zipfile
        zipfile.ZipFile(io.BytesIO(base64.b64decode(packages))).extractall("lib")
        sys.path.insert(0, "lib")
        import httpx, requests
        seen = []
        with httpx.Client(timeout=60) as client, requests.Session() as session:
            for url in urls:
                seen.append([
                    client.post(url, content=iter([b"chun", b"ked"])).text,
                    dict(client.get(url + "/cookies").cookies),
                    session.put(url, data=bytes(range(256))).content == bytes(range(256)),
                    session.head(url).headers["Content-Length"],
                    session.get(url + "/cookies").cookies.get_dict(),
                    subprocess.getoutput(f"curl -sS -H 'Expect: 100-continue' -d x {url} {url}"),
                ])
        final_answer(seen)
    """
    packages = zipped("requests", "urllib3", "idna", "certifi", "httpx", "httpcore", "h11")
    hosts, urls = [site.host, secure.host], [secure.url, site.url]
    server = start()
    run = run_code(server, code, hosts=hosts, urls=urls, packages=packages)
    jar = {"a": "1", "b": "2"}
    assert answer_of(run) == [["chunked", jar, True, "5", jar, "xx"]] * 2
    binary = server.calls(run)[2]
    assert binary["arguments"]["body_base64"] == binary["result"]["body_base64"]
    assert "Content-Type" not in secure.requests[2].headers


def test_curl_can_be_the_first_to_use_https(start, backend, secure):
    code = "import subprocess; final_answer(subprocess.getoutput('curl -sS ' + url))"
    run = run_code(start(sandbox=backend), code, hosts=[secure.host], url=secure.url)
    assert answer_of(run) == "hello"


def test_statuses_compression_and_concurrency(start, site):
    together = threading.Barrier(8)
    site.pages = {
        "/gone": lambda visit: visit.respond(b"no such page", 404),
        "/zip": lambda visit: visit.respond(
            gzip.compress(b"hi"), 200, {"Content-Encoding": "gzip"}
        ),
        "/meet": lambda visit: (together.wait(60), visit.respond(visit.path.encode())),
    }
    code = """
        from concurrent.futures import ThreadPoolExecutor
        met = ThreadPoolExecutor(8).map(fetch, [f"{url}/meet?{n}" for n in range(8)])
        final_answer([[reply[1] for reply in met], fetch(url + "/zip"),
                      fetch(url + "/gone", b"", {"Idempotency-Key": "mine"})])
    """
    server = start()
    run = run_code(server, code, hosts=[site.host], url=site.url)
    met = [f"/meet?{n}" for n in range(8)]
    assert answer_of(run) == [met, [200, "hi", None], [404, "no such page", None]]
    assert site.requests[-1].headers.get_all("Idempotency-Key") == ["mine"]
    assert verdict(server, run) == "identical"


def test_bodies_up_to_the_limit(start, site):
    bomb = gzip.compress(bytes(11 * MIB))
    site.pages["/bomb"] = lambda visit: visit.respond(bomb, 200, {"Content-Encoding": "gzip"})
    site.pages["/full"] = lambda visit: visit.respond(bytes(10 * MIB))
    code = """
        final_answer([len(fetch(url + "/full")[1]), fetch(url + "/bomb")[::2],
                      fetch(url, bytes((10 << 20) + 1))[::2]])
    """
    run = run_code(start(), code, hosts=[site.host], url=site.url)
    assert answer_of(run) == [10 * MIB, [502, "response_too_large"], [413, "request_too_large"]]
    assert len(site.requests) == 2


def test_a_run_without_hosts_is_refused_and_a_fork_can_allow_them(start, secure):
    server = start()
    steps = "first = fetch(url)", "final_answer([first[2], urllib.request.urlopen(url).status])"
    run = run_code(server, *steps, url=secure.url)
    assert run["status"] == "failed"
    assert f"403: This run may not send GET to {secure.url}" in run["error"]["message"]
    calls = [(call["status"], call["error"]["code"]) for call in server.calls(run)]
    assert calls == [("denied", "host_not_allowed")] * 2
    assert not secure.requests
    fork = server.fork(run, agent={"policy": {"allow_hosts": [secure.host]}})
    assert answer_of(fork) == ["host_not_allowed", 200]


def test_methods_headers_and_each_redirect_are_checked(start, site, secure):
    site.pages["/away"] = lambda visit: visit.respond(b"", 302, {"Location": secure.url})
    site.pages["/here"] = lambda visit: visit.respond(b"", 302, {"Location": "/"})
    code = """
        final_answer([reply[2] or reply[1] for reply in (
            fetch(url + "/here"), fetch(url + "/away"), fetch(url, b"x"),
            fetch(url, headers={"Host": "localhost:1"}), fetch(url.replace("//", "//me@")),
            fetch(url, headers={"X-HTTP-Method-Override": "DELETE"}),
            fetch(url.replace("127.0.0.1", "0x7f.1")))])
    """
    hosts = [{"host": site.host, "methods": ["GET"]}]
    run = run_code(start(), code, hosts=hosts, url=site.url)
    assert answer_of(run) == ["hello", *["host_not_allowed"] * 2, *["invalid_request"] * 4]
    assert [request.path for request in site.requests] == ["/here", "/", "/away"]
    assert not secure.requests


def test_only_a_literal_entry_of_the_ceiling_opens_loopback(start, site):
    # libcurl itself resolves every name under localhost to loopback.
    with Site() as named, Site() as ambient:
        server = start(["*", named.host], env={"http_proxy": ambient.url, "ALL_PROXY": ambient.url})
        port = site.server_port
        urls = [site.url, f"http://a.localhost:{port}", f"http://[::ffff:127.0.0.1]:{port}"]
        urls.append(f"http://a.localhost:{named.server_port}")
        code = "final_answer([fetch(url)[2] for url in urls])"
        run = run_code(server, code, hosts=["*", site.host], urls=urls)
        assert answer_of(run) == [*["address_not_allowed"] * 3, None]
        assert [call["status"] for call in server.calls(run)] == [*["denied"] * 3, "succeeded"]
        assert (site.requests, ambient.requests, len(named.requests)) == ([], [], 1)


def test_a_certificate_that_the_server_does_not_trust(start, secure):
    server = start(env={"SSL_CERT_FILE": None})
    run = run_code(server, "final_answer(fetch(url, b'x'))", hosts=[secure.host], url=secure.url)
    status, text, code = answer_of(run)
    assert (status, code) == (502, "host_unreachable")
    assert "certificate" in text
    assert not secure.requests


def test_the_ceiling_binds_new_runs_and_old_ones(start, site, model):
    server = start([site.host, "*.localhost"])
    for entry, code in (("localhost", "policy_exceeds_ceiling"), (site.url, "invalid_field")):
        body = {"script": ["1"], "agent": {"policy": {"allow_hosts": [entry]}}}
        assert server.request("POST", "/v1/runs", body).json["code"] == code
    task = model.task(block("final_answer(1)"))
    answer_of(server.run(task=task, agent={"policy": {"allow_hosts": ["a.localhost:81"]}}))
    prompt = model.conversations(task)[0][0]["content"]
    assert "a.localhost:81" in prompt
    assert "no network" not in prompt

    code, policy = "final_answer(fetch(url, b'x')[2])", {"approval": "writes"}
    run = run_code(server, code, hosts=[site.host], policy=policy, url=site.url)
    server.stop()
    server.config["policy_ceiling"] = {}
    assert answer_of(server.start().decide(run, "approve")) == "host_not_allowed"
    assert answer_of(server.fork(run, from_step=1)) == "host_not_allowed"
    assert not site.requests


def test_writes_are_approved_doubted_and_reused(start, site):
    site.pages["/lost"] = lambda visit: visit.hang_up()
    code = "final_answer([fetch(url + path, b'x')[:2] for path in ('/a', '/b', '/lost')])"
    server = start()
    run = run_code(server, code, hosts=[site.host], policy={"approval": "writes"}, url=site.url)
    assert (run["waiting"]["reason"], run["waiting"]["target"]) == ("approval", site.url)
    assert not site.requests
    run = server.decide(server.decide(server.decide(run, "approve"), "reject"), "approve")
    assert run["waiting"]["reason"] == "effect_in_doubt"
    run = server.decide(run, "happened", result={"status": 201, "body": "made"})
    first, second, third = answer_of(run)
    assert (first, second[0], third) == ([200, "x"], 403, [201, "made"])
    assert verdict(server, run) == "identical"
    fork = server.fork(run, from_step=1, writes="deny")
    assert answer_of(fork)[::2] == [first, third]
    assert [request.path for request in site.requests] == ["/a", "/lost"]


def test_a_request_that_holds_the_time_survives_a_crash(start, secure):
    crashed = threading.Event()
    secure.pages["/slow"] = lambda visit: (crashed.wait(60), visit.respond(b"late"))
    code = f"""
import time, urllib.request, uuid
sent = urllib.request.urlopen("{secure.url}", f"{{time.time()}} {{uuid.uuid4()}}".encode()).read()
final_answer([sent.decode(), urllib.request.urlopen("{secure.url}/slow").read().decode()])
"""
    server = start()
    run = server.submit(script=[code], agent={"policy": {"allow_hosts": [secure.host]}})
    eventually(lambda: len(secure.requests) == 2)
    server.kill()
    crashed.set()
    assert answer_of(server.start().wait(run)) == [secure.requests[0].body.decode(), "late"]
    assert [request.path for request in secure.requests] == ["/", "/slow", "/slow"]


def test_code_reaches_a_server_of_its_own(start):
    code = """
        import http.server, threading
        open("page", "w").write("mine" * 100000)
        own = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=own.serve_forever, daemon=True).start()
        final_answer([fetch(f"http://{host}:{own.server_port}/page")[1] == "mine" * 100000
                      for host in ("127.0.0.1", "localhost")])
    """
    server = start()
    run = run_code(server, code)
    assert answer_of(run) == [True, True]
    assert server.calls(run) == []


def test_a_body_arrives_whole_however_it_is_framed(start, site):
    code = """
        import http.client, random, socket, urllib.parse
        draw = random.Random(4)
        proxy = urllib.parse.urlsplit(os.environ["http_proxy"])
        connection = socket.create_connection((proxy.hostname, proxy.port))
        sent = []
        for _ in range(40):
            pieces = [b"\\r\\n", b"0", b'"', b"\\xff", b"\\0", "é".encode(), b"a" * 300]
            chunks = draw.choices(pieces, k=draw.randint(1, 6))
            body = b"".join(chunks)
            framed = b"Content-Length: %d\\r\\n\\r\\n%s" % (len(body), body)
            if draw.random() < 0.6:
                framed = b"transfer-encoding: Chunked\\r\\n\\r\\n"
                framed += b"".join(b"%X;n=1\\r\\n%s\\r\\n" % (len(c), c) for c in chunks)
                framed += draw.choice([b"0\\r\\n\\r\\n", b"0\\r\\nTrailing: 1\\r\\n\\r\\n"])
            message = f"PUT {url} HTTP/1.1\\r\\n".encode() + framed
            cut = draw.randrange(len(message))
            connection.sendall(message[:cut])
            connection.sendall(message[cut:])
            reply = http.client.HTTPResponse(connection)
            reply.begin()
            assert reply.read() == body
            sent.append(body.hex())
        connection.sendall(f"PUT {url} HTTP/1.1\\r\\nContent-Length: -1\\r\\n\\r\\n".encode())
        final_answer([sent, connection.recv(12).decode()])
    """
    sent, refusal = answer_of(run_code(start(), code, hosts=[site.host], url=site.url))
    assert [request.body.hex() for request in site.requests] == sent
    assert refusal == "HTTP/1.1 400"
