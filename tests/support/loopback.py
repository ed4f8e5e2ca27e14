"""An HTTP server on loopback, for fake versions of paid services."""

import threading
from http.server import ThreadingHTTPServer


class LoopbackServer:
    """Serves `handler` within a `with` block. It finds this object as `self.server.service`."""

    def __init__(self, handler, path=""):
        self._handler, self._path = handler, path

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{self._path}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
