from tests.support.services import block


def put(server, name, body, status=200):
    response = server.request("PUT", f"/v1/agents/{name}", body)
    assert response.status == status, response.body
    return response.json


def test_versions_are_kept_and_runs_pin_theirs(server):
    versions = [put(server, "billing", {"max_steps": n})["version"] for n in (3, 3, 4)]
    assert versions == [1, 1, 2]
    assert [(a["name"], a["version"]) for a in server.items("/v1/agents?limit=1")] == [
        ("billing", 2)
    ]

    def resolved(agent):
        agent = server.run(script=["1"], agent=agent)["agent"]
        return agent["name"], agent["version"], agent["max_steps"], agent["tools"]

    assert resolved("billing") == ("billing", 2, 4, [])
    assert resolved({"extends": "billing@1", "tools": ["charge"]}) == ("billing", 1, 3, ["charge"])
    run = server.run(script=["1"], agent="billing")
    assert server.request("DELETE", "/v1/agents/billing").status == 200
    assert server.fork(run)["agent"] == run["agent"]
    assert (
        server.post("/v1/runs", {"task": "x", "agent": "billing"}, 400)["code"] == "unknown_agent"
    )


def test_one_file_carries_an_agent_and_its_helpers_to_another_server(serve, model):
    home, away = serve(), serve()
    put(home, "helper", {"description": "Helps.", "instructions": "Be brief."})
    put(home, "manager", {"agents": ["helper"]})
    put(away, "manager", home.get("/v1/agents/manager"))

    task = model.task(block("final_answer(7)"))
    assert away.run(script=[f"helper('{task}')"], agent="manager")["answer"] == 7
    assert "Be brief." in model.conversations(task)[0][0]["content"]


def test_a_bad_agent_is_not_stored(server):
    assert put(server, "a", {"tools": ["missing"]}, 400)["code"] == "unknown_tool"
    assert put(server, "a", {"agents": ["a"]}, 400)["code"] == "unknown_agent"
    assert put(server, "a@1", {}, 400)["field"] == "name"
    assert put(server, "a", [], 400)["code"] == "invalid_field"
    assert server.items("/v1/agents") == []
