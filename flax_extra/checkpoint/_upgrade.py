"""Brings the checkpoint.json of an earlier format up to the current one."""

from flax_extra._internal.json_values import Json, from_json, to_json
from flax_extra.checkpoint._integrity import Checksums

# No checksum is negative, so no weights have this one.
_MATCHES_NO_WEIGHTS = -1


def upgraded(document: dict[str, Json], checksums: Checksums) -> tuple[dict[str, Json], Checksums]:
    """Returns what the current format would have for the same step."""
    if document["format"] == 1:
        document = _from_format_1(document)
    # Whatever lay in a step's folder at its commit was listed, the user's files too.
    own = ("checkpoint.json", "arrays/")
    checksums = {name: crc for name, crc in checksums.items() if name.startswith(own)}
    return _from_format_2(document), checksums


def _from_format_1(document: dict[str, Json]) -> dict[str, Json]:
    return {
        **document,
        "epoch": 0,
        "is_preempted": False,
        "loop_state": {},
        "optimizer_matches_params": True,
        "frozen": [],
        "bases": {},
    }


def _from_format_2(document: dict[str, Json]) -> dict[str, Json]:
    # `EarlyStopping` marked a stop with a key of its own.
    stage_state = from_json(document["stage_state"])
    marks = [key for key in stage_state if str(key).startswith("stopped/early_stopping/")]
    kept = {key: value for key, value in stage_state.items() if key not in marks}

    loop_state = dict(document["loop_state"])
    if "n_strikes" in loop_state:
        loop_state["n_counted_skips"] = loop_state.pop("n_strikes")

    was_edited = not document["optimizer_matches_params"]
    return {
        **document,
        "format": 3,
        "should_stop": bool(marks),
        "n_examples": None,
        "n_terms": None,
        "stage_state": to_json(kept, ("stage_state",)),
        "loop_state": loop_state,
        "params_checksum": _MATCHES_NO_WEIGHTS if was_edited else None,
        "statistics_checksum": None,
    }
