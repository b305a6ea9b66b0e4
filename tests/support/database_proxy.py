"""A loopback proxy before PostgreSQL, which fails as a network does."""

import contextlib
import select
import socket
import threading

# How a commit shows in what a client sends.
COMMIT = b"COMMIT\0"


class Link:
    """One connection through the proxy."""

    def __init__(self, client, database):
        self.client, self.database = client, database
        self.silent = (
            False  # For good: nothing passes, and neither end hears that the other closed.
        )
        self.doomed = None  # What to call once the database has answered a commit.

    def close(self):
        for end in (self.client, self.database):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class DatabaseProxy:
    """Listens on `port`, and passes connections on to `target_port`, which may be changed.
    Use it in a `with`. The faults at a commit need a connection without TLS."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self.listener.getsockname()[1]
        self.links = set()
        self.lock = threading.Lock()
        self.flowing = threading.Event()
        self.flowing.set()
        self.refusing = False
        self.trap = None
        self.round_trips = 0  # How often a client has spoken after the database did.
        threading.Thread(target=self.accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self.cut()
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def url(self, direct):
        """The URL of a database, through the proxy."""
        return direct.replace(f":{self.target_port}/", f":{self.port}/")

    def cut(self):
        """Closes every connection, and each new one, until restore()."""
        self.refusing = True
        self.drop_connections()
        self.flowing.set()

    def drop_connections(self):
        with self.lock:
            for link in self.links:
                link.close()

    def blackhole(self):
        """Holds back every byte, and says nothing, until restore(), which delivers them late."""
        self.flowing.clear()

    def forget_connections(self):
        """As a firewall does: those that are open go silent for good, and new ones work."""
        with self.lock:
            for link in self.links:
                link.silent = True

    def restore(self):
        self.refusing = False
        self.flowing.set()

    def lose_commit_reply(self, after=b"", then=None):
        """The next commit of a transaction that sent the bytes `after` reaches the database. Its
        connection is closed in place of the reply. `then` is called just before that.
        Returns an Event that is set when it has happened."""
        return self.set_trap(True, after, then)

    def lose_commit(self, after=b"", then=None):
        """Likewise, but the commit does not reach the database."""
        return self.set_trap(False, after, then)

    def set_trap(self, delivers, after, then):
        sprung = threading.Event()

        def spring():
            if then:
                then()
            sprung.set()

        self.trap = (delivers, after, spring)
        return sprung

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                threading.Thread(target=self.serve, args=(client,), daemon=True).start()

    def serve(self, client):
        with client, socket.socket() as database, contextlib.suppress(OSError):
            self.flowing.wait()
            database.connect(("127.0.0.1", self.target_port))
            link = Link(client, database)
            for end in (client, database):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self.lock:
                if self.refusing:
                    return
                self.links.add(link)
            answered = threading.Event()
            replies = threading.Thread(target=self.pass_replies, args=(link, answered), daemon=True)
            replies.start()
            with contextlib.suppress(OSError):
                self.pass_requests(link, answered)
            if not link.silent:
                link.close()
            replies.join()
            with self.lock:
                self.links.discard(link)

    def receive(self, end):
        data = end.recv(1 << 16)
        self.flowing.wait()
        return data

    def pass_requests(self, link, answered):
        transaction = b""  # What was sent since the last commit, while a trap is set.
        while data := self.receive(link.client):
            if link.silent:
                continue
            with self.lock:
                self.round_trips += answered.is_set()
                answered.clear()
                trap = self.trap
                transaction = transaction + data if trap else b""
                commits = COMMIT in transaction
                caught = commits and trap[1] in transaction
                if caught:
                    self.trap = None
            if commits:
                transaction = b""
            if caught and not trap[0]:
                trap[2]()
                return
            if caught:
                link.doomed = trap[2]
            link.database.sendall(data)

    def pass_replies(self, link, answered):
        with contextlib.suppress(OSError):
            while data := self.receive(link.database):
                if link.doomed:
                    # Replies to earlier statements may come apart from the commit's own.
                    while data and COMMIT not in data and self.has_more(link.database):
                        data = link.database.recv(1 << 16)
                    link.doomed()
                    break
                answered.set()
                if not link.silent:
                    link.client.sendall(data)
        if not link.silent:
            link.close()

    @staticmethod
    def has_more(end):
        return bool(select.select([end], [], [], 2)[0])
