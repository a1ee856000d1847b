"""`hvdgluon check` on scripts with planted mistakes, and on correct ones."""

import json
import subprocess

import pytest
from labelled import RIGHT, WRONG
from scripts import line_of, write

pytestmark = pytest.mark.system


def check(folder, *options):
    command = ["hvdgluon", "check", *options, "--", "python", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def outcome(folder, *options):
    done = check(folder, "--json", *options)
    found = json.loads(done.stdout)
    assert (found["format"], found["error"]) == (2, None), found["error"]
    assert done.returncode == bool(found["findings"])
    return found


def cases(labelled):
    """In two groups, so that both of pytest's workers take some."""
    marks = [pytest.mark.xdist_group(f"check-{number}") for number in range(2)]
    return [pytest.param(name, marks=marks[n % 2]) for n, name in enumerate(labelled)]


@pytest.mark.parametrize("name", cases(RIGHT))
def test_a_correct_script_is_not_accused(name, tmp_path):
    (tmp_path / "train.py").write_text(RIGHT[name].text)
    found = outcome(tmp_path)
    assert (found["findings"], found["step_scale"]) == ([], 1), found
    assert any("has the size of one process's" in line for line in found["verified"])
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize("name", cases(WRONG))
def test_a_planted_mistake_is_found_with_its_line_and_a_mend_that_holds(name, tmp_path):
    text, expected, scale = WRONG[name]
    (path := tmp_path / "train.py").write_text(text)
    found = outcome(tmp_path, "--patch=mends.diff")
    assert [finding["kind"] for finding in found["findings"]] == [k for k, *_ in expected], found
    assert (found["step_scale"], path.read_text()) == (scale, text)
    for finding, (_, line, mend) in zip(found["findings"], expected, strict=True):
        assert finding["message"].startswith(f"train.py:{line_of(path, line)}: ")
        assert mend in finding["message"] if mend else "\n" not in finding["message"], finding
    if any(mend for *_, mend in expected):
        subprocess.run(["git", "apply", "mends.diff"], cwd=tmp_path, check=True)
        assert path.read_text() != text
    else:
        assert not (tmp_path / "mends.diff").read_text()


def test_a_patched_script_runs_to_its_end_and_passes_a_second_check(tmp_path):
    path = write(tmp_path, "kvstore", count="len(x)", dataset="dataset", layers="nn.Dense(9)")
    path.write_bytes(
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n" + path.read_bytes().replace(b"\n", b"\r\n").strip()
    )
    done = check(tmp_path, "-n", "32", "--patch=mends.diff")
    for words in ("2 mistakes", "is double", "With 32 workers it is 32 times", "Verified:"):
        assert words in done.stdout
    subprocess.run(["git", "apply", "mends.diff"], cwd=tmp_path, check=True)
    first, second = (outcome(tmp_path) for _ in range(2))
    assert (first["findings"], first["unverified"], first) == ([], [], second)
    run = "hvdgluon run -n 3 --backend kvstore --stock-servers --timeout 30 -- python train.py w"
    subprocess.run(run.split(), cwd=tmp_path, check=True)


def test_an_all_clear_lists_what_was_not_verified(tmp_path):
    write(tmp_path, "kvstore", epochs=10**6, each="epoch > 999 and trainer.set_learning_rate(1)")
    done = check(tmp_path)
    assert done.stdout.startswith("The check found no mistake, but could not verify everything.")
    assert "the stock kvstore will ignore it" in done.stdout.partition("Not verified:")[2]


@pytest.mark.parametrize(
    ("kind", "changes", "status", "words"),
    [
        ("plain", {}, 0, "Split over 2 workers: hybridsequential0"),
        ("plain", {"epochs": 0}, 1, "ended without an update"),
        ("async", {}, 0, "an update of its own"),
        (
            "kvstore",
            {"each": "assert size == 1 or rank or i < 2, 'mine'"},
            1,
            "AssertionError: mine",
        ),
    ],
)
def test_a_script_that_cannot_be_judged_gets_the_reason(kind, changes, status, words, tmp_path):
    write(tmp_path, kind, **changes)
    done = check(tmp_path)
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout


def test_bad_arguments_are_refused_at_once(tmp_path):
    assert "There is no script train.py" in check(tmp_path).stderr
    assert check(tmp_path, "--steps=0").returncode == 2
    write(tmp_path, "plain")
    assert "Choose another --patch" in check(tmp_path, "--patch=absent/mends.diff").stderr


def test_batch_norm_on_a_halved_batch_gets_no_accusation(tmp_path):
    layers = "*(layer for _ in range(10) for layer in (nn.Dense(16), nn.BatchNorm()))"
    write(tmp_path, "horovod", layers=layers, batch="8 // size")
    assert outcome(tmp_path)["findings"] == []


def test_unsharded_data_with_equal_rows_is_found(tmp_path):
    rows = "gluon.data.ArrayDataset((features > 1).astype('float32'), labels)"
    write(tmp_path, "ported", dataset=rows, batch="8, True")
    assert [finding["kind"] for finding in outcome(tmp_path)["findings"]] == ["same-data"]
