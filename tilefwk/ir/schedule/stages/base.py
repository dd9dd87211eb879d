"""What every kind of stage offers the passes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

from tilefwk.errors import Location
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.access import Access
from tilefwk.symbolic import Expr
from tilefwk.target import Core


class Stage:
    """All that the listing, the verifier and the passes that order, distribute and synchronise stages know of one."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """A word for it, in the name of its kernel."""

    @property
    @abstractmethod
    def core(self) -> Core: ...

    @property
    def cores_used(self) -> tuple[Core, ...]:
        """Its own kind, and any that helps in a way that needs no ordering."""
        return (self.core,)

    @property
    @abstractmethod
    def reads(self) -> list[Access]: ...

    @property
    @abstractmethod
    def writes(self) -> list[Access]: ...

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    @abstractmethod
    def location(self) -> Location | None: ...

    @abstractmethod
    def listing(self) -> Iterator[str]:
        """Its lines of text."""

    @abstractmethod
    def problems(self) -> Iterator[str]:
        """Each way in which it breaks the rules of its kind."""


class NestStage(Stage):
    """A stage that is a nest of loops over `extents`, so that it can be cut along any of them."""

    if TYPE_CHECKING:  # Real properties would be in the way of a kind that has these as fields.

        @property
        def extents(self) -> Dims: ...

        @property
        def inner(self) -> frozenset[int]:
            """The axes that it reduces along."""

    @property
    @abstractmethod
    def footprints(self) -> list[Access]:
        """Its reads and then its writes, each with a stride for every axis."""

    @abstractmethod
    def part(self, axis: int, start: Expr, extent: Expr) -> Self:
        """The same work, for `extent` indices of one axis. Along an inner axis, it reduces only those."""


def wrong_ranks(accesses: Iterable[Access], rank: int) -> Iterator[str]:
    return (f"{access} needs {rank} strides" for access in accesses if len(access.strides) != rank)
