"""One pair-mining peer on a saved basket matrix. `association.py` runs it with the interpreter of the peers.

    python benchmarks/pair_peers.py BASKETS.npz PEER MIN_BASKETS

It prints the CPU seconds of the mining alone, on input of the peer's own type, and the number of frequent pairs.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

# The mining call, and a function that counts the pairs in its result.
type Job = tuple[Callable[[], Any], Callable[[Any], int]]


def to_lists(baskets: sparse.csr_array) -> list[tuple[int, ...]]:
    return [tuple(titles.tolist()) for titles in np.split(baskets.indices, baskets.indptr[1:-1])]


def count_frame_pairs(itemsets: Any) -> int:
    return sum(len(itemset) == 2 for itemset in itemsets["itemsets"])


def prepare_job(baskets: sparse.csr_array, peer: str, min_baskets: int) -> Job:
    library, _, algorithm = peer.partition(":")
    min_support = (min_baskets - 0.5) / baskets.shape[0]
    if library == "pyfim":
        import fim

        return partial(getattr(fim, algorithm), to_lists(baskets), supp=-min_baskets, zmin=2, zmax=2), len
    if library == "efficient-apriori":
        from efficient_apriori import itemsets_from_transactions

        mine = partial(itemsets_from_transactions, to_lists(baskets), min_support, max_length=2)
        return mine, lambda result: len(result[0][2])
    if library == "mlxtend":
        import pandas as pd
        from mlxtend.frequent_patterns import fpgrowth

        frame = pd.DataFrame.sparse.from_spmatrix(sparse.csc_matrix(baskets, dtype=bool))
        return partial(fpgrowth, frame, min_support, max_len=2), count_frame_pairs
    if library == "rusket":
        import rusket

        matrix = sparse.csr_matrix(baskets, dtype=np.uint8)
        return partial(rusket.mine, matrix, min_support, max_len=2, method=algorithm), count_frame_pairs

    def multiply() -> Any:
        counts = baskets.T.tocsr() @ baskets
        counts.data[counts.data < min_baskets] = 0
        counts.eliminate_zeros()
        return counts

    return multiply, lambda counts: sparse.triu(counts, 1).nnz


def main() -> None:
    path, peer, min_baskets = sys.argv[1:]
    mine, count_pairs = prepare_job(sparse.load_npz(path), peer, int(min_baskets))
    start = time.process_time()
    result = mine()
    print(time.process_time() - start, count_pairs(result))


if __name__ == "__main__":
    main()
