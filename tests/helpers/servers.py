"""A server on loopback that stands in for a hosted model or a tool's service."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`answer(body)` gives a message, or a status and a body. `seen` has each request's path, headers and body."""

    request_queue_size = 128

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/v1"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.seen.append({"path": self.path, "headers": dict(self.headers), "body": body})
        answer = self.server.answer(body)
        status, data = answer if isinstance(answer, tuple) else (200, {"choices": [{"message": answer}]})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(answer):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.seen = answer, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
