import pandas as pd
import pytest

from ns4ar_tf.utils.spreadsheets import escape_csv_formulas

FORMULAS = ["=1+1", " =A1", "\t=A1", "@SUM(A1)", "-2+cmd|' /C calc'!A0", "+Sheet!A1", "+\nSUM(1)"]
FORMULAS += ["+1+1", "-2+3", "-A1", "+4412", "@handle", "-5\n+1"]
IDS = ["-5", "-0.25", "a-1", "a=b", "Up (2009)", "007", ""]


@pytest.mark.parametrize("dtype", [object, "string", None])
def test_only_formulas_get_an_apostrophe(dtype):
    table = pd.DataFrame({"item": pd.Series([*FORMULAS, *IDS, None], dtype=dtype), "score": -0.5})
    before = table.copy()
    actual, count = escape_csv_formulas(table)
    assert actual["item"][:-1].tolist() == [f"'{text}" for text in FORMULAS] + IDS
    assert pd.isna(actual["item"].iloc[-1])
    assert actual["score"].equals(table["score"])
    assert count == len(FORMULAS)
    assert table.equals(before)
