"""A real Prometheus reads a job's metrics. scripts/test-python puts it on the PATH."""

import contextlib
import json
import urllib.parse
import urllib.request

from serving import free_ports, running, wait_until
from watched_job import KEYS, watched_job


def fetch(url):
    with contextlib.suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
    return None


def test_prometheus_scrapes_every_pserver(tmp_path):
    port = free_ports(3)
    targets, own = [f"127.0.0.1:{port + index}" for index in range(2)], f"127.0.0.1:{port + 2}"
    job = {"job_name": "job", "scrape_interval": "200ms", "static_configs": [{"targets": targets}]}
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={tmp_path}/config", f"--web.listen-address={own}"]
    flags.append(f"--storage.tsdb.path={tmp_path}/series")

    def query(text):
        answer = fetch(f"http://{own}/api/v1/query?query={urllib.parse.quote(text)}")
        results = json.loads(answer)["data"]["result"] if answer else []
        return [float(each["value"][1]) for each in results]

    with watched_job(tmp_path, f"--prometheus={port}"), running("prometheus", *flags):
        wait_until(lambda: len(query("rate(blockmap_step[1m]) > 0")) == 2)
        wait_until(lambda: query('sum(blockmap_table_keys{table="table"})') == [KEYS])
        assert query("sum(blockmap_table_admissions_total)") == [KEYS]
        assert query("sum(blockmap_table_evictions_total)") == [0]
        (hit_rate,) = query("sum(blockmap_table_hits_total) / sum(blockmap_table_lookups_total)")
        assert 0.5 < hit_rate < 1
        assert len(query("blockmap_trainer_wait_seconds_total")) == 4
        assert query("sum(blockmap_trainer_wait_seconds_total) > bool 0") == [1]
        for name in ("received_bytes_total", "sent_bytes_total", "resident_memory_bytes"):
            assert len(query(f"blockmap_{name} > 0")) == 2
        assert fetch(f"http://127.0.0.2:{port}/metrics") is None
