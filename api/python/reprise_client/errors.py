"""What the client raises. A run that fails is not an exception: see its `error`."""


class RepriseError(Exception):
    pass


class ConnectionFailed(RepriseError):
    """No whole reply came, even after retries. The request may have been carried out."""


class APIError(RepriseError):
    """The server refused. `code` is stable, and `field` names the input at fault, if one is."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(status, code, detail, field, retry_after)
        self.status = status
        self.code = code
        self.detail = detail
        self.field = field
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.detail} ({self.status} {self.code})"


class ToolError(Exception):
    """For a tool to raise when it has done nothing. The run's code gets the message."""
