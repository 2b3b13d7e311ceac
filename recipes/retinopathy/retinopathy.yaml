# Referable diabetic retinopathy from fundus photographs, at ε = 3 for each image.

seed_everything: 0  # fixes the initial weights; the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.retinopathy.FundusData
  init_args:
    path: null  # a folder in DeepDRiD's layout or Kaggle's; null trains on synthetic images
    batch_size: null  # a quarter of the training images: at most 256, or 4096 with a frozen backbone
    test_fraction: 0.2  # unused if the labels have a `split` column
    validation_fraction: 0.0  # part of the training split to hold out for tuning

model:
  class_path: lightning_dp.recipes.retinopathy.RetinopathyClassifier
  init_args:
    backbone: null  # any model in timm; null is DINOv2-small, or a small CNN on synthetic images
    finetune: false  # true trains the backbone too
    learning_rate: 0.05
    centre_budget_share: 0.08

trainer:
  max_epochs: 20
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      max_grad_norm: 1.5
      max_physical_batch_size: 64  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
