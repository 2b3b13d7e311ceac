# Retinopathy with the setting that is often quoted: ε = 3, C = 1, σ = 0.6. The budget halts it.
#
# So little noise is affordable only for a few small batches. `retinopathy` learns more from the same ε.

seed_everything: 0  # fixes the initial weights; the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.retinopathy.FundusData
  init_args:
    path: null  # as for `retinopathy`; null trains on synthetic images
    steps_per_epoch: 150  # with batches much larger than this gives, the first step alone would cost more than ε

model:
  class_path: lightning_dp.recipes.retinopathy.RetinopathyClassifier
  init_args:
    learning_rate: 0.02
    private_metrics: null  # training or validation logs noised figures on that data, within ε

trainer:
  max_epochs: 20
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      noise_multiplier: 0.6
      max_grad_norm: 1.0
      max_physical_batch_size: 64  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
