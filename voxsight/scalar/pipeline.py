"""How a scalar run gets from a table to batches, and from a saved model to test scores."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from voxsight.data.splits import GROUP, TEST, TRAIN, VAL
from voxsight.data.tables import path_in, read_table, require_filled, write_table
from voxsight.data.workers import map_in_threads
from voxsight.errors import Fault, FileError, UserError
from voxsight.files import digest
from voxsight.imaging.geometry import Volume
from voxsight.parallel.devices import choose_device
from voxsight.parallel.placement import place_for_inference
from voxsight.reports.page import Findings
from voxsight.scalar import report
from voxsight.scalar.batches import Batcher
from voxsight.scalar.config import ScalarModelBase
from voxsight.scalar.dataset import CaseReader, Cases, name_some
from voxsight.scalar.explanation import grad_cam
from voxsight.scalar.images import Files, ImageFacts, ImageStore, read_visit, survey_visit
from voxsight.scalar.inference import Calibration, fit_calibration, posteriors
from voxsight.scalar.items import get_scalar_model_inputs_and_labels
from voxsight.scalar.layout import find_layout, named_columns
from voxsight.scalar.leaks import gives_away
from voxsight.scalar.metrics import Outcome, outcomes, score_table, subject_table
from voxsight.scalar.networks import Ensemble, ScalarNetwork, scalar_inputs
from voxsight.scalar.plan import Layout, ScalarPlan, Target
from voxsight.scalar.planner import TrainingData, plan_scalar, sampling_weights
from voxsight.scalar.pretrained import PretrainedEncoder
from voxsight.scalar.steps import ModelTrainingStepsForScalarModel
from voxsight.scalar.targets import encode_labels, find_target
from voxsight.training.batches import LazyBatches, Stream, random_stream, shuffled_index
from voxsight.training.model_folder import SavedModel
from voxsight.training.pipeline import CheckedDataset, Pipeline
from voxsight.training.planning import Planner
from voxsight.training.steps import NO_FOLD, TrainValidateParameters


class ScalarPipeline(Pipeline[ScalarModelBase, ScalarPlan]):
    plan_type: type[ScalarPlan] = ScalarPlan
    steps_type = ModelTrainingStepsForScalarModel
    batcher_type = Batcher

    def read_table(self) -> pd.DataFrame:
        return read_table(self.table_path, named_columns(self.config), optional=[self.config.channel_column, GROUP])

    def read_images(self, files: Files) -> list[Volume]:
        return read_visit(self.dataset_folder, files, has_mask=bool(self.layout.mask_column))

    @cached_property
    def table(self) -> pd.DataFrame:
        table = self.read_table()
        require_filled(self.table_path, table, self.config.subject_column)
        for column, value in self.config.expected_column_values or []:
            if (table := table[table[column] == value]).empty:
                raise UserError(f"No row has '{value}' for '{column}'. Check expected_column_values.")
        return table

    @cached_property
    def layout(self) -> Layout:
        return find_layout(self.config, self.table, self.warnings)

    @cached_property
    def cases(self) -> Cases:
        return CaseReader(self.config, self.layout, self.table, self.table_path, self.warnings).read()

    @cached_property
    def targets(self) -> list[Target]:
        return [find_target(self.config, cells) for _, cells in self.cases.label_cells.items()]

    def check_dataset(self) -> CheckedDataset:
        cases, faults = self.cases, list(self.cases.faults)
        parts = [encode_labels(target, cases.label_cells[target.column], faults) for target in self.targets]
        self.labels_NPO = np.hstack(parts).reshape(*cases.target_visits_NP.shape, -1)
        self.labels_NPO[cases.target_visits_NP < 0] = np.nan
        images = self._survey_images(faults)
        classes = (
            np.nan_to_num(self.labels_NPO[:, -1, : len(self.targets[0].outputs)], nan=-1).tolist()
            if self.targets[0].kind != "regression"
            else [[]] * len(cases.subjects)
        )
        return CheckedDataset(
            table=self.table,
            fingerprints={
                subject: digest(cases.fingerprint(index), [facts.fingerprint for facts in images[subject]])
                for index, subject in enumerate(cases.subjects)
            },
            faults=faults,
            image_digests={subject: [facts.digest for facts in found] for subject, found in images.items()},
            strata=dict(zip(cases.subjects, map(tuple, classes), strict=True)),
            subject_column=self.layout.subject_column,
        )

    def make_plan(self, planner: Planner) -> ScalarPlan:
        plan_scalar(self.config, planner, self.training_data())
        return planner.finish(ScalarPlan)

    def training_data(self) -> TrainingData:
        cases, indices = self.cases, self._training_indices
        pictured = [(index, files) for index in indices for files in cases.files_of(index)]
        if self.layout.images and not pictured:
            raise UserError("No training subject has an image. Check image_file_column.")
        return TrainingData(
            layout=self.layout,
            targets=self.targets,
            cases=cases,
            indices=indices,
            labels_NPO=self.labels_NPO[indices],
            images=[self._image_facts[files] for _, files in pictured],
            image_labels_VO=self.labels_NPO[[index for index, _ in pictured]].reshape(
                len(pictured), self.labels_NPO[0].size
            ),
            has_validation=bool(len(self._labelled(self.subjects(VAL)))),
        )

    def preprocess(self) -> None:
        cases, batcher, indices = self.cases, self.batcher, self._training_indices
        if unlabelled := [
            name for name, labels in zip(cases.subjects, self.labels_NPO, strict=True) if np.isnan(labels).all()
        ]:
            self.warnings.append(
                f"Subjects without a label are neither trained on nor scored: {name_some(unlabelled)}."
            )
        visits = (cases.starts[indices, None] + cases.target_visits_NP[indices].clip(0)).ravel()
        labels_NO = self.labels_NPO[indices].reshape(len(visits), -1)
        columns = np.hstack([batcher.numbers_VF[visits], batcher.codes_VF[visits]]).T
        for source, values in zip([*self.layout.numerical, *self.layout.categorical], columns, strict=True):
            for target, part in self.plan.target_slices():
                if gives_away(values, labels_NO[:, part]):
                    self.warnings.append(
                        f"'{source}' alone gives away '{target.column}'. If it would not be known at the time of "
                        "prediction, the scores mean nothing: name the inputs without it in numerical_columns and "
                        "categorical_columns."
                    )

    def create_network(self) -> nn.Module:
        return Ensemble([ScalarNetwork(self.plan) for _ in range(self.plan.ensemble_size)], scalar_inputs)

    def initialise(self, network: nn.Module) -> None:
        for module in network.modules():
            if isinstance(module, PretrainedEncoder) and self.config.pretrained_encoder:
                module.load_pretrained(self.config.pretrained_encoder)

    @cached_property
    def batcher(self) -> Batcher:
        plan = self.plan
        images = ImageStore(self.cache, plan, self.read_images, self._image_facts) if plan.image_format else None
        return self.batcher_type(plan, self.cases, self.labels_NPO, images, choose_device(self.config))

    def training_batch(self, position: int) -> dict[str, Any]:
        seed, size, pool = self.config.random_seed, self.plan.train_batch_size, self._training_indices
        rng = random_stream(seed, Stream.SAMPLE, position)
        if self.plan.use_imbalanced_sampler_for_training:
            places = np.searchsorted(self._cumulative_chances[:-1], rng.random(size))
        else:
            places = np.array([shuffled_index(seed, len(pool), position * size + number) for number in range(size)])
        return self.batcher.batch(pool[places], rng)

    def validation_batches(self) -> Sequence[dict[str, Any]]:
        return self._batches_of(self._labelled(self.subjects(VAL)))

    def calibrate(self, network: nn.Module) -> dict[str, Any]:
        indices = self._labelled(self.subjects(VAL))
        logits_NO = self._logits(network, indices).flatten(0, 1)
        labels_NO = torch.from_numpy(self.labels_NPO[indices]).flatten(0, 1)
        options: dict[str, Any] = {
            "scale": self.config.temperature_scaling,
            "threshold": self.config.decision_threshold,
        }
        return fit_calibration(self.plan, logits_NO, labels_NO, **options).model_dump()

    def test(self, model: SavedModel, folder: Path) -> Findings:
        plan, calibration = model.plan(self.plan_type), Calibration(**model.description["calibration"])
        network = place_for_inference(model.load_into(self.config.create_model()), self.config)
        indices = self.cases.indices(subjects := self.subjects(TEST))
        outputs_NPO = posteriors(plan, self._logits(network, indices).double(), calibration.temperatures).numpy()
        outputs_NPO[self.cases.target_visits_NP[indices] < 0] = np.nan
        results = list(outcomes(plan, subjects, self.labels_NPO[indices], outputs_NPO, calibration.thresholds))
        table = subject_table(results)
        table.insert(4, "cross_validation_split_index", NO_FOLD)
        write_table(folder / "model_outputs.csv", table)
        where = {"epoch": "best_validation_epoch", "cross_validation_split_index": NO_FOLD, "data_split": TEST.value}
        write_table(
            folder / "metrics.csv", table[["prediction_target", "subject", "model_output", "label"]].assign(**where)
        )
        write_table(
            folder / "metrics_aggregates.csv",
            score_table(results).reset_index().assign(data_split=TEST.value, epoch=where["epoch"]),
        )
        explain = partial(self._explain, network) if plan.image_format else None
        return report.findings(results, in_full=self.config.generate_report, explain=explain)

    def _survey_images(self, faults: list[Fault]) -> dict[str, list[ImageFacts]]:
        def survey(files: Files) -> ImageFacts | FileError:
            try:
                return survey_visit(self.read_images(files), has_mask=bool(self.layout.mask_column))
            except FileError as error:
                return error

        wanted = [files for files in dict.fromkeys(self.cases.image_files) if files and all(files)]
        results = dict(zip(wanted, map_in_threads(survey, wanted), strict=True))
        self._image_facts = {files: facts for files, facts in results.items() if isinstance(facts, ImageFacts)}
        usual = Counter(facts.form for facts in self._image_facts.values()).most_common(1)
        found: dict[str, list[ImageFacts]] = {subject: [] for subject in self.cases.subjects}
        for index, subject in enumerate(self.cases.subjects):
            for files in filter(results.__contains__, self.cases.files_of(index)):
                if isinstance(result := results[files], FileError):
                    faults.append(Fault.from_error(subject, result))
                elif result.form != usual[0][0]:
                    cause = f"Its images are {result.form}, but most are {usual[0][0]}."
                    faults.append(Fault(subject, path_in(self.dataset_folder, files[0]), cause, "Export all alike."))
                else:
                    found[subject].append(result)
        return found

    def _labelled(self, subjects: Sequence[str]) -> np.ndarray:
        indices = self.cases.indices(subjects)
        return indices[~np.isnan(self.labels_NPO[indices]).all((1, 2))]

    @cached_property
    def _training_indices(self) -> np.ndarray:
        return self._labelled(self.subjects(TRAIN))

    @cached_property
    def _cumulative_chances(self) -> np.ndarray:
        return sampling_weights(self.labels_NPO[self._training_indices], self.targets).cumsum()

    def _batches_of(self, indices: np.ndarray) -> Sequence[dict[str, Any]]:
        size = 2 * self.plan.train_batch_size
        return LazyBatches(
            self.batcher.batch, [indices[start : start + size] for start in range(0, len(indices), size)]
        )

    def _forward(self, network: nn.Module, sample: dict[str, Any]) -> torch.Tensor:
        """Logits (B, positions, outputs)."""
        steps = self.steps_type(self.config, TrainValidateParameters(model=network, in_training_mode=False))
        logits = steps.logits_for(get_scalar_model_inputs_and_labels(self.config, network, sample))
        return logits.float().reshape(len(logits), -1, logits.shape[-1])

    @torch.no_grad()
    def _logits(self, network: nn.Module, indices: np.ndarray) -> torch.Tensor:
        parts = [self._forward(network, sample).cpu() for sample in self._batches_of(indices)]
        return torch.cat([torch.empty(0, *self.labels_NPO.shape[1:]), *parts])

    def _explain(
        self, network: nn.Module, subject: str, outcome: Outcome, column: int, sign: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        plan, sample = self.plan, self.batcher.batch(self.cases.indices([subject]))
        position = plan.position_names.index(outcome.position)
        output = next(part.start for target, part in plan.target_slices() if target.column == outcome.target.column)
        images_VZYX = sample["images"].flatten(0, -5)[:, 0].cpu().numpy()
        shown = [image for image in images_VZYX if image.any()][-1:]
        heat = shown and grad_cam(
            network, lambda: sign * self._forward(network, sample)[0, position, output + column], shown[0].shape
        )
        return (shown[0], heat) if isinstance(heat, np.ndarray) else None
