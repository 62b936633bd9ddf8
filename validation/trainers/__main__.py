"""Start real trainers on the CPU, and record what the reader, `run` and a float32 shadow say.

    python -m validation.trainers torchtune=ENV/bin/python axolotl=OTHER_ENV/bin/python

The trainers and their configs are in trainers.yaml. New results replace those of the same case.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from ulpfreeze import Prediction

HERE = Path(__file__).resolve().parent
TRAINERS = yaml.safe_load((HERE / "trainers.yaml").read_text())
TOLERANCE = 0.05  # between the progress of `run` and the shadow's
_ULPFREEZE = [sys.executable, "-m", "ulpfreeze"]
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(HERE / "shadow"), str(HERE.parent.parent)]),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}
_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"

Record = dict[str, Any]


def write_inputs(folder: Path) -> None:
    """Write a tiny random Llama in two formats, and rows of random words."""
    import tokenizers
    import torch
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="\0", bos_token="\1", eos_token="\2"
    )
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    for name, dtype in ("bf16", torch.bfloat16), ("fp32", torch.float32):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    generator = random.Random(0)
    rows = [
        {
            key: "".join(generator.choices("abcdefghijklmnopqrstuvwxyz    ", k=24))
            for key in ("instruction", "input", "output")
        }
        for _ in range(160)
    ]
    (folder / "data.json").write_text(json.dumps(rows, indent=0))


def call(command: list[str], folder: Path, python: Path) -> subprocess.CompletedProcess[str]:
    """Run a command with the interpreter's environment first on PATH, and log its output."""
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    environment = os.environ | _ENVIRONMENT | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    with (folder / "log.txt").open("a") as log:
        log.write(done.stdout + done.stderr)
    return done


def answer_in(path: Path) -> Record:
    prediction = Prediction.load(path)
    setup = prediction.setup
    assert setup is not None
    return {
        "stored": setup.stored,
        "master": setup.master_weights,
        "rounding": prediction.rounding,
        "trained": setup.trained,
        "harm": setup.harm,
        "progress": next(iter(prediction.values())).delivered_progress,
    }


def agrees_with_shadow(run: Record, shadow: Record) -> bool:
    """The shadow's `progress` has the dtypes that the optimizer updates as its keys."""
    stored = "bf16" if "bf16" in shadow["model"] else "fp32"
    updated = "bf16" if "bf16" in shadow["progress"] else "fp32"
    return (
        (run["stored"], run["master"]) == (stored, updated == "fp32")
        and run["progress"] is not None
        and abs(run["progress"] - shadow["progress"][updated]) <= TOLERANCE
    )


def start(trainer: Record, case: Record, folder: Path, python: Path) -> Record:
    folder.mkdir()
    config = trainer["base"] | case
    command = [part.format(here=HERE) for part in config.pop("command", trainer["command"]).split()]
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "config.json").write_text(json.dumps(config))
    done = call([*_ULPFREEZE, "run", "--out", "run.json", "--", *command], folder, python)
    record: Record = {"exit_code": done.returncode}
    if (folder / "run.json").exists():
        record["run"] = answer_in(folder / "run.json")
    if (folder / "shadow.json").exists():
        record["shadow"] = json.loads((folder / "shadow.json").read_text())
    if trainer.get("has_reader"):
        done = call([*_ULPFREEZE, "preflight", "config.yaml", "--json"], folder, python)
        (folder / "reader.json").write_text(done.stdout)
        record["reader"] = answer_in(folder / "reader.json") if done.stdout else None
    if "run" in record and "shadow" in record:
        record["shadow_agrees"] = agrees_with_shadow(record["run"], record["shadow"])
    if "run" in record and record.get("reader"):
        keys = ("stored", "master", "rounding", "trained")
        record["reader_agrees"] = all(record["run"][key] == record["reader"][key] for key in keys)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.trainers", description=__doc__)
    parser.add_argument("trainers", nargs="+", metavar="NAME=PYTHON", help=", ".join(TRAINERS))
    parser.add_argument("--case", action="append", help="start only the cases with this name")
    parser.add_argument("--out", type=Path, default=HERE / "results.json")
    arguments = parser.parse_args()
    pairs = [argument.partition("=")[::2] for argument in arguments.trainers]
    if not all(name in TRAINERS and Path(python).is_file() for name, python in pairs):
        parser.error(f"give NAME=PYTHON, with a path and one of {', '.join(TRAINERS)}")

    work = Path(tempfile.mkdtemp(prefix="trainers-"))
    print(f"The configs and logs are kept in {work}", flush=True)
    write_inputs(work)
    for name, path in pairs:
        trainer, python = TRAINERS[name], Path(path).absolute()
        packages = [trainer["package"], "torch", "transformers"]
        found = call([str(python), "-c", _VERSIONS, *packages], work, python)
        found.check_returncode()
        versions = dict(zip(packages, found.stdout.split(), strict=True))
        call([str(python), "-c", trainer.get("prepare", "")], work, python).check_returncode()
        for label, case in trainer["cases"].items():
            if arguments.case and label not in arguments.case:
                continue
            record = start(trainer, case, work / f"{name}-{label}", python)
            print(name, label, json.dumps(record), flush=True)
            results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
            results[f"{name}/{label}"] = {"versions": versions} | record
            arguments.out.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
