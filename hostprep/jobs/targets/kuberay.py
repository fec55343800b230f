"""The image, the RayJob and the volume claim of an export for KubeRay."""

import hashlib
import posixpath
import re
import shlex
from dataclasses import dataclass
from typing import Any

from hostprep.assets import RAY_ENTRY_POINT, render
from hostprep.jobs.file.schema import Job
from hostprep.jobs.launch.spec import copy_target
from hostprep.jobs.targets.ray.options import ExportLayout, Workers
from hostprep.protocol.job_spec import is_folder

RAY_VERSION = "2.61.0"

_FOLDER = "/opt/hostprep-job"
_INSTALL = f"-m pip install --no-cache-dir --requirement {_FOLDER}/requirements.txt"
_GIB = 2**30
# KubeRay derives longer names from it, which must stay within 63.
_LONGEST_NAME = 47
_RAY_GROUP = 100
_HEAD = {"cpu": "2", "memory": "8Gi"}
# For each GPU or CPU rank, where the job's `requires` is silent.
_CPUS, _MEMORY, _SHARED_MEMORY = 4, 32 * _GIB, 4 * _GIB
_VOLUME = 200 * _GIB


def kubernetes_name(name: str) -> str:
    """Two jobs must not come to share a name, and with it a volume."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if plain == name and name[0].isalpha() and len(name) <= _LONGEST_NAME:
        return name
    stem = ("" if plain[0].isalpha() else "job-") + plain
    return f"{stem[: _LONGEST_NAME - 7].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def dockerfile(job: Job, workers: Workers, layout: ExportLayout) -> str:
    settings = job.settings
    copy_to = copy_target(settings, layout.workdir)
    packages = ["wget"] if settings.image else []  # for KubeRay's health probes
    if copy_to and not is_folder(copy_to):
        packages.append("rclone")
    python = settings.python if settings.image and settings.python else "python3"
    return render(
        "export/Dockerfile.j2",
        base=settings.image or f"rayproject/ray:{RAY_VERSION}-py312{'-gpu' if workers.on_gpus else ''}",
        packages=packages,
        is_rays_image=not settings.image,
        programs=posixpath.dirname(python),
        folder=_FOLDER,
        install=f"{shlex.quote(python)} {_INSTALL}",
    )


@dataclass(frozen=True)
class Manifests:
    job: Job
    workers: Workers
    layout: ExportLayout
    image: str
    variables: dict[str, str]

    @property
    def name(self) -> str:
        return kubernetes_name(self.job.settings.name)

    def ray_job(self) -> dict[str, Any]:
        nodes = self.job.settings.nodes
        return {
            "apiVersion": "ray.io/v1",
            "kind": "RayJob",
            "metadata": {"name": self.name},
            "spec": {
                "entrypoint": f"python3 {_FOLDER}/{RAY_ENTRY_POINT.name}",
                "backoffLimit": 2,  # for a lost head; the next cluster resumes from the volume
                "shutdownAfterJobFinishes": True,
                "rayClusterSpec": {
                    "rayVersion": RAY_VERSION,
                    # KubeRay makes the token, which this Ray needs to start.
                    "authOptions": {"mode": "token"},
                    "headGroupSpec": {
                        # The dashboard runs any code that it is sent.
                        "serviceType": "ClusterIP",
                        "enableIngress": False,
                        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
                        "template": self._pod("ray-head", {"requests": _HEAD, "limits": _HEAD}, 2 * _GIB, []),
                    },
                    "workerGroupSpecs": [
                        {
                            "groupName": "train",
                            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes),
                            "rayStartParams": {},
                            "template": self._worker(),
                        }
                    ],
                },
            },
        }

    def volume(self) -> dict[str, Any]:
        storage = _quantity(self.job.settings.requires.disk or _VOLUME)
        return {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": self.name},
            "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": storage}}},
        }

    def _worker(self) -> dict[str, Any]:
        settings, shares = self.job.settings, (self.workers.processes or 1) * self.workers.gpus_each
        wanted, usual_memory = settings.requires, _MEMORY * shares
        shared_memory = wanted.shared_memory or _SHARED_MEMORY * shares
        requests = {
            "cpu": str(max(wanted.cpus or _CPUS * shares, shares + 1)),  # one is for Ray Data
            "memory": _quantity(wanted.memory or usual_memory),
        } | ({"nvidia.com/gpu": str(shares)} if self.workers.on_gpus else {})
        # `requires` gives the least, and what is in /dev/shm counts against the limit.
        limits = requests | {"memory": _quantity(max(wanted.memory or 0, usual_memory) + shared_memory)}
        folders = [path for path in settings.volumes if path != self.layout.volume]
        return self._pod("ray-worker", {"requests": requests, "limits": limits}, shared_memory, folders)

    def _pod(
        self, container: str, resources: dict[str, dict[str, str]], shared_memory: int, folders: list[str]
    ) -> dict[str, Any]:
        settings = self.job.settings
        volumes: dict[str, tuple[str, dict[str, Any]]] = {
            "storage": (self.layout.volume, {"persistentVolumeClaim": {"claimName": self.name}}),
            "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": _quantity(shared_memory)}}),
        }
        for number, path in enumerate(folders):
            volumes[f"host-{number}"] = path, {"hostPath": {"path": path, "type": "Directory"}}
        env: list[dict[str, Any]] = [{"name": name, "value": text} for name, text in self.variables.items()]
        for name in settings.all_secrets:
            env.append({"name": name, "valueFrom": {"secretKeyRef": {"name": self.name, "key": name}}})
        described = {
            "name": container,
            "image": self.image,
            "env": env,
            "resources": resources,
            "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        }
        return {
            "spec": {
                "containers": [described],
                "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
                "securityContext": {"fsGroup": _RAY_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
            }
        }


def _quantity(size: int) -> str:
    return f"{size // _GIB}Gi" if size % _GIB == 0 else str(size)
