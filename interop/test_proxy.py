"""The proxy example: chained, reloaded, scraped, and in front of nginx."""

import collections
import concurrent.futures
import json
import os
import resource
import signal
import socket
import subprocess
import threading
import time
import unittest.mock

import h2.connection
import h2.events
from prometheus_client.parser import text_string_to_metric_families

from rig import EXAMPLES, QUICK, Case, Handler, send, sha256


class Proxy(Case):
    def quick(self, upstream, *arguments, config=""):
        return self.proxy(upstream, "--config", self.file("proxy.toml", QUICK + config), *arguments)

    def test_a_request_goes_through_as_it_came_less_its_hop_headers(self):
        url, seen = self.origin(503, 200)
        headers = {"x-own": "1", "x-hop": "1", "connection": "x-hop"}
        response = send(self.quick(url + "/base/").listening, "GET", "/a%20b?c=d", iter([b"one", b"two"]), headers)
        self.assertEqual((response.status, response.text), (200, "status 200"))
        expected = ("/base/a%20b?c=d", "1", None, url.removeprefix("http://"), sha256(b"onetwo"))
        self.assertEqual([(r[1], r[2]["x-own"], r[2]["x-hop"], r[2]["host"], r[3]) for r in seen], [expected] * 2)

    def test_http2_cookies_are_joined_and_the_proxy_names_itself(self):
        url, seen = self.origin(200)
        host, port = self.quick(url).listening.split(":")
        client = self.enterContext(socket.create_connection((host, int(port)), timeout=60))
        http2 = h2.connection.H2Connection()
        http2.initiate_connection()
        line = [(":method", "GET"), (":scheme", "http"), (":authority", host), (":path", "/")]
        http2.send_headers(1, [*line, ("cookie", "a=1"), ("via", "1.1 edge"), ("cookie", "b=2")], end_stream=True)
        client.sendall(http2.data_to_send())
        while not any(isinstance(event, h2.events.ResponseReceived) for event in http2.receive_data(client.recv(4096))):
            client.sendall(http2.data_to_send())
        [(_, _, headers, _)] = seen
        self.assertEqual((headers.get_all("cookie"), headers.get_all("via")), (["a=1; b=2"], ["1.1 edge", "2 reprise"]))

    def test_a_callers_key_counts_only_on_a_route_that_trusts_it(self):
        url, seen = self.origin(502)
        proxy = self.quick(url, config='[[route]]\npath = "/trusted"\ntrust_keys = true\n')
        for path in ["/pay", "/trusted"]:
            self.assertEqual(send(proxy.listening, "POST", path, b"x", {"Idempotency-Key": '"k"'}).status, 502)
        self.assertEqual(collections.Counter(r[1] for r in seen), {"/pay": 1, "/trusted": 5})

    def test_three_tiers_of_five_attempts_reach_the_origin_five_times(self):
        url, seen = self.origin(503)
        for _ in range(3):
            url = "http://" + self.quick(url).listening
        response = send(url.removeprefix("http://"), "GET", "/")
        self.assertEqual((response.status, response.getheader("x-should-retry"), len(seen)), (503, "false", 5))

    def test_with_no_response_to_pass_on_it_answers_502_or_504(self):
        response = send(self.quick("http://" + self.closed_port()).listening, "GET", "/")
        self.assertEqual((response.status, response.getheader("x-should-retry")), (502, "false"))
        silent = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        proxy = self.quick("http://%s:%d" % silent.getsockname(), config='total_timeout = "100ms"\n')
        self.assertEqual(send(proxy.listening, "GET", "/").status, 504)

    def test_sighup_swaps_the_routes_and_a_bad_file_leaves_them(self):
        url, seen = self.origin(503)
        proxy = self.quick(url)
        for setting, message in [("max_attempts = 2", "reloaded"), ("max_attempts = 'x'", 'max_attempts = "x"')]:
            self.file("proxy.toml", QUICK + setting)
            proxy.send_signal(signal.SIGHUP)
            self.assertIn(message, proxy.stderr.readline())
            seen.clear()
            send(proxy.listening, "GET", "/")
            self.assertEqual(len(seen), 2)

    def test_prometheus_reads_the_metrics(self):
        name = 'a "quoted\\ name'
        route = f"[[route]]\nname = '{name}'\npath = '/{{*rest}}'\n"
        proxy = self.quick(self.origin(503, 200)[0], "--metrics", "127.0.0.1:0", config=route)
        send(proxy.listening, "GET", "/private?private")
        text = send(proxy.metrics, "GET", "/metrics").text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        values = {(s.name.removeprefix("tower_reprise_"), *s.labels.values()): s.value for s in samples}
        self.assertEqual(values["attempts_total", name], 2)
        self.assertEqual(values["retries_total", name, "503"], 1)
        self.assertEqual(values["stops_total", name, "succeeded"], 1)
        self.assertEqual(values["wait_seconds_count", name], 1)
        self.assertNotIn("private", text)

    def test_a_single_fetch_waits_for_an_nginx_that_is_stopped_for_twelve_seconds(self) -> None:
        address = self.closed_port()
        fetch = self.start(EXAMPLES / "fetch", f"http://{address}/", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        time.sleep(12)
        self.nginx(address)
        self.assertEqual((fetch.stdout.read(), fetch.wait()), (b"ok", 0))

    def test_an_nginx_restart_of_twelve_seconds_loses_no_get_and_repeats_no_post(self):
        address = self.closed_port()
        # Each request that waits holds a socket here and one in the proxy.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

        def restart(nginx):
            time.sleep(2)
            nginx.terminate()
            nginx.wait()
            time.sleep(12)
            return self.nginx(address)

        nginx, proxy = self.nginx(address), self.proxy("http://" + address)
        self.assertEqual(send(proxy.listening, "GET", "/ready").status, 200)
        with concurrent.futures.ThreadPoolExecutor(3400) as pool:
            restarted, start, sent = pool.submit(restart, nginx), time.monotonic(), {}
            for index in range(3400):
                time.sleep(max(0, start + index / 200 - time.monotonic()))
                method, body = ("POST", b"pay") if index % 4 == 0 else ("GET", None)
                sent[f"{method} /{index}"] = pool.submit(send, proxy.listening, method, f"/{index}", body)
        restarted.result().send_signal(signal.SIGQUIT)
        restarted.result().wait()

        arrivals = collections.Counter((self.folder / address / "access.log").read_text().splitlines())
        failed = [line for line, future in sent.items() if future.result().status != 200]
        self.assertEqual([line for line in failed if line.startswith("GET")], [])
        self.assertEqual([line for line in sent if line.startswith("POST") and arrivals[line] > 1], [])
        # A POST that met the closing connection may have been applied, and must fail. The rest wait.
        print(f"{len(failed)} of 850 POSTs failed ... ", end="", flush=True)
        self.assertLess(len(failed), 20)

    def test_a_path_cannot_leave_that_of_the_upstream(self) -> None:
        url, seen = self.origin(200)
        proxy = self.proxy(url + "/tenant-a")
        statuses = [send(proxy.listening, "GET", path).status for path in ["/../b", "/%2e%2e/b", "/a..b"]]
        self.assertEqual((statuses, [request[1] for request in seen]), ([400, 400, 200], ["/tenant-a/a..b"]))

    def test_a_batch_of_posts_arrives_once_through_the_rate_limit_of_nginx(self) -> None:
        address, rate, jobs = self.closed_port(), 250, 5000
        zone = f"limit_req_zone $server_port zone=all:1m rate={rate}r/s;"
        # `return` would answer before the limit is looked at.
        limited = 'location / { limit_req zone=all burst=25 nodelay; limit_req_status 429; try_files /none @done; }'
        nginx = self.nginx(address, limited + f' location @done {{ access_log {self.folder}/done.log ledger; return 200 "ok"; }}', zone)
        config = self.file("batch.toml", '[default]\nnot_applied = [429]\ncooldown = true\ndeadline = "10 min"\n')
        proxy, start = self.proxy("http://" + address, "--config", config), time.monotonic()
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            statuses = set(pool.map(lambda job: send(proxy.listening, "POST", f"/{job}", b"job").status, range(jobs)))
        share = jobs / (time.monotonic() - start) / rate
        nginx.send_signal(signal.SIGQUIT)
        nginx.wait()

        refusals = len((self.folder / address / "access.log").read_text().splitlines())
        print(f"{share:.0%} of the rate, {refusals} refusals ... ", end="", flush=True)
        self.assertEqual(statuses, {200})
        self.assertCountEqual((self.folder / "done.log").read_text().splitlines(), [f"POST /{job}" for job in range(jobs)])
        self.assertGreater(refusals, 0)
        self.assertLess(refusals, jobs / 10)

    def test_the_status_the_log_and_the_metrics_agree_through_a_restart_of_nginx(self) -> None:
        address = self.closed_port()
        nginx = self.nginx(address)
        with unittest.mock.patch.dict(os.environ, RUST_LOG="tower_reprise=info"):
            proxy = self.proxy("http://" + address, "--metrics", "127.0.0.1:0")
        pool = self.enterContext(concurrent.futures.ThreadPoolExecutor(21))
        log = pool.submit(proxy.stderr.readlines)
        self.addCleanup(proxy.kill)

        def state() -> tuple[list[tuple[str, str]], dict[tuple[str, ...], float]]:
            families = text_string_to_metric_families(send(proxy.metrics, "GET", "/metrics").text)
            samples = [s for family in families for s in family.samples if s.labels.get("destination") == address]
            status = json.loads(send(proxy.metrics, "GET", "/status").text)
            return [(line["name"], line["state"]) for line in status], {s.labels.get("state", "now"): s.value for s in samples}

        self.assertEqual((send(proxy.listening, "GET", "/").status, state()), (200, ([], {})))
        nginx.terminate()
        nginx.wait()
        waiting = [pool.submit(send, proxy.listening, "GET", "/") for _ in range(20)]
        while not state()[1] and not waiting[0].done():
            time.sleep(0.1)
        self.assertEqual(state(), ([(address, "down")], {"now": 1, "down": 1}))
        self.nginx(address)
        self.assertEqual({request.result().status for request in waiting}, {200})
        self.assertEqual(state(), ([], {"now": 0, "down": 1, "up": 1}))
        proxy.terminate()
        events = [line for line in log.result() if "a destination is" in line and address in line]
        self.assertEqual([line.split("a destination is ")[1].split()[0] for line in events], ["down", "back"])

    def test_sigterm_finishes_the_requests_in_flight_and_ends_their_retries(self) -> None:
        arrived, may_answer = threading.Semaphore(0), threading.Event()

        class Slow(Handler):
            def do_GET(self) -> None:
                if self.path == "/slow":
                    arrived.release()
                    may_answer.wait()
                    self.server.statuses = [200]
                self.answer()
                arrived.release()

        url, seen = self.origin(503, handler=Slow)
        proxy = self.proxy(url, "--config", self.file("slow.toml", '[default]\nbackoff = { base = "25s" }\n'))
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            slow, waiting = [pool.submit(send, proxy.listening, "GET", path) for path in ["/slow", "/waits"]]
            arrived.acquire()
            arrived.acquire()
            proxy.terminate()
            status = waiting.result().status
            may_answer.set()
        self.assertEqual((status, slow.result().status, proxy.wait(), len(seen)), (503, 200, 0, 2))

    def test_resolve_gives_a_name_its_addresses_and_a_sick_first_one_costs_no_request(self) -> None:
        sick = self.closed_port()
        port = sick.split(":")[1]
        self.nginx(sick, "return 503;")
        self.nginx(f"127.0.0.2:{port}", 'return 200 "$http_host";')
        url, resolve = f"http://pods.test:{port}", ["--resolve", f"pods.test:{port}:127.0.0.1,127.0.0.2"]
        fetched = subprocess.run([EXAMPLES / "fetch", *resolve, url], capture_output=True, text=True)
        self.assertEqual(fetched.stdout, f"pods.test:{port}", fetched.stderr)
        for config in ["", '[[route]]\nhost = "pods.test"\nreplicas = "dns"\n']:
            proxy = self.quick(url, *resolve, config=config)
            self.assertEqual({send(proxy.listening, "GET", "/").text for _ in range(200)}, {f"pods.test:{port}"})
        self.assertLess(len((self.folder / sick / "access.log").read_text().splitlines()), 12)
