# The recommender with a schedule that is often quoted: σ from 0.8 to 0.3 over three epochs. Its ε is large.
#
# There is no budget to halt it, so the report shows what it costs. `recommender` keeps to ε = 3.

seed_everything: 0

data:
  class_path: lightning_dp.recipes.recommender.RatingsData
  init_args:
    path: null  # as for `recommender`
    batch_size: 1024

model:
  class_path: lightning_dp.recipes.recommender.Recommender
  init_args:
    private_metrics: null  # training or validation logs noised figures on that data, within ε

trainer:
  max_epochs: 3
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      noise_multiplier: 0.8
      max_grad_norm: 0.7
  callbacks:
    - class_path: lightning_dp.NoiseDecay
      init_args:
        final_ratio: 0.375  # 0.3 / 0.8
