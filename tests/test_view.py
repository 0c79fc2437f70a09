import contextlib
import http.client
import json
import subprocess
import sys
from urllib.parse import urlsplit

import torch

import layerscope


@contextlib.contextmanager
def served(run):
    words = [sys.executable, "-m", "layerscope", "view", run]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def ask(address, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(address).netloc)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_it_serves_that_run_and_nothing_else(run_directory):
    with served(run_directory) as address:
        assert address.startswith("http://localhost:")
        assert "connect-src 'self'" in ask(address, "/")[1]
        assert ask(address, "/data", Host="other.example")[0] == 403
        assert ask(address, "/data", "POST")[0] == 405
        file = next(run_directory.glob("*.parquet")).name
        assert {ask(address, path)[0] for path in (f"/{file}", f"/../run/{file}")} == {404}
        version = json.loads(ask(address, "/data")[1])["version"]
        assert ask(address, f"/data?version={version}") == (200, "{}")


def test_it_waits_for_the_first_steps(tmp_path):
    with served(tmp_path) as address:
        assert "holds no layerscope run" in json.loads(ask(address, "/data")[1])["problem"]
        with layerscope.watch(model := torch.nn.ReLU(), path=tmp_path):
            model(torch.tensor([torch.nan]))
        assert json.loads(ask(address, "/data")[1])["verdict"]["severity"] == "error"
