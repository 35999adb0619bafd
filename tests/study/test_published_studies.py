"""The studies take hours, so an invalid setting in one must be found before it runs."""

import pytest

from experiments.publish import STUDIES, read_study_settings
from ns4ar_tf.study.grid_search import make_axes
from ns4ar_tf.study.plan import PlanSettings, make_rows


@pytest.mark.parametrize("name", [name for name in STUDIES if "command" not in STUDIES[name]])
def test_each_row_is_valid_and_has_trials_to_enclose_its_choice(name):
    settings = read_study_settings(STUDIES[name])
    settings.pop("directory", None)
    plan_names = PlanSettings.model_fields.keys() & settings.keys()
    plan = PlanSettings(**{key: settings.pop(key) for key in plan_names})
    rows = make_rows(plan, settings)
    assert plan.reference in {None, *(row.label for row in rows)}
    for row in rows if plan.grid else ():
        axes = make_axes(plan.grid, row.config.replace_values(row.config.presets[0]))
        assert 0 < 2 * len(axes) < plan.trials, row.label
