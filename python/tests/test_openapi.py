"""/openapi.json against the server that it describes."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from daemons import FIXTURES, ROOT, Daemon


def fetch(daemon, path):
    with urllib.request.urlopen(daemon.url + path) as reply:
        return json.load(reply)


def test_describes_every_route(demo):
    rows = re.findall(r'\{"(GET|POST)", "([^"*]+)"', (ROOT / "server/routes/routes.c").read_text())
    routes = {(method.lower(), re.sub(r"\[.*\]", "", path)) for method, path in rows}
    paths = fetch(demo, "/openapi.json")["paths"]
    assert {(key, path) for path in paths for key in paths[path] if key != "parameters"} == routes


def test_describes_every_query_parameter(demo):
    table = (ROOT / "server/routes/routes.c").read_text()
    document = fetch(demo, "/openapi.json")
    shared = document["components"]["parameters"]
    rows = re.findall(r'\{"(GET|POST)", "([^"*]+)",[^"]*"([^"]*)"', table)
    assert len(rows) == len(document["paths"])
    for method, path, names in rows:
        operation = document["paths"][re.sub(r"\[.*\]", "", path)][method.lower()]
        listed = operation.get("parameters", [])
        parameters = [shared[p["$ref"].split("/")[-1]] if "$ref" in p else p for p in listed]
        assert {p["name"] for p in parameters if p["in"] == "query"} == set(names.split())


@pytest.mark.parametrize(
    ("path", "schema"), [("/v1/model", "Model"), ("/v1/layers/0", "Layer"), ("/v1/stats", "Stats")]
)
def test_describes_every_key(demo, path, schema):
    schemas = fetch(demo, "/openapi.json")["components"]["schemas"]
    assert set(schemas[schema]["properties"]) == set(fetch(demo, path))


def test_holds_the_models_figures():
    with Daemon(FIXTURES / "mixtral", "--layers=1") as daemon:
        document = fetch(daemon, "/openapi.json")
    schemas = document["components"]["schemas"]
    assert schemas["LayerIndex"]["enum"] == [1]
    assert schemas["Token"]["minItems"] == schemas["Token"]["maxItems"] == 20
    assert (schemas["TopK"]["maximum"], schemas["Expert"]["maximum"]) == (6, 5)
    assert "security" not in document


# If-Match is judged before the query and the body, so an invalid request may get 412.
SCHEMATHESIS_CONFIG = """
[checks.negative_data_rejection]
expected-statuses = [400, 401, 403, 404, 405, 412, 413, 415, 422]
"""


@pytest.mark.parametrize("headers", [[], ["--header", "If-Match: *"]], ids=["any tag", "matching"])
def test_schemathesis_finds_nothing(tmp_path, headers):
    """No schema can say that experts has a row for each token, so valid-looking input may fail.

    A random If-Match hides the rest of its request behind a 412, so one run sends a matching tag.
    """
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG)
    (tmp_path / "key").write_text("secret")
    options = "--checks all --exclude-checks positive_data_acceptance --max-examples 50 --seed 1"
    with Daemon(f"--api-key-file={tmp_path}/key", api_key="secret") as daemon:
        command = [Path(sys.executable).with_name("schemathesis"), "run", *options.split()]
        command += [f"{daemon.url}/openapi.json", "--header", "Authorization: Bearer secret"]
        subprocess.run([*command, *headers], cwd=tmp_path, check=True)
