"""Small folders of drawn photographs, in the layouts that the retinopathy recipe reads."""

import numpy as np
from torchvision.transforms.functional import to_pil_image

from lightning_dp.recipes.retinopathy.synthetic import synthetic_photographs


def kaggle_folder(root, count=40):
    (root / "train_images").mkdir(parents=True)
    lines = ["id_code,diagnosis"]
    for index, (image, grade) in enumerate(synthetic_photographs(count, 32, seed="kaggle")):
        to_pil_image(image).save(root / "train_images" / f"{index:04d}.{'png' if index % 2 else 'jpeg'}")
        lines.append(f"{index:04d},{grade}")
    (root / "train.csv").write_text("\n".join(lines) + "\n")
    return root


def deepdrid_folder(root, patients=12):
    """Every fourth patient is in the validation split. `patient_DR_Level` is 4 throughout, and must be ignored."""
    (root / "images").mkdir(parents=True)
    lines = ["patient_id,image_id,image_path,left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level,split"]
    for index, (image, _) in enumerate(synthetic_photographs(2 * patients, 32, seed="deepdrid")):
        patient, right = divmod(index, 2)
        name = f"{patient}_{'lr'[right]}1"
        to_pil_image(image).save(root / "images" / f"{name}.jpg")
        eyes = f",{index % 5}" if right else f"{index % 5},"
        lines.append(f"{patient},{name},images/{name}.jpg,{eyes},4,{'training' if patient % 4 else 'validation'}")
    (root / "labels.csv").write_text("\n".join(lines) + "\n")
    return root


def eyepacs_folder(root, patients=12, images="train"):
    (root / images).mkdir(parents=True)
    lines = ["image,level"]
    for index, (image, grade) in enumerate(synthetic_photographs(2 * patients, 32, seed="eyepacs")):
        name = f"{index // 2}_{('left', 'right')[index % 2]}"
        to_pil_image(image).save(root / images / f"{name}.jpeg")
        lines.append(f"{name},{grade}")
    (root / "trainLabels.csv").write_text("\n".join(lines) + "\n")
    return root


def image_files(root, *names):
    for name, (image, _) in zip(names, synthetic_photographs(len(names), 32, seed="files"), strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(root / name)
    return root


def medmnist_file(path, **replaced):
    arrays = {}
    for part, count in {"train": 12, "val": 4, "test": 6}.items():
        images, grades = synthetic_photographs(count, 28, seed=part).tensors
        arrays[f"{part}_images"] = images.permute(0, 2, 3, 1).contiguous().numpy()
        arrays[f"{part}_labels"] = grades[:, None].byte().numpy()
    np.savez_compressed(path, **{name: array for name, array in (arrays | replaced).items() if array is not None})
    return path
