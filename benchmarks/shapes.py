"""The planner on shapes of data that it was not tuned on. All are generated, but for the ten prostates."""

import json
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from scipy import ndimage

from common import parser_with_data, print_header, print_row, train

# Subjects, voxels and mm (x, y, z), the target's radius in mm, and channels. With three, no single one shows it.
SHAPES = {
    "thick slices": (20, (192, 192, 6), (0.8, 0.8, 9), 18, 1),
    "three channels": (20, (64, 64, 48), (2, 2, 2), 14, 3),
    "tiny lesion": (20, (96, 96, 64), (1, 1, 1), 1.8, 1),
    "2D": (40, (384, 384, 1), (1, 1, 1), 25, 1),
    "512 x 512 x 300": (6, (512, 512, 300), (0.8, 0.8, 1.2), 30, 1),
}


def write_generated(folder: Path, subjects: int, shape: tuple, spacing: tuple, radius: float, channels: int) -> Path:
    """A bright ellipsoid somewhere in a textured, noisy scan, beside darker or partly bright decoys."""
    extent = np.multiply(shape, spacing)
    for number in range(subjects):
        rng = np.random.default_rng(number)

        def ellipsoid(rng: np.random.Generator = rng) -> np.ndarray:
            centre, radii = rng.uniform(0.25, 0.75, 3) * extent, radius * rng.uniform(0.7, 1.3, 3)
            axes = zip(np.ogrid[: shape[0], : shape[1], : shape[2]], spacing, centre, radii, strict=True)
            return (
                sum((((index + 0.5) * mm - middle) / size).astype(np.float32) ** 2 for index, mm, middle, size in axes)
                < 1
            )

        target, images = ellipsoid(), []
        decoys = [ellipsoid() & ~target for _ in range(channels)]
        for channel in range(channels):
            image = ndimage.zoom(rng.normal(500, 30, (6, 6, 6)), np.divide((48, 48, 48), 6), order=1).astype(np.int16)
            image = image[np.ix_(*(np.arange(side) * 48 // side for side in shape))]
            image += rng.integers(-60, 60, shape, np.int16)
            image[target] += 150
            for other, decoy in enumerate(decoys):
                image[decoy] += 150 if other != channel else -150 * (channels == 1)
            images.append(image)
        for part, voxels in (("images", np.stack(images, -1)), ("labels", target.astype(np.uint8))):
            (folder / part).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([*spacing, 1])), folder / part / f"{number}.nii")
    return folder


def write_ten(data: Path, folder: Path) -> Path:
    """Ten of the training subjects, which the run splits seven, one and two."""
    ten = set(pd.read_csv(data / "splits.csv").query("split == 'train'")["subject"][::4][:10])
    description = json.loads((data / "dataset.json").read_text())
    cases = [case for case in description["training"] if Path(case["image"]).name.removesuffix(".nii.gz") in ten]
    cases = [{part: str(data.resolve() / path) for part, path in case.items()} for case in cases]
    folder.mkdir()
    (folder / "dataset.json").write_text(json.dumps(description | {"training": cases}))
    return folder


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("names", nargs="*", default=[*SHAPES, "ten prostates"])
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    print_header("Data", "Dice", "Spacing (mm)", "Patch", "Training", "Whole process", "Peak memory")
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "data"
            data = (
                write_generated(folder, *SHAPES[name])
                if name in SHAPES
                else write_ten(options.data / "prostate", folder)
            )
            run, cost = train(
                (options.keep or Path(scratch)) / name,
                model="Segmentation",
                local_dataset=data,
                max_time=options.seconds,
            )
            sizes = (
                " x ".join(f"{one:.3g}" for one in run.read("plan")[key]["value"])
                for key in ("working_spacing", "crop_size")
            )
            times = (f"{seconds:.1f} s" for seconds in (run.read("run")["seconds"]["train"], cost.seconds))
            print_row(name, f"{run.test_scores['Dice']:.3f}", *sizes, *times, f"{cost.peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
