import copy
import http.client
import json
import random
import socket
import subprocess

import pytest

from tests.support.blobs import change_blob, read_blob, stored_blobs
from tests.support.exports import Export, Signer, digest, export_of, new_run_id
from tests.support.server import BINARY, KEY, PATIENCE, ROOT, clean_environment, eventually
from tests.support.services import block

VERSION_1 = ROOT / "tests/e2e/formats" / "export-1.jsonl"


@pytest.fixture
def bare(serve):
    """A server with no model and no tool."""
    return serve(models={}, tools={})


@pytest.fixture
def signer(tmp_path):
    return Signer(tmp_path)


def charge(server, model):
    first = "import random, time\nprint(random.random(), time.time(), charge(cents=5))"
    task = model.task(block(first), block("typo"), block("final_answer(10**30)"))
    return server.run(task=task, agent={"tools": ["charge"]})


def blobs(server):
    """With the drafts."""
    return stored_blobs(server) | {path.name for path in server.data.glob("blobs/drafts/*")}


def test_a_run_replays_on_a_server_without_its_models_or_tools(server, bare, model, tools):
    run = charge(server, model)
    response = server.request("GET", f"/v1/runs/{run['id']}/export")
    assert response.headers["Content-Disposition"].startswith("attachment;")
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.headers["Content-Security-Policy"].startswith("sandbox")
    origin = server.get(f"/v1/runs/{run['id']}/verification")["signers"][0]

    imported = bare.post("/v1/imports", response.body, 201)
    assert imported == run | {"imported": imported["imported"]}
    assert (imported["imported"]["by"], imported["imported"]["signer"]) == ("admin", origin)
    assert origin in bare.cli("show", run["id"]).stdout
    assert (bare.events(run), bare.steps(run)) == (server.events(run), server.steps(run))
    found = bare.get(f"/v1/runs/{run['id']}/verification")
    assert (found["valid"], len(found["signers"])) == (True, 2)
    assert bare.replay(run)["replay"]["verdict"] == "identical"
    assert (len(model.requests), len(tools.requests)) == (3, 1)

    again = export_of(bare, run).splitlines()
    assert again[:-1] == response.body.splitlines()[:-1]
    assert json.loads(again[-1])["seals"][0]["public_key"] == origin
    assert bare.post("/v1/imports", response.body, 200) == imported
    assert server.post("/v1/imports", response.body, 200) == run


def test_a_fork_of_an_import_does_not_repeat_its_write(serve, model, tools):
    first, second = serve(), serve()
    run = charge(first, model)
    second.post("/v1/imports", export_of(first, run), 201)
    fork = second.fork(run, from_step=1)
    assert (fork["status"], len(tools.requests)) == ("succeeded", 1)
    assert first.post("/v1/imports", export_of(second, fork), 409)["code"] == "family_is_local"


def test_only_an_ended_run_is_exported(server):
    run = server.script("1", policy={"approval": "every_step"})
    assert server.request("GET", f"/v1/runs/{run['id']}/export").json["code"] == "run_not_finished"
    assert server.request("GET", f"/v1/runs/{new_run_id()}/export").status == 404
    head = server.request("HEAD", f"/v1/runs/{server.cancel(run)['id']}/export")
    assert (head.status, head.body) == (200, b"")


def test_an_import_cannot_replace_a_run_or_join_a_local_family(server, bare, model, signer):
    run = charge(server, model)
    export = Export.parse(export_of(server, run))
    export.first("call.finished")["status"] = "failed"
    export.attach("run.created", "inputs", "a", b"planted")
    assert server.post("/v1/imports", export.write(signer), 409)["code"] == "run_exists"
    export.run = new_run_id()
    assert server.post("/v1/imports", export.write(signer), 409)["code"] == "family_is_local"
    assert server.get("/v1/runs")["data"] == [run]
    eventually(lambda: not blobs(server))

    bare.post("/v1/imports", export_of(server, run), 201)
    bare.replay(run)
    bare.post("/v1/imports", export_of(server, server.fork(run)), 201)


def test_a_bad_file_is_refused_with_its_cause_and_line(bare, signer):
    export = Export.parse(VERSION_1.read_bytes())
    export.attach("step.finished", "artifacts", "a.bin", b"abcdef")
    events = len(export.events)
    text = export.write(signer)
    lines = text.splitlines(keepends=True)
    last = len(lines)
    unfinished, unsafe, deep = (copy.deepcopy(export) for _ in range(3))
    unfinished.events.pop()
    unfinished.blobs.clear()
    unsafe.attach("run.created", "inputs", "../a", b"x")
    deep.first("run.finished")["answer"] = json.loads("[" * 140 + "]" * 140)
    cases = [
        (b"", 1, "is empty"),
        (b"a,b\n1,2\n", 1, "not a Reprise export"),
        (b'{"format": "other"}\n', 1, "not a Reprise export"),
        (bytes(100000), 1, "not a Reprise export"),
        (text.decode().encode("utf-16"), 1, "UTF-8"),
        (text.replace(b'"version":1', b'"version":3', 1), 1, "Upgrade Reprise"),
        (text.replace(b'"data":{"format":1', b'"data":{"format":2'), 2, "Upgrade Reprise"),
        (text.replace(b"cents", b"pence"), 2, "does not match its hash"),
        (b"".join(lines[:4]), 5, "cut short"),
        (b"".join(lines[:5])[:-20], 5, "cut short"),
        (b"".join(lines[:-1]), last, "cut short"),
        (b"".join(lines[:3] + lines[4:]), 4, "expected event 3"),
        (b"".join([*lines[:3], lines[4], lines[3], *lines[5:]]), 4, "reordered"),
        (b"".join(lines[:-2] + lines[-1:]), last - 1, "expected the file"),
        (text.replace(b"YWJjZGVm", b"YWJjZGVn"), last - 1, "does not match its digest"),
        (text.replace(b"YWJjZGVm", b"YWJj=GVm"), last - 1, "not base64"),
        (b"".join(lines[:-1] + VERSION_1.read_bytes().splitlines()[-1:]), last, "rewritten"),
        (text.replace(signer.public_key.encode(), b"1" * 64), last, "seal does not sign"),
        (text + text, last + 1, "one run"),
        (unfinished.write(signer), events + 1, "before the run has ended"),
        (unsafe.write(signer), 2, "event 1"),
        (deep.write(signer), events + 1, "nests past"),
    ]
    for body, line, words in cases:
        problem = bare.post("/v1/imports", body, 400)
        assert problem["code"] == ("export_too_new" if "Upgrade" in words else "invalid_export")
        assert problem["detail"].startswith(f"line {line}: "), problem
        assert words in problem["detail"]
    assert bare.get("/v1/runs")["data"] == []
    eventually(lambda: not blobs(bare))


def test_version_1_imports_as_editors_save_it(bare):
    text = VERSION_1.read_bytes()
    run = bare.post("/v1/imports", b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), 201)
    for variant in (text, text.rstrip(), text + b"\n\r\n"):
        assert bare.post("/v1/imports", variant, 200) == run
    assert export_of(bare, run).splitlines()[:-1] == text.splitlines()[:-1]
    assert bare.replay(run)["replay"]["verdict"] == "identical"
    assert {read_blob(bare, name) for name in blobs(bare)} == {b"1250\n", b"charged 1250\n"}


def test_replaying_a_file_needs_no_server_and_leaves_nothing(tmp_path, signer):
    home, config, changed = tmp_path / "home", tmp_path / "config.json", tmp_path / "changed.jsonl"
    home.mkdir()
    config.write_text("{}")
    export = Export.parse(VERSION_1.read_bytes())
    export.first("step.finished")["stdout"] = "something else"
    changed.write_bytes(export.write(signer))
    for path, outcome in ((VERSION_1, (0, "identical\n")), (changed, (1, "diverged\n"))):
        result = subprocess.run(
            [BINARY, "replay", "--config", config, path],
            env=clean_environment(HOME=str(home), TMPDIR=str(home)),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert (result.returncode, result.stdout) == outcome, result.stderr
        assert list(home.iterdir()) == []


def with_blobs(signer):
    export = Export.parse(VERSION_1.read_bytes())
    large = random.Random(1).randbytes(13 * 1024 * 1024 + 1)
    export.attach("run.created", "inputs", "large.bin", large)
    export.attach("run.created", "inputs", "empty", b"")
    export.attach("step.finished", "artifacts", "copy.bin", large)
    export.attach("step.finished", "artifacts", "small.txt", b"ab")
    return export, export.write(signer)


def test_blobs_travel_with_a_run(bare, signer, tmp_path):
    export, text = with_blobs(signer)
    given, taken = tmp_path / "given.jsonl", tmp_path / "taken.jsonl"
    given.write_bytes(text)
    result = bare.cli("import", given)
    assert (result.returncode, result.stdout) == (0, f"{export.run}\n"), result.stderr
    assert bare.cli("export", export.run, "-o", taken).returncode == 0
    assert taken.read_bytes().splitlines()[:-1] == text.splitlines()[:-1]
    assert bare.cli("verify", taken, export.run).returncode == 0
    # A run's blob is not an uploaded file.
    assert bare.request("POST", f"/v1/imports?file={digest(b'ab')}").status == 404

    change_blob(bare, digest(b"ab"), b"ac")
    with pytest.raises(http.client.IncompleteRead):
        bare.request("GET", f"/v1/runs/{export.run}/export")
    assert bare.cli("export", export.run, "-o", tmp_path / "broken").returncode == 2
    assert list(tmp_path.glob("broken*")) == []


def test_a_reader_that_stalls_or_leaves_holds_nothing_up(bare, signer, tmp_path):
    export, text = with_blobs(signer)
    (tmp_path / "given.jsonl").write_bytes(text)
    assert bare.cli("import", tmp_path / "given.jsonl").returncode == 0
    request = (
        f"GET /v1/runs/{export.run}/export HTTP/1.1\r\nHost: x\r\n"
        f"Authorization: Bearer {KEY}\r\n\r\n"
    )
    readers = [socket.create_connection(("127.0.0.1", bare.port)) for _ in range(6)]
    for reader in readers:
        reader.sendall(request.encode())
    readers.pop().close()
    for reader in readers:
        assert reader.recv(12) == b"HTTP/1.1 200"
    readers.pop().close()
    assert bare.get(f"/v1/runs/{export.run}/verification")["valid"]
    bare.stop()
    for reader in readers:
        reader.close()


JUNK = [None, True, -1, 0, 2, 2**31, 2**63, 1e308, "", "x" * 300, "\x00", [], [None], {}, {"a": []}]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


def mutate(export, rng):
    event = rng.choice([*export.events, export.events[0], export.events[0]])
    at, how = rng.randrange(len(export.events)), rng.random()
    if how < 0.1:
        export.events.remove(event)
    elif how < 0.2:
        export.events.insert(at, copy.deepcopy(event))
    elif how < 0.25:
        event["type"] = export.events[at]["type"]
    elif found := list(places(event["data"])):
        holder, key = rng.choice(found)
        if how < 0.45:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(JUNK))


def check_mutants(server, model, signer, seed, count):
    """Returns how many were accepted."""
    model.scripts[""] = [block("final_answer(1)")]
    script = server.script("print(lookup(key=1))", "charge(cents=1)", tools=["charge", "lookup"])
    originals = [VERSION_1.read_bytes(), export_of(server, server.fork(script, code="1/0"))]
    rng, accepted = random.Random(seed), 0
    for _ in range(count):
        export = Export.parse(rng.choice(originals)).renamed()
        export.first("run.created")["agent"]["policy"]["step_wall_seconds"] = 2
        for _ in range(rng.randint(1, 3)):
            mutate(export, rng)
        response = server.request("POST", "/v1/imports", export.write(signer))
        assert response.status in (201, 400), response.body
        if response.status == 400:
            continue
        accepted += 1
        path = f"/v1/runs/{export.run}"
        for view in ("", "/steps", "/calls", "/events"):
            server.get(path + view)
        assert server.get(f"{path}/verification")["valid"]
        fork = {"from_step": rng.randint(1, 3), "writes": "deny"}
        for action, body in (("replay", None), ("fork", fork), ("fork?dry_run=true", fork)):
            made = server.request("POST", f"{path}/{action}", body)
            assert made.status in (200, 201, 400), made.body
            if made.status == 201:
                run = server.get(f"/v1/runs/{made.json['id']}?wait=1")
                server.steps(server.cancel(run))
    server.items("/v1/runs")
    return accepted


def test_no_sealed_journal_crashes_a_view_a_replay_or_a_fork(server, model, signer):
    assert check_mutants(server, model, signer, seed=1, count=40) >= 10
