"""The stand-in NVML on a lab node, without a driver's packages. It lasts through a reboot."""

from tests.stand_ins.archive import nvml_library

_LIVE = "/run/stand-in-gpu"


def give_gpus(node, count):
    (node.root / "usr/lib/libnvidia-ml.so.1").write_bytes(nvml_library())
    files = {f"{_LIVE}/version": "580.65.06", f"{_LIVE}/count.0": count}
    files["/usr/share/stand-in-gpu/version"] = "580.65.06"
    lines = "".join(f"f+ {path} 0644 - - - {value}\n" for path, value in files.items())
    node.run("cat > /etc/tmpfiles.d/stand-in-gpu.conf", input=lines)
    node.run("systemd-tmpfiles --create stand-in-gpu.conf && ldconfig")


def set_gpus(node, indices, **values):
    """`load`, `mebibytes`, `celsius`, `power`, `reasons` or `pid`."""
    writes = (
        f"echo {value} > {_LIVE}/{name}.{index + 1}" for index in indices for name, value in values.items()
    )
    node.run(" && ".join(writes))
