"""A short training with the library that the first argument names, in the dtype of the second."""

import sys

import torch
from shadow import Shadow, language_model, loss_of, network, tokenizer

library, dtype = sys.argv[1], getattr(torch, sys.argv[2])
STEPS = int(sys.argv[3]) if len(sys.argv) > 3 else 40
LR = float(sys.argv[4]) if len(sys.argv) > 4 else 3e-5
OPTIONS = {"output_dir": "out", "max_steps": STEPS, "learning_rate": LR, "warmup_steps": 0.1}
OPTIONS |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
starts = torch.randint(3, 60, (200, 1), generator=torch.Generator().manual_seed(0))
rows = starts + torch.arange(16)
texts = [" ".join(map(str, row)) for row in rows.tolist()]


def transformers():
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(language_model(dtype), TrainingArguments(**OPTIONS), train_dataset=data)


def sft():
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data, config = Dataset.from_dict({"text": texts}), SFTConfig(bf16=False, **OPTIONS)
    return SFTTrainer(
        language_model(dtype), config, train_dataset=data, processing_class=tokenizer()
    )


def grpo():
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    config = GRPOConfig(bf16=False, num_generations=4, max_completion_length=3, **OPTIONS)
    data = Dataset.from_dict({"prompt": texts})
    return GRPOTrainer(
        language_model(dtype), reward, config, train_dataset=data, processing_class=tokenizer()
    )


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(torch.float32)

        def training_step(self, batch):
            return loss_of(self.net)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), LR)
            self.shadow = Shadow(optimizer)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    precision = "bf16-true" if dtype == torch.bfloat16 else "32-true"
    trainer = Trainer(max_epochs=STEPS // 20, accelerator="cpu", precision=precision, **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(range(20)))
    return module.shadow


if library == "lightning":
    lightning().write()
else:
    trainer = globals()[library]()
    shadow = Shadow(trainer.create_optimizer())
    trainer.train()
    shadow.write()
print("trained")
