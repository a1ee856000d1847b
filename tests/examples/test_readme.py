"""The README's code runs as it stands, and the docs' links lead somewhere."""

import re
import subprocess

import pytest
from paths import ROOT

pytestmark = pytest.mark.system

README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


(SCRIPT,) = blocks("python")
# The `make` commands are what runs this test.
COMMANDS = [line for line in "".join(blocks("sh")).splitlines() if not line.startswith("make ")]


def run(command, script, folder):
    (folder / "train.py").write_text(script)
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_works(command, tmp_path):
    # Beside other tests no turn is quiet, and the whole budget would be spent.
    output = run(command.replace("compare", "compare --budget 0"), SCRIPT, tmp_path)
    if command.startswith("hvdgluon check"):
        assert re.search(r"Two workers end \d\.\de-0[5-9] from its weights", output)
    elif command.startswith("hvdgluon compare"):
        # Beside other tests the cores may be too busy for a winner.
        assert re.search(r"hvdgluon-shared: [\d.]+ ms a step", output)
        assert re.search(r"Fastest: |No winner: ", output)
    elif "train.py" in command:
        assert output.count("loss 0.0000") == 1 and "Split over 2 workers: dense0" in output
    else:
        assert "Servers needed: 40" in output


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_the_diff_ports_the_script(backend, tmp_path):
    (_, imports), *changes = ((line[0], line[1:]) for line in blocks("diff")[0].splitlines())
    script = f"{imports}\n{SCRIPT}"
    for (_, old), (_, new) in zip(changes[::2], changes[1::2], strict=True):
        assert script.count(old) == 1
        script = script.replace(old, new)
    command = f"hvdgluon run -n 2 --backend {backend} -- python train.py"
    assert "hvdgluon" not in SCRIPT and run(command, script, tmp_path).count("loss 0.0000") == 2


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    pages = [ROOT / "README.md", *ROOT.glob("[a-z]*/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    for page in pages:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
