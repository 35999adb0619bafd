"""Creates the tutorial's tables `products` and `events`, with simulated rows, in PostgreSQL.

Usage: python examples/simulated_shop.py DATABASE_URL. It fails if either table exists.
"""

import sys
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
from adbc_driver_postgresql import dbapi

CATEGORIES = ["tea", "coffee", "cheese", "wine", "bread", "fruit"]
PRODUCT_COUNT, CUSTOMER_COUNT, VISITS_PER_DAY = 180, 300, 30
FIRST_DAY, DAY_COUNT = datetime(2025, 1, 1), 61  # to 2 March
PURCHASE_PROBABILITY = 0.5  # of a viewed product

rng = np.random.default_rng(0)
categories = np.arange(PRODUCT_COUNT) % len(CATEGORIES)
products = [
    {
        "sku": f"p{product}",
        "title": f"{CATEGORIES[category].title()} no. {product}",
        "category": CATEGORIES[category],
        "price": int(rng.integers(2, 40)),
        "stock": int(rng.integers(20)),
    }
    for product, category in enumerate(categories)
]

events = []
popularity = 1 / (10 + np.arange(PRODUCT_COUNT))
for visit in range(DAY_COUNT * VISITS_PER_DAY):
    customer = rng.integers(CUSTOMER_COUNT)
    is_preferred = categories == customer % len(CATEGORIES)
    weights = popularity * np.where(is_preferred, 20, 1)
    start = FIRST_DAY + timedelta(days=visit / VISITS_PER_DAY)
    for product in rng.choice(PRODUCT_COUNT, 3, replace=False, p=weights / weights.sum()):
        pair = {"customer_id": f"c{customer}", "sku": f"p{product}"}
        events.append(pair | {"event": "view", "created_at": start})
        if rng.random() < PURCHASE_PROBABILITY:
            events.append(pair | {"event": "buy", "created_at": start + timedelta(minutes=10)})

with dbapi.connect(sys.argv[1]) as connection, connection.cursor() as cursor:
    cursor.adbc_ingest("products", pa.Table.from_pylist(products))
    cursor.adbc_ingest("events", pa.Table.from_pylist(events))
    connection.commit()
