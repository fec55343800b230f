"""One node's results in the copy: `outputs` while the job runs, and all of them at its end."""

import os
import re
from dataclasses import replace
from pathlib import Path

from hostprep.errors import HostprepError, NewerFormatError, RefusalError
from hostprep.node.supervisor import workspace
from hostprep.node.supervisor.copying.result_files import ResultFile, ResultFiles
from hostprep.node.supervisor.copying.transfer import Transfer, in_batches, stamp_of
from hostprep.node.supervisor.output import say
from hostprep.protocol.checkpoint_folder import aside_name
from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.job_state import JobState
from hostprep.protocol.results_record import FILE_NAME, CopiedFile, ResultsRecord
from hostprep.runtime.checkpoints.copy_place import CopyPlace
from hostprep.runtime.checkpoints.remotes import remote_at
from hostprep.wording import counted, size_text, some_of

_FOLDER = "_outputs"
_OF_A_NODE = re.compile(rf"{_FOLDER}\.node-(\d+)")
_LARGEST_COMPARED = 2**26
# Each of these variables names a file.
_CREDENTIAL_FILES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "HF_TOKEN_PATH"),
    *("RCLONE_CONFIG", "RCLONE_GCS_SERVICE_ACCOUNT_FILE"),
)


class ResultCopies:
    def __init__(self, spec: JobSpec, state: JobState) -> None:
        assert spec.copy_to is not None
        self._spec, self._state = spec, state
        secrets = workspace.read_secrets(spec)
        self.env = workspace.environment(spec, secrets)
        self.place = CopyPlace(spec, self.env)
        self.remote = remote_at(spec.copy_to, spec.name, self.env)
        self._folder = f"{_FOLDER}.node-{spec.rank}" if spec.rank else _FOLDER
        self._address = f"{spec.copy_to}{'' if spec.copy_to.endswith((':', '/')) else '/'}{spec.name}"
        self._transfer = Transfer(self.remote, self._folder, secrets, spec.state_dir)
        self._withheld: dict[str, tuple[int, int] | None] = {}

    def prepare(self) -> None:
        """Before a launch. Whether a run with checkpoints is this one shows only when it resumes."""
        record = self._record(self._folder)
        if self._state.is_new_run or (record and record.is_final and not record.has_checkpoints):
            self._claim()
        if self._state.is_new_run and self._spec.rank == 0:
            for match in filter(None, map(_OF_A_NODE.fullmatch, self.remote.folders(""))):
                if int(match[1]) >= len(self._spec.hosts) and not self._owns(self._record(match[0])):
                    self._set_aside(match[0])

    def copy_outputs(self) -> None:
        if not (files := self._files().named()):
            return
        record = self._record(self._folder)
        if record and record.has_checkpoints and not self._state.run_ids:
            return  # the launch has not got so far as to tell whether it goes on with that run
        self._copy(files, self._claim(), is_final=False)

    def copy_all(self) -> None:
        files = self._files().all()
        if self._spec.rank and (first := self._record(_FOLDER)) and first.is_final:
            files = [file for file in files if file.is_named or not self._is_in(first, file)]
        for base in {file.base for file in files}:
            self._state.copy_warning = (
                self._state.copy_warning or self.place.overlap(base) or self.place.doubt(base) or ""
            )
        if files:
            self._copy(files, record := self._claim(), is_final=True)
            size = size_text(sum(entry["size"] for entry in record.files.values()))
            count = counted(len(record.files), "file")
            say(f"copied the results to {self._address}/{self._folder}: {count}, {size}")

    def _copy(self, files: list[ResultFile], record: ResultsRecord, is_final: bool) -> None:
        kept = {file for file in files if _has_stamp(record.files.get(file.name), file)}
        if is_final:
            kept -= set(self._transfer.differing(kept))
        owed = [
            file
            for file in files
            if file not in kept and self._withheld.get(file.name) != stamp_of(file.path)
        ]
        for batch in in_batches(owed):
            # First, so that the record never vouches for a file that is being replaced.
            names = {file.name for file in batch}
            record.files = {name: entry for name, entry in record.files.items() if name not in names}
            self._write(record, is_final=False)
            sent = self._transfer.send(batch)
            record.files |= {name: entry for name, entry in sent.items() if entry}
            self._withhold([file for file in batch if file.name in sent and not sent[file.name]])
        if owed or is_final:
            record.left_out = sorted({*record.left_out, *self._withheld} - record.files.keys())
            self._write(record, is_final)

    def _withhold(self, files: list[ResultFile]) -> None:
        if news := [str(file.path) for file in files if file.name not in self._withheld]:
            say(f"WARNING: not copying what holds one of the job's secrets: {some_of(news)}")
        self._withheld |= {file.name: stamp_of(file.path) for file in files}

    def _write(self, record: ResultsRecord, is_final: bool) -> None:
        state = self._state
        run_id = next(iter(state.run_ids), state.results_id)
        facts = replace(record, run_id=run_id, has_checkpoints=bool(state.checkpoint), step=state.step)
        self._transfer.write(FILE_NAME, replace(facts, is_final=is_final).dumps())

    def _claim(self) -> ResultsRecord:
        """The record to add to. Results without one are adopted, as such checkpoints are."""
        state, record = self._state, self._record(self._folder)
        if record and self._owns(record):
            return record
        may_replace = state.is_new_run or Start.of(state.start_token).accept_changes
        if record and record.is_final and not may_replace:
            raise RefusalError(
                f"{self._address}/{self._folder} holds the results of run {record.run_id}, which is not this "
                "one. Give this job another name or copy_to. Or restart it with --accept-changes, or with "
                "--from-step 0 for a new run: either sets those results aside.",
                "another-run",
            )
        if record or (state.is_new_run and self._folder in self.remote.folders("")):
            self._set_aside(self._folder)
        return ResultsRecord(self._spec.name, "")

    def _owns(self, record: ResultsRecord | None) -> bool:
        return record is not None and record.run_id in (*self._state.run_ids, self._state.results_id)

    def _set_aside(self, folder: str) -> None:
        self.remote.move(folder, aside := aside_name(folder))
        say(f"another run's results in the copy are now in {self._address}/{aside}")

    def _record(self, folder: str) -> ResultsRecord | None:
        if not (text := self.remote.read(f"{folder}/{FILE_NAME}")):
            return None
        try:
            return ResultsRecord.loads(text, f"{self._address}/{folder}/{FILE_NAME}")
        except NewerFormatError as error:
            raise RefusalError(f"{error.message}. {error.remedy}") from None
        except HostprepError:
            return ResultsRecord(self._spec.name, "unknown")  # so they are set aside

    def _is_in(self, first: ResultsRecord, file: ResultFile) -> bool:
        """Whether the first node has copied it: from a shared folder, or because each node saves the same."""
        entry, stamp = first.files.get(file.name), stamp_of(file.path)
        if not (entry and stamp and entry["size"] == stamp[0]):
            return False
        # Otherwise every node would read the whole model from a shared folder.
        if _has_stamp(entry, file) and stamp[0] > _LARGEST_COMPARED:
            return True
        own = self._transfer.examine(file)
        return own is not None and own["sha256"] == entry["sha256"]

    def _files(self) -> ResultFiles:
        spec, env = self._spec, self.env
        home = env.get("HF_HOME")
        credentials = [env.get(name) for name in _CREDENTIAL_FILES]
        credentials += [os.path.join(home, name) for name in ("token", "stored_tokens")] if home else []
        own = [spec.state_dir, spec.secrets_file, spec.peer_key_file, self.place.folder]
        return ResultFiles(spec, self._state, [*own, *(Path(spec.workdir, at) for at in credentials if at)])


def _has_stamp(entry: CopiedFile | None, file: ResultFile) -> bool:
    return entry is not None and (entry["size"], entry["changed"]) == stamp_of(file.path)
