"""Runs the calls of a tool-calling step, so that one failure loses no other's result."""

from __future__ import annotations

from .. import session, values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Of all the results together, as JSON: less than what a step's result may hold.
RESULT_BYTES = 48 << 10
MOST_THREADS = 16


def attempt(call: Callable[[], object] | str, room: int) -> tuple[str, bool]:
    """The result as the model will read it, and whether the call went well."""
    try:
        if isinstance(call, str):
            raise values.ToolError(call)
        value = call()
        text = value if isinstance(value, str) else values.Encoder("the result").encode(value)
        went_well = True
    except (Exception, session.MayRepeat) as error:
        text, went_well = f"Error: {error}", False
    limit = room
    while limit and len(values.quote(shown := values.shorten(text, limit)).encode()) > room:
        limit //= 2
    return shown, went_well


def call_tools(
    *calls: Callable[[], object] | str,
    then: Callable[[], object] | None = None,
    parallel: bool = False,
) -> list[str]:
    """A string in place of a call is why it cannot be made. `then` gives the final answer."""
    room = max(RESULT_BYTES // (len(calls) + 1), 64)
    if parallel and len(calls) > 1:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(MOST_THREADS) as pool:
            outcomes = list(pool.map(lambda call: attempt(call, room), calls))
    else:
        outcomes = [attempt(call, room) for call in calls]
    results = [text for text, _ in outcomes]
    if then and all(went_well for _, went_well in outcomes):
        # The server may refuse the answer, and the model then needs the other results.
        session.step.extras["call_results"] = list(results)
        results.append(attempt(then, room)[0])
    elif then:
        results.append("Not given, because another call of this reply failed.")
    return results
