"""Which device a run uses, and what it can do."""

import ctypes
import platform
import sys
import time
from dataclasses import dataclass

import psutil
import torch

from voxsight.data.workers import usable_cores
from voxsight.parallel.config import DeviceSettings, Precision
from voxsight.settings import SettingsError

_DTYPES = {Precision.fp32: torch.float32, Precision.fp16: torch.float16, Precision.bf16: torch.bfloat16}
# What a run without a time limit is planned for, so that its plan does not depend on a measurement.
_NOMINAL_FLOPS = {"cpu": 100e9, "cuda": 20e12}
_NOMINAL_MEMORY_BYTES = {"cpu": 8 * 2**30, "cuda": 11 * 2**30}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class DeviceProfile:
    kind: str
    memory_bytes: int
    flops: float
    """Floating-point operations a second while training a convolution."""
    is_measured: bool

    @classmethod
    def nominal(cls, settings: DeviceSettings) -> "DeviceProfile":
        kind = choose_device(settings).type
        return cls(kind, _NOMINAL_MEMORY_BYTES[kind], _NOMINAL_FLOPS[kind], is_measured=False)

    @classmethod
    def measure(cls, settings: DeviceSettings) -> "DeviceProfile":
        device = choose_device(settings)
        memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().total
        return cls(device.type, memory, _convolution_flops(device, choose_dtype(settings)), is_measured=True)

    def __str__(self) -> str:
        source = "measured" if self.is_measured else "assumed"
        return f"{self.kind}, {self.flops / 1e9:,.0f} GFLOP/s and {self.memory_bytes / 2**30:.0f} GB ({source})"


def choose_device(settings: DeviceSettings) -> torch.device:
    return torch.device("cuda" if settings.max_num_gpus and torch.cuda.is_available() else "cpu")


def choose_dtype(settings: DeviceSettings) -> torch.dtype:
    if settings.precision is not Precision.auto:
        if settings.use_mixed_precision == (settings.precision is Precision.fp32):
            raise SettingsError(
                f"precision={settings.precision.value} contradicts "
                f"use_mixed_precision={settings.use_mixed_precision}. Set only one of them."
            )
        return _DTYPES[settings.precision]
    is_wanted = settings.use_mixed_precision
    if not (settings.gains_from_16_bits(choose_device(settings).type) if is_wanted is None else is_wanted):
        return torch.float32
    if choose_device(settings).type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16 if torch.cuda.get_device_capability() >= (7, 0) else torch.float32
    # Emulated bfloat16 is some 70 times slower than float32. An older torch cannot tell, and gets float32.
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.bfloat16 if capabilities.get("avx512_bf16") else torch.float32


def prepare_process() -> None:
    """Process-wide settings that training speed depends on."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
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


def _convolution_flops(device: torch.device, dtype: torch.dtype) -> float:
    channels, side = (64, 64) if device.type == "cuda" else (32, 20)
    layout = torch.channels_last_3d
    inputs = torch.ones(2, channels, side, side, side, device=device, dtype=dtype).to(memory_format=layout)
    weights = torch.ones(channels, channels, 3, 3, 3, device=device, dtype=dtype).to(memory_format=layout)
    inputs.requires_grad_()
    weights.requires_grad_()
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds[1:]) < 0.25:
        start = time.perf_counter()
        outputs = torch.nn.functional.conv3d(inputs, weights, padding=1)
        # Reading a value waits for a GPU to finish.
        torch.autograd.grad(outputs, (inputs, weights), outputs)[1].sum().item()
        seconds.append(time.perf_counter() - start)
    return 3 * 2 * 27 * channels * inputs.numel() / min(seconds)
