"""A toy job on several nodes that share no folder, each with its own supervisor."""

import shutil
import textwrap
import uuid
from pathlib import Path

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.job_spec import EXIT_GAVE_UP, Start
from tests.runtime.toy_job import HERE, PRELUDE, ToyJob


class ToyNodes:
    def __init__(self, root, supervisors, warm):
        self._root, self._supervisors, self._warm = root, supervisors, warm

    def __getitem__(self, name):
        node = ToyJob(self._root / name, self._supervisors, self._warm)
        shutil.copy(HERE / "adapters/lightning/lit.py", node.work)
        return node

    def run(self, names, code, phase="finished", from_step=None, accept=False, **changes):
        """One rank on each node, in the order of `names`. A script that dies leaves the job failed."""
        token, runs = Start(uuid.uuid4().hex, from_step, True, accept).token, []
        common = {"hosts": list(names), "peer_port": free_port(), **changes}
        store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(names)}
        for rank, node in enumerate(map(self.__getitem__, names)):
            (node.work / "train.py").write_text(PRELUDE + textwrap.dedent(code))
            for name in ("steps.log", "weights.log"):
                (node.work / name).write_text("")
            place = {"RANK": rank, "NODE_RANK": rank, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            env = {"WARM_SIDE_BY_SIDE": 1, "OMP_NUM_THREADS": 1} | (store | place if len(names) > 1 else {})
            env = node.spec().env | {name: str(value) for name, value in env.items()}
            runs.append(self._supervisors.start(node.spec(rank=rank, env=env, **common), token))
        for run in runs:
            assert run.process.wait(300) in (0, EXIT_GAVE_UP), run.output
        self.states, self.output = [run.state for run in runs], "".join(run.output for run in runs)
        assert {state.phase for state in self.states} == {phase}, self.output
        self.weights = dict(self[names[0]]._lines("weights.log"))
        self.steps = [(step["tag"], step["step"]) for step in self[names[0]]._lines("steps.log")]
        return self

    def read(self, name, file):
        return Path(self[name].work, file).read_text()
