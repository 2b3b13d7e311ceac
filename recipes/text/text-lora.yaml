# Classify texts as `text` does, and train LoRA adapters in the encoder too, which is far slower.

seed_everything: 0  # fixes the adapters' initial weights; the privacy noise and the batches never use it

data:
  class_path: lightning_dp.recipes.text.TextData
  init_args:
    path: null  # as for `text`; null trains on synthetic texts
    batch_size: null  # a tenth of the units, up to a limit

model:
  class_path: lightning_dp.recipes.text.TextClassifier
  init_args:
    backbone: null  # a model on huggingface.co, or a folder; null is e5-small-v2, or a tiny one on synthetic texts
    finetune: lora  # full trains every weight
    lora_rank: 8
    classes: null  # a list of names, or a number; null is 0 and 1, no and yes, or negative and positive
    max_tokens: 128
    learning_rate: 0.1
    backbone_learning_rate: null  # 1e-3 for lora, 1e-4 for full

trainer:
  max_epochs: 3
  strategy:
    class_path: lightning_dp.DPStrategy
    init_args:
      max_grad_norm: 1.0
      max_physical_batch_size: 64  # limits memory only
  callbacks:
    - class_path: lightning_dp.PrivacyBudget
      init_args:
        epsilon: 3.0
