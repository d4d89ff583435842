"""The vote of several part classifiers on one car."""

import tempfile
from collections.abc import Sequence
from copy import deepcopy

import polars as pl
from ml_collections import ConfigDict

from carjax.config import override
from carjax.jobs.evaluate import evaluate
from carjax.jobs.run_folder import Run

TRUTH, ANSWER = ("make", "model"), ("predicted_make", "predicted_model")


def vote_of_runs(points: Sequence[tuple[ConfigDict, Run]]) -> dict[str, float]:
    """Tests each run on its own part's photos, and returns the accuracy of their vote."""
    answers = []
    for config, run in points:
        with tempfile.TemporaryDirectory() as folder:
            tested = (
                evaluate(run, override(deepcopy(config), {"eval.report": False}), folder).workdir
                / "predictions.csv"
            )
            answers.append(pl.read_csv(tested, infer_schema=False, glob=False))
    return vote(answers)


def vote(answers: Sequence[pl.DataFrame]) -> dict[str, float]:
    """Returns the vote's metrics, given each part's predictions.csv.

    Close-ups are not grouped by car, so the n-th photo of each part of a model stands for one.
    The model with the most votes wins, and in a tie the one with more probability behind it.
    """
    ballots = pl.concat(
        table.select(
            *TRUTH,
            *ANSWER,
            weight=pl.col("model_probability").cast(float),
            car=pl.int_range(pl.len()).over(TRUTH),
        )
        for table in answers
    )
    voters = pl.len().over(*TRUTH, "car")
    ballots = ballots.filter(voters == voters.max().over(TRUTH))
    counts = ballots.group_by(*TRUTH, "car", *ANSWER).agg(pl.len(), pl.sum("weight"))
    winners = counts.sort("len", "weight", *ANSWER).unique([*TRUTH, "car"], keep="last")
    right_make = pl.col("make") == pl.col("predicted_make")
    scored = winners.with_columns(
        right_make=right_make, right=right_make & (pl.col("model") == pl.col("predicted_model"))
    )
    return {
        "test/make/top1": scored.select(pl.mean("right_make")).item(),
        "test/model/top1": scored.select(pl.mean("right")).item(),
        "test/model/top1_per_class": scored.group_by(TRUTH)
        .agg(pl.mean("right"))
        .select(pl.mean("right"))
        .item(),
    }
