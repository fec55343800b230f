"""Stand-in PCI buses: slots and their sysfs attributes."""


def devices(count, device, kind="0x030200", vendor="0x10de"):
    return [{"vendor": vendor, "device": device, "class": kind}] * count


def bus(*groups):
    listed = [device for group in groups for device in group]
    return {f"0000:{number:02x}:00.0": device for number, device in enumerate(listed, start=1)}


NVSWITCHES = devices(4, "0x22a3", "0x068000")
RYZEN_GRAPHICS = devices(1, "0x164e", "0x030000", "0x1002")
MACHINES = {
    "8xH100": bus(devices(8, "0x2330"), NVSWITCHES),
    "2xH100": bus(devices(2, "0x2330"), NVSWITCHES),
    "8xB200": bus(devices(8, "0x2901")),
    "8xA100": bus(devices(8, "0x20b2"), devices(6, "0x1af1", "0x068000")),
    "2xRTX4090": bus(devices(2, "0x2684", "0x030000"), RYZEN_GRAPHICS),
    "V100": bus(devices(1, "0x1db5")),
    "GH200": bus(devices(1, "0x2342")),
    "MI300X": bus(devices(8, "0x74a1", "0x120000", "0x1002")),
    "no GPU": bus(RYZEN_GRAPHICS),
    "V100+B200": bus(devices(1, "0x1db5"), devices(1, "0x2901")),
    "K80": bus(devices(2, "0x102d")),
    "H100+MI300X": bus(devices(1, "0x2331"), devices(1, "0x74a1", "0x120000", "0x1002")),
}
