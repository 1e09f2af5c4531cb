"""What a run records about its settings and data, and whether a resume still matches that."""

from collections.abc import Mapping
from typing import Any

from voxsight.app.discovery import reference_to
from voxsight.app.run_folder import Run
from voxsight.data.modes import ModelExecutionMode
from voxsight.errors import Fault, UserError, refuse
from voxsight.files import digest
from voxsight.parallel.config import DeviceSettings
from voxsight.parallel.launch import attempt
from voxsight.settings import as_paths
from voxsight.training.config import ModelConfigBase

_BUDGET = {"num_epochs", "max_time"}
# The settings that leave what was already learned, and how it was judged, as it is.
_CHANGEABLE = _BUDGET | {
    *("local_dataset", "output_to", "cache_dir", "generate_report", "webhook_url", "histogram_interval"),
    *("checkpoint_interval", "checkpoints_to_keep", "early_stopping_patience", "early_stopping_min_delta"),
    *("pl_check_val_every_n_epoch", "breakdown_columns", "log_level", "num_dataload_workers", "detect_anomaly"),
    *("inference_on_train_set", "inference_on_val_set", "inference_on_test_set"),
    *DeviceSettings.model_fields,
}


def settings_of(config: ModelConfigBase) -> dict[str, Any]:
    """What the user set, as JSON, with paths that hold from any folder."""
    paths = {name: [str(path.resolve()) for path in as_paths(value)] for name, value in config}
    return config.as_json() | {name: own if len(own) > 1 else own[0] for name, own in paths.items() if own}


def record_config(run: Run, config: ModelConfigBase) -> None:
    source = reference_to(type(config))
    run.write("config", {"model_name": type(config).__name__, "source": source, "settings": settings_of(config)})
    if not run.has_folds:
        run.write("plan", config.plan.as_json())


def attempt_key(config: ModelConfigBase) -> str:
    """The same for each attempt that a launcher makes at one run."""
    name = attempt()[0]
    return name and digest(name, type(config).__name__, settings_of(config))


def earlier_attempt(config: ModelConfigBase) -> Run | None:
    """The run that this job had begun, before it was pre-empted or lost a worker."""
    paths = config.output_to.expanduser().glob(f"*_{type(config).__name__}/run.json") if attempt()[1] else ()
    runs = (Run(path.parent) for path in sorted(paths, reverse=True))
    return next(
        (run for run in runs if run.read("run").get("attempt") == attempt_key(config) and not run.is_finished), None
    )


def data_of(config: ModelConfigBase) -> dict[str, list[str]]:
    pipeline = config.pipeline
    return {
        subject: [mode.value, pipeline.dataset.fingerprints[subject]]
        for mode in ModelExecutionMode
        for subject in pipeline.subjects(mode)
    }


def restore_config(run: Run, config: ModelConfigBase, changes: Mapping[str, Any]) -> ModelConfigBase:
    """The run's own settings and plan, with the changes that a resume may make."""
    saved = run.read("config")
    if saved["model_name"] != type(config).__name__:
        raise UserError(f"The run trains {saved['model_name']}, not {type(config).__name__}. Leave out --model.")
    config = config.restored(saved["settings"])
    before, config = settings_of(config), config.changed(**changes)
    after = settings_of(config)
    changed = {name for name in after if after[name] != before[name]}
    if refused := sorted(changed - _CHANGEABLE):
        differences = "".join(f"\n- {name}: {before[name]} then, {after[name]} now" for name in refused)
        raise UserError(
            f"A resumed run must keep these settings:{differences}\n"
            "To go on with other settings, start a new run with --local_weights_path."
        )
    choices = {} if run.has_folds else run.read("plan")
    choices.pop("format_version", None)
    if changed & _BUDGET:
        # The new limit takes the old one's place, or a run that one limit ended could not be extended by the other.
        for name in _BUDGET - changes.keys():
            setattr(config, name, None)
        if not (config.num_epochs or config.max_time):
            raise UserError("A resumed run needs num_epochs or max_time.")
        choices["num_epochs"] = {"value": config.num_epochs, "reason": "set when the run was resumed"}
    config.validate()
    config.pipeline.subjects(ModelExecutionMode.TRAIN)
    _require_same_data(run.read("data")["subjects"], data_of(config))
    if not run.has_folds:
        config.adopt(config.pipeline.plan_type.from_json(choices))
    return config


def _require_same_data(before: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> None:
    def difference(subject: str) -> str:
        if subject not in now or subject not in before:
            return "It has been removed" if subject in before else "It has been added"
        if before[subject][0] != now[subject][0]:
            return f"It has moved from {before[subject][0]} to {now[subject][0]}"
        return "Its data has changed"

    fix = "Restore the data, or start a new run with --local_weights_path."
    changed = [subject for subject in {**before, **now} if before.get(subject) != now.get(subject)]
    refuse(Fault(subject, None, f"{difference(subject)} since the run began.", fix) for subject in changed)
