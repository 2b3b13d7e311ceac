"""Fine-tune a causal language model with LoRA, on notes of any length."""

import random

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, DataCollatorForSeq2Seq, LlamaConfig

from lightning_dp import DPStrategy, PrivacyBudget

PRETRAINED = None  # Name a model, such as "distilbert/distilgpt2". With none, a tiny one runs offline.


class LanguageModel(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = get_peft_model(network.train(), LoraConfig(r=4, target_modules="all-linear"))

    def training_step(self, batch):  # Each note's loss is the mean over its own tokens.
        return self.network(**batch, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], lr=5e-3)


if PRETRAINED:
    tokenizer, network = AutoTokenizer.from_pretrained(PRETRAINED), AutoModelForCausalLM.from_pretrained(PRETRAINED)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
else:
    tokenizer = ByT5Tokenizer()  # Its tokens are bytes. A vocabulary built from the notes would reveal their words.
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))

symptoms = ["cough", "fever", "rash", "chest pain"]
notes = [f"Seen for {' and '.join(random.sample(symptoms, random.randint(1, 2)))}." for _ in range(512)]
rows = [{**tokens, "labels": tokens["input_ids"]} for tokens in map(tokenizer, notes)]

# An ordinary collator: it pads to the longest note, and leaves the padding out of the loss.
loader = DataLoader(rows, batch_size=128, collate_fn=DataCollatorForSeq2Seq(tokenizer))
model = LanguageModel(network)
trainer = L.Trainer(max_epochs=2, strategy=DPStrategy(), callbacks=[PrivacyBudget(epsilon=3.0)])
trainer.fit(model, loader)

model.network.save_pretrained("adapter")  # Only the adapter was trained, so this is all that needs publishing.
report = trainer.strategy.report()
print(report)
