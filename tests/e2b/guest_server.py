"""Runs in the guest, on its loopback, for the proxy's tests to call."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
released = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.headers["Upgrade"] == "websocket":
            self.echo_websocket()
        elif self.path == "/events":
            self.send_events()
        elif self.path == "/hang-up":
            self.close_connection = True
        else:
            if self.path == "/release":
                released.release()
            seen = {"path": self.path, "headers": dict(self.headers), "peer": self.client_address}
            self.reply(json.dumps(seen).encode())

    def do_POST(self) -> None:
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_events(self) -> None:
        """The second event waits for `/release`, so a proxy that buffers never gets it."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        released.acquire()
        self.wfile.write(b"data: second\n\n")

    def echo_websocket(self) -> None:
        """Sends each short frame back, up to and including the closing one."""
        accept = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(accept.digest()).decode())
        self.end_headers()
        while not self.close_connection:
            kind, length, *mask = self.rfile.read(6)
            data = bytes(b ^ mask[i % 4] for i, b in enumerate(self.rfile.read(length & 0x7F)))
            self.wfile.write(bytes([kind, len(data)]) + data)
            self.close_connection = kind == 0x88


server = ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
