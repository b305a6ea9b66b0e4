import fcntl
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.files import artifacts, digest, upload
from tests.support.rows import sql, tables
from tests.support.server import ROOT, eventually

DAY = 24 * 3600


def delete(server, run, query=""):
    return server.request("DELETE", f"/v1/runs/{run['id']}{query}")


def blobs(server):
    return {path.name for path in (server.data / "blobs").iterdir() if path.is_file()}


def trash(server):
    return {path.name for path in (server.data / "blobs/trash").glob("*")}


def age(server, names, seconds):
    for name in names:
        os.utime(server.data / "blobs" / name, (time.time() - seconds,) * 2)


def writer(text):
    return [f"open('/outputs/a', 'w').write({text!r})"]


def test_every_table_with_a_run_is_cleared(server):
    listed = re.search(
        r"run_tables\[\] = {(.*?)}", (ROOT / "storage/tables/removal.c").read_text(), re.S
    )
    keyed = {table for table, columns in tables(server).items() if "run" in columns}
    assert keyed == set(re.findall(r'"(\w+)"', listed[1]))


def test_a_family_goes_whole_and_leaves_nothing(server):
    other = server.script("final_answer(1)")
    body = {"script": [*writer("x"), "final_answer('zebra')"]}
    run = server.request("POST", "/v1/runs?wait=60", body, {"Idempotency-Key": "k"}).json
    server.post(f"/v1/runs/{run['id']}/findings", {"text": "a zebra"}, 201)
    server.post(f"/v1/artifacts/{artifacts(server, run)[0]['id']}/promote")
    replay = server.replay(run)
    assert server.items("/v1/runs?search=zebra")

    refused = delete(server, replay)
    assert (refused.status, refused.json["code"]) == (409, "has_family")
    assert delete(server, replay, "?family=true").json == {"deleted": [run["id"], replay["id"]]}
    assert delete(server, run).status == 404
    assert server.items("/v1/findings?search=zebra") == []
    assert [each["id"] for each in server.items("/v1/runs")] == [other["id"]]
    for table in tables(server):
        rows = [value for row in sql(server, f"SELECT * FROM {table}") for value in row]
        texts = " ".join(value for value in rows if isinstance(value, str))
        assert not re.search(f"zebra|{run['id']}|{replay['id']}", texts), table
    assert server.cli("delete", other["id"]).stdout == f"Deleted {other['id']}\n"


def test_an_unfinished_family_stays(server):
    run = server.script("1", policy={"approval": "every_step"})
    assert delete(server, run).json["code"] == "family_busy"
    server.stop()
    server.start()
    assert delete(server, run).json["code"] == "family_busy"
    server.cancel(run)
    assert delete(server, run).status == 200


def test_of_a_deletion_and_a_fork_only_one_wins(server):
    with ThreadPoolExecutor() as pool:
        for _ in range(6):
            run = server.script("1 / 0")
            deletion = pool.submit(delete, server, run)
            fork = server.request("POST", f"/v1/runs/{run['id']}/fork", {"code": "1"})
            assert (deletion.result().status, fork.status) in [(200, 404), (200, 409), (409, 201)]


def test_only_old_blobs_that_nothing_names_are_freed(serve, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.txt").write_text("corpus")
    server = serve(corpora={"notes": {"path": str(tmp_path / "corpus")}})
    server.run(script=writer("shared"), inputs=[upload(server, "in", b"input")])
    run = server.run(script=writer("shared") + writer("own"))
    stale = upload(server, "in", b"stale")
    (server.data / "blobs" / digest(b"orphan")).write_text("orphan")
    age(server, blobs(server), 2 * DAY)
    age(server, [upload(server, "in", b"recent")["file"]], DAY / 2)
    (server.data / "blobs" / digest(b"arriving")).write_text("arriving")

    before = blobs(server)
    backup = os.open(server.data / "blobs", os.O_RDONLY)
    fcntl.flock(backup, fcntl.LOCK_SH)
    assert delete(server, run).status == 200
    body = {"script": ["1"], "inputs": [stale]}
    eventually(lambda: server.request("POST", "/v1/runs?dry_run=true", body).status != 200)
    time.sleep(0.1)
    assert blobs(server) == before
    os.close(backup)
    kept = {digest(text) for text in (b"shared", b"input", b"recent", b"arriving", b"corpus")}
    eventually(lambda: blobs(server) == kept, 20)
    assert trash(server) == {digest(b"orphan")}
    eventually(lambda: sql(server, "SELECT digest FROM released_blobs") == [(digest(b"shared"),)])


def test_strays_wait_in_the_trash_and_come_back_with_their_database(server):
    def restart_with(name, *args):
        server.stop()
        shutil.copy(server.directory / name, server.data / "reprise.db")
        server.args = list(args)
        server.start()

    def save(name):
        server.stop()
        shutil.copy(server.data / "reprise.db", server.directory / name)
        server.start()

    save("empty.db")
    one = server.run(script=writer("one"))
    save("one.db")
    server.script("for n in range(30): open(f'/outputs/{n}', 'w').write(str(n))")
    save("all.db")
    every = blobs(server)
    age(server, every, 2 * DAY)

    restart_with("one.db", "--restored")
    eventually(lambda: "knows nothing of 30 of the 31 stored files" in server.log)
    assert b"reprise_stray_files 30" in server.request("GET", "/metrics").body
    assert (blobs(server), trash(server)) == (every, set())

    restart_with("empty.db", "--restored", "--sweep-all")
    eventually(lambda: "files that nothing names: 31" in server.log)
    assert (blobs(server), trash(server)) == (set(), every)
    age(server, [f"trash/{name}" for name in every], 8 * DAY)

    restart_with("all.db")
    assert (blobs(server), trash(server)) == (every, set())
    assert server.cli("verify", "--all").returncode == 0

    # A deletion is evidence, so its share is never unusual.
    for name, days in ((b"expired", 8), (b"waiting", 6)):
        (server.data / "blobs/trash" / digest(name)).write_bytes(name)
        age(server, [f"trash/{digest(name)}"], days * DAY)
    (many,) = (run for run in server.items("/v1/runs") if run["id"] != one["id"])
    assert delete(server, many).status == 200
    eventually(lambda: (blobs(server), trash(server)) == ({digest(b"one")}, {digest(b"waiting")}))


def test_retention_takes_only_families_that_are_old_throughout(serve):
    server = serve(retention_days=7)
    old, revived, fresh = (server.script("1") for _ in range(3))
    waiting = server.script("1", policy={"approval": "every_step"})
    replay = server.replay(revived)
    server.stop()
    for run, days in (old, 8), (revived, 8), (waiting, 8), (fresh, 6):
        sql(server, "UPDATE events SET at = at - ? WHERE run = ?", days * DAY * 1000, run["id"])
    server.start()
    eventually(lambda: "retention_days" in server.log)
    kept = {run["id"] for run in (revived, replay, waiting, fresh)}
    assert {run["id"] for run in server.items("/v1/runs")} == kept
