"""Test Dice, time and memory of a one-minute run on each real data set, judged by an independent scorer."""

import json
import tempfile
from pathlib import Path
from statistics import mean

from common import measure, parser_with_data, print_header, print_row, train

# Per data set: our recipe, and the patch (x, y, z) that suits the peer.
DATA_SETS = {
    "prostate": ("Prostate", (96, 96, 16)),
    "hippocampus": ("Hippocampus", (32, 48, 32)),
    "head_and_neck": ("HeadAndNeck", (48, 48, 48)),
}


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("names", nargs="*", default=list(DATA_SETS))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer_seconds", type=float, default=60, help="MONAI's training time; 0 leaves it out")
    options = parser.parse_args()

    def score(data: Path, predictions: Path) -> float:
        return json.loads(measure(options.peers / "score.py", data, predictions).output)["mean"]

    print_header(
        "Data",
        "Dice",
        "Each seed",
        "Gap to metrics.csv",
        "Whole process",
        "Peak memory",
        "MONAI Dice",
        "Our time / MONAI's",
        "Our memory / MONAI's",
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            (model, patch), data, folder = DATA_SETS[name], options.data / name, (options.keep or Path(scratch)) / name
            flags = {"model": model, "local_dataset": data, "max_time": options.seconds}
            runs = [train(folder / "ours", random_seed=seed, **flags) for seed in range(options.seeds)]
            dice = [score(data, run.test_folder) for run, _ in runs]
            gap = max(abs(value - run.test_scores["Dice"]) for value, (run, _) in zip(dice, runs, strict=True))
            seconds, peak_gb = max(cost.seconds for _, cost in runs), max(cost.peak_gb for _, cost in runs)
            beside = ["not run"] * 3
            if options.peer_seconds:
                script = options.peers / "monai_on_a_budget.py"
                peer = measure(script, data, folder / "monai", "--patch", *patch, "--seconds", options.peer_seconds)
                peer_dice = score(data, folder / "monai" / "predictions")
                beside = [f"{peer_dice:.3f}", f"{seconds / peer.seconds:.2f}", f"{peak_gb / peer.peak_gb:.2f}"]
            each = ", ".join(f"{value:.3f}" for value in dice)
            print_row(name, f"{mean(dice):.3f}", each, f"{gap:.5f}", f"{seconds:.0f} s", f"{peak_gb:.2f} GB", *beside)


if __name__ == "__main__":
    main()
