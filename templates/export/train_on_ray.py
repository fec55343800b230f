"""Written by `hostprep job export`. To change the job, change its file and export it again."""

import sys
from pathlib import Path

import ray  # noqa: F401  (first, since it brings psutil)

from hostprep.node.supervisor.ray.driver import main

sys.exit(main(Path(__file__).absolute().parent))
