"""Refuses a `copy_to` on the output folder's own file system, before anything is stopped or installed.

The node judges the rest: other names of the same disk, and a script that saves elsewhere.
"""

from collections.abc import Iterator

from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.node.probe.records import jobs
from hostprep.node.probe.storage import mounts, real_path_in
from hostprep.node.supervisor.copying.place_checks import (
    SAVES_ELSEWHERE,
    chooses_its_folder,
    folder_named_in,
    folders_in_source,
)
from hostprep.node.system.mounts import holding
from hostprep.provision.host import Host
from hostprep.provision.resources import Note
from hostprep.provision.topics.volumes import missing_point
from hostprep.runtime.checkpoints.copy_place import NO_BACKUP, other_place_remedy


def copy_on_same_disk(host: Host, deployment: Deployment) -> Iterator[Note]:
    settings, layout = deployment.job.settings, deployment.layout_on(host)
    copy, output = layout.copy_folder, layout.output_dir
    if copy is None or settings.resume_option or folder_named_in(settings.args):
        return
    code, words = deployment.job.folder, [settings.script or "", *(settings.command or ()), *settings.args]
    if folders_in_source(code, words) or chooses_its_folder(code, words, output):
        return
    status = host.snapshot[jobs].get(deployment.name)
    saved_in = status["folders"] if status and status["output_dir"] == output else []
    if (saved_in and real_path_in(host.snapshot, output) not in saved_in) or any(
        missing_point(host, path, even_by_hand=True) for path in (copy, output)
    ):
        return
    there, here = (holding(host.snapshot[mounts], real_path_in(host.snapshot, at)) for at in (copy, output))
    if there and here and there["device"] == here["device"]:
        has_copies = status and (status["copied_step"] or status["copy_problem"])
        remedy = other_place_remedy(f"{copy}/{deployment.name}" if has_copies else None)
        reason = f"{NO_BACKUP}: {copy} and {output} are on the same file system"
        yield Note("error", deployment.subject, reason, remedy + ("" if saved_in else SAVES_ELSEWHERE))
