"""The proxy in front of replicas that stop and freeze: three of nginx, and a cluster of etcd."""

import base64
import collections
import concurrent.futures
import dataclasses
import json
import resource
import signal
import subprocess
import time
from collections.abc import Callable

from rig import Case, await_port, send

RATE = 200


@dataclasses.dataclass
class Sent:
    line: str
    at: float
    took: float
    status: int


def timed(address: str, method: str, path: str) -> Sent:
    start = time.monotonic()
    status = send(address, method, path, b"pay" if method == "POST" else None).status
    return Sent(f"{method} {path}", start, time.monotonic() - start, status)


def p99_ms(sent: list[Sent]) -> float:
    return 1000 * sorted(one.took for one in sent)[len(sent) * 99 // 100]


class Replicas(Case):
    def route(self, addresses: list[str], settings: str = "") -> str:
        """The address of a proxy for these replicas."""
        urls = json.dumps([f"http://{address}" for address in addresses])
        config = self.file("replicas.toml", f'[[route]]\nhost = "cluster.test"\nreplicas = {urls}\n{settings}')
        return self.proxy("http://cluster.test", "--config", config).listening

    def race(self, replicas: list[str], seconds: int, trouble: Callable[[], None]) -> dict[str, list[Sent]]:
        """Sends the same traffic through the proxy and through nginx's own `upstream`, during `trouble`."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        fronts = {"proxy": self.route(replicas), "nginx": self.closed_port()}
        servers = "".join(f"server {address};" for address in replicas)
        self.nginx(fronts["nginx"], "location / { proxy_pass http://all; }", f"upstream all {{ {servers} }}")
        with concurrent.futures.ThreadPoolExecutor(3000) as pool:
            troubled, start, sent = pool.submit(trouble), time.monotonic(), collections.defaultdict(list)
            for index in range(RATE * seconds):
                time.sleep(max(0, start + index / RATE - time.monotonic()))
                for name, address in fronts.items():
                    method = "POST" if index % 4 == 0 else "GET"
                    sent[name].append(pool.submit(timed, address, method, f"/{name}/{index}"))
            troubled.result()
        results = {name: [future.result() for future in futures] for name, futures in sent.items()}
        for name, all_sent in results.items():
            failed = collections.Counter(one.line.split()[0] for one in all_sent if one.status != 200)
            slow = sum(one.took > 1 for one in all_sent)
            print(f"\n  {name}: failed {dict(failed)}, p99 {p99_ms(all_sent):.1f} ms, {slow} over 1 s", flush=True)
        return results

    def test_replicas_that_are_stopped_in_turn_lose_no_get_and_repeat_no_post(self) -> None:
        addresses, stops = [self.closed_port() for _ in range(3)], []
        running = [self.nginx(address) for address in addresses]

        def stop_in_turn() -> None:
            for address, nginx in zip(addresses, running):
                time.sleep(2)
                stopping = time.monotonic()
                nginx.terminate()
                nginx.wait()
                stops.append((stopping, time.monotonic()))
                time.sleep(15)
                self.nginx(address)

        sent = self.race(addresses, 53, stop_in_turn)["proxy"]
        logs = "".join((self.folder / address / "access.log").read_text() for address in addresses)
        arrivals = collections.Counter(logs.splitlines())
        self.assertEqual([one for one in sent if one.line.startswith("POST") and arrivals[one.line] > 1], [])
        for one in (one for one in sent if one.status != 200):
            self.assertTrue(one.line.startswith("POST"), one)
            self.assertTrue(any(one.at < end + 0.05 and one.at + one.took > start for start, end in stops), one)
        self.assertLess(p99_ms(sent), 50)

    def test_a_replica_that_is_frozen_is_avoided(self) -> None:
        addresses = [self.closed_port() for _ in range(3)]
        frozen, *_ = [self.nginx(address) for address in addresses]
        self.addCleanup(frozen.send_signal, signal.SIGCONT)

        def freeze() -> None:
            time.sleep(2)
            frozen.send_signal(signal.SIGSTOP)
            time.sleep(15)
            frozen.send_signal(signal.SIGCONT)

        sent = self.race(addresses, 19, freeze)["proxy"]
        self.assertEqual([one for one in sent if one.status != 200], [])
        self.assertLessEqual(sum(one.took > 1 for one in sent), 10)
        self.assertLess(p99_ms(sent), 50)

    def test_an_etcd_client_loses_no_read_while_any_one_node_is_down(self) -> None:
        clients, peers = ([self.closed_port() for _ in range(3)] for _ in range(2))
        cluster = ",".join(f"n{index}=http://{peer}" for index, peer in enumerate(peers))

        def start(index: int) -> subprocess.Popen:
            flags = {"name": f"n{index}", "data-dir": self.folder / f"n{index}", "initial-cluster": cluster}
            flags |= dict.fromkeys(["listen-client-urls", "advertise-client-urls"], f"http://{clients[index]}")
            flags |= dict.fromkeys(["listen-peer-urls", "initial-advertise-peer-urls"], f"http://{peers[index]}")
            node = self.start("etcd", *(f"--{key}={value}" for key, value in flags.items()), stderr=subprocess.DEVNULL, env={})
            self.addCleanup(node.kill)
            await_port(clients[index], node)
            return node

        nodes = [start(index) for index in range(3)]
        # A read is a POST, so its route declares it safe.
        proxy = self.route(clients, "idempotent = true")
        key, value = (base64.b64encode(text).decode() for text in [b"key", b"value"])
        self.assertEqual(send(proxy, "POST", "/v3/kv/put", json.dumps({"key": key, "value": value})).status, 200)

        def read() -> str:
            text = send(proxy, "POST", "/v3/kv/range", json.dumps({"key": key})).text
            return value if value in text else text

        with concurrent.futures.ThreadPoolExecutor(500) as pool:
            reads = []
            # One of the three is the leader.
            for index in range(3):
                for count in range(300):
                    if count == 100:
                        nodes[index].kill()
                    reads.append(pool.submit(read))
                    time.sleep(0.02)
                concurrent.futures.wait(reads)
                nodes[index].wait()
                nodes[index] = start(index)
        self.assertEqual(collections.Counter(one.result() for one in reads), {value: 900})
