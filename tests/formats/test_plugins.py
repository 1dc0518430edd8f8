import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def with_path(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the package of docs/extending.md, built and installed by pip."""
    pytest.importorskip("hatchling")
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    (project / "tiny_format.py").write_text(block("python"))
    (project / "pyproject.toml").write_text(block("toml"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, project], check=True)
    return with_path(site)


def test_the_example_fits_in_thirty_lines():
    assert len(block("python").splitlines()) <= 30


def test_an_installed_format_is_written_recognised_and_converted(installed, tmp_path):
    code = """
        import os, sys, numpy as np, tensorkeep as tk
        state = {"w": np.arange(6.0).reshape(2, 3), "b": np.ones(2, "int8")}
        tk.save("native", state)
        tk.load("native")
        assert "tiny_format" not in sys.modules

        tk.convert("native", "model/m.tiny")
        tk.save("no extension", state, format="tiny")
        for path in "model/m.tiny", "model", "no extension":
            with tk.open(path) as checkpoint:
                assert checkpoint.format == "tiny" and checkpoint["w"][1].tolist() == [3, 4, 5]
        data = tk.dumps(state, format="tiny")
        assert tk.loads(data)["b"].dtype == "int8"
        for attempt in lambda: tk.loads(data[:-1]), lambda: tk.loads(data[:9] + b"?" + data[10:]):
            try:
                attempt()
            except tk.DamagedCheckpointError:
                print("damaged")
        try:
            tk.save("m.tiny", {"step": 1})
        except tk.UnsupportedError:
            print("refused", os.path.exists("m.tiny"))
    """
    assert python(code, cwd=tmp_path, env=installed).stdout == "damaged\ndamaged\nrefused False\n"


def test_a_broken_plug_in_is_left_out_with_a_warning(tmp_path):
    (record := tmp_path / "broken-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[tensorkeep.formats]\ngone = no_such_module\nbare = json\ngguf = json\n")
    code = "import tensorkeep as tk; tk.save('c.v2', {'step': 1}); print(tk.load('c.v2'))"
    result = python(code, cwd=tmp_path, env=with_path(tmp_path))
    assert result.stdout == "{'step': 1}\n"
    assert re.findall(r"The format '(\w+)' .* is left out", result.stderr) == ["gone", "bare", "gguf"]
