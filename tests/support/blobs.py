"""Reading and damaging a server's stored files behind its back, on its disk or in PostgreSQL."""

import contextlib
import fcntl
import os
import signal
import time

from tests.support.rows import on_postgres, sql, transaction

PIECE = 192 * 1024  # BLOB_PIECE_BYTES


def stored_blobs(server):
    """Their digests."""
    if on_postgres(server):
        return {digest for (digest,) in sql(server, "SELECT digest FROM blobs")}
    return {path.name for path in (server.data / "blobs").glob("?" * 64)}


def read_blob(server, digest):
    if not on_postgres(server):
        return (server.data / "blobs" / digest).read_bytes()
    assert sql(server, "SELECT whole FROM blobs WHERE digest = ?", digest) == [(True,)]
    pieces = sql(server, "SELECT bytes FROM blob_pieces WHERE digest = ? ORDER BY number", digest)
    return b"".join(piece for (piece,) in pieces)


def change_blob(server, digest, content):
    """With None, removes it."""
    if not on_postgres(server):
        path = server.data / "blobs" / digest
        path.unlink() if content is None else path.write_bytes(content)
    elif content is None:
        assert sql(server, "DELETE FROM blobs WHERE digest = ? RETURNING 1", digest)
    else:
        with transaction(server) as execute:
            execute("UPDATE blobs SET size = ? WHERE digest = ?", len(content), digest)
            execute("DELETE FROM blob_pieces WHERE digest = ?", digest)
            for number, at in enumerate(range(0, len(content), PIECE)):
                piece = content[at : at + PIECE]
                execute("INSERT INTO blob_pieces VALUES (?, ?, ?)", digest, number, piece)


def age_blobs(server, seconds):
    if on_postgres(server):
        sql(server, "UPDATE blobs SET stored_at = now() - make_interval(secs => ?)", seconds)
        return
    for digest in stored_blobs(server):
        os.utime(server.data / "blobs" / digest, (time.time() - seconds,) * 2)


@contextlib.contextmanager
def blob_held(server, digest):
    """Whoever reads it meanwhile waits. Gives a function that says whether someone does."""
    if on_postgres(server):
        waiters = (
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
            "AND wait_event = 'relation' AND query LIKE '%blob_pieces%'"
        )
        with transaction(server) as execute:
            execute("LOCK blob_pieces")
            yield lambda: sql(server, waiters)
        return
    with (server.data / "blobs" / digest).open("r+") as held:
        # Whoever opens a leased file waits, and its holder gets a signal.
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(held, fcntl.F_GETLEASE) != fcntl.F_WRLCK
