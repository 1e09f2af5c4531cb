"""Config fields as command-line flags."""

import argparse
import inspect
from collections.abc import Sequence
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from voxsight.errors import UserError, did_you_mean
from voxsight.settings import Settings, SettingsError, field_types, parse_boolean


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            allow_abbrev=False, add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def parse_all(self, arguments: Sequence[str]) -> dict[str, Any]:
        arguments = list(arguments)
        for place, (flag, following) in enumerate(pairwise(arguments)):
            # A bare switch must not swallow the file name after it.
            action = self._option_string_actions.get(flag)
            if action and action.nargs == "?" and not _is_boolean(following):
                arguments[place] += "=true"
        parsed, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            name = unknown[0].partition("=")[0]
            raise UserError(f"{name} is not a flag here.{did_you_mean(name, self._option_string_actions)} See --help.")
        return vars(parsed)


def add_model_flags(parser: argparse.ArgumentParser, model_help: str | None) -> None:
    if model_help:
        parser.add_argument("--model", metavar="NAME", help=model_help)
    parser.add_argument("--model_configs_namespace", metavar="PACKAGE", help="A package to search for your classes.")
    parser.add_argument("--extra_code_directory", metavar="DIR", help="The folder that holds that package.")


def add_field_flags(
    parser: argparse.ArgumentParser, config_class: type[Settings], only: set[str] | None = None
) -> None:
    """One flag per field, grouped by the class that declares it. Values stay text; the config parses them."""
    waiting = {name: field for name, field in config_class.model_fields.items() if only is None or name in only}
    for owner in reversed(config_class.__mro__):
        names = [name for name in inspect.get_annotations(owner) if name in waiting]
        group = parser.add_argument_group((owner.__doc__ or owner.__name__).splitlines()[0].rstrip("."))
        for name in names:
            field = waiting.pop(name)
            options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            if bool in field_types(field.annotation):
                group.add_argument(f"--no-{name}", action="store_false", help=argparse.SUPPRESS, **options)
                options |= {"nargs": "?", "const": True}
            group.add_argument(
                f"--{name}", metavar=_placeholder(field), help=_help(field).replace("%", "%%"), **options
            )


def _is_boolean(text: str) -> bool:
    try:
        parse_boolean("", text)
    except SettingsError:
        return False
    return True


def _placeholder(field: FieldInfo) -> str:
    types = field_types(field.annotation)
    for kind in types:
        if inspect.isclass(kind) and issubclass(kind, Enum):
            return "|".join(member.name for member in kind)
    placeholders = {bool: "BOOL", Path: "PATH", list: "A,B", tuple: "A,B", dict: "JSON", int: "N", float: "X"}
    return next((text for kind, text in placeholders.items() if kind in types), "TEXT")


def _help(field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    if default is None or isinstance(default, list | dict):
        return field.description or ""
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else getattr(default, "name", default)
    return f"{field.description or ''} Default: {shown}."
