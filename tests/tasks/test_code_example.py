"""The example reward that sends a response's code to a sandbox."""

import asyncio
import json
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers.runs import ROOT


class Sandbox(BaseHTTPRequestHandler):
    """Runs the code that this test sends it."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        process = subprocess.run([sys.executable, "-I", "-c", request["code"]], capture_output=True, text=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"exit_code": process.returncode, "stdout": process.stdout}).encode())


@pytest.fixture(scope="module")
def sandbox_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Sandbox) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("response", "expected"),
    [("So:\n```python\nf = lambda x: x * x\n```", 1), ("f = lambda x: x", 0.5), ("raise SystemExit(0)", 0)],
)
def test_the_reward_is_the_share_of_unit_tests_that_pass(sandbox_url, response, expected):
    passes = runpy.run_path(ROOT / "examples/code_tests.py")["passes"]
    unit_tests = ["assert f(1) == 1", "assert f(2) == 4"]
    assert asyncio.run(passes(response, unit_tests, sandbox_url))["overall"] == expected
