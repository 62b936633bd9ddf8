"""Every tuned constant of the forecast, grouped by the runs that it was tuned on.

A `SIGMA` is a standard deviation of log(update size / weight size). A pair gives one for updates
that are smaller than modelled, and one for larger updates. A `DRIFT` is a sigma that grows with
the distance from a step whose updates were seen, and has that value a whole run away.

The tuning runs are the models of `validation.studies.evidence`, apart from the LSTM, on seeds that
no study reports. Their results are not stored. Never tune on a seed that a study reports.
"""

# For checkpoints with optimizer state. Tuned on the tuning runs.
STATE_SIGMA = 0.025  # between an fp32 run and the same run in low precision
NORMALIZED_DRIFT, GRADIENT_DRIFT = 0.15, 0.7  # by `UpdateScale`
NO_GRADIENT = 1e-3  # a weight whose update is under this share of the typical one gets no gradient
SPARSE_DRIFT = 2.0  # added drift, times the share with no gradient: sparse gradients get sparser
NOISE = 0.05  # the step-to-step standard deviation of the margin (see `timing`)
NOISE_SIGMA = 0.3  # the error in the log of that noise, which is itself an estimate
SPIKY_STEPS = 0.03  # the share of steps whose batch has twice the noise
DIP_STEPS = 3.0  # how many steps a dip under the threshold lasts
MIN_COUNTED_STEPS = 5  # needed to measure the noise
NOTABLE_IDLE = (
    0.05  # above this idle share, allow for weights that moved before the first checkpoint
)

# For weights and a schedule. Tuned on the tuning runs.
MODEL_SIGMA = (0.14, 0.08)
ONE_CHECKPOINT_SIGMA = (0.22, 0.1)  # no second checkpoint shows how sparse the gradients are
MAYBE_IDLE_SIGMA = 2.0  # replaces the first of those where many weights may get no gradient
UNMOVED = 0.02  # a weight that went under this share of a random walk's distance had no gradient
SPARSE_POWER = 2.0  # sparse updates are smaller, by the share of weights that moved to this power,
MIN_SPARSE_FACTOR = 0.35  # but by this factor at most
SPARSE_SIGMAS = 1.5  # the size of that correction, in standard deviations of its own error
TOO_NEAR = 0.15  # Adam takes the farthest tenth of a tensor beyond this share of a random walk
DECAY_ROUNDING = 1e-4  # the share of a weight that float32 rounding of weight decay may add up to
SETTLED_STEP = 50  # from this step on, Adam's updates have their typical size
STEADY_SIGMA = 0.8  # a run's first gradients can agree, which makes the updates larger,
STEADY_STEPS = 100  # and that fades over this many steps
UNNORMALIZED_HEADROOM = 1.6  # how much it can enlarge an update that is not normalized

# For the weights' movement and growth. Tuned on the tuning runs.
WALK_SIGMA = 0.55
MOMENTUM_FACTOR = 0.91  # real steps partly undo each other, as if momentum were scaled by this
# The variance that weights gain, relative to a random walk's: from step 0, and from a later step.
GROWTH_FROM_START, GROWTH = 1.2, 0.8
GROWTH_SIGMA = 0.3  # in the log of the magnitudes, once they consist of modelled growth alone
MIN_EARLIER_VARIANCE = 0.25  # before a checkpoint, weights have at least this share of its variance

# For weights that stick. Fitted by `validation.studies.calibration`.
STICKING_SPEED = 1.0  # the variance of a stored weight's walk, relative to the modelled one
# A gradient exceeds x times its RMS with a chance of SPIKE_CHANCE * x ** -SPIKE_POWER.
SPIKE_CHANCE, SPIKE_POWER = 0.6, 3.0

# For LoRA. Tuned on the runs of `validation.studies.adapters`, under seed 100.
MAX_STEADY_SHARE = 0.8  # of a gradient's mean square
LORA_B_POWER = 0.75  # B's size grows with this power of the summed learning rates

# For dead ReLUs. Tuned on the CNN, under seeds 100 to 103.
DEAD_UPDATE = 0.05  # a unit whose update is under this share of the typical one is dead
DEATH_STEP = 20  # the step of such a unit's last gradient

# For vocabulary heads. Tuned on GPT-2, with other text than that of `validation.studies.preflight`.
MIN_VOCABULARY = 8000  # a matrix with this many rows is assumed to have one for each token
HEAD_SNR = 0.4  # the head's rows for tokens that a batch lacks all get the same steady gradient
HEAD_SIGMA = (0.4, 0.3)
SIGNAL_STEPS = 500  # the number of steps over which that signal halves

# For optimizers other than Adam. Tuned on the runs of `validation.studies.optimizers`, under seed
# 100. Each rule's own constants are in its file.
GRADIENT_SHARE_POWER = 0.5  # a tensor's share of the squared gradient norm grows as size ** this
INEXACT_STATE_SIGMA = 0.04  # for a rebuilt update that only has the size of the real one

# Rules of thumb. What they were tuned on is not recorded.
DECAY_TOLERANCE = 1e-3  # how closely idle weights must agree on their shrinkage, relative to it
MANY_UNMOVED = 5 * UNMOVED  # a share of unmoved weights that is more than chance
TOO_FAR = 3  # Adam cannot go this many random walks far, times the root of the steps taken
PRIOR_STEPS = 3  # the weight of `NOISE` against a measured noise, in counted steps
MAX_NOISE_RATIO = 3  # the true noise is assumed to be at most this many times the measured one
# At the typical noise the smoothing window is 1 / PARTS of the run. It grows as noise ** POWER.
SMOOTHING_PARTS, SMOOTHING_POWER = 10, 0.4
