"""The format of `results.json`."""

import json
import math
from dataclasses import replace

import pytest
from paths import SAMPLES

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.results import read_results, write_results

SAMPLE = SAMPLES / "results-1.json"


@pytest.mark.parametrize(
    "name",
    [
        "results-1-script.json",
        "results-1.json",
        "results-1-sweep.json",
        "45790d6/results.json",
        "results-2.json",
    ],
)
def test_a_sample_is_read_and_written_with_only_fields_added(tmp_path, name):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return (
            len(new) == len(old) and all(map(holds, new, old)) if type(old) is list else new == old
        )

    sample = SAMPLES / name
    write_results(read_results(sample), tmp_path / "results.json")
    written = json.loads((tmp_path / "results.json").read_text())
    assert holds(written, json.loads(sample.read_text()) | {"format": 2})
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_a_non_finite_figure_is_written_as_null(tmp_path):
    results = read_results(SAMPLE)
    results.runs[0] = replace(results.runs[0], accuracy=math.nan, max_weight_error=math.inf)
    write_results(results, tmp_path / "results.json")
    run = json.loads((tmp_path / "results.json").read_text())["runs"][0]
    assert (run["accuracy"], run["max_weight_error"]) == (None, None)


@pytest.mark.parametrize(("text", "message"), [('{"format": 3}', "format 3"), ("[", "Cannot read")])
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_results(tmp_path / "results.json")
