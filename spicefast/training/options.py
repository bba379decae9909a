"""How a method declares its options. Light enough for `--help` to import."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, NamedTuple, Self, Union, get_args, get_origin

from spicefast.errors import UsageError
from spicefast.options import OptionSpec

_log = logging.getLogger(__name__)
# Every method accepts these, so that one command line works for all methods.
_COMMON_OPTIONS = {"epochs", "budget"}


def declare_option(default: Any, help: str, low: float = 0, high: float = 0) -> Any:
    """A default of None leaves the choice to the trainer, and `help` then says how it chooses."""
    return field(default=default, metadata={"help": help, "range": (low, high)})


class Option(NamedTuple):
    name: str
    default: Any
    help: str
    spec: OptionSpec


@dataclass(frozen=True)
class Method:
    """A method's options as fields, and the import paths of its code as `module:name`."""

    name: ClassVar[str]
    purpose: ClassVar[str]
    """The method's use case, as shown by `--help`."""
    trainer: ClassVar[str]
    """Takes a `TrainingContext` and these options, and returns a `FitResult`."""
    predictor: ClassVar[str | None]
    """The ArrayModel that loads its file. A network has none, and is saved as ONNX."""
    is_ensemble: ClassVar[bool] = False
    """Whether it trains several models, networks among them if it can."""

    @classmethod
    def is_network(cls) -> bool:
        return cls.predictor is None

    @classmethod
    def may_use_gpu(cls) -> bool:
        return cls.is_network() or cls.is_ensemble

    @classmethod
    def iter_options(cls) -> Iterator[Option]:
        for option_field in fields(cls):
            value_type: Any = option_field.type
            if get_origin(value_type) in (Union, UnionType):
                (value_type,) = set(get_args(value_type)) - {NoneType}
            is_list = get_origin(value_type) is Sequence
            low, high = option_field.metadata["range"]
            spec = OptionSpec(get_args(value_type)[0] if is_list else value_type, low, high, is_list)
            yield Option(option_field.name, option_field.default, option_field.metadata["help"], spec)

    @classmethod
    def from_options(cls, values: Mapping[str, Any]) -> Self:
        """Validate the option values and build the method. A value of None selects the default."""
        specs = {x.name: x.spec for x in cls.iter_options()}
        values = {name: value for name, value in values.items() if value is not None}
        if unused := sorted(values.keys() - specs.keys() - _COMMON_OPTIONS):
            option_names = ", ".join(sorted(specs)) or "none"
            raise UsageError(f"Method {cls.name} has no option {unused[0]}. Its options: {option_names}.")
        for name in sorted(values.keys() - specs.keys()):
            _log.warning("Method %s is not iterative, so %s has no effect.", cls.name, name)
        return cls(**{name: specs[name].validate(name, values[name]) for name in values if name in specs})
