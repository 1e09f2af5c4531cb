import re
import shlex
from pathlib import Path

import pytest

from voxsight import Run
from voxsight.app import main

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(("page", "runs"), [("scalar.md", 3), ("configs.md", 1)])
def test_the_examples_run(tmp_path, monkeypatch, page, runs):
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        if language == "sh":
            assert [main(shlex.split(line)[1:]) for line in code.splitlines()] == [0] * runs
        elif named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
        else:
            exec(code, {})
    assert [Run(folder).report.is_file() for folder in Path("outputs").iterdir()] == [True] * runs
