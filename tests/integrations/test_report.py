import numpy as np
import pytest
import torch

import layerscope
from benchmarks import planted
from tests.analysis.synthetic import large_history
from tests.analysis.test_plots import history_of
from tests.integrations.browser import opened


def curve(page, index):
    return page.evaluate(f"document.getElementById('curves').data[{index}].y")


def test_findings_search_hover_and_comparison(tmp_path):
    broken, sound = planted.train("mlp", 0, each_step=planted.kill), planted.train("mlp", 0)
    with opened(layerscope.report(broken, tmp_path / "r.html", compare=sound)) as page:
        page.fill("#search", "head gradient")
        assert page.locator("#sites option").all_inner_texts() == ["head · gradient"]
        page.select_option("#sites", index=0)
        assert page.inner_text("#title") == "head (Linear): gradient"
        page.locator(".finding.error").first.click()
        assert page.inner_text("#title") == "act (ReLU): activation"
        for index, history in enumerate((broken, sound)):
            np.testing.assert_allclose(
                curve(page, index), history["act", "activation"].rms, rtol=1e-6
            )
        page.locator("#curves .nsewdrag").first.hover(force=True)
        page.wait_for_selector("#curves .hovertext")
        page.locator("#overview .nsewdrag").first.click(position={"x": 50, "y": 4}, force=True)
        page.wait_for_selector("#title:has-text('body.0')")
        page.select_option("#kind", "update")
        page.wait_for_selector("#overview .ytick:has-text('head.weight')")


def test_names_stay_text(tmp_path):
    name = "</script><img src=x onerror=alert(1)><b>$x$ &amp; %{y}"
    history = history_of([{name: torch.tensor([torch.nan, 1e28])}])
    with opened(layerscope.report(history, tmp_path / "r.html", labels=(name, ""))) as page:
        assert name in page.inner_text(".finding.error")
        assert page.inner_text("#title").startswith(name)
        assert page.locator("#overview .ytick text").first.text_content() == name
        assert page.locator("img").count() == 0


def test_thinning_never_hides_a_spike(tmp_path):
    history = large_history(200, 5000)
    history.table.fields["deviation"][3777, 0] = 50
    with opened(layerscope.report(history, tmp_path / "r.html")) as page:
        assert "spiked at step 3777" in page.inner_text(".finding")
        assert len(curve(page, 0)) <= 1001
        assert max(curve(page, 0)) == pytest.approx(50, rel=1e-3)
