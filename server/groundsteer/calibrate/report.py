"""Writes the HTML report of a calibration."""

import json
from pathlib import Path
from typing import cast

from calibration_artifacts.profile import Profile
from groundsteer.calibrate import strength_search
from groundsteer.calibrate.form_validation import EVIDENCE_KEY
from groundsteer.calibrate.pipeline import Diagnostics
from groundsteer.reports import html

# By key of the profile's `evidence`.
TABLE_TITLES = {
    "decision": "Decision: each finalist against the plain model, with more kinds of request",
    EVIDENCE_KEY: "Yes/no questions in forms that were not in the training data",
    "trials": "Trials: each setting against the plain model, cross-validated over all images",
    strength_search.EVIDENCE_KEY: "MGAP and REVIS against the plain model, from the strongest settings down",
}


def write_report(path: Path, profile: Profile, diagnostics: Diagnostics) -> None:
    """Write the profile's recommendation and evidence, with `diagnostics`, to `path`."""
    evidence, tables, plots = dict(profile.metadata.evidence), {}, []
    for key, title in TABLE_TITLES.items():
        if rows := cast(list[dict[str, str]], evidence.pop(key, [])):
            tables[title] = [list(rows[0]), *(list(row.values()) for row in rows)]
    if diagnostics.ablations:
        tables["MGAP's ablations, at its default strength"] = [
            ["", "Tokens changed", "Manifold departure"],
            *(
                [name, *(f"{fraction:.1%}" for fraction in ablation)]
                for name, ablation in diagnostics.ablations.items()
            ),
        ]
    if diagnostics.auc_by_layer:
        plots.append(axes := html.create_figure("Hallucination detection by layer", "Layer", "AUC"))
        axes.axhline(0.5, color="grey", linewidth=1)
        for name, auc_by_layer in diagnostics.auc_by_layer.items():
            axes.plot(list(auc_by_layer), list(auc_by_layer.values()), marker=".", label=name)
    recommended = profile.recommended.model_dump(exclude_none=True)
    notes = [f"Recommendation: {json.dumps(recommended) if recommended else 'nothing'}"]
    notes += [f"{key}: {value}" for key, value in evidence.items()]
    html.write_page(path, f"Calibration of {profile.metadata.model.name}", notes, plots, tables)
