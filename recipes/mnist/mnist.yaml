# Handwritten digits with a linear model on fixed scattering features, at ε = 3 for each image.

seed_everything: 0  # the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.mnist.DigitData
  init_args:
    path: null  # an .npz, its folder, or a torchvision root; null trains on synthetic digits
    download: false  # true lets torchvision fetch MNIST into `path`
    batch_size: null  # a twelfth of the training images, at most 4096
    validation_fraction: 0.0  # part of the training split to hold out for tuning

model:
  class_path: lightning_dp.recipes.mnist.DigitClassifier
  init_args:
    classes: 10  # public: it is never read from the labels
    deskew: true  # centre each image and take out its slant
    learning_rate: 0.05
    centre_budget_share: 0.02
    whitening_budget_share: 0.02
    private_metrics: null  # training or validation logs noised figures on that data, within ε

trainer:
  max_epochs: 20
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      max_grad_norm: 0.3  # low, so that digits which are nearly right still pull at full strength
      max_physical_batch_size: 1024  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
