"""PostgreSQL holds what SQLite holds, and finds the same."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest

from tests.postgres.test_migrate import migrate
from tests.postgres.test_plans import BACKENDS, stop
from tests.support import stores
from tests.support.exports import Export, Signer, export_of
from tests.support.files import upload
from tests.support.rows import sql, transaction
from tests.support.server import eventually

ON_SQLITE = {stores.VARIABLE: None}
TYPES = {"TEXT": ("text", "C"), "INTEGER": ("bigint", None), "REAL": ("double precision", None)}
# The tables of search are FTS5's in SQLite, and share only their names.
SEARCH = ("run_search", "finding_search")
# These have a last column that stands for SQLite's own.
WITH_ROWID = ("events", "outbox")
SHARED_ONLY = {
    "reprise_schema",
    "tickets",
    "formats",
    "transfer",
    "transfer_damage",
    "transfer_progress",
    "late_writes",
    "key_envelopes",
    "key_users",
    "servers",
    "fences",
    "leases",
    "blobs",
    "blob_pieces",
    "blob_horizons",
    "corpus_blobs",
}
# Their work is done in another way, or is for the cache of runs, which a shared store does without.
SQLITE_ONLY = {
    "finding_added",
    "ended_run_changed",
    "run_removed",
    "head_changed",
    "result_changed",
    "run_dismissed",
    "run_results_shown",
}


@pytest.fixture
def both(serve):
    return serve(env=ON_SQLITE), serve()


def by_table(rows):
    return {
        table: [row[1:] for row in group]
        for table, group in itertools.groupby(rows, lambda row: row[0])
        if not table.startswith(SEARCH)
    }


def noise(length):
    """Text that does not compress."""
    return random.Random(length).randbytes(length // 2).hex()


def test_the_two_schemas_are_alike(both):
    sqlite, postgres = both
    declared = sql(
        sqlite,
        'SELECT t.name, c.name, c.type, c."notnull" OR c.pk FROM sqlite_schema t, '
        "pragma_table_info(t.name) c WHERE t.type = 'table' ORDER BY t.name, c.cid",
    )
    wanted = {
        table: [(name, *TYPES[kind], bool(needed)) for name, kind, needed in columns]
        + [("rowid", "bigint", None, True)] * (table in WITH_ROWID)
        for table, columns in by_table(declared).items()
    }
    found = by_table(
        sql(
            postgres,
            "SELECT table_name, column_name, data_type, collation_name, is_nullable = 'NO' "
            "FROM information_schema.columns JOIN information_schema.tables "
            "USING (table_schema, table_name) WHERE table_schema = current_schema() "
            "AND table_type = 'BASE TABLE' ORDER BY table_name, ordinal_position",
        )
    )
    assert found.keys() - wanted.keys() == SHARED_ONLY
    assert {table: found.get(table) for table in wanted} == wanted

    others = "SELECT name FROM sqlite_schema WHERE type != 'table' AND sql IS NOT NULL"
    named = sql(postgres, "SELECT relname FROM pg_class UNION SELECT tgname FROM pg_trigger")
    assert {name for (name,) in set(sql(sqlite, others)) - set(named)} == SQLITE_ONLY


def test_text_of_any_length_and_with_any_character_is_indexed(serve):
    server = serve()
    long, odd = noise(6000), "a\0b\ud800\\u0000"
    labels = {long: "1", "note": long, "odd": odd, "blob": noise(40_000)}
    run = server.run(script=[f"print({odd!r})", f"raise OSError({long!r})"], metadata=labels)
    server.run(script=["1 / 0"], metadata={"note": long + "0"})

    for wanted in ({long: "1"}, {"note": long}, {"odd": "a\ufffdb\ufffd\\u0000", "note": long}):
        query = urlencode({f"metadata.{name}": value for name, value in wanted.items()})
        assert [found["id"] for found in server.items(f"/v1/runs?{query}")] == [run["id"]]
        assert [group["runs"] for group in server.items(f"/v1/failures?{query}")] == [[run["id"]]]

    sql(server, "UPDATE events SET data = ? WHERE type = 'step.finished'", STEP_WITH_ESCAPES)
    assert sql(server, "SELECT DISTINCT stdout FROM steps WHERE number = 1") == [
        ("\ufffd \\u0000 \ufffd\U0001f600 \ufffd",)
    ]


def strings_of(value):
    """Each string in it, as its container and its key there."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            yield value, key
        elif isinstance(item, dict | list):
            yield from strings_of(item)


@pytest.mark.long
def test_any_text_of_an_import_may_be_long(both, serve, database, tmp_path):
    maker, signer, long = serve(env=ON_SQLITE), Signer(tmp_path), noise(6000)
    assert maker.request("PUT", "/v1/agents/clerk", {"tools": ["charge"]}).status == 200
    run = maker.run(
        script=["open('/outputs/a', 'w').write('a')\ncharge(1)", "1 / 0"],
        agent="clerk",
        concurrency_key="key",
        subject="ann",
        metadata={"shop": "a"},
        inputs=[upload(maker, "in", b"input")],
    )
    export = Export.parse(export_of(maker, run))
    taken = set()
    for holder, key in list(strings_of([event["data"] for event in export.events])):
        export.renamed()
        before, holder[key] = holder[key], long
        body = export.write(signer)
        holder[key] = before
        on_sqlite, on_postgres = (server.request("POST", "/v1/imports", body) for server in both)
        assert on_postgres.status == on_sqlite.status, (key, on_postgres.body)
        taken |= {key} if on_postgres.status == 201 else set()
    assert taken >= {"name", "concurrency_key", "subject", "target"}
    assert [len(server.items(f"/v1/runs?agent={long}")) for server in both] == [1, 1]

    both[0].stop()
    migrate(both[0].data, database)


@pytest.mark.long
def test_two_servers_cannot_import_one_family_into_two_projects(serve, servers, database):
    maker = serve(env=ON_SQLITE)
    first = maker.script("1")
    exports = [export_of(maker, run) for run in (first, maker.fork(first))]
    pair = servers(2, projects={"other": {}})
    holders = "SELECT count(DISTINCT epoch) FROM leases WHERE NOT leaving"
    eventually(lambda: sql(pair[0], holders) == [(2,)])

    def send(project, export):
        return pair[0].request("POST", "/v1/imports", export, {"Reprise-Project": project})

    waiting = f"{BACKENDS} AND wait_event_type = 'Lock'"
    with ThreadPoolExecutor(2) as pool:
        with transaction(pair[0]) as execute:
            execute("LOCK imports IN EXCLUSIVE MODE")
            replies = pool.map(send, ("default", "other"), exports)
            eventually(lambda: len(sql(pair[0], waiting)) == 2)
        assert sorted(reply.status for reply in replies) == [201, 409]
    assert sql(pair[0], "SELECT count(DISTINCT project) FROM runs") == [(1,)]


@pytest.mark.long
def test_a_large_event_is_read_only_a_few_times(serve):
    server = serve()
    run = server.script("print('\\0' * 8_000_000)", policy={"output_kb": 8192})
    stop(server)
    sql(server, "SELECT pg_stat_reset()")
    assert server.start().steps(run)[0]["stdout"] == "\0" * 8_000_000 + "\n"
    stop(server)
    scans = "SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'events_rowid_key'"
    assert 0 < sql(server, scans)[0][0] <= 70


STEP_WITH_ESCAPES = r'{"step":1,"stdout":"\u0000 \\u0000 \uD800\ud83d\ude00 \udc00"}'
TEXTS = [
    "The ledger rejects refunds, and is running late",
    "Überfällige Rechnungen: café, naïve, ÅNGSTRÖM, İstanbul, ΣΊΣΥΦΟΣ, Ёлка",
    "to be or not to be",
    "user@example.com https://example.com/a_b?q=1 v1.2.3 -3.5e7 100% <b>bold</b> it's a+b",
    "请统计Q3退款的总金额 กินข้าวที่ร้าน 환불을 요청 ﾃﾞｰﾀ ﬁnance",
    "aႠႠing ꙮꙮed aᚚᚚing \U0001f600 x\ue000y",
    f"{noise(300)} {noise(4000)} end",
    "a " * 3000 + "needle in a haystack",
]
QUERIES = [
    *(word for text in TEXTS[:6] for word in text.split()),
    *("refund run", "REJECTED", "uberfallige cafe", "angstrom", "елка", "σίσυφος", "finance"),
    *('"not to be"', '"be to"', '"be not"', '"refund and"', '"rejects ledger"', 'late "the ledger'),
    *("example", "b", "a_b", "a%b", '"q 1"', "1.2", "2.1", "退款", "款退", "ข้าว", "ขาว", "データ"),
    *("refu*", "*", '""', '"" late', "+", "late or nothing", "aᚚᚚ", "aᚚᚚed", noise(300)),
    *(noise(300)[:-1], '"a a needle in a"', '"haystack a"', '"late to be"', '"1 the"'),
]


def test_a_search_finds_the_same_in_both(both):
    def answers(server):
        names = {}
        for number, text in enumerate(TEXTS):
            run = server.run(script=["1"], metadata={"about": text})
            path = f"/v1/runs/{run['id']}/findings"
            names[run["id"]] = number
            for note in (TEXTS[number - 1], TEXTS[number - 3]):
                names[server.post(path, {"text": note}, 201)["id"]] = len(names)
        return {
            (what, words): [
                names[item["id"]] for item in server.items(f"/v1/{what}?search={quote(words)}")
            ]
            for what in ("runs", "findings")
            for words in QUERIES
        }

    on_sqlite, on_postgres = map(answers, both)
    assert on_postgres == on_sqlite
    assert on_postgres["runs", "refund run"] == [3, 1, 0]
    assert on_postgres["runs", '"rejects ledger"'] == []


@pytest.mark.long
def test_a_phrase_is_found_after_more_words_than_a_tsvector_holds(serve):
    server = serve()
    run = server.script("1")["id"]
    words = (f"w{number:x}q" for number in itertools.count())
    for _ in range(70):
        text = " ".join(itertools.islice(words, 2000))
        server.post(f"/v1/runs/{run}/findings", {"text": text}, 201)
    last = text.split()[-2:]

    for phrase, wanted in ((last, [run]), (last[::-1], [])):
        query = urlencode({"search": f'"{" ".join(phrase)}"'})
        assert [found["id"] for found in server.items(f"/v1/runs?{query}")] == wanted
