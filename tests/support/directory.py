"""What the tests of a whole data directory share."""

import hashlib


def writing(text):
    """A step that makes one artifact."""
    return f"open('/outputs/a', 'w').write({text!r})"


def contents(directory):
    """Every entry, with a digest of each file."""
    return {
        str(path.relative_to(directory)): path.is_file() and hashlib.md5(path.read_bytes()).digest()
        for path in directory.rglob("*")
    }


def try_start(server):
    """Returns the server's refusal, or None if it is now running."""
    logged = len(server.log) if server.log_path.exists() else 0
    try:
        server.start()
    except AssertionError:
        process, server.process = server.process, None
        assert process.wait() == 1, server.log[logged:]
        return server.log[logged:]
    return None
