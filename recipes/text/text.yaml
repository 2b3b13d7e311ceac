# Classify the texts of a table with a head on a Hugging Face encoder, at ε = 3 for each person, or else each row.

seed_everything: 0  # fixes the order of a non-private run; the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.text.TextData
  init_args:
    path: null  # a CSV, TSV or Parquet file, or a folder with `train` and `test` or `dev`; null trains on synthetic texts
    text: null  # null finds a usual name: text, sentence, review, ...
    label: null  # null finds a usual name: label, class, sentiment, ...
    unit: null  # the column of the person to protect, or `row`; null finds a usual name: user_id, patient_id, ...
    batch_size: null  # a tenth of the units, up to a limit
    test_fraction: 0.2  # unused if the data has its own split
    validation_fraction: 0.0  # part of the training split to hold out for tuning

model:
  class_path: lightning_dp.recipes.text.TextClassifier
  init_args:
    backbone: null  # a model on huggingface.co, or a folder; null is e5-small-v2, or a tiny one on synthetic texts
    finetune: head  # for lora or full, start from the `text-lora` recipe
    classes: null  # a list of names, or a number; null is 0 and 1, no and yes, or negative and positive
    max_tokens: 128
    learning_rate: 0.1
    private_metrics: null  # training or validation logs noised figures on that data, within ε

trainer:
  max_epochs: 20
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      max_grad_norm: 1.0
      max_physical_batch_size: 8192  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
