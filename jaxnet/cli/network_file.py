"""The options of the commands that read a whole network: a saved model, or weights and a gain."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxnet.cli import file_options
from jaxnet.core.errors import InputError

File = Annotated[
    Path | None,
    typer.Argument(help="Your own network: a model from jn.save, or a file of weights."),
]
Gain = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For weights: the gain, such as tanh, relu or sigmoid."),
]
Bias = Annotated[
    str | None,
    typer.Option(metavar="B", help="For weights: a number, a variable in FILE, or another file."),
]
Form = Annotated[
    Literal["rate", "voltage"] | None,
    typer.Option(help="For weights: rate or voltage form.  [default: rate]"),
]
Tau = Annotated[
    float | None, typer.Option(metavar="TIME", help="For weights: the time constant.  [default: 1]")
]
Starts = Annotated[
    str | None,
    typer.Option(metavar="S", help="States, one to a row: a variable in FILE, or another file."),
]


@dataclasses.dataclass(frozen=True)
class NetworkFile:
    file: Path | None
    gain: str | None
    bias: str | None
    form: Any
    tau: float | None
    starts: str | None
    name: str | None
    rows: str | None

    def check(self, **for_built_in: bool) -> None:
        """Refuse the options that don't go with having a FILE, or with having none."""
        unused = [name for name, is_given in for_built_in.items() if is_given]
        if self.file and unused:
            raise InputError(f"--{unused[0]} is for the built-in networks, and not for a FILE.")
        if not self.file and self._given():
            raise InputError(f"--{next(iter(self._given()))} needs a FILE to read.")

    def settings(self) -> dict[str, Any]:
        """The options, and when the files that they name were last changed."""
        paths = (Path(text) for text in (self.file, self.bias, self.starts) if text)
        versions = [path.stat().st_mtime_ns for path in paths if path.is_file()]
        return self._given() | {"file": str(self.file), "modified": versions}

    def read(self) -> tuple[Any, Any]:
        """The network, and its starts if any were named."""
        import jaxnet as jn
        from jaxnet.files.model_names import GAINS
        from jaxnet.files.models import is_saved_model

        assert self.file is not None
        if is_saved_model(self.file):
            if unused := self._given().keys() - {"starts"}:
                raise InputError(f"{self.file} is a whole model, so leave out --{min(unused)}.")
            net = jn.load(self.file)
        else:
            if self.gain not in GAINS:
                raise InputError(
                    f"Weights need a --gain, and often a --bias. The gains are {', '.join(GAINS)}."
                )
            weights = file_options.read_weights(self.file, name=self.name, rows=self.rows).weights
            bias = 0.0 if self.bias is None else self._array("--bias", self.bias).squeeze()
            tau = 1.0 if self.tau is None else self.tau
            net = jn.RateNetwork(weights, GAINS[self.gain], bias, tau, self.form or "rate")
        return net, self.starts and self._array("--starts", self.starts)

    def _given(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if v is not None and name != "file"}

    def _array(self, option: str, text: str) -> Any:
        """A number, the one array in a file, or a variable in the network's own file."""
        import numpy as np

        from jaxnet.files.pattern_files import load_patterns

        with contextlib.suppress(ValueError):
            return np.asarray(float(text))
        path, name = (Path(text), None) if Path(text).is_file() else (self.file, text)
        try:
            return np.asarray(load_patterns(str(path), name=name, threshold=None))
        except InputError as error:
            raise InputError(f"{option} takes a file, or a variable in FILE. {error}") from None
