"""What a job needs on a node in order to compile, whether or not `apply` has been there."""

import posixpath
from collections.abc import Iterator

from hostprep.config.schema import HostConfig
from hostprep.jobs.file.schema import Job
from hostprep.jobs.targets.systemd.deployment import Deployment, NodeLayout, gpus_on
from hostprep.provision import torch_cuda
from hostprep.provision.environments import EnvironmentBuild
from hostprep.provision.host import Host
from hostprep.provision.resources import Item, keys, package
from hostprep.provision.topics.driver import toolkit

_COMPILER = ("build-essential", "python3-dev")
_FOR_NVME = "libaio-dev"


def compiler_reads(config: HostConfig, job: Job, layout: NodeLayout) -> list[str]:
    reads = keys("package", *_COMPILER, _FOR_NVME)
    if not _may_need_toolkit(config, job):
        return reads
    versions = [path for python in layout.interpreters for path in torch_cuda.version_files(_prefix(python))]
    return [*reads, *toolkit.job_reads(config), *keys("file", *versions)]


def compilers(host: Host, deployment: Deployment) -> Iterator[Item]:
    job, settings = deployment.job, host.config.packages
    if job.settings.image:
        return
    has_gpus = bool(gpus_on(host, job))
    if settings.tools and (has_gpus or job.uses_deepspeed):
        names = [*_COMPILER, *[_FOR_NVME] * bool(job.deepspeed_file and job.deepspeed_file.uses_nvme)]
        why = "Triton and DeepSpeed compile code as a job runs"
        yield from (package(name, why) for name in names if name not in settings.skip)
    if has_gpus and _may_need_toolkit(host.config, job):
        cuda = _torchs_cuda(host, deployment)
        if job.uses_deepspeed:
            yield from toolkit.for_job(host, cuda, "DeepSpeed compiles its operators with it")
        elif cuda:
            yield from toolkit.for_job(host, cuda, f"the job's torch is built for CUDA {cuda}")


def _may_need_toolkit(config: HostConfig, job: Job) -> bool:
    return job.uses_deepspeed or config.driver.cuda_toolkit is True


def _prefix(python: str) -> str:
    return posixpath.dirname(posixpath.dirname(python))


def _torchs_cuda(host: Host, deployment: Deployment) -> str | None:
    job, catalog = deployment.job, host.config.catalog
    if by_setup := torch_cuda.of_requirements(job.settings.setup, catalog):
        return by_setup
    if job.requirements is None:
        python = deployment.layout_on(host).python_on(host)
        return torch_cuda.of_environment(host.snapshot, _prefix(python)) if python else None
    build = EnvironmentBuild.of(job.requirements, host.snapshot, catalog)
    # A lock also shows the torch that another package has pinned.
    lock = deployment.locks.get(build.folder_on(host.snapshot))
    if lock:
        return torch_cuda.of_requirements(lock.splitlines(), catalog)
    pinned = torch_cuda.of_requirements(job.requirements + build.torch, catalog)
    return pinned or (torch_cuda.of_newest(catalog) if build.takes_torch_from_pypi else None)
