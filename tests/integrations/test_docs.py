from tests.test_docs import NEEDS_FRAMEWORKS, run_examples


def test_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(NEEDS_FRAMEWORKS)
