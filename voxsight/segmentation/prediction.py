"""Segmenting files into a folder. Reading, computing and writing overlap."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from voxsight.data.tables import SUBJECT, write_table
from voxsight.data.workers import one_ahead
from voxsight.errors import Fault, FileError
from voxsight.files import digest, folder_name, read_json, write_json
from voxsight.imaging.formats import image_file_digest
from voxsight.imaging.nifti import write_nifti
from voxsight.parallel import ranks
from voxsight.segmentation.catalogue import SubjectFiles
from voxsight.segmentation.config import PhotometricNormalizationMethod as Method
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.familiarity import Looks
from voxsight.segmentation.inference import Prediction, Segmenter
from voxsight.segmentation.subjects import Scan, load_scan, spacing_error
from voxsight.terminal import say

if TYPE_CHECKING:
    from voxsight.segmentation.dicom_results import DicomResults

SUMMARY_FILE = "prediction.json"


@dataclass(frozen=True)
class Result:
    scan: Scan
    prediction: Prediction
    posteriors_KZYX: np.ndarray | None


@dataclass(frozen=True)
class ResultWriter:
    config: SegmentationModelBase
    segmenter: Segmenter
    folder: Path
    dicom: "DicomResults | None" = None
    """Only `predict` has it: these files name the patient, and a run's folder never does."""

    def compute(self, scan: Scan) -> Result:
        posteriors_KZYX = None
        if self.config.save_posteriors:
            # On disk, since every class of a large scan would not fit in memory.
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                shape = self.segmenter.plan.labels.class_count, *scan.image.grid.shape_zyx
                posteriors_KZYX = np.memmap(file, np.uint8, "w+", shape=shape)
        prediction = self.segmenter(scan, uncertainty=self.config.save_uncertainty, posteriors_KZYX=posteriors_KZYX)
        return Result(scan, prediction, posteriors_KZYX)

    def mask_path(self, subject: str) -> Path:
        return self.folder / folder_name(subject) / self.config.result_image_name

    def write(self, subject: str, result: Result, key: str = "") -> dict[str, Any]:
        """The subject's files, and last a summary, which marks them as complete."""
        scan, classes_ZYX, labels = result.scan, result.prediction.classes_ZYX, self.segmenter.plan.labels
        folder, names = self.mask_path(subject).parent, []
        found = labels.annotation(classes_ZYX)
        earlier = self._summary(subject).get("files", [])
        for name in [SUMMARY_FILE, *earlier]:
            (folder / Path(name).name).unlink(missing_ok=True)

        def save(name: str, voxels_ZYX: np.ndarray) -> None:
            names.append(name)
            write_nifti(folder / name, scan.to_source_grid(voxels_ZYX), geometry_from=scan.source)

        save(self.config.result_image_name, labels.to_values(classes_ZYX))
        if result.prediction.uncertainty_ZYX is not None:
            save("uncertainty.nii.gz", result.prediction.uncertainty_ZYX)
        if result.posteriors_KZYX is not None:
            save("posterior_background.nii.gz", result.posteriors_KZYX[0])
        for structure in labels.structures:
            if result.posteriors_KZYX is not None:
                total_ZYX = result.posteriors_KZYX[labels.classes_of(structure)].sum(0, np.uint16)
                save(f"posterior_{folder_name(structure)}.nii.gz", total_ZYX.clip(0, 255).astype(np.uint8))
            if self.config.save_structure_masks or labels.shown_as:
                save(mask_file_name(structure, self.config), found.mask(structure).view(np.uint8))
        if self.dicom:
            names += self.dicom.write(folder, scan, found)
        summary = {SUBJECT: subject, **self._measure(result), "files": names, "made_from": key}
        write_json(folder / SUMMARY_FILE, summary)
        return summary

    def current_summary(self, subject: str, key: str) -> dict[str, Any] | None:
        summary, folder = self._summary(subject), self.mask_path(subject).parent
        is_current = summary.get("made_from") == key and all((folder / name).is_file() for name in summary["files"])
        return summary if is_current else None

    def _summary(self, subject: str) -> dict[str, Any]:
        try:
            return read_json(self.mask_path(subject).with_name(SUMMARY_FILE))
        except FileError:
            return {}

    def _measure(self, result: Result) -> dict[str, Any]:
        scan, plan, classes_ZYX = result.scan, self.segmenter.plan, result.prediction.classes_ZYX
        voxels_K = np.bincount(classes_ZYX[classes_ZYX > 0], minlength=plan.labels.class_count)
        looks = Looks.of(scan.image.voxels_CZYX[:, *scan.content_box], scan.image.grid.spacing_zyx)
        is_absolute = [one.method in (Method.CtWindow, Method.Unchanged) for one in plan.normalisation]
        return {
            "confidence": result.prediction.confidence,
            "flags": plan.training_range.differences(looks, is_absolute),
            "volumes_ml": {
                name: round(voxels_K[plan.labels.classes_of(name)].sum() * scan.image.grid.voxel_ml, 4)
                for name in plan.labels.structures
            },
        }


def mask_file_name(structure: str, config: SegmentationModelBase) -> str:
    name = f"{folder_name(structure)}.nii.gz"
    is_taken = name in (config.result_image_name, "uncertainty.nii.gz") or name.startswith("posterior_")
    return f"structure_{name}" if is_taken else name


def predict_scans(
    writer: ResultWriter, scans: Mapping[str, SubjectFiles], recipe: object, faults: list[Fault]
) -> pd.DataFrame:
    """`recipe` is all that a result depends on besides its files. A bad file adds to `faults`."""
    plan, summaries, bad_files = writer.segmenter.plan, {}, []

    def read(subject: str) -> tuple[str, Scan, str] | None:
        try:
            key = digest(recipe, [image_file_digest(path) for path in scans[subject].paths])
            if summary := writer.current_summary(subject, key):
                summaries[subject] = summary
                say(f"{subject}: already done")
                return None
            if writer.dicom:
                writer.dicom.check(scans[subject].images[0])
            scan = load_scan(scans[subject], plan.stored_channels, plan.image_channels)
            if mismatch := spacing_error(writer.config, scan.image.grid.spacing_zyx, scan.source):
                raise mismatch
            return subject, scan, key
        except FileError as error:
            bad_files.append(Fault.from_error(subject, error))
            return None

    scanned = filter(None, one_ahead(read, ranks.share(list(scans))))
    results = ((subject, writer.compute(scan), key) for subject, scan, key in scanned)
    for summary in one_ahead(lambda job: writer.write(*job), results):
        summaries[summary[SUBJECT]] = summary
        _announce(summary)
    for others, own_faults in ranks.gather((summaries, bad_files)):
        faults += own_faults
        for subject in others.keys() - summaries.keys():
            _announce(summaries.setdefault(subject, others[subject]))
    rows = [
        [done[SUBJECT], done["confidence"], "; ".join(done["flags"]), *done["volumes_ml"].values()]
        for done in filter(None, map(summaries.get, scans))
    ]
    table = pd.DataFrame(
        rows, columns=[SUBJECT, "confidence", "flags", *(f"{name}_ml" for name in plan.labels.structures)]
    )
    ranks.on_main(write_table, writer.folder / "predictions.csv", table)
    return table


def _announce(summary: Mapping[str, Any]) -> None:
    confidence = "nothing found" if summary["confidence"] is None else f"confidence {summary['confidence']:.3f}"
    say(f"{summary[SUBJECT]}: {confidence}" + "".join(f"; UNUSUAL {flag}" for flag in summary["flags"]))
