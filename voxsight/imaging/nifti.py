"""NIfTI 1 and 2."""

import math
from pathlib import Path

import nibabel
import numpy as np

from voxsight.errors import FileError
from voxsight.files import atomic_path
from voxsight.imaging.geometry import SWAP_XYZ_AND_ZYX, Grid, Volume, shape_of
from voxsight.imaging.limits import check_size, reading

SUFFIXES = (".nii.gz", ".nii")

_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_BEST_GZIP_RATIO = 1032


def read_nifti(path: Path) -> Volume:
    image = _open(path)
    check_size(path, image.shape)
    # nibabel sets aside all the memory that the header claims before it reads a byte.
    room = path.stat().st_size * (_BEST_GZIP_RATIO if path.suffix.lower() == ".gz" else 1)
    if (needed := math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize) > room:
        raise EOFError(f"its header claims {needed:,} bytes")
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)  # type: ignore[attr-defined]
    voxels = image.get_fdata(dtype=np.float32) if is_scaled else np.asanyarray(image.dataobj)
    voxels_CZYX = voxels.reshape((*(*voxels.shape, 1, 1)[:3], -1), order="F").T
    matrix = image.header.get_best_affine()[:, SWAP_XYZ_AND_ZYX]
    matrix[:3] *= _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    is_placed = bool(image.header["qform_code"] or image.header["sform_code"])
    return Volume(voxels_CZYX, Grid(shape_of(voxels_CZYX), matrix, is_placed))


def write_nifti(path: Path, volume: Volume, *, geometry_from: Path | None = None) -> None:
    """Write a volume. `geometry_from` is the file that its grid came from.

    Tools disagree on whether a NIfTI file's qform or sform counts. Copying both makes each tool lay the result
    exactly over the source.
    """
    voxels = volume.voxels_CZYX[0].T if len(volume.voxels_CZYX) == 1 else volume.voxels_CZYX.T
    if geometry_from and geometry_from.name.lower().endswith(SUFFIXES) and geometry_from.is_file():
        source = _open(geometry_from)
        image = type(source)(voxels, None)
        for name in source.header:
            if name in ("pixdim", "xyzt_units") or name.startswith(("qform", "sform", "quatern", "qoffset", "srow")):
                image.header[name] = source.header[name]
    else:
        matrix = volume.grid.index_zyx_to_ras_mm[:, SWAP_XYZ_AND_ZYX]
        image = nibabel.Nifti1Image(voxels, matrix)
        image.set_qform(matrix, code="scanner")
        image.set_sform(matrix, code="scanner")
        image.header.set_xyzt_units("mm")
    with atomic_path(path) as partial:
        nibabel.save(image, partial)


def _open(path: Path) -> nibabel.Nifti1Image:
    with reading(path, nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError):
        image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Image):
        raise FileError(path, "The file holds surface data, not a volume.", "Export a volume.")
    return image
