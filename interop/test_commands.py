"""The examples that run once: quickstart, simulate, fetch and the short ones."""

import hashlib
import json
import os
import random
import subprocess

from rig import EXAMPLES, QUICK, ROOT, Case, peak_mib, sha256


def run(example, *arguments, **options):
    return subprocess.run([EXAMPLES / example, *arguments], capture_output=True, text=True, timeout=120, **options)


def simulate(statuses, **settings):
    flags = [word for key, value in settings.items() for word in ("--" + key.replace("_", "-"), str(value))]
    return run("simulate", "--statuses", ",".join(map(str, statuses)), *flags)


class Commands(Case):
    def fetch(self, *arguments, **options):
        done = run("fetch", "--config", self.file("quick.toml", QUICK), *arguments, **options)
        return done, json.loads(done.stderr.splitlines()[-1])

    def test_simulate_shows_how_a_lone_request_rides_out_a_restart(self) -> None:
        config = self.file("patient.toml", '[default]\nride_out = "1 min"\n')
        runs = [simulate([503]), simulate([500]), simulate([503], max_attempts=5), simulate([503], config=config)]
        self.assertEqual([json.loads(done.stdout)["total_wait"] for done in runs], [15, 3, 15, 60])

    def test_the_examples_that_need_nothing_recover(self):
        for example in ["quickstart", "axum_route", "reqwest_client", "tonic_client"]:
            done = run(example)
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertRegex(done.stdout, "success after [23] attempts")

    def test_outage_prints_its_table_and_draws_under_a_config(self):
        never = self.file("never.toml", "[default]\nmax_attempts = 1\n")
        done = run("outage", "--config", never, "--svg", self.folder / "plot.svg")
        self.assertRegex(done.stdout, r"\| restart .* 100.00%, 1.000, 0.00 s \|\n")
        self.assertIn("tower-reprise", (self.folder / "plot.svg").read_text())

    def test_simulate_gives_the_recorded_cases(self):
        for line in (ROOT / "tests/data/schedule-cases.jsonl").read_text().splitlines():
            case = json.loads(line)
            self.assertEqual(json.loads(simulate(**case["input"]).stdout), case["expected"])

    def test_simulate_rounds_as_python_does(self):
        draw = random.Random(1)
        for _ in range(150):
            base, factor = draw.randrange(1, 4000) / 2000, draw.choice([1, 1.1, 1.25, 1.5, 1.618])
            delays = [round(min(9.9995, base * factor**n), 3) for n in range(7)]
            result = json.loads(simulate([503], max_attempts=8, base=base, factor=factor, max_delay=9.9995).stdout)
            self.assertEqual((result["delays"], result["total_wait"]), (delays, round(sum(delays), 3)))

    def test_bad_usage_exits_with_2_and_names_the_cause(self):
        url, seen = self.origin(200)
        for done, cause in [
            (simulate([]), "statuses"),
            (simulate([600]), "600"),
            (simulate([503], max_attempts=0), "max_attempts"),
            (simulate([503], base=-1), "--base"),
            (simulate([503], factor="nan"), "factor"),
            (run("fetch", url.removeprefix("http://")), "http://"),
            (run("fetch", "-H", "no colon", url), "Name: value"),
            (run("fetch", "-H", "a: b\r\nc: d", url), "one line"),
            (run("fetch", "--config", self.folder / "missing.toml", url), "missing.toml"),
            (run("fetch", "--config", self.file("bad.toml", "[default]\ndeadline = 3"), url), "deadline = 3"),
            (run("proxy", "--listen", "nowhere", "--upstream", url), "--listen"),
        ]:
            self.assertEqual(done.returncode, 2, done.args)
            self.assertIn(cause, done.stderr)
        self.assertEqual(seen, [])

    def test_fetch_retries_prints_the_body_and_logs_no_secret(self):
        url, seen = self.origin(503, 200)
        arguments = ["-X", "put", "-H", "Authorization: SECRET", "--data", "SECRET é", url + "/a?SECRET"]
        done, report = self.fetch(*arguments, env={"RUST_LOG": "trace"})
        self.assertEqual((done.returncode, done.stdout, report["attempts"]), (0, "status 200", 2))
        self.assertEqual([(r[0], r[2]["authorization"], r[3]) for r in seen], [("PUT", "SECRET", sha256("SECRET é".encode()))] * 2)
        self.assertIn("retrying", done.stderr)
        self.assertNotIn("SECRET", done.stderr)

    def test_fetch_sends_a_post_once_and_exits_with_1(self):
        url, seen = self.origin(502, 200)
        done, report = self.fetch("--stdin", url, input="pay 5")
        self.assertEqual((done.returncode, done.stdout, report["outcome"], len(seen)), (1, "status 502", "failed", 1))

    def test_fetch_retries_a_post_whose_first_handshake_stalled(self):
        tls, cert = self.tls()
        url, seen = self.origin(200, tls=tls, ignored_connections=1)
        done, report = self.fetch("--data", "pay 5", url, env={"SSL_CERT_FILE": str(cert)})
        self.assertEqual((done.returncode, len(seen), report["history"][0]["verdict"]), (0, 1, "not_applied"))

    def test_fetch_speaks_https_and_does_not_retry_a_bad_certificate(self):
        tls, cert = self.tls()
        url, _ = self.origin(503, 200, tls=tls)
        for env, expected in [({}, (1, 1, "failed")), ({"SSL_CERT_FILE": str(cert)}, (0, 2, "success"))]:
            done, report = self.fetch(url, env=env)
            self.assertEqual((done.returncode, report["attempts"], report["outcome"]), expected)

    def test_a_gibibyte_goes_through_fetch_and_the_proxy_whole_in_flat_memory(self):
        url, seen = self.origin(200)
        proxy = self.proxy(url)
        command = [EXAMPLES / "fetch", "-X", "PUT", "--stdin", f"http://{proxy.listening}/"]
        fetch = self.start(*command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        digest, block = hashlib.sha256(), os.urandom(1 << 20)
        for index in range(1024):
            chunk = index.to_bytes(4, "big") + block[4:]
            digest.update(chunk)
            fetch.stdin.write(chunk)
        peaks = [peak_mib(fetch), peak_mib(proxy)]
        fetch.stdin.close()
        self.assertEqual((fetch.wait(), [r[3] for r in seen]), (0, [digest.hexdigest()]))
        print(f"peak MiB of fetch and proxy: {peaks} ... ", end="", flush=True)
        self.assertLess(max(peaks), 48)
