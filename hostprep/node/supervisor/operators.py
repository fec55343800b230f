"""Builds DeepSpeed's operators once, so that no rank compiles while the others wait under a timeout."""

from dataclasses import replace
from pathlib import Path

from hostprep.protocol.job_spec import JobSpec

_BUILD = (
    "import sys, deepspeed.accelerator as device\n"
    "for name in sys.argv[1:]: device.get_accelerator().create_op_builder(name).load(verbose=False)"
)


class Operators:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._mark = spec, Path(spec.state_dir, "operators")
        self._wanted = " ".join([spec.image or "", spec.python, *spec.builders])

    def are_built(self) -> bool:
        return not self._spec.builders or (self._mark.exists() and self._mark.read_text() == self._wanted)

    def build_spec(self) -> JobSpec:
        spec = self._spec
        python = [*spec.setup, "python"] if spec.setup else [spec.python]
        return replace(spec, command=[*python, "-c", _BUILD, *spec.builders], deadlines={}, pin=False)

    def mark_built(self) -> None:
        self._mark.write_text(self._wanted)
