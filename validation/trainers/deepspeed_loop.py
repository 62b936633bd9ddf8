"""Trains the model in ../bf16 on random tokens. Its last two arguments are a config and steps."""

import sys

import deepspeed
import torch
from transformers import LlamaForCausalLM

if __name__ == "__main__":
    torch.manual_seed(0)
    model = LlamaForCausalLM.from_pretrained("../bf16").train()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=sys.argv[-2]
    )
    for _ in range(int(sys.argv[-1])):
        tokens = torch.randint(128, (2, 32))
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
