"""This process's threads and memory."""

import ctypes
import platform
import sys

import psutil
import torch

from voxsight.data.workers import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_process() -> None:
    """Process-wide settings that training speed depends on."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    torch.backends.cudnn.benchmark = True  # Patches and windows have one size, so the search is made once.
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each step's activations go back to the kernel, and the next step pays to fault them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def peak_memory_mb() -> dict[str, float]:
    if sys.platform == "win32":
        peak_bytes = psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return {"peak_cpu_memory_mb": round(peak_bytes / 2**20), "peak_gpu_memory_mb": round(gpu_bytes / 2**20)}
