"""The tonic client against gRPC's own Python server. The client's side is a test in `tests/`."""

import collections
import concurrent.futures
import os
import subprocess

import grpc

from rig import ROOT, Case

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


class Echo(grpc.GenericRpcHandler):
    """Echoes raw messages, so that no protobuf code is needed."""

    def __init__(self):
        self.calls = collections.Counter()

    def service(self, details):
        method = details.method.removeprefix("/Echo/")

        def handle(requests, context):
            messages = list(requests)
            self.calls[method] += 1
            previous = int(dict(context.invocation_metadata()).get("grpc-previous-rpc-attempts", 0))
            if method == "Committed":
                yield from messages
                context.abort(UNAVAILABLE, "too late")
            if method in ("Pushback", "Refuse") and self.calls[method] == 1:
                context.set_trailing_metadata([("grpc-retry-pushback-ms", "1500" if method == "Pushback" else "-1")])
                context.abort(UNAVAILABLE, "later")
            if method == "Hurried" and context.time_remaining() > 6.5:
                context.abort(UNAVAILABLE, "there is time")
            if method in ("Flaky", "Chat") and previous < 2:
                context.abort(UNAVAILABLE, "again")
            yield from messages

        return grpc.stream_stream_rpc_method_handler(handle)


class Grpcio(Case):
    def test_the_tonic_client(self):
        echo = Echo()
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), handlers=[echo])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.addCleanup(server.stop, None)
        command = "cargo test --quiet --all-features --test integration -- --ignored against_grpcio"
        env = {**os.environ, "GRPCIO_ADDRESS": f"127.0.0.1:{port}"}
        done = subprocess.run(command.split(), cwd=ROOT, env=env, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertEqual(echo.calls, {"Flaky": 4, "Pushback": 2, "Refuse": 1, "Committed": 1, "Hurried": 2, "Chat": 3})
