"""A recommender's vectors, lists and graph as files or tables for other programs."""

import os
import re
from pathlib import Path

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.databases.output import parse_output, write_output
from hiersql.db import Store
from hiersql.kernels.top_n import ScoreMultipliers
from hiersql.ranking.scores import make_exclusion_mask
from hiersql.serving.export_rows import read_embeddings, read_stored_lists
from hiersql.serving.repository import get_recommender_row, load_similarity_recommender
from hiersql.utils import atomic_write
from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option

EXPORTS = ("embeddings", "lists", "graph")
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def export_recommender(
    store: Store, name: str, what: str, output: str | os.PathLike[str], top_n: int
) -> Path | str:
    """Return the path of the file, or the name of the table without a password."""
    if what not in EXPORTS:
        raise make_unknown_name_error("export", what, EXPORTS)
    location = parse_output(output)
    if location and what == "graph":
        raise InvalidArgumentError("Cannot write the graph to a database. Name a .gexf file.")
    path = Path(output).expanduser()
    extensions = (".gexf",) if what == "graph" else (".parquet", ".csv", ".json")
    if not location and path.suffix.lower() not in extensions:
        alternative = "" if what == "graph" else f", or name a table, as in {what}.sqlite#{what}"
        raise InvalidArgumentError(
            f"Cannot write the {what} to {path.name}. Use the extension {' or '.join(extensions)}{alternative}."
        )
    if what == "graph":
        _write_graph(store, name, path, top_n)
        return path
    rows = read_stored_lists(store, name) if what == "lists" else read_embeddings(store, name)
    if what == "embeddings" and not location and path.suffix.lower() == ".csv":
        dimension = len(rows["vector"][0])
        components = [pl.col("vector").list.get(index).alias(f"v{index + 1}") for index in range(dimension)]
        rows = rows.select(pl.exclude("vector"), *components)
    write_output(rows, output)
    return str(location) if location else path


def _write_graph(store: Store, name: str, path: Path, top_n: int) -> None:
    """Write a node per segment, or per item if the target has none, with edges to its `top_n` most similar."""
    import networkx as nx

    if top_n < 1:
        raise InvalidArgumentError(f"{format_option('top_n')} must be at least 1, not {top_n}.")
    with store.read() as db:
        recommender = load_similarity_recommender(db, name)
        title_labels = db.fetch_frame(
            "recommenders/list_titles", key=get_recommender_row(db, name)["recommender_key"], exclude=[]
        )
    titles = pl.DataFrame(
        {"title_key": recommender.title_keys, "users": recommender.user_counts}
    ).with_row_index("title_index")
    titles = titles.join(title_labels, on="title_key", maintain_order="left")
    titles = titles.filter(pl.col("kind") == titles["kind"].max())
    scorer = recommender.trained.scorer
    similarities = scorer.compute_title_similarities(titles["title_index"].to_numpy(), top_n)
    if similarities is None:
        raise InvalidArgumentError(f"The custom scorer of {name!r} returned no title similarities.")
    node_count = len(titles)
    diagonal = csr_array((np.ones(node_count, np.float32), (np.arange(node_count), np.arange(node_count))))
    only_positive = ScoreMultipliers(np.ones((1, node_count)), np.full(node_count, np.nan))
    top_indices, top_scores = similarities.select_top_n(
        make_exclusion_mask(diagonal), only_positive, min(top_n, node_count)
    )
    neighbor_indices, weights = top_indices[0], top_scores[0]
    graph = nx.DiGraph()
    for node, title in enumerate(titles.iter_rows(named=True)):
        text = {key: _INVALID_XML_CHARACTERS.sub("\ufffd", title[key]) for key in ("label", "kind", "id")}
        graph.add_node(
            node, label=text["label"], kind=text["kind"], title_id=text["id"], users=title["users"]
        )
    sources, ranks = np.nonzero(neighbor_indices >= 0)
    edges = (sources.tolist(), neighbor_indices[sources, ranks].tolist(), weights[sources, ranks].tolist())
    graph.add_weighted_edges_from(zip(*edges, strict=True))
    with atomic_write.write_atomically(path) as temporary_path:
        nx.write_gexf(graph, temporary_path)
