"""`accelerate launch` with one process, which exits with 1 however that has ended."""

import os
import signal
import subprocess
from typing import Any

from hostprep.runtime.adapters.patching import patch


def hook_simple_launcher(module: Any) -> None:
    @patch(module, "prepare_simple_launcher_cmd_env")
    def prepare(original: Any, *positional: Any, **named: Any) -> Any:
        command, env = original(*positional, **named)

        def wait(original: Any, process: Any, *more: Any, **options: Any) -> Any:
            status = original(process, *more, **options)
            if status == -signal.SIGKILL and process.args == command:
                os.kill(os.getpid(), signal.SIGKILL)
            return status

        import psutil  # which accelerate needs, and whose Popen its later releases take

        for kind in (subprocess.Popen, psutil.Popen):
            patch(kind, "wait")(wait)
        return command, env
