"""An architecture's instructions: one record for each thing that a pipe can do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

from tilefwk.dtypes import DataType
from tilefwk.errors import Location, UnsupportedError
from tilefwk.target.isa.operands import Tile, Window
from tilefwk.target.isa.record import Parameter, Record

FunctionRecord: TypeAlias = Callable[[str, tuple[DataType | None, ...]], Record]


class InstructionTable:
    def __init__(self, records: Iterable[Record], function: FunctionRecord | None = None) -> None:
        self._function = function and lru_cache(4096)(function)
        self._records = tuple(records)
        self._by_name: dict[str, list[Record]] = {}
        self._by_dtypes: dict[tuple[str, tuple[DataType, ...]], list[Record]] = {}
        for record in self._records:
            self._by_name.setdefault(record.name, []).append(record)
            for dtypes in record.dtypes:
                self._by_dtypes.setdefault((record.name, dtypes[:2]), []).append(record)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def named(self, name: str) -> Sequence[Record]:
        return self._by_name.get(name, ())

    def takes(self, name: str, dtypes: tuple[DataType, ...], mode: str = "") -> bool:
        """Whether there is such an instruction. `dtypes` are those of its matrices, the destination first."""
        records = self._by_dtypes.get((name, dtypes[:2]), ())
        return any(dtypes in record.dtypes and mode in (record.modes or [""]) for record in records)

    def find(self, name: str, operands: Sequence[object], location: Location | None = None) -> Record:
        """Records that share a name are told apart by their operands' spaces, layouts and first two dtypes."""
        records = self._by_name.get(name)
        if records is None:
            raise UnsupportedError(f"there is no instruction {name!r}", location)
        if len(records) == 1:
            return records[0]
        dtypes = tuple(operand.dtype for operand in operands if isinstance(operand, Tile | Window))
        alike = self._by_dtypes.get((name, dtypes[:2]), [])
        for record in (*alike, *records):  # A record that fails only on dtypes is the verifier's to refuse.
            if all(map(Parameter.accepts, record.parameters, operands)):
                return record
        usages = " or ".join(dict.fromkeys(record.usage for record in records))
        raise UnsupportedError(f"{name} takes {usages}", location)

    def function(self, text: str, operands: Sequence[object], location: Location | None = None) -> Record:
        """The record of a vector function."""
        if self._function is None:
            raise UnsupportedError("this chip's vector unit has no registers to fuse instructions in", location)
        try:
            return self._function(text, tuple(each.dtype if isinstance(each, Tile) else None for each in operands))
        except UnsupportedError as error:
            raise UnsupportedError(error.message, location) from None
