import pytest

import layerscope


@pytest.fixture(scope="session")
def llama():
    from tests.integrations.test_report import train_llama  # which needs Playwright

    return train_llama()


@pytest.fixture
def write(tmp_path):
    """Return a function that writes a report, and returns its path."""
    return lambda history, **options: layerscope.report(history, tmp_path / "r.html", **options)


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    """Keep W&B off the network, and its files in the test's directory."""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
