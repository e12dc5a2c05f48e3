"""Starts the examples, and an origin server for them to talk to."""

import hashlib
import http.client
import http.server
import os
import pathlib
import ssl
import subprocess
import tempfile
import threading
import unittest

ROOT = pathlib.Path(__file__).resolve().parent.parent
TARGET = pathlib.Path(os.environ["TARGET"])
EXAMPLES = TARGET / "debug" / "examples"
QUICK = '[default]\nbackoff = { base = "5ms" }\n'


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def chunks(self):
        if "transfer-encoding" not in self.headers:
            yield self.rfile.read(int(self.headers.get("content-length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def answer(self):
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        seen, statuses = self.server.seen, self.server.statuses
        seen.append((self.command, self.path, self.headers, digest.hexdigest()))
        status = statuses[min(len(seen), len(statuses)) - 1]
        body = f"status {status}".encode()
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = pathlib.Path(folder.name)

    def file(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def tls(self):
        """A server's TLS settings, and the file of its self-signed certificate."""
        key, cert = self.folder / "key.pem", self.folder / "cert.pem"
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", *extensions]
        subprocess.run([*make, "-keyout", key, "-out", cert], check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cert, key)
        return tls, cert

    def origin(self, *statuses, tls=None, ignored_connections=0):
        """A server that answers with these statuses, then the last again. Returns its URL and log."""
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.seen, server.statuses = [], statuses

        def serve():
            for _ in range(ignored_connections):
                self.enterContext(server.socket.accept()[0])
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.serve_forever()

        threading.Thread(target=serve, daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}", server.seen

    def start(self, *command, **options):
        process = self.enterContext(subprocess.Popen(command, **options))
        self.addCleanup(process.terminate)
        return process

    def proxy(self, upstream, *arguments):
        """A running proxy, with the addresses that it announced as `listening` and `metrics`."""
        command = [EXAMPLES / "proxy", "--listen", "127.0.0.1:0", "--upstream", upstream, *arguments]
        proxy = self.start(*command, stderr=subprocess.PIPE, text=True)
        while not hasattr(proxy, "listening"):
            line = proxy.stderr.readline()
            self.assertRegex(line, "^(listening|metrics) on ")
            setattr(proxy, line.split()[0], line.split()[-1])
        return proxy


def send(address, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def sha256(data):
    return hashlib.sha256(data).hexdigest()
