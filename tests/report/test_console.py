from flax_extra.checkpoint import Checkpoint, SummaryLogger


def test_the_format(capsys):
    train = {"seconds_per_step": 1.45005803, "weights_l2norm": 14.02048969, "loss": 5.54690266}
    metrics = {"train": train, "eval": {"lnpp": 5.54723597}}
    checkpoint = Checkpoint(6, n_completed_steps=5, elapsed_time=7.2502, metrics=metrics)
    assert SummaryLogger()(checkpoint) is checkpoint
    assert capsys.readouterr().out == (
        "Step      6: Ran 5 train steps in 7.25 seconds\n"
        "Step      6: train seconds_per_step | 1.45005803\n"
        "Step      6: train   weights_l2norm | 14.02048969\n"
        "Step      6: train             loss | 5.54690266\n"
        "Step      6: eval              lnpp | 5.54723597\n"
        "\n"
    )


def test_long_names_and_odd_values_stay_aligned(capsys):
    metrics = {"validation": {"gain": -1.0}, "test": {"x": float("nan")}}
    SummaryLogger()(Checkpoint(1234567, metrics=metrics))
    assert capsys.readouterr().out.splitlines()[1:3] == [
        "Step 1234567: validation gain | -1.00000000",
        "Step 1234567: test          x | nan",
    ]


def test_no_metrics(capsys):
    SummaryLogger()(Checkpoint(0))
    assert capsys.readouterr().out == "Step      0: Ran 0 train steps in 0.00 seconds\n\n"


def test_a_preempted_checkpoint_shows_only_what_was_computed(capsys):
    metrics = {"train": {"loss": 1.0}, "eval": {"loss": float("nan")}}
    SummaryLogger()(Checkpoint(1, metrics=metrics, is_preempted=True))
    assert capsys.readouterr().out.splitlines()[1:] == ["Step      1: train loss | 1.00000000", ""]
