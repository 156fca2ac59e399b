"""Bundles that earlier releases wrote still open, whole. Each is the toy with its assistant, at INT4 for cpu.

Never write one of these again. A new format version adds another.
"""

import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import g4export
from g4export.bundle.manifest import FORMAT_VERSION
from g4export.cli import main


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_bundle_verifies_and_answers(version, tmp_path):
    archive = Path(__file__).parent / f"released/format-{version}.tar.xz"
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    folder = tmp_path / f"format-{version}"
    result = CliRunner().invoke(main, ["verify", str(folder)])
    assert result.exit_code == 0, result.output
    with g4export.load(folder) as model:
        assert "391" in model.chat([{"role": "user", "content": "What is 17 x 23?"}], temperature=0).text
