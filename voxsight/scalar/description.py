"""The data and the method of a scalar model, in the report's words."""

import numpy as np
import pandas as pd

from voxsight.scalar.config import ScalarModelBase
from voxsight.scalar.plan import ScalarPlan


def of_subjects(plan: ScalarPlan, labels_NPO: np.ndarray, numbers_VF: np.ndarray) -> dict[str, object]:
    labels = pd.DataFrame(labels_NPO.reshape(-1, len(plan.output_names)), columns=plan.output_names)
    rows: dict[str, object] = {}
    for target in plan.targets:
        for name, values in labels[target.outputs].items():
            if target.kind == "regression":
                rows[name] = f"mean {values.mean():.4g}, SD {values.std():.3g}"
            else:
                rows[name] = f"{values.sum():.0f} of {values.count()}"
    if numbers_VF.size:
        rows["Blank numerical cells"] = f"{np.isnan(numbers_VF).mean():.0%}"
    return rows


def of_method(config: ScalarModelBase, *, is_custom: bool) -> str:
    plan = config.plan
    inputs = [
        plan.image_size and f"images of {' x '.join(map(str, plan.image_size))} voxels",
        plan.scales and f"{len(plan.scales)} numerical columns",
        plan.categories and f"{len(plan.categories)} categorical columns",
    ]
    network = f"{plan.ensemble_size} averaged networks" if plan.ensemble_size > 1 else "one network"
    if plan.encoder_config:
        network += f" on a pretrained {plan.encoder_config['model_type']} encoder"
    text = (
        f"The model predicts {', '.join(target.column for target in plan.targets)} from "
        f"{' and '.join(map(str, filter(None, inputs)))}, with {'a custom network' if is_custom else network}."
    )
    if config.temperature_scaling and plan.monitor and any(target.kind != "regression" for target in plan.targets):
        text += " Probabilities were calibrated by temperature scaling on the validation subjects."
    return text
