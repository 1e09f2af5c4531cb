"""The MONAI peer's script, on any device and with batches of two.

Left alone, it takes batches of one, and starts two loader processes for every epoch, which compete with a small CPU.
"""

import argparse
import runpy
import sys
from collections.abc import Callable
from functools import partial

from monai import data, inferers, losses
from monai.networks import nets
from torch import nn

GPU_LOADER_PROCESSES = 8


def build_on(device: str, build: Callable[..., nn.Module], *arguments: object, **keywords: object) -> nn.Module:
    module = build(*arguments, **keywords).to(device)
    module.register_forward_pre_hook(lambda _, inputs: tuple(tensor.to(device) for tensor in inputs))
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    options, sys.argv = parser.parse_known_args()
    nets.UNet = partial(build_on, options.device, nets.UNet)
    losses.DiceCELoss = partial(build_on, options.device, losses.DiceCELoss)
    inferers.sliding_window_inference = partial(inferers.sliding_window_inference, sw_device=options.device)
    workers = 0 if options.device == "cpu" else GPU_LOADER_PROCESSES
    loader = partial(data.DataLoader, num_workers=workers, persistent_workers=workers > 0, batch_size=2)
    data.DataLoader = lambda dataset, _, **keywords: loader(dataset, **keywords)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
