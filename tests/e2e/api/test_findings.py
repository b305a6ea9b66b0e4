from urllib.parse import quote

import pytest

from tests.support.services import block


def found(server, words, path="/v1/runs", extra=""):
    return [item["id"] for item in server.items(f"{path}?search={quote(words)}{extra}")]


def test_a_finding_is_kept_under_its_authors_name_and_found(server):
    run, other = server.script("1", "2"), server.script("3")
    path = f"/v1/runs/{run['id']}/findings"
    note = server.post(path, {"text": "The ledger API rejects refunds", "step": 2}, 201)
    later = server.post(f"/v1/runs/{other['id']}/findings", {"text": "Dates are UTC"}, 201)
    server.kill()
    server.start()

    assert (note["author"], note["run"], note["step"]) == ("admin", run["id"], 2)
    assert server.items(path) == [note]
    assert server.items("/v1/findings?limit=1") == [later, note]
    assert found(server, "refund rejected", "/v1/findings") == [note["id"]]
    assert found(server, "refunds") == [run["id"]]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "text"),
        ({"text": " \n"}, "text"),
        ({"text": "x" * 17000}, "text"),
        ({"text": "x", "step": 2}, "step"),
        ({"text": "x", "author": "someone"}, "author"),
    ],
)
def test_a_bad_finding_names_its_field(server, body, field):
    run = server.script("1")
    assert server.post(f"/v1/runs/{run['id']}/findings", body, 400)["field"] == field
    assert server.items("/v1/findings") == []


def test_runs_are_found_by_task_metadata_code_output_and_error(server, model):
    task = model.task(block("print('wal' + 'rus')\nfinal_answer({'a': 'first\\nheron'})"))
    good = server.run(task=f"{task} Überfällige invoices", metadata={"ticket": "T-17"})["id"]
    bad = server.script("overdue_total = missing_name")["id"]

    for words in ["uberfallige", "invoice", "T-17", "walrus", "heron", '"first heron"', good]:
        assert found(server, words) == [good], words
    for words in ["overdue_total", "NameError", "  exception  missing_name "]:
        assert found(server, words) == [bad], words
    assert found(server, '"heron invoices"') == found(server, "walrus NameError") == []
    assert found(server, "walrus", extra="&status=failed") == []


def test_a_search_is_never_syntax(server):
    run = server.script("print('near or not')")["id"]
    for words in ["NEAR(", "not OR", '"near', "near*", "-near", "^near", "(near)", "near:"]:
        assert found(server, words) == [run], words
    for words in ['"', "*", "'; DROP TABLE runs; --"]:
        assert found(server, words) == [], words


def test_filters_combine_and_page(server):
    first, second = server.script("'otter'"), server.script("'otter'")
    replay, fork = server.replay(first), server.fork(first)

    def listed(query):
        return [run["id"] for run in server.items(f"/v1/runs?limit=1&{query}")]

    assert listed("search=otter") == [run["id"] for run in (fork, replay, second, first)]
    assert listed(f"family={first['id']}") == [fork["id"], replay["id"], first["id"]]
    assert listed("kind=run&status=succeeded") == [second["id"], first["id"]]
    assert listed(f"kind=replay&family={first['id']}&search=otter") == [replay["id"]]


def test_both_ends_of_long_binary_output_are_found(server):
    fillers = ["\\0", "\\\\", '"', "é\\\\\\x01", "\\U0001f600\\n"]
    # The words are put together when the code runs, as the code is searched too.
    steps = [
        f"print('head' + '{n}', '{filler}' * 20_00{n}, 'tail' + '{n}')"
        for n, filler in enumerate(fillers)
    ]
    run = server.script(*steps, policy={"output_kb": 1024})
    for n in range(len(fillers)):
        assert [found["id"] for found in server.items(f"/v1/runs?search=head{n}+tail{n}")] == [
            run["id"]
        ]


def test_words_are_found_in_languages_without_spaces(serve):
    server = serve()
    texts = [
        "请统计Q3退款的总金额",
        "先月のデータを集計して",
        "กินข้าวที่ร้าน",
        "환불을 요청",
        "款项退回 ขาว",
    ]
    runs = [server.run(script=["1"], metadata={"about": text})["id"] for text in texts]
    server.post(f"/v1/runs/{runs[4]}/findings", {"text": "重复扣费了"}, 201)
    wanted = {"退款": 0, "q3": 0, "总金额\u3000统计": 0, "ﾃﾞｰﾀ": 1, "ข้าว": 2, "환불": 3, "扣费": 4}

    def found(what, words):
        return server.items(f"/v1/{what}?search={quote(words)}")

    for words, index in wanted.items():
        assert [run["id"] for run in found("runs", words)] == [runs[index]], words
    assert len(found("findings", "扣费")) == 1
