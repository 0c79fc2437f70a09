import time

import layerscope
from tests.analysis.synthetic import large_history
from tests.integrations.browser import opened


def test_1000_sites_by_10000_steps(benchmark, report, tmp_path):
    path = benchmark.pedantic(layerscope.report, [large_history(1000, 10_000), tmp_path / "r.html"])
    report(
        "report of 1,000 sites by 10,000 steps: size",
        path.stat().st_size / 1e6,
        "{:.1f} MB",
    )
    began = time.perf_counter()
    with opened(path):
        report(
            "the same: starting Chromium and drawing it", time.perf_counter() - began, "{:.1f} s"
        )
