"""A prediction in the forms that a viewer or a planning system opens."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from voxsight.files import atomic_path
from voxsight.imaging.dicom_writing import Maker, Structure, open_source, write_segmentation, write_structure_set
from voxsight.reports.plots import colour_of
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.labels import Annotation
from voxsight.segmentation.subjects import Scan

_STRUCTURE_SET, _SEGMENTATION = "rtstruct.dcm", "seg.dcm"


@dataclass(frozen=True)
class DicomResults:
    config: SegmentationModelBase
    weights_checksum: str

    def check(self, source: Path) -> None:
        open_source(source)

    def write(self, folder: Path, scan: Scan, found: Annotation) -> list[str]:
        """Returns the names of the files."""
        config, series, written = self.config, open_source(scan.source), []
        found = found.with_codes(np.ascontiguousarray(scan.to_source_grid(found.codes_ZYX).voxels_CZYX[0]))
        ids = list(found.structures)
        colours: Sequence[Sequence[int]] = config.colours or [
            [round(255 * share) for share in colour_of(number)] for number in range(len(ids))
        ]
        described = zip(
            ids,
            config.ground_truth_ids_display_names or ids,
            colours,
            config.roi_interpreted_types or ["ORGAN"] * len(ids),
            strict=True,
        )
        structures = [
            Structure(name, (red, green, blue), kind.replace("None", ""), partial(found.mask, own_id))
            for own_id, name, (red, green, blue), kind in described
        ]
        maker = Maker(config.manufacturer, config.model_id or self.weights_checksum[:16], config.interpreter)
        if config.save_rtstruct or config.use_dicom:
            write_structure_set(folder / _STRUCTURE_SET, series, structures, maker)
            written.append(_STRUCTURE_SET)
        if config.use_dicom:
            with atomic_path(folder / config.result_zip_dicom_name) as path, zipfile.ZipFile(path, "w") as archive:
                archive.write(folder / _STRUCTURE_SET, _STRUCTURE_SET, zipfile.ZIP_DEFLATED)
            written.append(config.result_zip_dicom_name)
        if config.save_dicom_seg:
            write_segmentation(folder / _SEGMENTATION, series, structures, maker)
            written.append(_SEGMENTATION)
        return written
