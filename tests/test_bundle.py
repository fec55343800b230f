import ast
import io
import json
import subprocess
import sys
import zipfile

from hostprep.bundle import node_program


def test_it_is_the_same_bytes_every_time():
    assert node_program.__wrapped__() == node_program()


def test_it_parses_as_python_3_10():
    with zipfile.ZipFile(io.BytesIO(node_program())) as archive:
        trees = [ast.parse(archive.read(name), name, feature_version=(3, 10)) for name in archive.namelist()]
    assert len(trees) > 50


def test_it_probes_with_nothing_but_the_standard_library(tmp_path):
    (tmp_path / "node.pyz").write_bytes(node_program())
    probe = (
        "import json, sys; sys.path.insert(0, 'node.pyz')\n"
        "from hostprep.node.probe.collect import Machine, ProbeRequest, take_snapshot\n"
        "print(json.dumps(take_snapshot(Machine(), ProbeRequest()).sections))"
    )
    done = subprocess.run([sys.executable, "-IS", "-c", probe], cwd=tmp_path, capture_output=True, check=True)
    sections = json.loads(done.stdout)
    assert "value" in sections["nvml"]
    assert not [reading for reading in sections.values() if "Error:" in reading.get("error", "")]
