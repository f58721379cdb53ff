"""Prints summaries of profiles."""

import json
import math
from typing import TYPE_CHECKING, TypeGuard

from groundsteer.reports import terminal

if TYPE_CHECKING:
    from calibration_artifacts.profile import Profile

# More columns would not fit a terminal's width.
_RECORDS_PER_TABLE = 3


def _format_recommendation(profile: "Profile") -> str:
    recommended = profile.recommended.model_dump(exclude_none=True)
    return json.dumps(recommended) if recommended else "nothing (no steering by default)"


def _format_method(profile: "Profile", method: str) -> str:
    metadata = profile.metadata
    parameters = getattr(metadata, method).model_dump(exclude={"quantiles"}, exclude_none=True)
    if method == "mgap" and profile.basis is not None:
        parameters["stored rank"] = len(profile.basis)
    if layers := profile.get_layers(method):
        parameters["layers"] = layers
    if method in metadata.expected_rates:
        parameters["expected rate"] = round(metadata.expected_rates[method], 3)
    return f"  {method}: " + ", ".join(f"{name} {value}" for name, value in parameters.items())


def _is_record_list(value: object) -> TypeGuard[list[dict[str, object]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) and row for row in value)


def _build_record_tables(title: str, records: list[dict[str, object]]) -> dict[str, list[list[str]]]:
    """Return tables with one column per record, because a record has too many keys for one row."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    tables = {}
    for start in range(0, len(records), _RECORDS_PER_TABLE):
        page = records[start : start + _RECORDS_PER_TABLE]
        page_title = title
        if len(records) > _RECORDS_PER_TABLE:
            page_count = math.ceil(len(records) / _RECORDS_PER_TABLE)
            page_title += f" (table {start // _RECORDS_PER_TABLE + 1} of {page_count})"
        tables[page_title] = [[key, *(str(record.get(key, "")) for record in page)] for key in keys]
    return tables


def print_profile(profile: "Profile") -> None:
    """Print the profile's model, methods, recommendation and calibration evidence."""
    metadata, model = profile.metadata, profile.metadata.model
    lines = [
        f"Model: {model.name} (hidden size {model.hidden_size}, {model.num_layers} layers, "
        f"revision {model.revision or 'unknown'})",
        f"Image preprocessing: {json.dumps(model.preprocessing)}",
        "Methods:",
        *(_format_method(profile, method) for method in metadata.methods),
        *(f"Claims probe: layer {layer}" for layer in profile.get_layers("claim")),
        *(f"Hindsight probe: layer {layer}" for layer in profile.get_layers("hindsight")),
        f"Recommendation: {_format_recommendation(profile)}",
        "Evidence:" if metadata.evidence else "Evidence: none",
        *(f"  {name}: {value}" for name, value in metadata.evidence.items() if not _is_record_list(value)),
    ]
    terminal.print_text("\n".join(lines))
    for name, value in metadata.evidence.items():
        if _is_record_list(value):
            terminal.print_tables(_build_record_tables(name, value))


def print_profile_list(profiles: dict[str, "Profile"], error_messages: dict[str, str]) -> None:
    """Print a table of `profiles`, then each load error. Both arguments are keyed by profile name."""
    rows = [
        [
            name,
            profile.metadata.model.name,
            ", ".join(profile.metadata.methods),
            _format_recommendation(profile),
        ]
        for name, profile in profiles.items()
    ]
    terminal.print_tables({"Profiles": [["Name", "Model", "Methods", "Recommendation"], *rows]})
    for name, error_message in error_messages.items():
        terminal.print_text(f"{name} cannot be used: {error_message}")
