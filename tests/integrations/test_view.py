import torch

import layerscope
from tests.integrations.browser import charts, opened, settle
from tests.test_view import served


def test_it_follows_a_run_without_losing_the_readers_place(tmp_path):
    model = torch.nn.ModuleList(torch.nn.Identity() for _ in range(2))

    def train(steps, size=1.0):
        for _ in range(steps):
            for layer in model:
                layer(torch.full((4,), size))
            monitor.step()
        monitor.flush()

    with layerscope.watch(model, path=tmp_path) as monitor:
        train(5000)
        with served(tmp_path) as address, opened(address) as page:
            page.select_option("#sites", label="1")
            assert charts(page, "proof")["RMS"]["data"][0]["x"][:2] == [1, 4]
            page.fill("#first", "100")
            page.fill("#last", "119")
            page.keyboard.press("Enter")
            page.wait_for_function(
                "() => document.querySelector('#proof figure > div').data[0].x.length === 20"
            )
            page.focus("#overview .map")
            place = page.url, page.evaluate("scrollY")
            train(1, torch.nan)
            page.wait_for_selector("h1:has-text('arose at step 5000')")
            settle(page)
            assert (page.url, page.evaluate("scrollY")) == place
            assert page.inner_text("#title") == "1 (Identity): activation"
            assert page.evaluate("document.activeElement.className") == "map"
