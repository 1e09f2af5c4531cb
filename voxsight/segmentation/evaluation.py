"""Scoring a model, or any tool's label maps, against a data set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from voxsight.data.splits import GROUP
from voxsight.data.tables import write_table
from voxsight.data.workers import map_in_threads, one_ahead
from voxsight.errors import Fault, FileError, refuse
from voxsight.files import folder_name
from voxsight.imaging.formats import image_stem, list_images
from voxsight.reports.breakdown import write_breakdown
from voxsight.reports.page import Findings, Section
from voxsight.segmentation import metrics, report
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.layouts import Catalogue
from voxsight.segmentation.pictures import contour_figure
from voxsight.segmentation.plan import Labels
from voxsight.segmentation.prediction import Result, ResultWriter
from voxsight.segmentation.subjects import Scan, classes_from_label_map, in_standard_orientation, load_subject

_CONFIDENCE_LEVELS = 256


@dataclass(frozen=True)
class Evaluation:
    config: SegmentationModelBase
    catalogue: Catalogue
    about: pd.DataFrame
    """A row for each subject: its group, and the columns to break the scores down by."""
    folder: Path

    def of_model(self, writer: ResultWriter) -> Findings:
        tally_2L = np.zeros((2, _CONFIDENCE_LEVELS), int)
        flagged = {}

        def computed() -> Iterator[tuple[str, Result, np.ndarray]]:
            loaded = one_ahead(partial(load_subject, self.catalogue), self.about.index)
            for subject, (scan, truth_ZYX) in zip(self.about.index, loaded, strict=True):
                yield subject, writer.compute(scan), truth_ZYX

        def finish(job: tuple[str, Result, np.ndarray]) -> list[dict[str, object]]:
            subject, result, truth_ZYX = job
            predicted_ZYX = result.prediction.classes_ZYX
            if flags := writer.write(subject, result)["flags"]:
                flagged[subject] = "; ".join(flags)
            judged_ZYX = ((predicted_ZYX > 0) | (truth_ZYX > 0)) & (truth_ZYX < self.catalogue.labels.class_count)
            is_right = predicted_ZYX[judged_ZYX] == truth_ZYX[judged_ZYX]
            cells = is_right * _CONFIDENCE_LEVELS + result.prediction.confidence_ZYX[judged_ZYX]
            tally_2L[:] += np.bincount(cells, minlength=tally_2L.size).reshape(tally_2L.shape)
            return self._score(subject, result.scan, predicted_ZYX, truth_ZYX)

        scores = pd.DataFrame([row for rows in one_ahead(finish, computed()) for row in rows])
        extras = [report.calibration_section(tally_2L)] if self.config.generate_report and tally_2L.any() else []
        if flagged:
            table = pd.DataFrame(flagged.items(), columns=["Subject", "Difference"])
            extras.append(Section("Scans unlike the training data", table=table))
        return self._conclude(scores, writer.mask_path, writer.segmenter.plan.labels, extras)

    def of_label_maps(self, predictions: Path) -> Findings:
        flat = {image_stem(path): path for path in list_images(predictions)}

        def path_of(subject: str) -> Path:
            return flat.get(subject) or predictions / folder_name(subject) / self.config.result_image_name

        def score(subject: str) -> list[dict[str, object]] | Fault:
            try:
                scan, truth_ZYX = load_subject(self.catalogue, subject)
                return self._score(subject, scan, _read(path_of(subject), scan, self.catalogue.labels), truth_ZYX)
            except FileError as error:
                return Fault.from_error(subject, error)

        fix = "Save it as SUBJECT.nii.gz or SUBJECT/segmentation.nii.gz. Leaving a subject out would flatter the mean."
        refuse(
            Fault(name, predictions, "It has no prediction.", fix)
            for name in self.about.index
            if not path_of(name).is_file()
        )
        results = list(map_in_threads(score, self.about.index))
        refuse(result for result in results if isinstance(result, Fault))
        scores = pd.DataFrame([row for rows in results if isinstance(rows, list) for row in rows])
        return self._conclude(scores, path_of, self.catalogue.labels)

    def of_folds(self, folders: Sequence[Path]) -> Findings:
        tables = [metrics.read_scores(folder) for folder in folders]
        homes = {subject: folder for folder, table in zip(folders, tables, strict=True) for subject in table["Patient"]}
        order = {name: place for place, name in enumerate(self.catalogue.labels.structures)}
        scores = pd.concat(tables, ignore_index=True).sort_values(
            "Structure", key=lambda names: names.map(order), kind="stable"
        )
        name = self.config.result_image_name
        return self._conclude(
            scores, lambda subject: homes[subject] / folder_name(subject) / name, self.catalogue.labels
        )

    def _score(
        self, subject: str, scan: Scan, predicted_ZYX: np.ndarray, truth_ZYX: np.ndarray
    ) -> list[dict[str, object]]:
        labels, tolerance_mm = self.catalogue.labels, self.config.surface_dice_tolerance_mm
        return metrics.score_subject(subject, predicted_ZYX, truth_ZYX, scan.image.grid, labels, tolerance_mm)

    def _conclude(
        self, scores: pd.DataFrame, path_of: Callable[[str], Path], written_as: Labels, extras: Sequence[Section] = ()
    ) -> Findings:
        def summarise(about: pd.DataFrame) -> pd.DataFrame:
            return metrics.aggregate(scores[scores["Patient"].isin(about.index)], about[GROUP])

        def draw(subject: str) -> Figure:
            scan, truth_ZYX = load_subject(self.catalogue, subject)
            return contour_figure(scan, truth_ZYX, _read(path_of(subject), scan, written_as), self.catalogue.labels)

        write_table(self.folder / "metrics.csv", scores.sort_values(["Structure", "Dice"], kind="stable").round(5))
        write_table(self.folder / "metrics_aggregates.csv", (summary := summarise(self.about)).round(5))
        breakdown = write_breakdown(self.folder, self.about, summarise)
        return report.findings(
            scores, summary, breakdown, self.about[GROUP], draw if self.config.generate_report else None, extras
        )


def _read(path: Path, scan: Scan, labels: Labels) -> np.ndarray:
    return in_standard_orientation(classes_from_label_map(path, scan.source_grid, labels), scan.source_grid)
