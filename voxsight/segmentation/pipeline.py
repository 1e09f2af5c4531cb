"""How a segmentation run gets from files to batches, and from a saved model to test scores."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

from voxsight.data.cache import CacheEntry
from voxsight.data.splits import TEST, TRAIN, VAL
from voxsight.data.tables import write_table
from voxsight.data.workers import map_in_threads
from voxsight.files import folder_name
from voxsight.imaging.formats import write_nifti
from voxsight.imaging.geometry import Volume
from voxsight.imaging.resizing import resize_nearest
from voxsight.parallel.devices import choose_device
from voxsight.parallel.placement import place_for_inference
from voxsight.reports.page import Findings
from voxsight.segmentation import metrics, report
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.inference import segment
from voxsight.segmentation.layouts import Catalogue, read_catalogue
from voxsight.segmentation.networks import UNet
from voxsight.segmentation.phantom import write_phantom
from voxsight.segmentation.pictures import contour_figure
from voxsight.segmentation.plan import SegmentationPlan
from voxsight.segmentation.planner import plan_segmentation
from voxsight.segmentation.preprocessing import training_arrays
from voxsight.segmentation.sampling import draw_patch
from voxsight.segmentation.subjects import classes_from_label_map, load_subject
from voxsight.segmentation.survey import SubjectFacts, survey_subject
from voxsight.training.batches import LazyBatches, Stream, random_stream, shuffled_index
from voxsight.training.model_folder import SavedModel
from voxsight.training.pipeline import CheckedDataset, Pipeline
from voxsight.training.planning import Planner

_MASK_FILE = "segmentation.nii.gz"


class SegmentationPipeline(Pipeline[SegmentationModelBase, SegmentationPlan]):
    plan_type = SegmentationPlan

    @cached_property
    def catalogue(self) -> Catalogue:
        return read_catalogue(self.dataset_folder, self.table_path, self.config)

    def check_dataset(self) -> CheckedDataset:
        catalogue = self.catalogue
        surveys = map_in_threads(partial(survey_subject, catalogue, self.cache), catalogue.subjects)
        results = dict(zip(catalogue.subjects, surveys, strict=True))
        self.facts = {subject: facts for subject, facts in results.items() if isinstance(facts, SubjectFacts)}
        faults = [fault for result in results.values() if isinstance(result, list) for fault in result]
        return CheckedDataset(
            table=catalogue.table,
            fingerprints={subject: facts.fingerprint for subject, facts in self.facts.items()},
            faults=catalogue.faults + faults,
            image_digests={subject: [facts.image_digest] for subject, facts in self.facts.items()},
        )

    def make_plan(self, planner: Planner) -> SegmentationPlan:
        train, val = ([self.facts[subject] for subject in self.subjects(mode)] for mode in (TRAIN, VAL))
        return plan_segmentation(self.config, planner, self.catalogue, train, val)

    def preprocess(self) -> None:
        labels = self.plan.labels
        seen = {index for subject in self.subjects(TRAIN) for index in self.facts[subject].classes}
        if unseen := [name for name in labels.structures if not seen.intersection(labels.classes_of(name))]:
            self.warnings.append(f"No training subject has {', '.join(unseen)}, so the model cannot learn it.")
        assert self._entries

    def create_network(self) -> nn.Module:
        return UNet(len(self.plan.normalisation), self.plan.labels.class_count, self.plan.levels)

    def training_batch(self, position: int) -> dict[str, Any]:
        seed, size, pool = self.config.random_seed, self.plan.train_batch_size, self.subjects(TRAIN)
        numbers = range(position * size, (position + 1) * size)
        subjects = [pool[shuffled_index(seed, len(pool), number)] for number in numbers]
        device = choose_device(self.config)
        patches = [
            draw_patch(self._entries[subject], self.plan, random_stream(seed, Stream.SAMPLE, number), device)
            for subject, number in zip(subjects, numbers, strict=True)
        ]
        image, labels = map(torch.stack, zip(*patches, strict=True))
        return {"image": image, "labels": labels, "subject_ids": subjects}

    def validation_batches(self) -> Sequence[dict[str, Any]]:
        return LazyBatches(self._whole_subject, self._validation_subjects)

    def test(self, model: SavedModel, folder: Path) -> Findings:
        plan = model.plan(SegmentationPlan)
        network = place_for_inference(model.load_into(self.config.create_model()), self.config)
        rows = []
        for subject in self.subjects(TEST):
            scan, truth_ZYX = load_subject(self.catalogue, subject)
            predicted_ZYX = segment(network, plan, scan)
            label_map = scan.to_source_grid(plan.labels.to_values(predicted_ZYX))
            write_nifti(folder / folder_name(subject) / _MASK_FILE, label_map, geometry_from=scan.source)
            tolerance_mm = self.config.surface_dice_tolerance_mm
            rows += metrics.score_subject(subject, predicted_ZYX, truth_ZYX, scan.image.grid, plan.labels, tolerance_mm)
        scores = pd.DataFrame(rows)
        write_table(folder / "metrics.csv", scores.sort_values(["Structure", "Dice"], kind="stable").round(5))
        write_table(folder / "metrics_aggregates.csv", metrics.aggregate(scores).round(5))
        return report.findings(scores, partial(self._draw, folder) if self.config.generate_report else None)

    @property
    def _validation_subjects(self) -> list[str]:
        subjects = self.subjects(VAL)
        return [subjects[int(index)] for index in np.linspace(0, len(subjects) - 1, self.plan.validation_subjects)]

    @cached_property
    def _entries(self) -> dict[str, CacheEntry]:
        plan = self.plan
        recipe = plan.model_dump(mode="json", include={"working_spacing", "normalisation"})

        def entry(subject: str) -> CacheEntry:
            key = "segmentation", self.facts[subject].fingerprint, recipe
            return self.cache.get(key, lambda: training_arrays(*load_subject(self.catalogue, subject), plan))

        subjects = self.subjects(TRAIN) + self._validation_subjects
        return dict(zip(subjects, map_in_threads(entry, subjects), strict=True))

    def _whole_subject(self, subject: str) -> dict[str, Any]:
        entry = self._entries[subject]
        image_CZYX = torch.tensor(entry["image"]).float()
        classes_ZYX = torch.tensor(resize_nearest(entry["classes"], image_CZYX.shape[1:])).long()
        return {"image": image_CZYX[None], "labels": classes_ZYX[None], "subject_ids": [subject]}

    def _draw(self, folder: Path, subject: str) -> Figure:
        scan, truth_ZYX = load_subject(self.catalogue, subject)
        path = folder / folder_name(subject) / _MASK_FILE
        predicted = Volume(classes_from_label_map(path, scan.source_grid, self.plan.labels)[None], scan.source_grid)
        return contour_figure(scan, truth_ZYX, predicted.in_standard_orientation().voxels_CZYX[0], self.plan.labels)


class PhantomPipeline(SegmentationPipeline):
    """Trains on generated data, and says so."""

    def __init__(self, config: SegmentationModelBase) -> None:
        super().__init__(config)
        self.warnings.append(
            "This run uses a synthetic pelvic phantom, not patients. Its scores say nothing about real scans. "
            "Add --local_dataset=FOLDER to train on your own."
        )

    @cached_property
    def dataset_path(self) -> Path:
        return write_phantom(self.cache.folder.with_name("phantom-1"))
