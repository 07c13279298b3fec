"""The one shape that meshes of processes, of actors and of values share."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Mesh = TypeVar("Mesh", bound="Reshapable")
Index = int | slice


class Shape(NamedTuple):
    names: tuple[str, ...]
    lengths: tuple[int, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.lengths, strict=True))

    def size(self, dimension: str | Sequence[str] | None = None) -> int:
        if dimension is None:
            return math.prod(self.lengths)
        if not isinstance(dimension, str):
            return math.prod(map(self.size, dimension))
        self._require(dimension)
        return self.sizes[dimension]

    def select(
        self, items: Sequence[Item], indices: Mapping[str, Index]
    ) -> tuple[Shape, list[Item]]:
        """A number drops its dimension, and a slice keeps it. `items` are in row-major order."""
        for name in indices:
            self._require(name)
        kept, offsets, stride = {}, [], self.size()
        for name, length in self.sizes.items():
            index = indices.get(name, slice(None))
            try:
                chosen = range(length)[index if isinstance(index, slice) else operator.index(index)]
            except IndexError:
                raise IndexError(f"{name}={index} is out of range: its size is {length}") from None
            if isinstance(chosen, range):
                if not chosen:
                    raise IndexError(f"{name}={index} selects nothing of its size {length}")
                kept[name] = len(chosen)
            stride //= length
            offsets.append(
                [stride * i for i in (chosen if isinstance(chosen, range) else [chosen])]
            )
        shape = Shape(tuple(kept), tuple(kept.values()))
        return shape, [items[sum(parts)] for parts in itertools.product(*offsets)]

    def split(self, requests: Mapping[str, Any]) -> Shape:
        sizes = {name: size for name, size in requests.items() if not isinstance(size, tuple)}
        groups = {name: group for name, group in requests.items() if name not in sizes}
        if unused := sizes.keys() - {name for group in groups.values() for name in group}:
            raise ValueError(f"a size is given for {min(unused)!r}, which is no new dimension")
        make_shape(sizes)
        dimensions = []
        for old in groups:
            self._require(old)
        for old, length in self.sizes.items():
            group = groups.get(old, (old,))
            given = {name: sizes[name] for name in group if name in sizes and old in groups}
            rest, remainder = divmod(length, math.prod(given.values()))
            if len(group) - len(given) > 1:
                raise ValueError(f"to split {old!r}, give the sizes of all but one of {group}")
            if remainder or (len(group) == len(given) and rest != 1):
                raise ValueError(
                    f"{old!r} has the size {length}, which {given} does not divide evenly"
                )
            dimensions += [(name, given.get(name, rest)) for name in group]
        if len(dict(dimensions)) < len(dimensions):
            raise ValueError(f"two dimensions would have one name: {[n for n, _ in dimensions]}")
        return make_shape(dict(dimensions))

    def _require(self, name: str) -> None:
        if name not in self.names:
            raise KeyError(f"there is no dimension {name!r}; this mesh has {self.sizes}")


def make_shape(dimensions: Mapping[str, int]) -> Shape:
    for name, length in dimensions.items():
        if not isinstance(name, str) or isinstance(length, bool) or not isinstance(length, int):
            raise TypeError(f"a dimension needs a name and an integer, not {name!r}: {length!r}")
        if length < 1:
            raise ValueError(f"the dimension {name!r} must be at least 1, not {length}")
    return Shape(tuple(dimensions), tuple(dimensions.values()))


class Extent(dict[str, int]):
    """The size of each dimension, with Monarch's names for its parts."""

    @property
    def labels(self) -> list[str]:
        return list(self)

    @property
    def sizes(self) -> list[int]:
        return list(self.values())

    @property
    def nelements(self) -> int:
        return math.prod(self.values())


class Shaped:
    _shape: Shape

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension."""
        return self._shape.sizes

    @property
    def extent(self) -> Extent:
        """The sizes of the dimensions, as Monarch gives them."""
        return Extent(self.sizes)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The size of a dimension, of several together, or of the whole."""
        return self._shape.size(dim)


class Reshapable(Shaped):
    """Its dimensions can be regrouped. The order of the ranks stays."""

    def flatten(self: Mesh, name: str) -> Mesh:
        """The same mesh with one dimension."""
        return self._reshaped(make_shape({name: self._shape.size()}))

    def split(self: Mesh, /, **dimensions: tuple[str, ...] | int) -> Mesh:
        """Divides dimensions, as in split(gpus=("dp", "tp"), tp=2). One size may be left out."""
        return self._reshaped(self._shape.split(dimensions))

    def rename(self: Mesh, /, **names: str) -> Mesh:
        """Gives dimensions new names, as in rename(gpus="tp")."""
        return self._reshaped(self._shape.split({old: (new,) for old, new in names.items()}))

    @property
    def _labels(self) -> tuple[str, ...]:
        """Monarch's own examples use this name."""
        return self._shape.names

    def __len__(self) -> int:
        return self._shape.size()

    def _reshaped(self: Mesh, shape: Shape) -> Mesh:
        raise NotImplementedError


class Point(Shaped, Mapping[str, int]):
    """A place in a mesh: its coordinate in each dimension, and its row-major `rank`."""

    def __init__(self, rank: int, shape: Shape) -> None:
        self.rank = rank
        self._shape = shape

    def __getitem__(self, name: str) -> int:
        length = self._shape.size(name)
        inner = self._shape.lengths[self._shape.names.index(name) + 1 :]
        return self.rank // math.prod(inner) % length

    def __iter__(self) -> Iterator[str]:
        return iter(self._shape.names)

    def __len__(self) -> int:
        return len(self._shape.names)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{n!r}: {self[n]}/{self.size(n)}" for n in self) + "}"


class ValueMesh(Reshapable, Generic[Item]):
    """One value for each rank of a call."""

    def __init__(self, shape: Shape, values: list[Item]) -> None:
        self._shape = shape
        self._values = values

    def values(self) -> list[Item]:
        """In the order of the ranks."""
        return list(self._values)

    def items(self) -> list[tuple[Point, Item]]:
        """Each value with its place."""
        return [(Point(rank, self._shape), value) for rank, value in enumerate(self._values)]

    def item(self, /, **coordinates: int) -> Item:
        """The value at a place. Dimensions of size 1 may be left out."""
        shape, values = self._shape.select(self._values, coordinates)
        if len(values) != 1:
            raise KeyError(f"item() needs a coordinate for each of {list(shape.names)}")
        return values[0]

    def slice(self, /, **indices: Index) -> ValueMesh[Item]:
        """Some of the values. A number drops its dimension."""
        return ValueMesh(*self._shape.select(self._values, indices))

    def __iter__(self) -> Iterator[tuple[Point, Item]]:
        return iter(self.items())

    def get(self, rank: int) -> Item:
        """The value of a rank."""
        return self._values[rank]

    def _reshaped(self, shape: Shape) -> ValueMesh[Item]:
        return ValueMesh(shape, self._values)

    def __repr__(self) -> str:
        return f"ValueMesh({self.sizes}, {self._values!r})"
