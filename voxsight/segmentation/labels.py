"""Structures, which may overlap or be missing, and the exclusive classes that a network predicts.

Each combination of structures that the training labels hold is one class, so one softmax serves every data set.
Axes: A codes, K classes, S structures.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from voxsight.imaging.geometry import Box, Shape, bounding_box

# A combination that makes up less of each of its structures is two contours that touch, and is not learned.
_LEAST_SHARE = 0.01
_MOST_CLASSES = 250


@dataclass(frozen=True)
class Annotation:
    """One subject's structures, true or predicted. Each voxel has a code, and each structure covers some codes."""

    codes_ZYX: np.ndarray
    structures: Mapping[str, Sequence[int]]
    """Only those that were annotated."""
    ignored_code: int | None = None

    @classmethod
    def from_masks(cls, masks: Iterable[tuple[str, np.ndarray]], shape: Shape) -> "Annotation":
        codes_ZYX, members = np.zeros(shape, np.uint8), [frozenset[str]()]
        names = dict[str, None]()
        for name, mask_ZYX in masks:
            names[name] = None
            if mask_ZYX.any():
                box = bounding_box(mask_ZYX)
                under = codes_ZYX[box][mask_ZYX[box]]
                covered = np.flatnonzero(np.bincount(under))
                new_code = np.zeros(len(members), np.min_scalar_type(len(members) + len(covered)))
                new_code[covered] = len(members) + np.arange(len(covered))
                members += [members[code] | {name} for code in covered]
                codes_ZYX = codes_ZYX.astype(new_code.dtype, copy=False)
                codes_ZYX[box][mask_ZYX[box]] = new_code[under]
        return cls(codes_ZYX, {name: [code for code, own in enumerate(members) if name in own] for name in names})

    @property
    def code_count(self) -> int:
        return 1 + max(self.ignored_code or 0, *(max(codes, default=0) for codes in self.structures.values()), 0)

    def with_codes(self, codes_ZYX: np.ndarray) -> "Annotation":
        return replace(self, codes_ZYX=codes_ZYX)

    def mask(self, name: str, where: Any = ...) -> np.ndarray:
        codes, own = self.codes_ZYX[where], self.structures[name]
        if where is ... and len(own) != 1:
            # Looking codes up is slow, so it is done only around the structure.
            mask_ZYX, box = np.zeros_like(codes, bool), self.box(name) or (slice(0),) * 3
            mask_ZYX[box] = self.mask(name, box)
            return mask_ZYX
        return codes == own[0] if len(own) == 1 else np.isin(np.arange(self.code_count), own)[codes]

    def counted(self, where: Any = ...) -> np.ndarray | bool:
        return True if self.ignored_code is None else self.codes_ZYX[where] != self.ignored_code

    @cached_property
    def code_boxes(self) -> dict[int, Box]:
        found = ndimage.find_objects(self.codes_ZYX, max(self.code_count - 1, 1))
        return {code: box for code, box in enumerate(found, start=1) if box and code != self.ignored_code}

    def box(self, name: str, *others: "Annotation") -> Box | None:
        """Around the structure here and in the others, so that work on it need not touch the rest."""
        boxes = [one.code_boxes.get(code) for one in (self, *others) for code in one.structures.get(name, [])]
        sides = zip(*filter(None, boxes), strict=True)
        return tuple(slice(min(one.start for one in side), max(one.stop for one in side)) for side in sides) or None

    def combinations(self) -> list[tuple[list[str], int]]:
        """The structures that share voxels, or stand alone, each with the number of those voxels."""
        return [
            (
                [name for name, own in self.structures.items() if code in own],
                int(np.count_nonzero(self.codes_ZYX[box] == code)),
            )
            for code, box in self.code_boxes.items()
        ]


class Labels(BaseModel, frozen=True):
    """Each label value is one class. A structure is one value, or several where it overlaps others."""

    structures: dict[str, list[int]]
    unused_values: list[int] = []
    """Declared by the data set, but not among the chosen structures: background."""
    ignore_value: int | None = None
    shown_as: dict[int, int] = {}
    """For each overlap, the value of its smallest structure, which a label map shows there."""

    @classmethod
    def numbering(cls, names: Iterable[str]) -> "Labels":
        return cls(structures={name: [value] for value, name in enumerate(names, start=1)})

    @cached_property
    def class_values(self) -> list[int]:
        return [0, *dict.fromkeys(value for values in self.structures.values() for value in values)]

    @property
    def class_count(self) -> int:
        """Also the index that marks a voxel as left out."""
        return len(self.class_values)

    @property
    def members_SK(self) -> np.ndarray:
        return np.array([np.isin(self.class_values, values) for values in self.structures.values()])

    def classes_of(self, structure: str) -> list[int]:
        return [self.class_values.index(value) for value in self.structures[structure]]

    def annotation(self, classes_ZYX: np.ndarray) -> Annotation:
        ignored = None if self.ignore_value is None else self.class_count
        return Annotation(classes_ZYX, {name: self.classes_of(name) for name in self.structures}, ignored)

    def classes_for(self, truth: Annotation) -> np.ndarray:
        """Each voxel's nearest class. Where missing structures leave several, it is the one that stands in for all."""
        if truth.structures == {name: self.classes_of(name) for name in self.structures}:
            return truth.codes_ZYX
        codes = np.arange(truth.code_count)
        members_SA = np.array([np.isin(codes, truth.structures.get(name, [])) for name in self.structures])
        classes_A = self._nearest(members_SA, truth.structures)
        classes_A[codes == truth.ignored_code] = self.class_count
        return classes_A[truth.codes_ZYX]

    def stand_ins(self, annotated: Collection[str]) -> np.ndarray:
        """For each class, the first one that these structures alone cannot tell from it."""
        if set(annotated) >= self.structures.keys():
            return np.arange(self.class_count)
        return self._nearest(self.members_SK, annotated)

    def switched(self, structure: str, *, on: bool) -> np.ndarray:
        """For each class, the one that differs only in having or lacking the structure. Failing that, a voxel
        that should gain it stays as it is, and one that should lose it becomes background."""
        wanted_SK, row = self.members_SK, list(self.structures).index(structure)
        is_right_K = wanted_SK[row] == on
        wanted_SK[row] = on
        same_KK = (wanted_SK[:, :, None] == self.members_SK[:, None]).all(0)
        own_K = np.arange(self.class_count)
        return np.where(is_right_K, own_K, np.where(same_KK.any(1), same_KK.argmax(1), own_K * on))

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        values = [self.shown_as.get(value, value) for value in self.class_values]
        return (
            classes if values == [*range(len(values))] else np.array(values, np.min_scalar_type(max(values)))[classes]
        )

    def _nearest(self, members_SA: np.ndarray, annotated: Collection[str]) -> np.ndarray:
        known_S = [name in annotated for name in self.structures]
        theirs_AS, ours_SK = members_SA[known_S].T.astype(float), self.members_SK[known_S].astype(float)
        # Losing a structure is a little worse than gaining one: an organ that pokes out of the body stays an organ.
        distances_AK = theirs_AS @ (1 - ours_SK) + 0.9 * (1 - theirs_AS) @ ours_SK
        return distances_AK.round(3).argmin(1).astype(np.min_scalar_type(self.class_count))


def labels_for(
    declared: Labels, subjects: Sequence[tuple[Collection[str], Sequence[tuple[Sequence[str], float]]]]
) -> Labels:
    """The declared labels, unless they cannot express the overlaps. A subject is its annotated structures, and the
    volume of each combination in it."""
    volumes, sizes = Counter[frozenset[str]](), Counter[str]()
    sightings = set()
    for annotated, combinations in subjects:
        for together, volume in combinations:
            volumes.update({frozenset(together): volume})
            sizes.update(dict.fromkeys(together, volume))
            sightings.add((frozenset(together), frozenset(annotated)))
    shares = {members: volume / min(map(sizes.__getitem__, members)) for members, volume in volumes.items() if members}
    common = [(members, known) for members, known in sightings if shares.get(members, 0) >= _LEAST_SHARE]
    # Fully annotated subjects first: an organ without its body's contour is then known to lie in a body.
    common.sort(key=lambda pair: (-len(pair[1]), -shares[pair[0]], sorted(pair[0]), sorted(pair[1])))
    names = list(declared.structures)
    offered = [frozenset(np.compress(column, names).tolist()) for column in declared.members_SK.T]
    if all(any(one & known == members for one in offered) for members, known in common):
        return declared
    kept: list[frozenset[str]] = []
    for members, known in common:
        if len(kept) < _MOST_CLASSES and not any(one & known == members for one in kept):
            kept.append(members)
    kept += [frozenset([name]) for name in names if not any(name in members for members in kept)]
    top = {members: 1 + names.index(min(sorted(members), key=sizes.__getitem__)) for members in kept}
    values = {members: top[members] if len(members) == 1 else len(names) + 1 + n for n, members in enumerate(kept)}
    # Post-processing rules use a structure's first value, so that is one where it is on top.
    structures = {
        name: [values[one] for one in sorted(kept, key=lambda one: (top[one] != number, -volumes[one])) if name in one]
        for number, name in enumerate(names, start=1)
    }
    return Labels(structures=structures, shown_as={values[one]: top[one] for one in kept if len(one) > 1})
