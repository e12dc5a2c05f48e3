"""New projects outside the checkout: the README's program, and the compiler's word on wrong uses."""

import os
import re
import subprocess
import tarfile

from rig import ROOT, TARGET, Case, Handler

README = (ROOT / "README.md").read_text()
TEXT = b"hello, world"
TOWER = """
tower = { version = "0.5", features = ["util"] }
http = "1"
http-body-util = "0.1"
"""
NATIVE_TLS = """
use tower::ServiceExt;
#[tokio::main]
async fn main() -> Result<(), tower_reprise::BoxError> {
    let client = tower_reprise::RetryLayer::new(tower_reprise::Policy::default()).hyper(|_, mut tcp| {
        tcp.enforce_http(false);
        hyper_tls::HttpsConnector::new_with_connector(tcp)
    });
    client.oneshot(http::Request::get("URL").body(String::new())?).await?;
    Ok(())
}
"""
WRAP = """
use tower::{{Layer, Service, ServiceExt}};
use tower_reprise::{{Policy, RetryLayer}};
fn inner<Req, Res>() -> impl Service<Req, Response = Res, Error = std::io::Error> + Clone {{
    tower::service_fn(|_| std::future::pending())
}}
type Reply = http::Response<String>;
fn main() {{ let layer = RetryLayer::new(Policy::default()); {} }}
"""


def block(language):
    return re.search(f"```{language}[^\n]*\n(.*?)```", README, re.S)[1]


class BreaksOff(Handler):
    """Serves `TEXT`. A 200 ends after five bytes, and a 206 has all of it, since a resume overlaps."""

    def do_GET(self) -> None:
        self.server.seen.append(self.headers["range"])
        status = self.server.statuses[len(self.server.seen) - 1]
        self.send_response(status)
        self.send_header("content-length", len(TEXT))
        self.send_header("etag", '"1"')
        if status == 206:
            self.send_header("content-range", f"bytes 0-{len(TEXT) - 1}/{len(TEXT)}")
        self.end_headers()
        self.wfile.write(TEXT[:5] if status == 200 else TEXT)
        self.close_connection = status == 200


class Newcomer(Case):
    def cargo(self, source: str, program: str, *arguments: str, more: str = "", features: str = "") -> subprocess.CompletedProcess:
        """Runs cargo in a project with the README's dependencies, and this crate from `source`."""
        dependencies = block("toml").replace('path = "../tower-reprise"', source)
        if features:
            dependencies = dependencies.replace('["reqwest"]', features)
        self.file("app/Cargo.toml", f'[package]\nname = "app"\nedition = "2024"\n{dependencies}{TOWER if more else ""}{more}')
        self.file("app/src/main.rs", program)
        env = {**os.environ, "CARGO_TARGET_DIR": str(TARGET / "newcomer")}
        return subprocess.run(["cargo", *arguments], cwd=self.folder / "app", env=env, capture_output=True, text=True)

    def assert_retries_and_resumes(self, source: str) -> None:
        url, seen = self.origin(503, 200, 206, handler=BreaksOff)
        done = self.cargo(source, block("rust").replace("http://localhost:8080", url), "run")
        self.assertIn("success after 2 attempts", done.stdout, done.stderr)
        self.assertEqual(done.stdout.count(TEXT.decode()), 1, done.stderr)
        self.assertEqual(seen, [None, None, "bytes=0-11"])
        self.assert_finishes_a_batch(source)

    def assert_finishes_a_batch(self, source: str) -> None:
        """The README's program for 40 POSTs, with the policy of the recipe that it links to."""
        recipe = re.search("let policy = .*?;\n", (ROOT / "docs/rate-limits.md").read_text().replace("; a POST", ""), re.S)[0]
        url, seen = self.origin(*[429] * 8, 200)
        batch = f"""let jobs = (0..40).map(|_| tokio::spawn(client.post("{url}").body("job").send()));
            for job in Vec::from_iter(jobs) {{ assert_eq!(job.await??.status(), 200); }}"""
        program = re.sub("(?s)let response = .*(?=    Ok)", batch, block("rust"))
        program = program.replace("let client", recipe + "let client").replace("Policy::default()", "policy")
        done = self.cargo(source, program, "run")
        self.assertEqual((done.returncode, len(seen)), (0, 48), done.stderr)

    def test_the_readme_works_against_the_package(self):
        command = ["cargo", "package", "--quiet", "--no-verify", "--allow-dirty", "--target-dir", self.folder]
        subprocess.run(command, cwd=ROOT, check=True)
        [archive] = (self.folder / "package").glob("*.crate")
        with tarfile.open(archive) as package:
            package.extractall(self.folder)
        self.assert_retries_and_resumes(f'path = "{self.folder / archive.stem}"')

    def test_the_readme_works_against_a_git_url(self):
        self.assert_retries_and_resumes(f'git = "{ROOT.as_uri()}"')

    def test_a_certificate_that_native_tls_refuses_is_not_retried(self):
        url, seen = self.origin(200, tls=self.tls()[0])
        program = NATIVE_TLS.replace("URL", url)
        done = self.cargo(f'path = "{ROOT}"', program, "run", more='hyper-tls = "0.6"\n')
        self.assertIn("failed after 1 attempt (tls)", done.stderr)
        self.assertEqual(seen, [])

    def test_the_compiler_names_the_fix(self):
        service = "let mut client = layer.layer(inner::<http::Request<{0}>, Reply>()); let request: http::Request<{0}> = todo!(); "
        stream = service.format("http_body_util::StreamBody<()>")
        not_clone = "tower::ServiceBuilder::new().layer(layer).service(tower::util::BoxService::new(inner::<(), ()>()));"
        for wrong, fix in [
            (stream + "Service::call(&mut client, request);", "request.map(tower_reprise::Body::wrap)"),
            (stream + "client.call(request);", "Try `Body::wrap`, `clone_body`, `rebuild_body` or a feature"),
            (stream + "client.oneshot(request);", "Try `Body::wrap`, `clone_body`, `rebuild_body` or a feature"),
            (stream + "Service::call(&mut client, request);", "`.clone_body(..)` or `.rebuild_body(..)`"),
            (not_clone, "BufferLayer"),
            ("use tower_reprise::RequestBuilderExt;", "gated behind the `reqwest` feature"),
            ("use tower_reprise::Config;", "gated behind the `config` feature"),
            (service.format("axum_core::body::Body") + "Service::call(&mut client, request);", "turn on the tower-reprise feature"),
            ("Service::call(&mut layer.layer(inner::<u8, u8>()), 1);", "RetryLayer::plain"),
        ]:
            with self.subTest(wrong):
                done = self.cargo(f'path = "{ROOT}"', WRAP.format(wrong), "check", more='axum-core = "0.5"\n', features="[]")
                self.assertNotEqual(done.returncode, 0)
                self.assertIn(fix, done.stderr)

    def test_the_compiler_points_from_a_client_layer_on_a_router_to_the_server_layer(self) -> None:
        for wrong in ["axum::Router::<()>::new().layer(layer);", "axum::Router::<()>::new().route(\"/\", axum::routing::get(async || ()).layer(layer));"]:
            done = self.cargo(f'path = "{ROOT}"', WRAP.format(wrong), "check", more='axum = "0.8"\n', features='["axum"]')
            self.assertIn("use `RetryLayer::server` in place of `RetryLayer::new`", done.stderr)
