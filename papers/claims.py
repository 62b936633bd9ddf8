"""The published claims. Each has a row in the write-up, whether or not it was tested."""

from __future__ import annotations

from typing import NamedTuple


class Claim(NamedTuple):
    text: str
    second_hand: bool = False  # from a third party's notes on the paper


PAPERS: dict[str, dict[str, Claim]] = {
    "The freeze: Shang, arXiv 2607.09800, version 1": {
        "mantissa-alone": Claim(
            "The freeze follows from a high-precision trajectory and the mantissa length alone."
        ),
        "gpt-mid-run": Claim(
            "A small GPT with bf16 weights freezes permanently just past mid-run."
        ),
        "gpt-four-steps": Claim("It does so within 4 steps of the prediction."),
        "gpt2-frozen": Claim(
            "GPT-2 124M's dense weights are frozen from initialization in both fp8 formats, "
            "as predicted."
        ),
        "gpt2-levels-off": Claim("Its validation loss levels off while fp32's keeps falling."),
        "stochastic": Claim(
            "Stochastic rounding removes the persistent freeze, and the same reference run "
            "predicts that."
        ),
        "regression": Claim("The freeze condition carries over to frozen-feature regression."),
        "emulator": Claim("It carries over to small networks, across a 128x range of precision."),
        "cnn": Claim("It carries over to a CNN on MNIST."),
    },
    "The freeze: the same paper, version 4": {
        "decoder-fails": Claim("The forecast fails its tests on an RMSNorm decoder.", True),
        "coverage": Claim("Its intervals contain the true value only 37% of the time.", True),
        "gpt2-rmse": Claim(
            "GPT-2's frozen-share curves are predicted with RMSE 0.004 to 0.006.", True
        ),
        "gpt2-losses": Claim(
            "Held-out loss after 3,000 steps, nearest / stochastic: fp32 5.055; "
            "E5M2 6.701 / 5.097; E4M3 6.219 / 5.076.",
            True,
        ),
        "gpt2-never-moved": Claim(
            "After 10,000 steps of nearest rounding, the never-moved share is 0.60 in E5M2 and "
            "0.41 in E4M3.",
            True,
        ),
        "gpt2-gap": Claim("Stochastic rounding closes 89 to 92% of the loss gap.", True),
    },
    "Gradient Agreement Filtering: Chaubard, Eddy and Kochenderfer, arXiv 2412.18052": {
        "gaf-accuracy": Claim(
            "Up to 18.2% better validation accuracy, on CIFAR-100 and CIFAR-100N-Fine."
        ),
    },
    "Gradient Agreement Filtering: the first author's public remarks": {
        "gaf-composition": Claim("Micro-batches need the same class composition."),
        "gaf-same-task": Claim("A language model's micro-batches need at least the same task."),
        "gaf-pure-noise": Claim("On pure noise, averaging memorizes and GAF does not."),
        "gaf-best-tau": Claim("A tau from 0.92 to 0.999 works best."),
        "gaf-tau-1.05": Claim("A tau of 1.05 is worse than averaging under 5% noise."),
        "gaf-tau-2": Claim("A tau of 2 equals averaging."),
        "gaf-adam": Claim("The result holds under Adam and AdamW."),
        "gaf-distance-2": Claim("A language model's micro-gradients can reach distance 2."),
        "gaf-gates": Claim(
            "Filtering by sign agreement or L2 distance does not beat cosine distance."
        ),
        "gaf-blocks": Claim("Whether filtering block by block works as well is open."),
    },
    "Zero-order RNN training: Chaubard and Kochenderfer, arXiv 2505.17852": {
        "cdrge-overfit": Claim("CD-RGE matches BPTT, or beats it by up to 19x, on overfitting."),
        "cdrge-transduction": Claim("The same on transduction."),
        "cdrge-language": Claim("The same on language modelling."),
        "cdrge-memory": Claim("It needs far less memory."),
    },
    "Related results": {
        "second-moment": Claim(
            "In bf16 at beta2 0.999, a share of 0.946 of Adam's second moments stall, and 0.825 "
            "under stochastic rounding (arXiv 2603.16731).",
            True,
        ),
        "remedies": Claim(
            "Stochastic rounding or Kahan summation brings bf16 training back to fp32's accuracy "
            "(arXiv 2010.06192).",
            True,
        ),
    },
}
CLAIMS = {key: claim for claims in PAPERS.values() for key, claim in claims.items()}
