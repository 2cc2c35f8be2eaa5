"""A peer's pipeline from CSV to stored lists: `python pipeline.py rectools|similaripy CSV DIRECTORY K N`.

It runs in RecTools' environment too, so it imports nothing from this project.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

THREADS = int(os.environ["OMP_NUM_THREADS"])


def read_ratings(interactions_path: Path, items_path: Path) -> pd.DataFrame:
    """Return hiersql's ratings for min_portion=0. With an items file, each series is a title with a negative id."""
    interactions = pd.read_csv(interactions_path, engine="pyarrow", usecols=["user_id", "item_id", "portion"])
    rated = (
        interactions[interactions.portion > 0]
        .groupby(["user_id", "item_id"], sort=False, as_index=False)
        .portion.max()
    )
    if items_path.exists():
        items = pd.read_csv(items_path, engine="pyarrow", index_col="item_id").series
        titles = pd.Series(
            np.where(items.isna() | (items == ""), items.index, -1 - items.factorize()[0]), items.index
        )
        rated["item_id"] = rated.item_id.map(titles)
        rated = rated.groupby(["user_id", "item_id"], sort=False, as_index=False).portion.sum()
    return rated.assign(weight=rated.pop("portion").clip(upper=1))


def recommend_with_rectools(rated: pd.DataFrame, k: int, n: int) -> pd.DataFrame:
    from implicit.nearest_neighbours import CosineRecommender
    from rectools.dataset import Dataset
    from rectools.models import ImplicitItemKNNWrapperModel

    dataset = Dataset.construct(rated.assign(datetime=pd.Timestamp(0)))
    model = ImplicitItemKNNWrapperModel(CosineRecommender(K=k + 1, num_threads=THREADS)).fit(dataset)
    return model.recommend(dataset.user_id_map.external_ids, dataset, k=n, filter_viewed=True)


def recommend_with_similaripy(rated: pd.DataFrame, k: int, n: int) -> pd.DataFrame:
    import similaripy
    from scipy.sparse import csr_matrix

    (rows, users), (columns, titles) = rated.user_id.factorize(), rated.item_id.factorize()
    ratings = csr_matrix((rated.weight.to_numpy(np.float32), (rows, columns)))
    options = {"verbose": False, "format_output": "csr", "num_threads": THREADS}
    weights = similaripy.cosine(ratings.T, k=k + 1, **options)
    lists = similaripy.dot_product(ratings, weights, n, filter_cols=ratings, **options).tocoo()
    order = np.lexsort((-lists.data, lists.row))
    rows = lists.row[order]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
    return pd.DataFrame(
        {
            "user_id": users[rows],
            "item_id": titles[lists.col[order]],
            "score": lists.data[order],
            "rank": ranks,
        }
    )


if __name__ == "__main__":
    peer, interactions_path, directory, k, n = sys.argv[1:]
    recommend = {"rectools": recommend_with_rectools, "similaripy": recommend_with_similaripy}[peer]
    lists = recommend(read_ratings(Path(interactions_path), Path(directory, "items.csv")), int(k), int(n))
    lists.to_parquet(Path(directory, "lists.parquet"))
