"""Replies of a model that makes native tool calls."""

import json


def calls(*wanted, text=None):
    """Each of `wanted` is (name, arguments); arguments that are not a string are sent as JSON."""

    def reply(exchange):
        deltas = [{"content": text}] if text else []
        for index, (name, arguments) in enumerate(wanted):
            written = arguments if isinstance(arguments, str) else json.dumps(arguments)
            function = {"name": name, "arguments": written}
            call = {"index": index, "id": f"c{index}", "type": "function", "function": function}
            deltas.append({"tool_calls": [call]})
        exchange.stream(
            *({"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
            {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]},
            {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}},
            "[DONE]",
        )

    return reply


def final(answer):
    return calls(("final_answer", {"answer": answer}))
