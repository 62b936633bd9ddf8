"""What casting or merging loses of SmolLM2 fine-tunings, and how much their bf16 copy changes.

The runs have the same length as the published ones that `papers.studies.export` compares them with.
"""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ulpfreeze
from validation.context import Context, Result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = {"full-1e-06": 1e-6, "full-3e-06": 3e-6, "full-1e-05": 1e-5, "lora-1e-04": 1e-4}
_WINDOW, _HELD_OUT = 64, 12  # tokens; windows


def run(context: Context) -> None:
    steps, names = context.pick(smoke=(2, ["full-1e-05", "lora-1e-04"]), cpu=(30, list(RUNS)))
    for name in names:
        config = {"model": "tiny" if context.tiny else MODEL, "steps": steps, "lr": RUNS[name]}
        config |= {"window": _WINDOW, "held_out": _HELD_OUT, "lora": "lora" in name}
        context.run(name, partial(_measure, context, config), config=config, data=context.text())


def _measure(context: Context, config: dict[str, Any]) -> Result:
    from peft import LoraConfig, get_peft_model

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        base, windows = _base(context, folder)
        model, held_out = _load(base), windows[-_HELD_OUT:]
        losses, lr, steps = {"base": _loss(model, held_out)}, config["lr"], config["steps"]
        schedule = ulpfreeze.Schedule(lr, steps, "constant")
        forecast = ulpfreeze.preflight(model, schedule, master=True, weight_decay=0)["bf16"]
        torch.manual_seed(0)
        if config["lora"]:
            model = get_peft_model(
                model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
            )
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr, weight_decay=0, fused=True)
        with ulpfreeze.record(model, optimizer, sample=16384, master=True) as recording:
            for window in windows[:steps, None]:
                model(window, labels=window).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        losses["fp32"] = _loss(model, held_out)
        model.save_pretrained(folder / "tuned")
        del model, optimizer, trained
        for rounding in ("nearest", "stochastic"):
            exported = ulpfreeze.export(base, folder / "tuned", "bf16", rounding, folder / rounding)
            cast = exported["bf16"]
            losses[rounding] = _loss(_load(folder / rounding), held_out)
    copies = {"recorded": ulpfreeze.predict(recording)["bf16"], "preflight": forecast}
    return {
        "loss": losses,
        "nearest": vars(cast.nearest),
        "stochastic": vars(cast.stochastic),
        **{
            name: {"changed_share": copy.changed_share, "shown_share": copy.shown_share}
            for name, copy in copies.items()
        },
    }


def _base(context: Context, folder: Path) -> tuple[str, Tensor]:
    """A model in bf16, and windows of the text as its tokens."""
    import transformers

    text = context.text()
    if context.tiny:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=text.classes, num_hidden_layers=1, **sizes)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "base")
        return str(folder / "base"), text.train[: 20 * _WINDOW].view(-1, _WINDOW).long()
    letters = "".join(text.alphabet[code] for code in text.train[:20_000].tolist())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(letters)["input_ids"])
    return MODEL, tokens.unfold(0, _WINDOW, _WINDOW)


def _load(source: str | Path) -> Any:
    """Load in float32, so that every model is evaluated in the same arithmetic."""
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def _loss(model: Any, windows: Tensor) -> float:
    return float(model(windows, labels=windows).loss)
