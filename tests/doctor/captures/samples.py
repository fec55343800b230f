"""Short outputs in the tools' formats, written for these tests."""

SMI_TEXT = """
==============NVSMI LOG==============

Attached GPUs                     : 1
GPU 00000000:3B:00.0
    Product Name                  : NVIDIA H100 80GB HBM3
    PCI
        GPU Link Info
            Link Width
                Max               : 16x
                Current           : 16x
    Clocks Event Reasons
        HW Slowdown               : Not Active
    ECC Errors
        Volatile
            DRAM Correctable      : 0
            DRAM Uncorrectable    : 3
    Temperature
        GPU Current Temp          : 50 C
        GPU T.Limit Temp          : 37 C
        GPU Slowdown T.Limit Temp : -2 C
    Processes                     : None
"""
SMI_XML = """<?xml version="1.0" ?>
<nvidia_smi_log><attached_gpus>1</attached_gpus><gpu id="00000000:3B:00.0">
<product_name>NVIDIA L4</product_name>
<remapped_rows><remapped_row_unc>1</remapped_row_unc><remapped_row_pending>Yes</remapped_row_pending></remapped_rows>
<temperature><gpu_temp>40 C</gpu_temp><gpu_temp_slow_threshold>90 C</gpu_temp_slow_threshold></temperature>
</gpu></nvidia_smi_log>
"""
NVLINKS = """GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)
\t Link 0: 26.562 GB/s
\t Link 1: 26.562 GB/s
GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-1)
\t Link 0: <inactive>
\t Link 1: 26.562 GB/s
"""
IBSTAT = """CA 'mlx5_0'
\tCA type: MT4129
\tPort 1:
\t\tState: Initializing
\t\tPhysical state: LinkUp
\t\tRate: 400
\t\tLink layer: InfiniBand
"""
ROCM = '{"card0": {"Temperature (Sensor junction) (C)": "112.0", "PCIe Replay Count": "0"}}'
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus."
LOG = f"[    1.000000] all is well\n[    2.000000] {XID}\n"

# Each with the one check that it fails.
SAMPLES = {
    "gpu.ecc": SMI_TEXT,
    "gpu.memory": SMI_XML,
    "gpu.nvlink": NVLINKS,
    "gpu.responds": "Failed to initialize NVML: Driver/library version mismatch\n",
    "rdma.state": IBSTAT,
    "amd.temperature": ROCM,
    "kernel.xid": LOG,
}
