"""Image encoders from Hugging Face. Nothing is downloaded unless `pretrained_encoder` names a model there."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from voxsight.errors import UserError, import_extra
from voxsight.imaging.geometry import Shape

_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth")


class PretrainedEncoder(nn.Module):
    """A 2D vision model. A volume goes through it slice by slice."""

    def __init__(self, architecture: dict[str, Any], in_channels: int, size: Shape) -> None:
        super().__init__()
        transformers = _transformers()
        self.backbone = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**architecture))
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if takes_any_size else {}
        colours = architecture.get("num_channels", 3)
        self.to_colours = nn.Conv2d(in_channels, colours, 1, bias=False)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            start = (
                torch.eye(colours) if in_channels == colours else torch.full((colours, in_channels), 1 / in_channels)
            )
            self.to_colours.weight.copy_(start[..., None, None])
            self.out_features = self.eval()(torch.zeros(1, in_channels, 1, *size[1:])).shape[1]
        self.products = counter.get_total_flops() * size[0] / 2
        self.train()

    def forward(self, images_BCZYX: torch.Tensor) -> torch.Tensor:
        slices = self.to_colours(images_BCZYX.transpose(1, 2).flatten(0, 1))
        hidden = self.backbone(pixel_values=slices, **self._options).last_hidden_state
        pooled = hidden.mean((2, 3)) if hidden.ndim == 4 else hidden.mean(1)
        return pooled.unflatten(0, (images_BCZYX.shape[0], -1)).mean(1)

    def load_pretrained(self, name: str) -> None:
        with _explaining(name):
            source = _transformers().AutoModel.from_pretrained(
                _locate(name), use_safetensors=True, trust_remote_code=False
            )
        self.backbone.load_state_dict(source.state_dict())


def read_architecture(name: str) -> dict[str, Any]:
    with _explaining(name):
        architecture = _transformers().AutoConfig.from_pretrained(_locate(name), trust_remote_code=False).to_dict()
    if "num_channels" not in architecture:
        raise UserError(
            f"{name} is a {architecture['model_type']} model. Choose a vision model that transformers builds."
        )
    unwanted = ("_name_or_path", "id2label", "label2id", "dtype", "torch_dtype")
    return {key: value for key, value in architecture.items() if key not in unwanted}


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if path.exists():
        return str(path if path.is_dir() else path.parent)
    # A mistyped path must not turn into a request to the hub.
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists() and path.suffix not in _FILE_SUFFIXES:
        return name
    raise UserError(f"pretrained_encoder={name} is neither an existing path nor a name such as microsoft/resnet-50.")


def _transformers() -> ModuleType:
    return import_extra("transformers", "pretrained")


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"{name} cannot be loaded; it needs a config.json and safetensors weights. {error}") from error
