import time

import layerscope
from tests.analysis.synthetic import large_history
from tests.integrations.browser import opened, settle

# Seconds from an action to the next frame, which has the first new chart, and to the last chart.
ANSWER = """async ([id, value]) => {
    const [control, began] = [document.getElementById(id), performance.now()];
    control.value = value;
    control.dispatchEvent(new Event(id === "search" ? "input" : "change"));
    const answered = await new Promise((done) => requestAnimationFrame(
        () => setTimeout(() => done(performance.now()))));
    while (!document.body.dataset.ready) await new Promise((done) => setTimeout(done, 5));
    return [(answered - began) / 1e3, (performance.now() - began) / 1e3];
}"""
ACTIONS = [
    ("sites", "activation:blocks.250.mlp"),
    ("kind", "gradient"),
    ("colour", "absmax"),
    ("first", "5000"),
    ("search", "blocks.1*"),
]


def test_1000_sites_by_10000_steps(benchmark, report, tmp_path):
    path = benchmark.pedantic(layerscope.report, [large_history(1000, 10_000), tmp_path / "r.html"])
    report("report of 1,000 sites by 10,000 steps: size", path.stat().st_size / 1e6, "{:.1f} MB")
    with opened(path) as page:
        page.goto("about:blank")
        began = time.perf_counter()
        page.goto(path.as_uri())
        settle(page)
        report("the same: opened and drawn in Chromium", time.perf_counter() - began, "{:.1f} s")
        times = [page.evaluate(ANSWER, list(action)) for action in ACTIONS]
        first, whole = map(max, zip(*times, strict=True))
        report("the same: slowest of five actions, to the next frame", first, "{:.2f} s")
        report("the same: slowest of five actions, to the page's last chart", whole, "{:.2f} s")
