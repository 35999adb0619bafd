"""A custom signal: items that were shown to the users who clicked what this user clicked.

ns4ar train --data=simulated --out=runs/mine --signals=all,examples.co_viewed.CoViewed
"""

import ns4ar_tf as ns


class CoViewed(ns.Signal):
    def applies(self):
        return self.data.shown.nnz > 0

    def fit(self):
        return ns.ItemToItem(self.data.clickers @ self.data.shown, standardized=True, gain=1)
