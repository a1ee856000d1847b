"""Generated data for the recommender: whether a user likes an item."""

import numpy as np

from hvdgluon.data.datasets.arrays import data_from_arrays
from hvdgluon.data.datasets.splits import Data

ID_RANGE = 100_000
"""All ids are below this."""
_USERS, _ITEMS, _RATINGS = 100, 80, 4000


def generate_ratings() -> Data:
    """A sample is a user's id and an item's. No pair comes twice, so held-out pairs are new."""
    random = np.random.RandomState(0)  # unlike a Generator's, its stream is the same in any NumPy
    users, items = np.divmod(random.permutation(_USERS * _ITEMS)[:_RATINGS], _ITEMS)
    generosity, taste = random.normal(size=(2, _USERS))[:, users]
    quality, style = random.normal(size=(2, _ITEMS))[:, items]
    labels = np.where(generosity + quality + taste * style > 0, "likes", "dislikes")
    # Few ids are in use, so that a short run can learn them. They lie all over the tables.
    user_ids, item_ids = (random.choice(ID_RANGE, n, replace=False) for n in (_USERS, _ITEMS))
    ids = np.stack([user_ids[users], item_ids[items]], axis=1)
    return data_from_arrays("ratings", (ids, labels), None, ids=True)
