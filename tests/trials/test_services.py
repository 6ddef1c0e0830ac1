"""A trial makes no run in a tracker, and uploads nothing. The server is our own, on loopback."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stepwatch.trials.services import stores_something
from tests.commands import contents, make, stepwatch

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(sys.platform != "linux", reason="trials are protected on Linux"),
]


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            listening.heard.append((self.command, self.path))
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.heard, listening.url = [], f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, args=[0.05]).start()
        yield listening
        listening.shutdown()


def trial(folder, server, source, *options):
    make(folder, {"train.py": f"URL = {server.url!r}\n{source}"})
    variables = {"WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false", "no_proxy": "*"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_ENDPOINT": server.url}
    before = contents(folder)
    done = stepwatch(folder, "run", "--steps", 5, *options, "train.py", variables=variables)
    assert contents(folder) == before
    return done


TRACKING = """
import multiprocessing

def track():
    import mlflow, wandb
    run = wandb.init(project="mine", mode="online")
    run.log({"loss": 1})
    mlflow.set_tracking_uri(URL)
    mlflow.set_experiment("mine")
    with mlflow.start_run() as tracked:
        mlflow.log_metric("loss", 1)
    print(run.settings.mode, mlflow.get_run(tracked.info.run_id).data.metrics, flush=True)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=track).start()
"""


def test_trackers_that_a_spawned_rank_sets_up_in_code_get_no_run(tmp_path, server):
    done = trial(tmp_path, server, TRACKING)
    assert (done.stdout, server.heard) == ("disabled {'loss': 1.0}\n", []), done.stderr


UPLOADS = {
    "requests": "import requests; requests.put(URL + '/bucket/best.pt', b'new')",
    "httpx": "import httpx; httpx.put(URL + '/bucket/best.pt', content=b'new')",
    "aiohttp": """import aiohttp, asyncio
async def upload():
    async with aiohttp.ClientSession() as session:
        await session.put(URL + '/bucket/best.pt', data=b'new')
asyncio.run(upload())""",
    "the Hub": """import huggingface_hub
huggingface_hub.upload_file(
    path_or_fileobj=b'new', path_in_repo='best.pt', repo_id='me/mine', token='made-up')""",
}


@pytest.mark.parametrize("name", UPLOADS)
def test_an_upload_is_refused_before_it_is_sent(tmp_path, server, name):
    done = trial(tmp_path, server, UPLOADS[name])
    assert (done.returncode, [it for it in server.heard if it[0] != "GET"]) == (1, [])
    assert "sends data to 127.0.0.1" in done.stderr.splitlines()[-1]
    assert "--allow-writes" in done.stderr.splitlines()[-1]


def test_downloads_and_questions_go_through_and_so_does_an_allowed_upload(tmp_path, server):
    trial(tmp_path, server, "import requests; requests.get(URL); requests.post(URL + '/reward')")
    trial(tmp_path, server, UPLOADS["requests"], "--allow-writes")
    assert server.heard == [("GET", "/"), ("POST", "/reward"), ("PUT", "/bucket/best.pt")]


@pytest.mark.parametrize(
    ("method", "url", "stores"),
    [
        ("POST", "https://example.org/api/repos/create", True),
        ("POST", "https://example.org/api/models/me/mine/paths-info/main", False),
        ("POST", "https://example.org/bucket/best.pt?uploads", True),
        ("POST", "https://example.org/api/2.0/mlflow/runs/create", True),
        ("POST", "https://example.org/api/2.0/mlflow/runs/search", False),
        ("DELETE", "https://example.org/bucket/old.pt", True),
        ("PUT", "https://example.org/latest/api/token", False),
    ],
)
def test_which_requests_store_something(method, url, stores):
    assert stores_something(method, url) == stores
