"""What the client raises. A run that fails is not an exception: see its `error`."""


class RepriseError(Exception):
    pass


class ConnectionFailed(RepriseError):
    """No whole reply came, even after retries. The request may have been carried out."""


class APIError(RepriseError):
    """The server refused. `code` is stable, and `field` names the input at fault, if one is.
    `had_no_effect` is true if the server said that it did nothing, and asked for it again."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        field: str | None = None,
        retry_after: float | None = None,
        had_no_effect: bool = False,
    ) -> None:
        super().__init__(status, code, detail, field, retry_after, had_no_effect)
        self.status = status
        self.code = code
        self.detail = detail
        self.field = field
        self.retry_after = retry_after
        self.had_no_effect = had_no_effect

    def __str__(self) -> str:
        return f"{self.detail} ({self.status} {self.code})"


class ToolError(Exception):
    """For a tool to raise when it has done nothing. The run's code gets the message."""
