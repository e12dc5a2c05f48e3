"""Downloads from nginx through a link that cuts and stalls."""

import contextlib
import hashlib
import json
import os
import pathlib
import pty
import random
import signal
import socket
import subprocess
import threading
import time
import unittest
from collections.abc import Callable

from rig import EXAMPLES, Case, peak_mib, sha256

MIB = 1 << 20
IDLE = '[default]\nidle_timeout = "500ms"\n'


class Link:
    """Relays connections to `origin`, and ends each after about `limit` bytes. Every `stall_every`th stalls."""

    def __init__(self, listener: socket.socket, origin: str, limit: int, stall_every: int) -> None:
        host, port = origin.split(":")
        self.origin, self.limit, self.stall_every = (host, int(port)), limit, stall_every
        self.url = "http://%s:%d" % listener.getsockname()
        self.sent = self.connections = 0
        self.on_connection: Callable[[int], None] = lambda _: None
        threading.Thread(target=self.accept, args=[listener], daemon=True).start()

    def accept(self, listener: socket.socket) -> None:
        draw = random.Random(1)
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                self.connections += 1
                self.on_connection(self.connections)
                stalls = self.stall_every > 0 and self.connections % self.stall_every == 0
                limit = int(self.limit * draw.uniform(0.5, 1.5))
                threading.Thread(target=self.relay, args=[client, limit, stalls], daemon=True).start()

    def relay(self, client: socket.socket, left: int, stalls: bool) -> None:
        with client, socket.create_connection(self.origin) as server, contextlib.suppress(OSError):
            server.sendall(client.recv(65536))
            while left > 0 and (data := server.recv(min(left, MIB))):
                self.sent += len(data)
                client.sendall(data)
                left -= len(data)
            if stalls:
                client.recv(1)


class Downloads(Case):
    def write(self, mebibytes: int) -> str:
        """Replaces the file that nginx serves, and gives its digest."""
        digest, block, new = hashlib.sha256(), os.urandom(MIB), self.folder / "new"
        with open(new, "wb") as file:
            for index in range(mebibytes):
                chunk = index.to_bytes(4, "big") + block[4:]
                digest.update(chunk)
                file.write(chunk)
        # nginx makes its ETag from the length and the second of the last change.
        self.age = getattr(self, "age", 1000) - 1
        os.utime(new, (time.time() - self.age,) * 2)
        new.rename(self.folder / "file")
        return digest.hexdigest()

    def link(self, limit: int = 20_000_000, stall_every: int = 0) -> Link:
        if not hasattr(self, "address"):
            self.address = self.closed_port()
            self.nginx(self.address, f"root {self.folder}; sendfile on; keepalive_timeout 0;")
        return Link(self.enterContext(socket.create_server(("127.0.0.1", 0))), self.address, limit, stall_every)

    def digest(self, *command: str | pathlib.Path) -> tuple[str, int, str]:
        """The digest of what a command prints, its peak memory in MiB, and its stderr."""
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env={})
        digest, peak = hashlib.sha256(), 0
        while data := process.stdout.read(8 * MIB):
            digest.update(data)
            peak = max(peak, peak_mib(process))
        stderr = process.stderr.read().decode()
        self.assertEqual(process.wait(), 0, stderr)
        return digest.hexdigest(), peak, stderr

    def test_a_gibibyte_arrives_whole_in_flat_memory(self) -> None:
        expected, config = self.write(1024), self.file("idle.toml", IDLE)
        for name in ["fetch", "reqwest_download", "proxy"]:
            link = self.link(stall_every=8)
            if name == "proxy":
                proxy = self.proxy(link.url, "--config", config)
                digest, _, _ = self.digest("/usr/bin/curl", "-sS", f"http://{proxy.listening}/file")
                peak = peak_mib(proxy)
            else:
                options = ["--config", config] if name == "fetch" else []
                digest, peak, stderr = self.digest(EXAMPLES / name, *options, link.url + "/file")
            if name == "fetch":
                report = json.loads(stderr.splitlines()[-1])
                self.assertEqual((report["outcome"], report["resumes"]), ("success", link.connections - 1))
            twice = link.sent / (1024 * MIB) - 1
            print(f"{name}: {link.connections} connections, {peak} MiB, {twice:.3%} sent twice ... ", end="", flush=True)
            self.assertEqual(digest, expected)
            self.assertGreater(link.connections, 40)
            self.assertLess(peak, 48)
            self.assertLess(twice, 0.05)

    def test_a_file_that_is_replaced_midway_ends_in_an_error_and_the_old_output_stays(self) -> None:
        self.write(16)
        output = self.file("out/kept", "old")
        for command in [["fetch", "-o", output], ["reqwest_download"]]:
            link = self.link(2 * MIB)
            link.on_connection = lambda count: count == 3 and self.write(16)
            done = subprocess.run([EXAMPLES / command[0], *command[1:], link.url + "/file"], capture_output=True, env={})
            self.assertEqual((done.returncode, link.connections), (1, 3))
            self.assertIn(b"the resource changed", done.stderr)
        self.assertEqual([(path.name, path.read_text()) for path in output.parent.iterdir()], [("kept", "old")])

    def test_a_redirect_that_moves_never_gives_a_joined_file(self) -> None:
        # One size and one time give both files one ETag, and they differ only at their ends.
        middle, latest = os.urandom(4 * MIB), self.folder / "moved"
        versions = {name: name.encode() + middle + name.encode() for name in ["v1", "v2"]}
        for name, content in versions.items():
            (self.folder / name).write_bytes(content)
            os.utime(self.folder / name, (1_700_000_000,) * 2)
        self.address = self.closed_port()
        redirect = f"location = /latest {{ if (-f {latest}) {{ return 302 /v2; }} return 302 /v1; }}"
        self.nginx(self.address, f"root {self.folder}; absolute_redirect off; keepalive_timeout 0; {redirect}")
        for name in ["hyper_download", "reqwest_download"]:
            latest.unlink(missing_ok=True)
            link = self.link(MIB)
            link.on_connection = lambda count: count == 3 and latest.touch()
            done = subprocess.run([EXAMPLES / name, link.url + "/latest"], capture_output=True, env={})
            self.assertEqual(done.returncode, 1)
            self.assertIn(b"the resource changed", done.stderr)
            self.assertTrue(done.stdout and versions["v1"].startswith(done.stdout))
            self.assertTrue(self.digest(EXAMPLES / name, link.url + "/v2")[0] == sha256(versions["v2"]))

    def test_a_file_that_is_written_again_within_its_second_ends_in_an_error(self) -> None:
        path, link, middle = self.folder / "file", self.link(MIB), os.urandom(4 * MIB)

        def write(count: int) -> None:
            path.with_suffix(".new").write_bytes(bytes([count]) + middle + bytes([count]))
            os.utime(path.with_suffix(".new"), (written, written))
            path.with_suffix(".new").rename(path)

        written, link.on_connection = int(time.time()) + 1, write
        done = subprocess.run([EXAMPLES / "fetch", link.url + "/file"], capture_output=True, env={})
        self.assertEqual((done.returncode, link.connections), (1, 1))

    def test_fetch_saves_only_a_whole_success(self) -> None:
        self.write(4)
        out, fetch = self.folder / "out", [EXAMPLES / "fetch", "-o"]
        out.mkdir()
        self.assertEqual(subprocess.run([*fetch, out / "a", self.link().url + "/missing"], capture_output=True).returncode, 1)
        self.assertEqual(subprocess.run([*fetch, out, self.link().url + "/file"], capture_output=True).returncode, 2)
        link = self.link(MIB, stall_every=1)
        interrupted = self.start(*fetch, out / "a", link.url + "/file")
        while link.sent == 0:
            time.sleep(0.01)
        interrupted.send_signal(signal.SIGINT)
        self.assertEqual((interrupted.wait(), list(out.iterdir())), (130, []))

    def test_on_a_terminal_fetch_shows_a_bar_with_the_resumes(self) -> None:
        expected, (terminal, stderr) = self.write(8), pty.openpty()
        self.addCleanup(os.close, terminal)
        command = [EXAMPLES / "fetch", "-o", self.folder / "copy", self.link(2 * MIB).url + "/file"]
        fetch, shown = self.start(*command, stderr=stderr, env={"TERM": "xterm"}), b""
        os.close(stderr)
        with contextlib.suppress(OSError):
            while data := os.read(terminal, 4096):
                shown += data
        self.assertEqual((fetch.wait(), hashlib.sha256((self.folder / "copy").read_bytes()).hexdigest()), (0, expected))
        self.assertRegex(shown.decode(), r"/8\.00 MiB .* resumes: 2")

    @unittest.skipUnless(os.environ.get("RACE"), "a measurement that takes many minutes; set RACE to its MiB")
    def test_race_with_wget_and_curl(self) -> None:
        expected, copy = self.write(int(os.environ["RACE"])), self.folder / "copy"
        curl = ["curl", "-sS", "--retry", "1000", "--retry-all-errors", "-C", "-", "-o", copy]
        for command in [[EXAMPLES / "fetch", "-o", copy], ["wget", "-q", "--tries", "1000", "-O", copy], curl]:
            copy.unlink(missing_ok=True)
            link, start, outcome = self.link(), time.monotonic(), "stopped unfinished"
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run([*command, link.url + "/file"], capture_output=True, timeout=600, check=True)
                outcome = "whole"
            took = time.monotonic() - start
            print(f"\n{command[0]}: {outcome} after {took:.1f} s and {link.connections} connections", flush=True)
            if outcome == "whole":
                self.assertEqual(hashlib.sha256(copy.read_bytes()).hexdigest(), expected)
