"""The stored values of a DICOM file's frames."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydicom import Dataset, pixels, uid

# pydicom's own decoders for these are under the GPL, or break on import beside a folder named "dl".
_DECODED_BY_ITK = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)
_PIXEL_TAGS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
)


def stored_frames(dataset: Dataset) -> Iterable[np.ndarray]:
    if dataset.file_meta.TransferSyntaxUID not in _DECODED_BY_ITK:
        return pixels.iter_pixels(dataset)
    import SimpleITK

    # Nothing but the pixels, so that ITK neither rescales nor inverts them.
    bare = Dataset({dataset[name].tag: dataset[name] for name in _PIXEL_TAGS if name in dataset})
    bare.SOPClassUID, bare.SOPInstanceUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, uid.generate_uid()
    bare.file_meta = dataset.file_meta
    if dataset.SamplesPerPixel == 1:
        bare.pop("PhotometricInterpretation")
        bare.PhotometricInterpretation = "MONOCHROME2"
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(path := Path(folder) / "frames.dcm", enforce_file_format=True)
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO="GDCMImageIO"))


def stored_frame(dataset: Dataset, number: int) -> np.ndarray:
    if dataset.BitsAllocated > 1 or dataset.file_meta.TransferSyntaxUID.is_compressed:
        return pixels.pixel_array(dataset, index=number)
    # pydicom 3.0 misplaces a frame of bits that does not begin on a whole byte.
    start = number * (count := dataset.Rows * dataset.Columns)
    packed = np.frombuffer(dataset.PixelData, np.uint8)[start // 8 : (start + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[start % 8 :][:count].reshape(dataset.Rows, dataset.Columns)
