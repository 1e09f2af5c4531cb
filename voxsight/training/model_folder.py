"""The model folder: weights, and all else that prediction needs. It names no path and no subject."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

from voxsight.errors import FileError
from voxsight.files import atomic_path, check_format_version, file_digest, read_json, write_json
from voxsight.training.config import ModelConfigBase
from voxsight.training.plan import Plan

FORMAT_VERSION = 1
WEIGHTS_FILE, DESCRIPTION_FILE = "model.safetensors", "model.json"

KindPlan = TypeVar("KindPlan", bound=Plan)


def copy_weights(network: nn.Module) -> dict[str, torch.Tensor]:
    """A snapshot on the CPU, in the plain layout that safetensors needs."""
    weights = network.state_dict().items()
    return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in weights}


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def write(cls, folder: Path, config: ModelConfigBase, network: nn.Module, **facts: Any) -> None:
        with atomic_path(folder / WEIGHTS_FILE, durable=True) as partial:
            partial.write_bytes(safetensors.torch.save(copy_weights(network)))
        description = {
            "format_version": FORMAT_VERSION,
            "voxsight_version": version("voxsight"),
            "kind": config.plan.kind,
            "model_name": type(config).__name__,
            "custom_network": config.has_custom_network,
            "weights_sha256": file_digest(folder / WEIGHTS_FILE),
            "plan": config.plan.as_json(),
        }
        write_json(folder / DESCRIPTION_FILE, description | facts)

    @classmethod
    def open(cls, folder: Path) -> "SavedModel":
        folder = folder.expanduser()
        if not (folder / DESCRIPTION_FILE).is_file():
            raise FileError(folder, f"It has no {DESCRIPTION_FILE}.", "Give the final_model folder of a run.")
        description = read_json(folder / DESCRIPTION_FILE)
        check_format_version(folder / DESCRIPTION_FILE, description, FORMAT_VERSION)
        return cls(folder, description)

    def plan(self, plan_type: type[KindPlan]) -> KindPlan:
        if self.description["kind"] != plan_type.kind:
            cause = f"It holds a {self.description['kind']} model."
            raise FileError(self.folder, cause, f"Give the folder of a {plan_type.kind} model.")
        return plan_type.from_json(self.description["plan"])

    def weights(self) -> dict[str, torch.Tensor]:
        path = self.folder / WEIGHTS_FILE
        if file_digest(path) != self.description["weights_sha256"]:
            raise FileError(path, f"It is not the file that {DESCRIPTION_FILE} describes.", "Copy the folder again.")
        return safetensors.torch.load_file(path)

    def load_into(self, network: nn.Module) -> nn.Module:
        network.load_state_dict(self.weights())
        return network

    def transfer_to(self, network: nn.Module) -> list[str]:
        """Copy every weight that fits, for fine-tuning. Returns the names of those that start afresh."""
        own: Mapping[str, torch.Tensor] = network.state_dict()
        weights = self.weights().items()
        fitting = {name: tensor for name, tensor in weights if name in own and own[name].shape == tensor.shape}
        if 2 * len(fitting) < len(own):
            cause = f"Only {len(fitting)} of this network's {len(own)} weight tensors are found there."
            raise FileError(self.folder, cause, "Use the same network, or leave its settings unset.")
        return list(network.load_state_dict(fitting, strict=False).missing_keys)
