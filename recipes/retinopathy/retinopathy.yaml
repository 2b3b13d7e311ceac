# Diabetic retinopathy from fundus photographs, at ε = 3 for each patient.

seed_everything: 0  # fixes the initial weights; the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.retinopathy.FundusData
  init_args:
    path: null  # DeepDRiD, EyePACS, APTOS, class folders or a MedMNIST .npz; null trains on synthetic images
    unit: null  # patient or row; null is the patient if the data names one
    batch_size: null  # in units; null is all of them, up to a limit
    test_fraction: 0.2  # unused if the data has its own split
    validation_fraction: 0.0  # part of the training split to hold out for tuning

model:
  class_path: lightning_dp.recipes.retinopathy.RetinopathyClassifier
  init_args:
    backbone: null  # any model in timm; null is DINOv2-small, or a small CNN on synthetic images
    finetune: false  # true trains the backbone too
    learning_rate: 0.07
    centre_budget_share: 0.2
    specificity: 0.9  # where sensitivity is reported
    private_metrics: null  # training or validation logs noised figures on that data, within ε

trainer:
  max_epochs: 20
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      max_grad_norm: 0.5
      max_physical_batch_size: 64  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
