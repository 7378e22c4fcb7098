"""A loopback HTTP proxy that records requests and answers some of them itself."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

DROP_ANSWER = object()  # pass the request on, then hang up


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(Request(self.command, self.path, dict(self.headers), body))
        if answer is None:
            self.close_connection = True
            return
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve

    def log_message(self, *_):
        pass


class Loopback(ThreadingHTTPServer):
    """Subclasses define ``answer(request)``, which gives (status, headers, body), or None to hang up."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Proxy(Loopback):
    def __init__(self, upstream, intercept=lambda request: None):
        self.upstream = upstream.removeprefix("http://")
        self.intercept = intercept
        self.requests = []
        super().__init__()

    def answer(self, request):
        self.requests.append(request)
        own = self.intercept(request)
        if own not in (None, DROP_ANSWER):
            return own
        return None if (passed := self.forward(request)) and own else passed

    def forward(self, request):
        connection = http.client.HTTPConnection(self.upstream, timeout=60)
        try:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            connection.request(request.method, request.path, request.body, headers)
            response = connection.getresponse()
            hop_by_hop = ("transfer-encoding", "connection")
            kept = {name.title(): value for name, value in response.getheaders() if name.lower() not in hop_by_hop}
            return response.status, kept, response.read()
        finally:
            connection.close()


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
