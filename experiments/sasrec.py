"""Prints the seconds of one epoch of RecTools' SASRec on a CSV of user, item and time.

`bench.py` runs it in RecTools' own environment.
"""

import contextlib
import sys
import time

import pandas as pd
from rectools.dataset import Dataset
from rectools.models import SASRecModel

clicks = pd.read_csv(sys.argv[1]).sort_values(["user", "time"])
clicks = clicks[clicks.groupby("user").cumcount(ascending=False) >= 2]  # the training part
dates = pd.to_datetime(clicks["time"], unit="D")
table = {"user_id": clicks["user"], "item_id": clicks["item"], "weight": 1.0, "datetime": dates}
dataset = Dataset.construct(pd.DataFrame(table))
model = SASRecModel(n_blocks=2, n_factors=64, session_max_len=20, loss="softmax", epochs=1)
with contextlib.redirect_stdout(sys.stderr):
    start = time.perf_counter()
    model.fit(dataset)
print(time.perf_counter() - start)
