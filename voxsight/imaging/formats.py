"""Reading and writing image files."""

import math
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image, ImageOps

from voxsight.errors import FileError
from voxsight.files import atomic_path, file_digest
from voxsight.imaging.geometry import Grid, Volume, shape_of

# A whole-body CT has about 5e8 voxels.
MAX_VOXELS = 2**31

_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_SWAP_XYZ_AND_ZYX = [2, 1, 0, 3]
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    zipfile.BadZipFile,
    Image.DecompressionBombError,
    nibabel.filebasedimages.ImageFileError,
    nibabel.spatialimages.HeaderDataError,
)


def read_volume(path: Path) -> Volume:
    """The file's voxels, in its own axis order and number type."""
    _require_file(path)
    suffix = image_suffix(path)
    if suffix is None:
        raise FileError(path, "The file type is not supported.", f"Use one of {', '.join(_READERS)}.")
    try:
        volume = _READERS[suffix](path)
    except _READ_ERRORS as error:
        reason = str(error).strip().rsplit("\n", 1)[-1]
        raise FileError(path, f"The file is damaged or cut short ({reason}).", "Copy or export it again.") from error
    if volume.voxels_CZYX.dtype.kind not in "biuf" or not volume.voxels_CZYX.size:
        raise FileError(path, "The file does not hold real numbers.", "Export it again as a greyscale image.")
    matrix = volume.grid.index_zyx_to_ras_mm
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise FileError(path, "The header gives its voxels no size.", "Export it again with its geometry.")
    native = volume.voxels_CZYX.dtype.newbyteorder("=")
    return Volume(volume.voxels_CZYX.astype(native, copy=False), volume.grid)


def read_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The named arrays of an .npz file."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name] for name in names}
    except (*_READ_ERRORS, KeyError) as error:
        raise FileError(path, f"The archive cannot be read ({error}).", f"It must hold {', '.join(names)}.") from error


def write_nifti(path: Path, volume: Volume, *, geometry_from: Path | None = None) -> None:
    """Write a volume. `geometry_from` is the file that its grid came from.

    Tools disagree on whether a NIfTI file's qform or sform counts. Copying both makes each tool lay the result
    exactly over the source.
    """
    voxels = volume.voxels_CZYX[0].T if len(volume.voxels_CZYX) == 1 else volume.voxels_CZYX.T
    if geometry_from and _READERS.get(image_suffix(geometry_from) or "") is _read_nifti:
        source = _open_nifti(geometry_from)
        image = type(source)(voxels, None)
        for name in source.header:
            if name in ("pixdim", "xyzt_units") or name.startswith(("qform", "sform", "quatern", "qoffset", "srow")):
                image.header[name] = source.header[name]
    else:
        matrix = volume.grid.index_zyx_to_ras_mm[:, _SWAP_XYZ_AND_ZYX]
        image = nibabel.Nifti1Image(voxels, matrix)
        image.set_qform(matrix, code="scanner")
        image.set_sform(matrix, code="scanner")
        image.header.set_xyzt_units("mm")
    with atomic_path(path) as partial:
        nibabel.save(image, partial)


def image_file_digest(path: Path) -> str:
    """Changes whenever the file does."""
    _require_file(path)
    return file_digest(path)


def image_suffix(path: Path) -> str | None:
    return next((suffix for suffix in _READERS if path.name.lower().endswith(suffix)), None)


def image_stem(path: Path) -> str:
    suffix = image_suffix(path)
    return path.name[: -len(suffix)] if suffix else path.stem


def list_images(folder: Path) -> list[Path]:
    """The images in a folder, without hidden files such as the `._name` litter of macOS."""
    return sorted(path for path in folder.glob("*") if image_suffix(path) and not path.name.startswith("."))


def volume_from_array(array: np.ndarray) -> Volume:
    """An array with axes (Y, X), (Z, Y, X) or (C, Z, Y, X), taken as axial with 1 mm voxels."""
    voxels_CZYX = array.reshape((1,) * (4 - array.ndim) + array.shape)
    return Volume(voxels_CZYX, Grid.axial(shape_of(voxels_CZYX), is_placed=False))


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise FileError(path, "The file is missing.", "Restore it or correct its path.")


def _check_size(path: Path, shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MAX_VOXELS:
        cause = f"The header claims {' x '.join(map(str, shape))} voxels; the limit is {MAX_VOXELS:,}."
        raise FileError(path, cause, "Crop the image, or export it again if the header is wrong.")
    if sum(length > 1 for length in shape[3:]) > 1:
        raise FileError(path, f"The image has {len(shape)} axes.", "Save three axes of space and one of channels.")


def _open_nifti(path: Path) -> nibabel.Nifti1Image:
    image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Image):
        raise FileError(path, "The file holds surface data, not a volume.", "Export a volume.")
    return image


def _read_nifti(path: Path) -> Volume:
    image = _open_nifti(path)
    _check_size(path, image.shape)
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)  # type: ignore[attr-defined]
    voxels = image.get_fdata(dtype=np.float32) if is_scaled else np.asanyarray(image.dataobj)
    voxels_CZYX = voxels.reshape((*(*voxels.shape, 1, 1)[:3], -1), order="F").T
    matrix = image.header.get_best_affine()[:, _SWAP_XYZ_AND_ZYX]
    matrix[:3] *= _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    is_placed = bool(image.header["qform_code"] or image.header["sform_code"])
    return Volume(voxels_CZYX, Grid(shape_of(voxels_CZYX), matrix, is_placed))


def _read_with_itk(path: Path) -> Volume:
    import SimpleITK  # Slow to load, and most data sets never need it.

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    _check_size(path, (*(*reader.GetSize(), 1)[: max(3, reader.GetDimension())], reader.GetNumberOfComponents()))
    image = reader.Execute()
    voxels = SimpleITK.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    voxels_CZYX = voxels.reshape(-1, *(*image.GetSize(), 1)[2::-1])
    axes = min(image.GetDimension(), 3)
    direction = np.reshape(image.GetDirection(), (image.GetDimension(), -1))
    matrix = np.eye(4)
    matrix[:axes, :axes] = (direction * image.GetSpacing())[:axes, :axes]
    matrix[:axes, 3] = image.GetOrigin()[:axes]
    return Volume(voxels_CZYX, Grid(shape_of(voxels_CZYX), (_LPS_TO_RAS @ matrix)[:, _SWAP_XYZ_AND_ZYX]))


def _read_numpy(path: Path) -> Volume:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(array, np.lib.npyio.NpzFile):
        with array as archive:
            if len(archive.files) != 1:
                raise FileError(path, f"It holds {len(archive.files)} arrays.", "Save one array per file.")
            with archive.zip.open(archive.zip.namelist()[0]) as member:  # type: ignore[union-attr]
                np.lib.format.read_magic(member)
                _check_size(path, (math.prod(np.lib.format.read_array_header_1_0(member)[0]),))
            array = archive[archive.files[0]]
    if not 2 <= array.ndim <= 4:
        raise FileError(path, f"The array has {array.ndim} axes.", "Save it as (Y, X), (Z, Y, X) or (C, Z, Y, X).")
    _check_size(path, array.shape)
    return volume_from_array(np.array(array))


def _read_picture(path: Path) -> Volume:
    with Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened)
        # A palette picture stays as its indices: that is how label maps are saved.
        if len(picture.getbands()) == 1:
            return volume_from_array(np.array(picture))
        colours_CYX = np.moveaxis(np.array(picture.convert("RGB")), -1, 0)
    is_grey = (colours_CYX == colours_CYX[0]).all()
    return volume_from_array(colours_CYX[: 1 if is_grey else 3, None])


_READERS: dict[str, Callable[[Path], Volume]] = {
    **dict.fromkeys((".nii.gz", ".nii"), _read_nifti),
    **dict.fromkeys((".nrrd", ".mha"), _read_with_itk),
    **dict.fromkeys((".npy", ".npz"), _read_numpy),
    **dict.fromkeys((".png", ".jpg", ".jpeg"), _read_picture),
}
