"""Small folders of drawn photographs, in the layouts that the retinopathy recipe reads."""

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
