"""The random key of one start of one job. It is made here so that no plan holds it."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ansible.plugins.lookup import LookupBase


class LookupModule(LookupBase):  # type: ignore[misc]
    def run(self, terms: list[str], variables: Any = None, **options: Any) -> list[str]:
        run, job = map(str, terms)
        # Hosts come to this in different processes, and in different playbook runs after a reboot.
        # hostprep deletes a run's scratch folder as it ends, and a saved plan's with the old logs.
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        folder = state / "hostprep/runs" / run / "scratch"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = folder / f"{job}.key"
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32))
            draft.flush()
            os.link(draft.name, key)
        return [key.read_text()]
