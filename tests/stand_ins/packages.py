"""Stand-ins for Ubuntu's, NVIDIA's, AMD's and Docker's packages: the real names and dependencies, with a few
lines of shell in place of a driver."""

from dataclasses import dataclass, field

ABI, NEW_ABI = "6.8.0-90", "6.8.0-100"
VERSIONS = {570: "570.195.03", 580: "580.95.05", 595: "595.58.03"}
NVML = "the stand-in NVML library"  # as a file's content
FAIL = "{ echo the module does not fit >&2; exit 1; }"
AT_BOOT = "[Install]\nWantedBy=multi-user.target\n"

# At boot it "loads" whichever version is installed then.
LOAD = """#!/bin/sh -e
mkdir -p /run/stand-in-gpu /var/lib/stand-in-gpu
cp -r /usr/share/stand-in-gpu/version /var/lib/stand-in-gpu/. /run/stand-in-gpu/
mount -t tmpfs stand-in /proc/driver
mkdir /proc/driver/nvidia
echo "NVRM version: NVIDIA UNIX Open Kernel Module $(cat /run/stand-in-gpu/version) Release" \\
    > /proc/driver/nvidia/version
touch /dev/nvidia0 /dev/nvidia-uvm
"""
SMI = """#!/bin/sh -e
case $1 in --persistence-mode=*) setting=persistence;; --power-limit=*) setting=watts;; *) exit 2;; esac
for gpu in 1 2; do echo "${1#*=}" > /run/stand-in-gpu/$setting.$gpu; done
"""
# /run/containers.json stands for what `docker inspect` says of the running containers.
DOCKER = """#!/bin/sh
case $2 in ps) [ ! -e /run/containers.json ] || echo some-id;; inspect) cat /run/containers.json;; esac
"""


@dataclass
class Package:
    name: str
    version: str
    depends: str = ""
    provides: str = ""
    conflicts: str = ""
    files: dict = field(default_factory=dict)
    postinst: str = ""


def unit(name, command, settings=""):
    text = f"[Service]\n{settings}\nExecStart={command}\n{AT_BOOT}"
    return {f"/usr/lib/systemd/system/{name}.service": text}


def one_of_its_kind(name, version, kind, depends="", **more):
    return Package(name, version, depends, provides=kind, conflicts=kind, **more)


def has_module(kernel, module="nvidia"):
    return f"mkdir -p /lib/modules/{kernel}; echo updates/{module}.ko: > /lib/modules/{kernel}/modules.dep"


def builds(module):
    return f"for k in $(ls /boot | sed -n s/^vmlinuz-//p); do {has_module('$k', module)}; done"


def kernels(abi, series=("generic",)):
    version = f"{abi}.1"
    for name in series:
        kernel = f"{abi}-{name.replace('virtual', 'generic').partition('-hwe')[0]}"
        yield Package(f"linux-image-{kernel}", version, files={f"/boot/vmlinuz-{kernel}": ""})
        yield Package(f"linux-headers-{kernel}", version)
        yield Package(f"linux-image-{name}", version, f"linux-image-{kernel}")
        yield Package(f"linux-headers-{name}", version, f"linux-headers-{kernel}")
        yield Package(
            f"linux-{name}", version, f"linux-image-{name} (= {version}), linux-headers-{name} (= {version})"
        )


def _base(suffix, version):
    """The libraries and the kernel side's common files."""
    upstream = version.partition("-")[0]
    library = {"/usr/lib/libnvidia-ml.so.1": NVML, "/usr/share/stand-in-gpu/version": upstream}
    yield one_of_its_kind(
        f"libnvidia-compute{suffix}", version, "libnvidia-ml", files=library, postinst="ldconfig"
    )
    early = "Type=oneshot\nRemainAfterExit=yes\n[Unit]\nDefaultDependencies=no\n"
    early += "After=local-fs.target\nBefore=basic.target\n[Service]"
    files = {"/usr/bin/stand-in-load": LOAD, **unit("stand-in-load", "/usr/bin/stand-in-load", early)}
    enable = "systemctl enable --no-reload stand-in-load"
    yield one_of_its_kind(
        f"nvidia-kernel-common{suffix}", version, "nvidia-kernel-side", files=files, postinst=enable
    )


def _fabric(suffix, version, depends=""):
    check = f"ExecStartPre=/bin/grep -q {version.partition('-')[0]} /run/stand-in-gpu/version"
    files = unit("nvidia-fabricmanager", "/bin/sleep infinity", check)
    yield one_of_its_kind(f"nvidia-fabricmanager{suffix}", version, "fabric-manager", depends, files=files)
    yield one_of_its_kind(f"libnvidia-nscq{suffix}", version, "nscq")


def _dkms(name, version, common):
    return one_of_its_kind(name, version, "nvidia-dkms-kernel", common, postinst=builds("nvidia"))


def ubuntu_driver(branch, upstream, abi, flavours=("generic",)):
    version = f"{upstream}-0ubuntu0.1"
    for server in ("", "-server"):
        suffix = f"-{branch}{server}"
        library, common = (
            f"libnvidia-compute{suffix} (= {version})",
            f"nvidia-kernel-common{suffix} (= {version})",
        )
        yield from _base(suffix, version)
        yield one_of_its_kind(
            f"nvidia-utils{suffix}", version, "nvidia-smi", library, files={"/usr/bin/nvidia-smi": SMI}
        )
        for kind in (suffix, f"{suffix}-open"):
            yield Package(f"nvidia-headless-no-dkms{kind}", version, f"{library}, {common}")
            yield Package(
                f"nvidia-driver{kind}",
                version,
                f"{library}, nvidia-utils{suffix}, nvidia-dkms{kind} (= {version})",
            )
            yield _dkms(f"nvidia-dkms{kind}", version, common)
            for flavour in flavours:
                kernel = f"{abi}-{flavour.partition('-hwe')[0]}"
                modules = f"linux-modules-nvidia{kind}-{kernel}"
                yield Package(
                    modules,
                    f"{abi}.1",
                    f"linux-image-{kernel}, {common}",
                    postinst=f"[ ! -e /run/break-{branch} ] || {FAIL}; {has_module(kernel)}",
                )
                yield Package(
                    f"linux-modules-nvidia{kind}-{flavour}",
                    f"{abi}.1",
                    modules,
                    f"nvidia-dkms{kind} (= {version})",
                )
    yield from _fabric(f"-{branch}", version, f"nvidia-kernel-common-{branch}-server (= {version})")


def ubuntu(versions=VERSIONS, abi=ABI):
    yield from kernels(abi, ("generic", "virtual", "nvidia-64k", "kvm"))
    yield from kernels("6.17.0-9", ("generic-hwe-24.04",))
    for branch, upstream in versions.items():
        yield from ubuntu_driver(branch, upstream, abi, ("generic", "nvidia-64k"))
        yield from (
            p
            for p in ubuntu_driver(branch, upstream, "6.17.0-9", ("generic-hwe-24.04",))
            if "linux-" in p.name
        )
    for name in ("nvidia-headless-no-dkms-{}-server", "nvidia-headless-no-dkms-{}-server-open"):
        yield Package(name.format(535), "535.288.01-0ubuntu2", name.format(max(versions)))
    files = {"/usr/bin/docker": DOCKER, **unit("docker", "/bin/sleep infinity")}
    yield Package(
        "docker.io", "28.2.2-0ubuntu1", conflicts="containerd.io", files=files, postinst="groupadd -f docker"
    )
    yield from (Package(name, "1.0-1") for name in ("infiniband-diags", "rocm"))


def cuda():
    """Up to 580 the branch is in a driver's name. From 590 only the pinning package holds it."""
    for branch, suffix, upstream in (
        (580, "-580", "580.126.09"),
        (595, "", "595.71.05"),
        (610, "", "610.43.02"),
    ):
        version = f"{upstream}-1ubuntu1"
        library, common = (
            f"libnvidia-compute{suffix} (= {version})",
            f"nvidia-kernel-common{suffix} (= {version})",
        )
        yield from _base(suffix, version)
        yield from _fabric("", version)
        for meta, dkms in (
            (f"nvidia-open{suffix}", f"nvidia-dkms{suffix}-open"),
            (f"cuda-drivers{suffix}", f"nvidia-dkms{suffix}"),
        ):
            depends = f"{library}, {dkms} (= {version})"
            yield one_of_its_kind(meta, version, "nvidia-smi", depends, files={"/usr/bin/nvidia-smi": SMI})
            yield _dkms(dkms, version, common)
        pin = f"Package: *nvidia* cuda-drivers*\nPin: version {branch}.*\nPin-Priority: 1000\n"
        files = {"/etc/apt/preferences.d/nvidia-driver-pin": pin}
        yield one_of_its_kind(
            f"nvidia-driver-pinning-{branch}", f"{branch}-1", "nvidia-driver-pinning", files=files
        )
    yield Package("nvlsm", "2025.06.5-1")
    for name in ("12-8", "13-0"):
        yield Package(
            f"cuda-toolkit-{name}", f"{name.replace('-', '.')}.1-1", files={"/usr/local/cuda/bin/nvcc": "#!"}
        )
        yield Package(f"nvidia-gds-{name}", f"{name.replace('-', '.')}.1-1")
    yield from (Package(f"datacenter-gpu-manager-4-cuda{major}", "4.4.1-1") for major in (12, 13))
    exporter = unit("nvidia-dcgm-exporter", "/bin/sleep infinity")
    yield Package("datacenter-gpu-manager-exporter", "4.6.0-1", files=exporter)


def container_toolkit():
    files = unit("nvidia-cdi-refresh", "/bin/true") | {
        "/usr/lib/systemd/system/nvidia-cdi-refresh.path": f"[Path]\nPathChanged=/boot\n{AT_BOOT}"
    }
    yield Package("nvidia-container-toolkit", "1.20.0-1", "nvidia-container-toolkit-base (= 1.20.0-1)")
    yield Package("nvidia-container-toolkit-base", "1.20.0-1", files=files)


def rocm(version):
    yield Package("rocm", f"{version}.0.70000-1", f"rocm-core (= {version}.0.70000-1)")
    yield Package("rocm-core", f"{version}.0.70000-1")


def amdgpu(version):
    return Package("amdgpu-dkms", version, postinst=builds("amdgpu"))


def repositories(codename="noble", digits="2404", **archive):
    """(path, suite, Release's fields) -> packages by component. The paths are those of the real servers."""
    restricted = {"main": [], "restricted": [], "universe": [], "multiverse": []}
    for package in ubuntu(**archive):
        is_driver = "nvidia" in package.name.replace("nvidia-64k", "")
        restricted[
            "multiverse" if "fabric" in package.name else "restricted" if is_driver else "main"
        ].append(package)
    amd = "Origin: repo.radeon.com"
    return {
        ("ubuntu", codename, "Origin: Ubuntu"): restricted,
        **{
            (f"cuda/ubuntu{digits}/{platform}", "/", "Label: NVIDIA CUDA"): {"": list(cuda())}
            for platform in ("x86_64", "sbsa")
        },
        **{
            (f"container-toolkit/stable/deb/{arch}", "/", "Origin: NVIDIA"): {"": list(container_toolkit())}
            for arch in ("amd64", "arm64")
        },
        **{
            (f"amd/rocm/apt/{version}", codename, amd): {"main": list(rocm(version))}
            for version in ("7.1", "7.2")
        },
        **{(f"amd/graphics/{version}/ubuntu", codename, amd): {"main": []} for version in ("7.1", "7.2")},
        ("amd/amdgpu/30.20/ubuntu", codename, amd): {"main": [amdgpu("1:6.16.6.30200000-1")]},
        ("amd/amdgpu/30.30/ubuntu", codename, amd): {"main": [amdgpu("1:6.16.13.30300000-1")]},
    }
