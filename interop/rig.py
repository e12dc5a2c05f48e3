"""Starts the examples, and an origin server for them to talk to."""

import hashlib
import http.client
import http.server
import os
import pathlib
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import unittest

ROOT = pathlib.Path(__file__).resolve().parent.parent
TARGET = pathlib.Path(os.environ["TARGET"])
EXAMPLES = TARGET / "debug" / "examples"
QUICK = '[default]\nbackoff = { base = "5ms" }\n'

NGINX = """
daemon off;
master_process off;
pid {folder}/nginx.pid;
error_log {folder}/error.log;
events {{ worker_connections 8192; }}
http {{
    log_format ledger "$request_method $uri";
    access_log {folder}/access.log ledger;
    client_body_temp_path {folder}/body;
    proxy_temp_path {folder}/proxy;
    fastcgi_temp_path {folder}/fastcgi;
    uwsgi_temp_path {folder}/uwsgi;
    scgi_temp_path {folder}/scgi;
    {upstream}
    server {{ listen {address}; {server} }}
}}
"""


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

    def origin(self, *statuses, tls=None, ignored_connections=0, handler=Handler):
        """A server that answers with these statuses, then the last again. Returns its URL and log."""
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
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

    def closed_port(self):
        """An address that stays ours, and refuses connections until a server binds it too."""
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return "%s:%d" % holder.getsockname()

    def nginx(self, address: str, server: str = 'return 200 "ok";', upstream: str = "") -> subprocess.Popen:
        """An nginx in one process, once it listens. Its logs are in a folder named as its address."""
        folder = self.folder / address
        text = NGINX.format(folder=folder, address=address, server=server, upstream=upstream)
        process = self.start("nginx", "-e", folder / "error.log", "-c", self.file(f"{address}/nginx.conf", text))
        await_port(address, process)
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


def await_port(address: str, process: subprocess.Popen) -> None:
    host, port = address.split(":")
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((host, int(port))) == 0:
                return
        time.sleep(0.01)
    raise RuntimeError(f"{process.args} has exited")


def peak_mib(process: subprocess.Popen) -> int:
    """Zero for a process that has exited."""
    with open(f"/proc/{process.pid}/status") as status:
        return next((int(line.split()[1]) for line in status if line.startswith("VmHWM")), 0) // 1024
