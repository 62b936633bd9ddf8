import pytest

from validation import results, studies
from validation.__main__ import main


@pytest.mark.parametrize("study", studies.names())
def test_study_runs_at_smoke_scale(study, tmp_path):
    assert main([study, "--scale", "smoke", "--out", str(tmp_path)]) == 0
    records = [results.load(path) for path in (tmp_path / "smoke" / study).glob("*.json")]
    assert records
    assert all(record["result"] and record["scale"] == "smoke" for record in records)
