"""RecTools' call for one user: `python rectools_one_user.py RATINGS.parquet K`. It runs in RecTools' environment."""

import os
import statistics
import sys
import time

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import pandas as pd
from implicit.nearest_neighbours import CosineRecommender
from rectools.dataset import Dataset
from rectools.models import ImplicitItemKNNWrapperModel

CALL_COUNT = 50

if __name__ == "__main__":
    ratings = pd.read_parquet(sys.argv[1])
    # Integer ids are its fastest.
    ratings = ratings.assign(user_id=ratings.user_id.factorize()[0], item_id=ratings.item_id.factorize()[0])
    dataset = Dataset.construct(ratings.assign(datetime=pd.Timestamp(0)))
    model = ImplicitItemKNNWrapperModel(CosineRecommender(K=int(sys.argv[2]) + 1, num_threads=1)).fit(dataset)
    durations = []
    for user_id in ratings.user_id.drop_duplicates().sample(CALL_COUNT, random_state=0):
        start_time = time.process_time()
        model.recommend([user_id], dataset, k=10, filter_viewed=True)
        durations.append(time.process_time() - start_time)
    print(f"RecTools, item KNN: {1e3 * statistics.median(durations):.2f} ms")
