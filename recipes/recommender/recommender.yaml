# Whether a user will like an item, from ratings or clicks, at ε = 3 for each user.

seed_everything: 0  # the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.recommender.RatingsData
  init_args:
    path: null  # MovieTweetings, MovieLens or a CSV, as a file or its folder; null trains on synthetic ratings
    catalogue: null  # a public list of items; null is the one in a published set's folder, or else hashes the ids
    scale: null  # the highest rating, or 1 for clicks; needed unless the format fixes it
    batch_size: null  # all users, in equal steps of at most 16384
    test_fraction: 0.1
    validation_fraction: 0.0  # part of the training ratings to hold out for tuning

model:
  class_path: lightning_dp.recipes.recommender.Recommender
  init_args:
    learning_rate: null  # 0.4 / √steps
    shrinkage: 0.8
    private_metrics: null  # training or validation logs noised figures on that data, within ε

trainer:
  max_epochs: 40
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      max_grad_norm: 0.6
      max_physical_batch_size: 1024  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
    - class_path: lightning_dp.NoiseDecay
      init_args:
        final_ratio: 0.9
