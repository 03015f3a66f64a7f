from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from blockmap import TrainingLog


def test_tensorboard_reads_what_the_log_has_written(tmp_path):
    with TrainingLog(log_every=2, steps_done=10, writer=SummaryWriter(tmp_path)) as log:
        for loss in (1, 2, 4):
            log.step(loss, 8)
        log.evaluation(5, auc=0.75)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [(12, 1.5), (13, 4)]
    assert [(e.step, e.value) for e in events.Scalars("eval/auc")] == [(13, 0.75)]
