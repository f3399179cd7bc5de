"""Every number that decides how a budget is spent, each beside its reason.

"Recorded" refers to the runs in `benchmarks/curves.json`. Gains are in nats per word, where 0.01
is about 1% of the perplexity. Training settings are in `planning.recipe`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    # The final evaluation.
    whole_evaluation_share: float = 1 / 3
    """Of the budget, at most, for scoring both held-out splits whole. Only whole splits compare
    with published results, which is worth the 3% that a third fewer training tokens cost."""
    partial_evaluation_share: float = 0.08
    """Of the budget, for a part of each split, where the whole would take more."""
    untuned_share: float = 0.02
    """Of the budget, at most, for scoring the untuned base, which only explains the result."""
    longer_window_factor: int = 4
    window_tokens: int = 2048
    window_share: float = 0.15
    """A window so many times the trained one is tried on so many validation tokens, if that takes
    at most this share of the budget. The share costs 0.014, and the window gains several times
    that on long documents."""
    evaluation_margin: float = 1.15
    """On its estimated time: a shared machine's speed drifts by this much within minutes."""
    last_run_share: float = 0.25
    last_run_rate: float = 0.5
    """Of a full run's tokens and learning rate, for `--train-on-valid`. For bert-tiny on 16,000
    words that gained 0.05. The whole rate gained less, and repeating that text no more."""

    # Scoring the validation sample during a run.
    least_sample_words: int = 3000
    most_sample_words: int = 50_000
    """Two runs' difference has a standard error of about 0.005 on the least, and on the most, one
    that is below the noise between seeds."""
    sample_share: float = 0.005
    """Of a full run's time, for scoring the sample once, where that buys a larger sample."""
    checking_share: float = 0.03
    """Of a run's time, for all its checks. A run of several epochs gets one for each anyway."""
    most_checks: int = 8
    """Enough to draw a curve, and to keep weights from near its lowest point."""
    overfit_nats: float = 0.01
    overfit_checks: int = 3
    """A run stops after so many checks in a row that are so much worse than its best."""
    least_steps: int = 8
    """A budget that buys fewer is refused."""

    # The start.
    untuned_ratio: float = 1.35
    """For `--base auto` to give up the larger base. One was recorded 1.2 times worse, and won."""
    small_parameters: int = 20_000_000
    """In the blocks. The recorded bases have 0.4 million, or 40 million and more."""
    lstm_tokens: int = 1_000_000
    """From here an LSTM repays its slower steps in a small base. Recorded for bert-tiny: it gains
    0.014 after 0.6 million tokens and 0.071 after 3 million, and its slower steps cost 0.02."""
    adapter_tokens: int = 100_000
    """Up to here LoRA's faster steps repay its loss. Recorded for bert-base: it loses 0.027 after
    60,000 tokens and 0.047 after 240,000, and its speed is worth 0.03."""

    # Limits.
    pruning_share: float = 0.08
    """Of the budget, for choosing and refitting the shapes."""
    shift_tokens: int = 100_000
    """From here, a masked model that is pruned to a latency takes the shift readout, and more
    blocks. For bert-base, that was ahead after 60,000 tokens, and far behind in a short race."""
    shape_race_tokens: int = 2_000_000
    """That the whole base could train on. With fewer, and no time to spare, its shapes do not race.
    A pruned model is still learning fast: on a tenth of these, the race cost SmolLM2-135M 0.09,
    and its contenders were level. The threshold itself is an estimate."""
    least_kept_share: float = 0.6
    """Of its cost, for a pruned base to race a smaller one that fits whole. SmolLM2-135M at 70% of
    its work matched distilgpt2, which has 40% of that work."""
    most_unused_share: float = 0.6
    """Of a limit. If the largest base that fits leaves more, a larger is pruned to race it."""
    far_larger_ratio: float = 10
    """In the blocks' parameters. Such a base always races: distilgpt2 has 100 times bert-tiny's,
    and beat it with a fifth of them left."""
    front_share: float = 0.2
    """Of the budget, for training and scoring the smaller models. The winner loses about 0.025."""
    least_front_tokens: float = 0.1
    """Of the winner's. On fewer, a smaller model's perplexity would be a fifth too high."""

    # Short runs.
    race_share: float = 0.15
    """Of the budget, for comparing several bases. The final run loses about 0.014 by it."""
    short_run_share: float = 0.1
    """Of the budget, for trying moves where time is the limit. The final run loses 0.009 by it."""
    least_short_runs: int = 4
    least_short_steps: int = 500
    """With fewer or shorter runs, none is made. A short run favours what learns fast: recorded
    gains of an LSTM and of LoRA at a few hundred steps say little of those at the end."""
    final_multiple: int = 4
    """With `--steps N`, a short run has N steps, and the final run so many times N."""
    sampler_share: float = 0.5
    sampler_rounds: int = 10
    most_sampler_rounds: int = 200
    """`paper`, `random` and `tpe` spend this share on so many rounds, as the paper has ten, or on
    more where they can all be full runs."""

    # Moves.
    moves_per_coordinate: int = 2
    """From one incumbent: a number's step down and its step up."""
    least_valid_words: int = 500
    """On fewer, chance is larger than any recorded gain, so no move is tried."""
    run_noise_nats: float = 0.002
    """The least by which two runs differ for no reason. Recorded seeds differ by 0.003 to 0.006."""
    nats_per_log_tokens: float = 0.085
    """What e times as many training tokens gain, recorded for bert-tiny and bert-base on Penn
    Treebank. It prices a move's slower steps."""
    attempts: int = 3
    """A round that fails, or a job whose worker is lost or cannot start, is tried so many times."""
    diverged_rate_factor: float = 0.25
    """On the learning rate of a run that has diverged: two moves of that coordinate."""

    # Repeats, whose weights are averaged.
    repeat_share: float = 0.5
    """Of the budget, kept from the moves. Averaging 2 and 4 runs gained 0.012 and 0.020 in the
    recorded runs, which is as much as the best moves did."""
    most_repeats: int = 16
    """n runs give 1 - 1/n of all that averaging can gain."""
    shortest_repeat: float = 0.5
    """Of a full run. A run of half the length was recorded 0.01 to 0.06 behind."""
    averaging_gap_nats: float = 0.03
    """A run that is further behind the incumbent costs an average more than it brings."""
    exhausted_share: float = 0.75
    """Of the useful tokens. Past it, added budget buys other runs, and not a longer one."""

    # The teacher. "Tried" is bert-tiny on 15,000 words of bank queries, taught by SmolLM2-135M.
    least_student_parameters: int = 100_000
    """In the blocks. A quarter of bert-tiny's: a smaller model lacks capacity, and not text."""
    least_teacher_parameters: int = 100_000_000
    least_teacher_ratio: float = 2
    """To the student's. SmolLM2-135M was recorded far ahead of bases of half its size or less."""
    least_teaching_seconds: float = 120
    """To spare. Less would go on loading the teacher, and is not worth a download."""
    teacher_epochs: float = 2
    tuning_share: float = 0.3
    """Of the spare time, at most. The teacher that was tried still gained in its second epoch."""
    least_written_ratio: float = 3
    ample_written_ratio: float = 20
    most_written_ratio: float = 100
    """Written tokens for each real one. Tried: 4 gained 0.13 and 8 gained 0.36, where more runs
    gain 0.03. The two larger ratios, past which a larger teacher or more runs are the better use of
    time, are estimates."""
    least_taught_epochs: float = 12
    most_taught_epochs: float = 24
    """The student's tokens for each written one: planned, and if time is left. Tried: 16 beat 8 by
    0.05."""
    most_real_share: float = 0.4
    most_real_runs: float = 3
    """The real text is this share of the student's tokens, up to so many times the useful tokens.
    Tried: a share of 0.46, which was twice those tokens, beat 0.27 by 0.03 and 0.11 by 0.14.
    Three times those tokens were not yet too many."""
    control_share: float = 0.3
    """Of the budget, at most, for the run without a teacher, where the user has named one."""

    # Several GPUs.
    least_parallel_speedup: float = 1.3
    """For the final run to be data-parallel. Less would gain under 0.02, and add ways to fail."""


POLICY = Policy()
