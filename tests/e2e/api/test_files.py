import random
import unicodedata

from tests.support.blobs import read_blob
from tests.support.exports import digest
from tests.support.server import eventually

MIB = 1024 * 1024


def drafts(server):
    return list((server.data / "blobs" / "drafts").iterdir())


def put(server, upload, offset, part):
    return server.request("PUT", f"/v1/uploads/{upload['id']}?offset={offset}", part)


def test_a_file_is_stored_under_its_digest(server):
    for content in (b"", b"\x00\xff\r\n", b"\x00\xff\r\n", bytes(16 * MIB)):
        stored = server.post("/v1/files", content, 201)
        assert stored == {"digest": digest(content), "size": len(content)}
        assert read_blob(server, stored["digest"]) == content
    assert drafts(server) == []
    assert server.request("GET", f"/v1/files/{stored['digest']}").status == 404
    assert server.request("POST", "/v1/files", b"x", key=None).status == 401


def test_a_form_is_refused(server):
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    upload = server.post("/v1/uploads", {"size": 5}, 201)
    for method, path in (("POST", "/v1/files"), ("PUT", f"/v1/uploads/{upload['id']}?offset=0")):
        assert server.request(method, path, b"--x--", form).json["code"] == "form_not_supported"
    server.request("DELETE", f"/v1/uploads/{upload['id']}")


def test_a_decomposed_name_opens_as_it_is_typed(server):
    names = ["dépôt/février.csv", "한글.txt", "データ.txt"]
    file = server.post("/v1/files", b"x", 201)["digest"]
    inputs = [{"path": unicodedata.normalize("NFD", name), "file": file} for name in names]
    code = f"final_answer([open('/inputs/' + name).read() for name in {names}])"
    run = server.run(script=[code], inputs=inputs)
    assert run["answer"] == ["x"] * 3 and [entry["path"] for entry in run["inputs"]] == names


def test_an_upload_goes_in_parts_and_can_be_resumed(server):
    content = random.Random(1).randbytes(MIB)
    upload = server.post("/v1/uploads", {"size": MIB}, 201)
    assert put(server, upload, 0, content[:1000]).json == upload | {"received": 1000}
    for offset in (0, 1001):
        assert put(server, upload, offset, b"x").json["code"] == "wrong_offset"
    assert put(server, upload, 1000, content).status == 413
    assert server.request("PUT", f"/v1/uploads/{upload['id']}", b"x").json["field"] == "offset"
    assert server.get(f"/v1/uploads/{upload['id']}")["received"] == 1000

    whole = upload | {"received": MIB, "digest": digest(content)}
    assert put(server, upload, 1000, content[1000:]).json == whole
    assert server.get(f"/v1/uploads/{upload['id']}") == whole
    assert put(server, upload, MIB, b"").status == 409
    assert read_blob(server, whole["digest"]) == content


def test_uploads_are_bounded(server):
    for size in (2**30 + 1, 10**30):
        assert server.post("/v1/uploads", {"size": size}, 413)["code"] == "too_large"
    for body in ({}, {"size": -1}, {"size": "1"}):
        assert server.post("/v1/uploads", body, 400)["field"] == "size"
    uploads = [server.post("/v1/uploads", {"size": 2}, 201) for _ in range(64)]
    assert server.post("/v1/uploads", {"size": 2}, 429)["code"] == "too_many_uploads"

    put(server, uploads[0], 0, b"ab")
    server.post("/v1/uploads", {"size": 2**30}, 201)
    put(server, uploads[1], 0, b"a")
    assert len(drafts(server)) == 1
    assert server.request("DELETE", f"/v1/uploads/{uploads[1]['id']}").status == 200
    eventually(lambda: not drafts(server))
    assert put(server, uploads[1], 1, b"b").status == 404
    server.post("/v1/uploads", {"size": 2}, 201)


def test_a_restart_leaves_no_draft(server):
    for end in (server.kill, server.stop):
        upload = server.post("/v1/uploads", {"size": 2}, 201)
        put(server, upload, 0, b"a")
        assert drafts(server)
        end()
        server.start()
        assert drafts(server) == []
        assert put(server, upload, 1, b"b").status == 404
