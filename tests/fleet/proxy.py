"""A host's network cable: a proxy on loopback, in front of the tests' own PostgreSQL."""

import selectors
import socket
import threading
from contextlib import suppress

from psycopg.conninfo import conninfo_to_dict, make_conninfo


class Proxy:
    """`state` is `up`, `cut` (connections are closed) or `black hole` (bytes are taken, and go nowhere).

    A connection that has lost bytes stays dead and open, as behind a firewall that has forgotten it.
    """

    def __init__(self, dsn):
        self.state = "up"
        self._server = f"{conninfo_to_dict(dsn)['host']}/.s.PGSQL.5432"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.dsn = make_conninfo(
            dsn, host="127.0.0.1", port=self._listener.getsockname()[1], sslmode="disable"
        )
        self._peers, self._dead = {}, set()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self.state = "closed"
        self._thread.join()

    def _run(self):
        with self._listener, self._selector:
            while True:
                state = self.state
                if state in ("cut", "closed"):
                    for end in list(self._peers):
                        self._drop(end)
                if state == "closed":
                    return
                for key, _ in self._selector.select(0.02):
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.fileobj in self._peers:
                        self._forward(key.fileobj)

    def _accept(self):
        client, server = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.connect(self._server)
        self._peers |= {client: server, server: client}
        for end in (client, server):
            self._selector.register(end, selectors.EVENT_READ)

    def _forward(self, end):
        if self.state != "up":
            self._dead |= {end, self._peers[end]}
        with suppress(OSError):
            if data := end.recv(1 << 16):
                if end not in self._dead:
                    self._peers[end].sendall(data)
                return
        self._drop(end)

    def _drop(self, end):
        if end in self._peers:
            for each in (end, self._peers[end]):
                del self._peers[each]
                self._selector.unregister(each)
                each.close()
