"""Which device a run uses, and what it can do."""

import ctypes
import platform
import sys
import time
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from voxsight.data.workers import usable_cores
from voxsight.parallel import ranks
from voxsight.parallel.config import DeviceSettings, Precision
from voxsight.settings import SettingsError

_DTYPES = {Precision.fp32: torch.float32, Precision.fp16: torch.float16, Precision.bf16: torch.bfloat16}
# What a run without a time limit is planned for, so that its plan does not depend on a measurement.
_NOMINAL_FLOPS = {"cpu": 100e9, "mps": 1e12, "cuda": 20e12}
_NOMINAL_MEMORY_BYTES = {"cpu": 8 * 2**30, "mps": 8 * 2**30, "cuda": 11 * 2**30}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class DeviceProfile:
    kind: str
    memory_bytes: int
    flops: float
    """Floating-point operations a second while training a convolution."""
    is_measured: bool
    count: int = 1
    """How many such devices share each batch."""

    @classmethod
    def nominal(cls, settings: DeviceSettings) -> "DeviceProfile":
        kind = choose_device(settings).type
        return cls._of(settings, _NOMINAL_MEMORY_BYTES[kind], _NOMINAL_FLOPS[kind], is_measured=False)

    @classmethod
    def measure(cls, settings: DeviceSettings) -> "DeviceProfile":
        """All ranks measure at once, and the slowest counts."""
        device = choose_device(settings)
        memory = psutil.virtual_memory().total // ranks.place.local_size
        memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory
        negated = ranks.highest(-memory, -_convolution_flops(device, choose_dtype(settings)))
        return cls._of(settings, int(-negated[0]), -negated[1], is_measured=True)

    @classmethod
    def _of(cls, settings: DeviceSettings, memory_bytes: int, flops: float, *, is_measured: bool) -> "DeviceProfile":
        devices = choose_devices(settings)
        stages, copies = (len(set(devices)), 1) if settings.use_model_parallel else (1, len(devices))
        memory_bytes *= stages * (1 + settings.use_activation_checkpointing)
        return cls(devices[0].type, memory_bytes, flops, is_measured, copies * ranks.world_size())

    def __str__(self) -> str:
        source, kind = "measured" if self.is_measured else "assumed", f"{self.count} x " * (self.count > 1) + self.kind
        return f"{kind}, {self.flops / 1e9:,.0f} GFLOP/s and {self.memory_bytes / 2**30:.0f} GB ({source})"


def gpu_count(settings: DeviceSettings) -> int:
    count = torch.cuda.device_count() if settings.max_num_gpus and torch.cuda.is_available() else 0
    return min(count, settings.max_num_gpus) if settings.max_num_gpus > 0 else count


def choose_devices(settings: DeviceSettings) -> list[torch.device]:
    """This process's own. Ranks on one machine divide its GPUs, or take turns if there are too few."""
    if settings.devices:
        devices = list(map(torch.device, settings.devices))
        if any(one.type == "cuda" and one.index >= torch.cuda.device_count() for one in devices):
            raise SettingsError(f"devices names a GPU that is not there: torch sees {torch.cuda.device_count()}.")
        return devices
    if not (count := gpu_count(settings)):
        return [
            torch.device("mps" if settings.max_num_gpus and _mps_works() and ranks.place.local_rank is None else "cpu")
        ]
    if (local_rank := ranks.place.local_rank) is None:
        numbers = [torch.cuda.current_device()] if ranks.world_size() > 1 else list(range(count))
    else:
        numbers = list(range(local_rank % count, count, ranks.place.local_size))
    is_several = settings.use_model_parallel or (local_rank is None and settings.num_processes != 1)
    return [torch.device("cuda", number) for number in (numbers if is_several else numbers[:1])]


def choose_device(settings: DeviceSettings) -> torch.device:
    return choose_devices(settings)[0]


@cache
def _mps_works() -> bool:
    """Apple's GPU lacks some 3D operations, and which ones depends on macOS and on torch."""
    if not torch.backends.mps.is_available():
        return False
    try:
        values = torch.ones(2, 2, 4, 4, 4, device="mps", requires_grad=True)
        torch.nn.functional.grid_sample(
            values.detach(), values.new_zeros(2, 1, 1, 1, 3), "nearest", align_corners=False
        )
        torch.nn.functional.conv_transpose3d(torch.nn.functional.conv3d(values, values), values).sum().backward()
    except (NotImplementedError, RuntimeError):
        return False
    return True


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
    is_native = choose_device(settings).type == "cpu" and capabilities.get("avx512_bf16")
    return torch.bfloat16 if is_native else torch.float32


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
