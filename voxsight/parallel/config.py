from typing import Annotated

from pydantic import Field

from voxsight.settings import Choice, Settings


class Precision(Choice):
    auto = "auto"
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


class DeviceSettings(Settings):
    """Devices"""

    max_num_gpus: Annotated[int, Field(ge=-1)] = -1
    """0 keeps the run on the CPU. Any other value uses one GPU, if there is one."""
    precision: Precision = Precision.auto
    """The network's number type. auto takes a 16-bit type only where the device computes it natively."""
    use_mixed_precision: bool | None = None
    """False is the same as precision=fp32. True asks for a 16-bit type wherever one is native."""

    def gains_from_16_bits(self, device_kind: str) -> bool:
        """Whether `auto` should take a native 16-bit type for this kind of model."""
        return True
