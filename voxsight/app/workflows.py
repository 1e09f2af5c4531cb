"""Starting or resuming a run of whichever sort the config asks for."""

import os
from typing import Any

from voxsight.app import cross_validation
from voxsight.app.deployment import config_for, evaluate_into
from voxsight.app.discovery import create_config
from voxsight.app.resuming import record_config, restore_config
from voxsight.app.run_folder import Run, require_outputs_outside
from voxsight.app.training_run import carry_out, check_and_plan, record_findings, record_start, resume_training
from voxsight.errors import UserError
from voxsight.parallel.devices import choose_dtype, prepare_process
from voxsight.terminal import say
from voxsight.training.config import ModelConfigBase
from voxsight.training.model_folder import SavedModel
from voxsight.training.webhook import announcing


def train(config: ModelConfigBase) -> Run:
    """Train and test a model in a new run folder. `config` is left as it is."""
    config = config.unplanned_copy()
    with announcing(config.webhook_url, type(config).__name__) as announcement:
        prepare_process()
        choose_dtype(config)
        require_outputs_outside(config)
        if not config.train:
            return _evaluate_only(config)
        config.validate()
        say("Checking the data...")
        if config.number_of_cross_validation_splits:
            run = cross_validation.find_or_create(config)
            announcement["run"] = run.folder.name
            cross_validation.carry_on(run, config, {})
            return run
        started = check_and_plan(config)
        run = Run.create(config.output_to.expanduser(), type(config).__name__)
        announcement["run"] = run.folder.name
        with run.locked():
            record_start(run, config)
            carry_out(run, config, started)
    return run


def resume(folder: str | os.PathLike[str], config: ModelConfigBase | None = None, **changes: Any) -> Run:
    """Go on with a run, or extend it with a larger `num_epochs` or `max_time`.

    `config` is needed only for its class, where the run cannot find that again.
    """
    run = Run.open(folder)
    saved = run.read("config")
    if not saved["settings"]["train"]:
        raise UserError("This run only evaluated a model, so there is nothing to resume.")
    with announcing(changes.get("webhook_url", saved["settings"]["webhook_url"]), saved["model_name"]) as announcement:
        announcement["run"] = run.folder.name
        prepare_process()
        say("Checking the data...")
        config = config or create_config(run.find_config_class())
        if run.has_folds:
            fold = changes.pop("cross_validation_split_index", -1)
            config = restore_config(run, config, changes)
            record_config(run, config)
            cross_validation.carry_on(run, config.changed(cross_validation_split_index=fold), changes)
        else:
            with run.locked():
                resume_training(run, config, changes)
    return run


def _evaluate_only(config: ModelConfigBase) -> Run:
    if config.local_weights_path is None:
        raise UserError("--no-train needs a model. Give its folder with --local_weights_path.")
    model = SavedModel.open(config.local_weights_path)
    set_by_user = config.model_fields_set & {*config.prediction_fields, *config.evaluation_fields}
    config = config_for(model, config, {name: getattr(config, name) for name in set_by_user})
    config.pipeline.evaluation_subjects()
    run = Run.create(config.output_to.expanduser(), type(config).__name__)
    record_config(run, config)
    run.write("run", {"status": "testing"})
    record_findings(run, evaluate_into(config, model, run.test_folder, run.report))
    return run
