import signal

import pytest

from conformance.cli import main
from conformance.report.stored import as_json


@pytest.fixture(autouse=True)
def no_job_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def compare(tmp_path, capsys):
    """Run `compare` in this process. A Report among the words is saved, and named by its file."""
    handler = signal.getsignal(signal.SIGTERM)

    def run(*words):
        named = [str(word) for word in words]
        for position, word in enumerate(words):
            if hasattr(word, "verdict"):
                file = tmp_path / f"{position}.json"
                file.write_text(as_json(word))
                named[position] = str(file)
        status = main(["compare", *named])
        return status, "".join(capsys.readouterr())

    yield run
    signal.signal(signal.SIGTERM, handler)
