"""Brings the checkpoint.json of an earlier format up to the current one."""

from flax_extra._internal.json_values import Json, from_json, to_json

# No checksum is negative, so no weights have this one.
_MATCHES_NO_WEIGHTS = -1


def upgraded(document: dict[str, Json]) -> dict[str, Json]:
    """Returns the document that the current format would have for the same step."""
    if document["format"] == 1:
        document = _from_format_1(document)
    if document["format"] == 2:
        document = _from_format_2(document)
    return document


def without_users_files(checksums: dict[str, str]) -> dict[str, str]:
    """Format 2 listed whatever lay in a step's folder when it was committed."""
    own = ("checkpoint.json", "arrays/")
    return {name: crc for name, crc in checksums.items() if name.startswith(own)}


def _from_format_1(document: dict[str, Json]) -> dict[str, Json]:
    return {
        **document,
        "format": 2,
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
