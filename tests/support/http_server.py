"""An HTTP server on loopback, for tests of URL inputs."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requested_paths.append(self.path)
        body, status, headers = server.routes.get(self.path.partition("?")[0]), 200, {}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if body is None:
            body, status = b"", 404
        elif isinstance(body, str):
            body, status, headers = b"", 302, {"Location": body}
        elif byte_range and server.supports_ranges:
            start, end = int(byte_range[1]), min(int(byte_range[2]), len(body) - 1)
            headers = {"Content-Range": f"bytes {start}-{end}/{len(body)}"}
            body, status = body[start : end + 1], 206
        if server.sends_length:
            headers["Content-Length"] = str(len(body))
        server.sent_byte_count += len(body)
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_http_server():
    """`server.routes` maps a path to the bytes of a body, or to the string of a redirect."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.routes, server.requested_paths, server.sent_byte_count = {}, [], 0
        server.supports_ranges = server.sends_length = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
