"""Test scores of the scalar and sequence models on real data, computed again from model_outputs.csv."""

import tempfile
from pathlib import Path
from statistics import mean

import nibabel
import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error, roc_auc_score

from common import measure, parser_with_data, print_header, print_row, train

MEDMNIST = ["breastmnist", "pneumoniamnist", "adrenalmnist3d_64"]
NAMES = [*MEDMNIST, "icu", "chest_visits", "hippocampus_volume"]


def flags_for(name: str, data: Path, scratch: Path) -> dict[str, object]:
    if name in MEDMNIST:
        return {"model": "MedMnist", "local_dataset": data / "medmnist" / f"{name}.npz"}
    if name == "icu":
        return {"model": "IcuMortality", "local_dataset": data / name}
    if name == "chest_visits":
        columns = {"subject_column": "patient_id", "sequence_column": "day", "label_value_column": "ever_in_icu"}
        return {"model": "Sequence", "local_dataset": data / name, **columns}
    return {"model": "Regression", "local_dataset": write_volume_table(data.resolve() / "hippocampus", scratch / name)}


def write_volume_table(source: Path, folder: Path) -> Path:
    """The label is the hippocampus's volume in cubic mm. The model sees only the image."""
    folder.mkdir()
    splits = pd.read_csv(source / "splits.csv")
    masks = (nibabel.load(source / "labelsTr" / f"{subject}.nii.gz") for subject in splits["subject"])
    volumes = [np.count_nonzero(mask.dataobj) * np.prod(mask.header.get_zooms()) for mask in masks]
    paths = [source / "imagesTr" / f"{subject}.nii.gz" for subject in splits["subject"]]
    splits.assign(path=paths, label=volumes).to_csv(folder / "dataset.csv", index=False)
    splits.to_csv(folder / "splits.csv", index=False)
    return folder


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print_header("Data", "Score", "Each seed", "Training", "Whole process", "Peak memory", "Beside it")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            flags = flags_for(name, options.data, Path(scratch)) | {"max_time": options.seconds}
            folder = (options.keep or Path(scratch)) / "runs" / name
            runs = [train(folder, random_seed=seed, **flags) for seed in range(options.seeds)]
            tables = [pd.read_csv(run.test_folder / "model_outputs.csv") for run, _ in runs]
            is_number = flags["model"] == "Regression"
            metric, score, style = ("MAE", mean_absolute_error, ".0f") if is_number else ("AUROC", roc_auc_score, ".3f")
            values = [score(table["label"], table["model_output"]) for table in tables]
            seconds, beside = max(cost.seconds for _, cost in runs), ""
            if name == "icu":
                peer = measure(options.peers / "icu_boosting.py", flags["local_dataset"])
                beside = f"boosted trees: {float(peer.output):.3f}, in {peer.seconds / seconds:.2f} of our time"
            if is_number:
                usual = pd.read_csv(flags["local_dataset"] / "dataset.csv").query("split == 'train'")["label"].mean()
                beside = f"predicting the training mean: {(tables[0]['label'] - usual).abs().mean():.0f}"
            training = max(run.read("run")["seconds"]["train"] for run, _ in runs)
            each = ", ".join(f"{value:{style}}" for value in values)
            peak_gb = max(cost.peak_gb for _, cost in runs)
            print_row(
                name,
                f"{metric} {mean(values):{style}}",
                each,
                f"{training:.0f} s",
                f"{seconds:.0f} s",
                f"{peak_gb:.2f} GB",
                beside,
            )


if __name__ == "__main__":
    main()
