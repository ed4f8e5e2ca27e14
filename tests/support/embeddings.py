"""Fake embedding models and services, and an endpoint that is dlistener."""

import json
import re
import socket
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import numpy as np
from langchain_core.embeddings import Embeddings

from tests.support.loopback import LoopbackServer


class WordEmbeddings(Embeddings):
    """Texts are similar if they share words. Each `salt` gives a different model."""

    def __init__(self, size=64, salt=""):
        self.size, self.salt = size, salt
        self.down = False
        self.documents = []

    def embed_documents(self, texts):
        vectors = [self.embed_query(text) for text in texts]
        self.documents += texts
        return vectors

    def embed_query(self, text):
        if self.down:
            raise ConnectionError("the embedding service is down")
        vector = [0.0] * self.size
        for word in re.findall(r"\w+", text.lower()):
            for repeat in range(3):
                code = zlib.crc32(f"{repeat}{word}{self.salt}{word}".encode(errors="replace"))
                vector[(code >> 8) % self.size] += 1 if code & 1 else -1
        return vector


class ArbitraryEmbeddings(Embeddings):
    """Gives each text one of 4,096 unrelated vectors, by its hash.

    The vectors are dense. Single words in `WordEmbeddings` are nearly all orthogonal, and
    among such ties about one vector in 200 is unreachable in Chroma's graph.
    """

    model = "arbitrary"
    table = np.random.default_rng(0).normal(size=(4096, 384)).astype("f4")

    def embed_documents(self, texts):
        return self.table[[zlib.crc32(text.encode()) % 4096 for text in texts]]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


class EmbeddingServer(LoopbackServer):
    """OpenAI's and Gemini's embedding APIs on loopback. The error for a wrong key contains it."""

    def __init__(self, key):
        super().__init__(_Handler)
        self.key, self.requests = key, []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        service, embed = self.server.service, WordEmbeddings().embed_query
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        service.requests.append((self.path, body))
        key = self.headers["x-goog-api-key"] or self.headers["Authorization"].split()[-1]
        if key != service.key:
            return self._send(401, {"error": {"code": 401, "message": f"Incorrect key: {key}"}})
        if self.path.endswith("/embeddings"):
            data = [{"index": n, "embedding": embed(text)} for n, text in enumerate(body["input"])]
            return self._send(200, {"object": "list", "data": data, "model": body["model"]})
        texts = [request["content"]["parts"][0]["text"] for request in body["requests"]]
        return self._send(200, {"embeddings": [{"values": embed(text)} for text in texts]})

    def _send(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def dead_endpoint(*, silent=False):
    """Yield a loopback URL that refuses connections, or if `silent` never answers them."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if silent:
            listener.listen()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
