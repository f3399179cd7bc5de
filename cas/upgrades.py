"""Bringing the JSON of studies of formats 1 to 4 up to today's records.

A study's row and its trials are written at different times, so each is known by its own keys.
"""

from typing import Any

from cas.records.trials import Progress
from cas.values import from_json

Json = dict[str, Any]


def upgrade_study(row: Json) -> Json:
    for record in filter(None, (row["settings"], row["start"])):
        for data in filter(None, (record.get("data"), record.get("old_data"))):
            data.setdefault("edition", 1)
    if not (plan := row["plan"]) or "tracks" not in plan:
        return row
    allowance = plan["allowance"]
    return row | {
        "plan": {
            "bases": [_base_plan(track, allowance["steps"]) for track in plan["tracks"]],
            "budget": {"seconds": row["total_seconds"], "kind": row["budget_kind"]},
            "seconds": allowance["alone_seconds"],
            "workers": allowance["workers"],
            "steps": allowance["steps"],
            "searches": row["settings"]["strategy"] not in ("start", "none", "train"),
            "sample_words": plan["sample_words"],
            "first_trial": plan["first_trial"],
            "is_exhausted": plan.get("used_up", False),
        }
    }


def _base_plan(track: Json, steps: int | None) -> Json:
    """Its rounds are given up: a study that is resumed goes on to its final run."""
    workload, renamed = track["workload"], {"strands": "interleaved_streams", "tether": "l2sp_rate"}
    workload.pop("old_text_tokens", None)
    traits = workload["traits"]
    traits.setdefault("is_decoder", traits["readouts"] == ["shift"] and not traits["memory"])
    half_held_out = round(workload["held_out_tokens"] / workload["tokens_per_word"] / 2)
    full_steps = track["useful_tokens"] // track["recipe"]["batch_tokens"]
    final_steps = steps and steps * track["shape"].get("final_slices", 4)
    return {
        "workload": workload | {"valid_words": workload.get("valid_words") or half_held_out},
        "recipe": {renamed.get(key, key): value for key, value in track["recipe"].items()},
        "schedule": {"steps": final_steps or max(1, full_steps), "checks": 4},
        "short_steps": steps or max(1, track["tokens"] // track["recipe"]["batch_tokens"] // 10),
        **{key: track[key] for key in ("start", "tokens", "useful_tokens")},
    }


def upgrade_trial(trial: Json) -> Json:
    """A slice of a longer run, or a run that was measured in seconds, ends where it has got to."""
    schedule, progress = trial["proposal"]["schedule"], _progress(trial["progress"])
    if "decays" not in schedule:
        return trial
    steps = (schedule["decays"] and schedule["steps"]) or progress["steps"]
    ending = None
    if trial["error"]:
        ending = "divergence" if trial["error"].startswith("Training diverged") else "error"
    elif trial["state"] == "complete":
        ending = "length" if progress["steps"] >= steps else "deadline"
        ending = "overfitting" if progress["fraction"] < 1 and schedule["decays"] else ending
    proposal = trial["proposal"] | {"schedule": {"steps": steps, "checks": schedule["checks"]}}
    return trial | {"proposal": proposal, "progress": progress, "ending": ending}


def read_progress(stored: Json, source: str) -> Progress:
    """From a checkpoint's header."""
    return from_json(Progress, _progress(stored), source)


def _progress(stored: Json) -> Json:
    return {key: value for key, value in stored.items() if key != "token_seconds"}
