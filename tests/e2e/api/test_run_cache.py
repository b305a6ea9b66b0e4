"""A run that has ended is answered from memory, and that is never out of date."""

from tests.support.access import member
from tests.support.rows import sql


def test_every_change_to_an_ended_run_shows_at_once(serve, tools):
    server = serve(projects={"other": {}})
    failed = server.script("1 / 0")
    path = f"/v1/runs/{failed['id']}"

    def shown():
        """Twice, so that the second is from memory, and beside the list, which never is."""
        listed = next(run for run in server.items("/v1/runs") if run["id"] == failed["id"])
        assert server.get(path) == server.get(path) == listed
        return listed

    assert shown() == failed
    assert member(server, "other").request("GET", path).status == 404
    reader = member(server, "default", "reader", "read")
    assert reader.get(path) == failed
    assert server.request("DELETE", "/v1/keys/reader").status == 200
    assert reader.request("GET", path).status == 401

    server.post("/v1/dismissals", {"filter": {"cause": failed["cause"]}, "note": "Known"})
    assert shown()["dismissed"]["note"] == "Known"
    fixed = server.fork(failed, from_step=1, code="1", writes="live")
    assert shown()["resolved_by"] == fixed["id"]
    assert server.request("DELETE", f"{path}?family=true").status < 300
    assert server.request("GET", path).status == 404


def test_other_runs_do_not_empty_the_cache(serve):
    server = serve()
    run = server.script("1")
    sql(server, "DELETE FROM run_heads")  # Reading it from the database now fails.
    server.script("1 / 0")
    server.cancel(server.run(interactive=True))
    assert server.request("GET", f"/v1/runs/{run['id']}").json == run


def test_a_run_is_read_whole_whatever_the_order_of_its_rows(serve):
    server = serve()
    runs = [server.script(str(number)) for number in range(2)]
    server.stop()
    first, second = sql(server, "SELECT run, head FROM run_heads ORDER BY run")
    sql(server, "DELETE FROM run_heads")
    sql(server, "INSERT INTO run_heads (run, head) VALUES (?, ?), (?, ?)", *second, *first)
    server.start()
    assert [server.get(f"/v1/runs/{run['id']}") for run in runs] == runs
