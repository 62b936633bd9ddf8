"""Every tuned constant of the forecast, under what it was set on.

A `SIGMA` is a standard deviation of the log of the update's size over the weights'. A pair is for
updates that are smaller than modelled, and for larger ones. A `DRIFT` adds to it with the distance
from a step whose updates were seen, and is its size a whole run away.

The tuning runs are `validation.studies.evidence`'s models, but for the LSTM, on seeds that no study
reports. Their results are not stored. Never tune on a seed that a study reports.
"""

# For checkpoints with optimizer state. Set on the tuning runs.
STATE_SIGMA = 0.025  # between an fp32 run and its low-precision twin
NORMALIZED_DRIFT, GRADIENT_DRIFT = 0.15, 0.7  # by `UpdateScale`
SILENT = 1e-3  # of the usual update: a coordinate that gets all but no gradient
SPARSE_DRIFT = 2.0  # times the silent share, since sparse gradients get sparser
NOISE = 0.05  # of the margin, from step to step
NOISE_SIGMA = 0.3  # of the log of that noise, which is itself an estimate
SPIKY_STEPS = 0.03  # the share of steps whose batch has twice the noise
DIP_STEPS = 3.0  # that a dip under the threshold lasts
FEWEST_COUNTED = 5  # steps, to measure the noise from
SOME_IDLE = 0.05  # an idle share that may have moved before the first checkpoint

# For weights and a schedule. Set on the tuning runs.
MODEL_SIGMA = (0.14, 0.08)
UNSEEN_SIGMA = (0.22, 0.1)  # with no second checkpoint to show how sparse the gradients are
MAYBE_IDLE_SIGMA = 2.0  # the same, where many coordinates may get none
STILL = 0.02  # of a random walk's distance: all but no gradient
SPARSE_POWER, SPARSEST = 2.0, 0.35  # the update's size is the moving share to this power, or this
SPARSE_SIGMAS = 1.5  # that correction, in standard deviations of its own error
NOT_ADAM = 0.15  # of a random walk's distance, for the farthest tenth of a tensor
DECAY_ROUNDING = 1e-4  # of a weight: what float32's rounding of the decay may add up to
SETTLED = 50  # steps, after which Adam's updates have their usual size
STEADY_SIGMA, STEADY_FADES = 0.8, 100  # a run's first gradients can agree, for so many steps
UNBOUNDED_HEADROOM = 1.6  # how much that can enlarge an update that is not normalized

# For the weights' movement and growth. Set on the tuning runs.
WALK_SIGMA = 0.55
TURNING_BACK = 0.91  # real steps undo each other a little, as if their momentum were this less
GROWTH_AT_FIRST, GROWTH = 1.2, 0.8  # variance gained over a random walk's: from step 0, and later
GROWTH_SIGMA = 0.3  # in the log of the magnitudes, once growth is all that they consist of
LEAST_VARIANCE = 0.25  # of a checkpoint's, for the steps before it

# For LoRA. Set on `validation.studies.adapters`'s runs, under seed 100.
STEADIEST = 0.8  # of a gradient's mean square
FROM_ZERO = 0.75  # B's size goes with this power of the sum of the rates

# For dead ReLUs. Set on the CNN, under seeds 100 to 103.
DEAD, DIES_AT = 0.05, 20  # of the usual update; and the step of such a unit's last gradient

# For vocabulary heads. Set on GPT-2, with other text than that of `validation.studies.preflight`.
VOCABULARY = 8000  # rows, from which a table is taken to have one for each token
HEAD_SNR = 0.4  # a head's rows for the tokens that a batch lacks all get one steady push
HEAD_SIGMA = (0.4, 0.3)
SIGNAL_FADES = 500  # steps

# For other optimizers than Adam. Each rule's own constants are in its file. All were set on
# `validation.studies.optimizers`'s runs, under seed 100.
GRADIENT_SHARE = (
    0.5  # a tensor's part in the gradient's squared norm goes with this power of its size
)
LIKE_STATE_SIGMA = 0.04  # for an update that has only the size of the last
UNKNOWN_RULE_SIGMA = 1.0  # Lion's and Adafactor's updates are over 4 times Adam's

# Rules of thumb. What they were set on is not recorded.
DECAY_TOLERANCE = 1e-3  # of a gap's shrinkage: how closely idle coordinates must agree on it
MANY_STILL = 5 * STILL  # a share of still coordinates that is more than chance
TOO_FAR = 3  # times the root of a gap's steps, in a random walk's distances: beyond Adam's reach
SAME_RATE = 0.1  # a group whose rate is this near the main one's, relatively, has its schedule
PRIOR_STEPS = 3  # the weight of `NOISE` against a measured noise
LUCKY_NOISE = 3  # the most that the true noise is taken to be, over the measured
SMOOTHING_PARTS, SMOOTHING_POWER = 10, 0.4  # the window is 1 / parts of the run at the usual noise
