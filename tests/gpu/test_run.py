"""`make test-gpu` passes only if something ran and nothing failed."""

import pytest
import run

SKIPS = "import pytest\ndef test_absent(): pytest.skip('There is no such card.')\n"


@pytest.mark.parametrize(
    ("more", "verdict"),
    [
        ("", "Nothing ran"),
        ("def test_good(): pass", "None"),
        ("def test_good(): pass\ndef test_bad(): assert 0", "Some tests failed"),
        ("def test_good(): pass\ndef test_crash(): __import__('os')._exit(9)", "Some tests failed"),
    ],
    ids=["skipped", "passed", "failed", "crashed"],
)
def test_the_verdict(tmp_path, capsys, more, verdict):
    (tmp_path / "test_part.py").write_text(SKIPS + more)
    outcome = run.tested([str(tmp_path)], PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    assert str(run.conclude({"part": outcome})).startswith(verdict)
    assert "crash" in more or "skipped: There is no such card." in capsys.readouterr().out
