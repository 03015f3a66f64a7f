"""Why a job may not train on from its checkpoint. A script may still use the model."""

from __future__ import annotations

from .._errors import BadInput

NO_RESUME = (
    "the script does not call resume(), so its loop would start again on weights that are trained "
    "already. Keep the loop's counters in the dict of optimizer.resume(). If Trainer, Lightning or "
    "the script resumes from checkpoints of its own, use those alone: give `blockmap launch` "
    "--no-checkpoints in place of --checkpoints and --resume, or call configure(checkpoints=False)"
)
NO_PLACE = (
    "the state that resume() keeps does not say where the loop was after step {steps}. Keep the "
    "loop's counters and its DataLoader there, and remove that checkpoint to go on from the one "
    "before"
)
NO_STATE = "it lacks the state that the script had after step {steps}"
OTHER_SETTINGS = (
    "it is of a job whose optimizer began with other settings. Give this job a folder of its own"
)
OTHER_PLACE = "the script changed the state of resume() on its way to the first step"
OTHER_RATE = (
    "its first step has another rate than the one that followed step {steps}. Work the rate out "
    "from the state of resume()"
)
OTHER_STEP = (
    "its first step is not the one that followed step {steps}. Keep the data and seed its "
    "split, and give resume() the DataLoader and all that the loop carries from step to step, such "
    "as a hidden state, a scaler or a random generator. If the script shuffles by itself, seed "
    "that with the epoch's number"
)
OTHER_SHARES = (
    "it was saved in the middle of an epoch of {trainers} trainers, whose shares of the data were "
    "others. Finish that epoch on as many"
)
OTHER_LENGTH = (
    "the loader {name!r} has {now} batches, and had {saved} when it was saved. Keep the data and "
    "the batch size"
)
OVERWRITTEN = (
    "the script has replaced the restored weights with its own. Load the first weights before the "
    "optimizer is wrapped"
)


def refusal(reason: str) -> BadInput:
    return BadInput(
        f"the job cannot go on from its checkpoint, since {reason}. To train anew on a "
        "checkpoint's weights, use --continue-from, or configure(continue_from=...) when alone. To "
        "go on although batches may be repeated or left out, call configure(exact_resume=False)"
    )
