"""Servers on loopback that stand in for a chat's webhook and for NCCL's RAS."""

import contextlib
import http.server
import json
import socketserver
import threading
import time


@contextlib.contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextlib.contextmanager
def chat(*statuses):
    """Has `url`, `posts` and `requests`. It answers with `statuses`, and then with 200.

    None is no answer, and a pair is a status with its Retry-After.
    """
    answers, closing = list(statuses), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.requests.append((time.monotonic(), self.headers))
            answer = answers.pop(0) if answers else 200
            status, retry_after = answer if isinstance(answer, tuple) else (answer, None)
            if status is None:
                closing.wait()
                return
            self.send_response(status)
            self.send_header("Location", server.url)
            if retry_after is not None:
                self.send_header("Retry-After", retry_after)
            self.end_headers()

        def do_GET(self):
            server.posts.append("a redirect was followed")

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/T0/hush-hush"
    #: The time and the headers of each post.
    server.requests = []
    server.variables = {"SAFEDIST_WEBHOOK": server.url, "no_proxy": "127.0.0.1"}
    with _serving(server):
        try:
            yield server
        finally:
            closing.set()


@contextlib.contextmanager
def ras(status):
    """Has `address`. `status()` gives the text that follows the answers to the other commands."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip().lower() not in (b"status", b""):
                self.wfile.write(b"OK\n")
            self.wfile.write(status().encode())

    server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
    server.address = f"127.0.0.1:{server.server_address[1]}"
    with _serving(server):
        yield server


def ras_status(size, pids, dead=(), silent=()):
    """The fields of NCCL 2.30's answer that matter here. `pids` are by rank."""
    missing = [
        {
            "rank": rank,
            "host": f"192.0.2.{rank}",
            "pid": 1,
            "nvml_dev": 0,
            "status": {"unresponsive": True, "considered_dead": rank in dead},
        }
        for rank in (*dead, *silent)
    ]
    ranks = [{"rank": rank, "host": "192.0.2.0", "pid": pid} for rank, pid in pids.items()]
    return json.dumps({"communicators": [{"size": size, "ranks": ranks, "missing_ranks": missing}]})
