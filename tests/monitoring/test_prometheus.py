"""/metrics, as Prometheus's own tools read it."""

import json
import re
import subprocess
from urllib.parse import quote

from conftest import ODD_NAME, fetch, fetch_json, run_load, until


def matrix(report):
    return {
        (layer["index"], expert): tokens
        for layer in report["layers"]
        for expert, tokens in enumerate(layer["expert_tokens"])
    }


def test_prometheus_stats_and_moed_load_agree(serve, spawn, wide_model, tmp_path):
    daemon = serve(*wide_model)
    report, _ = run_load(daemon.url, "--tokens 16 --duration 0.5")
    assert len(matrix(report)) == 61 * 256
    assert matrix(fetch_json(f"{daemon.url}/v1/stats")) == matrix(report)
    subprocess.run(
        ["promtool", "check", "metrics"], input=fetch(f"{daemon.url}/metrics"), check=True
    )

    job = {
        "job_name": "moed",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [daemon.url.removeprefix("http://")]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    prometheus = spawn(
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        "--web.listen-address=127.0.0.1:0",
    )
    address = until(
        lambda: re.search(r'"Listening on".* address=(\S+)', prometheus.log.read_text())
    )

    def query(text):
        reply = fetch_json(f"http://{address[1]}/api/v1/query?query={quote(text)}")
        return [(row["metric"], float(row["value"][1])) for row in reply["data"]["result"]]

    def value(text):
        return query(text)[0][1]

    until(lambda: query("up == 1"))
    scraped = query("moed_expert_tokens_total")
    assert {(int(k["layer"]), int(k["expert"])): n for k, n in scraped} == matrix(report)
    assert value("sum(moed_tokens_total)") == value("moed_batch_tokens_sum") == report["tokens"]
    assert value('sum(moed_requests_total{kind="forward"})') == report["requests"]["answered"]
    assert 0 < value("histogram_quantile(0.5, moed_request_duration_seconds_bucket)") < 70
    assert query("moed_info")[0][0]["model"] == ODD_NAME
